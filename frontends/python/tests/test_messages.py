"""Tags, receives from any source, and sends and receives that can never end."""

import os
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyccl
import pytest
import torch
import torch.distributed as dist
from ranks import run
from test_collectives import LARGE, blank, data, mine, same


def any_source(rank):
    for tag in 0, 7:
        if rank.number:
            for seed in range(3):
                dist.send(mine(rank, 1000, seed), 0, tag=tag)
            continue
        # One that names its source takes its place among the others.
        counts = dict.fromkeys(range(1, rank.size), 0)
        for source in 1, *[None] * (3 * len(counts) - 1):
            sender = dist.recv(tensor := blank(rank, 1000), source, tag=tag)
            same(tensor, data(sender, 1000, counts[sender]))
            counts[sender] += 1
        assert set(counts.values()) == {3}


def tags_in_any_order(rank):
    """Those that come first are held, whatever their size."""
    counts = {1: LARGE, 2: 0, 2**31 - 1: 5, 0: 3, 3: 1000}
    if rank.number == 0:
        for work in [dist.isend(mine(rank, count), 1, tag=tag) for tag, count in counts.items()]:
            work.wait()
    if rank.number == 1:
        for tag, count in reversed(counts.items()):
            dist.recv(tensor := blank(rank, count), 0, tag=tag)
            same(tensor, data(0, count))


@pytest.mark.parametrize("check", [any_source, tags_in_any_order])
def test_a_receive_finds_its_message(check, devices):
    run(check, devices)


def many_tags(rank):
    def exchange(tags):
        peers = [peer for peer in range(rank.size) if peer != rank.number]
        inbox = {(peer, tag): torch.zeros(2) for peer in peers for tag in tags}
        works = [dist.irecv(tensor, peer, tag=tag) for (peer, tag), tensor in inbox.items()]
        for peer, tag in reversed(inbox):
            works.append(dist.isend(torch.tensor([rank.number, float(tag)]), peer, tag=tag))
        for work in works:
            work.wait()
        assert all(tuple(tensor.tolist()) == key for key, tensor in inbox.items())
        dist.barrier()

    def usage():
        while threading.active_count() > 2:
            time.sleep(0.05)
        return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]

    exchange([0, 1])
    threads, files = usage()
    exchange(range(200))
    found = usage()
    rank.note(f"{found[0]} threads, {found[1]} descriptors")
    assert found[0] <= threads and found[1] <= files


def test_more_tags_take_no_more_threads_or_descriptors():
    run(many_tags, "cpu,cpu,cpu,cpu")


def leave_together(rank, name, group):
    rank.signal(f"{name}-{rank.number}")
    for other in range(rank.size):
        rank.expect(f"{name}-{other}")
    group.abort()


def deadlock(rank, call, count, tag, is_first):
    after, before = (rank.number + 1) % rank.size, (rank.number - 1) % rank.size
    group = dist.new_group()
    if not is_first:
        sent = dist.isend(torch.ones(1), after, group, tag)
        dist.recv(torch.ones(1), before, group, tag)
        sent.wait()
    with pytest.raises(anyccl.Error, match="in a cycle") as caught:
        call(torch.ones(count), after if call is dist.send else before, group, tag)
    assert len(re.findall(f"rank . is in .*? of {4 * count} bytes", str(caught.value))) == rank.size
    leave_together(rank, "failed", group)


@pytest.mark.parametrize(
    ("call", "count", "tag", "is_first"),
    [
        (dist.recv, 2, 0, True),
        (dist.recv, 2, 0, False),
        (dist.recv, 2, 5, False),
        (dist.send, 2, 0, True),
        (dist.send, LARGE, 0, False),
        (dist.send, LARGE, 5, False),
    ],
)
def test_a_deadlock_is_an_error_long_before_the_timeout(call, count, tag, is_first):
    run(deadlock, "cpu,cpu,cpu", call, count, tag, is_first)


def late_thread(rank):
    """The ranks wait in a cycle, but one has a thread that breaks it."""
    if rank.number == 0:
        timer = threading.Timer(4, dist.send, [torch.ones(1), 1])
        timer.start()
    dist.recv(tensor := torch.zeros(1), 1 - rank.number)
    assert tensor.item() == 1
    if rank.number == 1:
        dist.send(tensor, 0)


def test_a_cycle_that_another_thread_can_break_is_no_error():
    run(late_thread, "cpu,cpu")


def first_send(rank):
    log = rank.folder / "warnings"
    log.touch()
    os.environ.update(ANYCCL_WARN_AFTER="0.5", NCCL_DEBUG_FILE=str(log))
    rank.join()
    if rank.number == 2:
        dist.send(torch.ones(1), 1)
    while rank.number == 1 and "for rank 1 to receive its first message" not in log.read_text():
        time.sleep(0.01)
    if rank.number == 1:
        dist.recv(torch.ones(1), 2)


def test_the_warning_of_a_first_send_names_the_missing_receive():
    run(first_send, "cpu,cpu,cpu", backend=None)


def unmatched_receive(rank):
    for tag in 0, 5:
        group = dist.new_group()
        if rank.number == 0:
            dist.irecv(torch.ones(4), 1, group, tag)
            with pytest.raises(anyccl.Error, match="16 bytes from rank 1 .* no message"):
                dist.destroy_process_group(group)
            rank.signal(f"left-{tag}")
        rank.expect(f"left-{tag}")
        group.abort()


def test_destroy_reports_a_receive_that_got_no_message():
    run(unmatched_receive, "cpu,cpu")


def gather_against_all_reduce(rank):
    dist.barrier()
    dist.all_reduce(tensor := torch.ones(4))
    with pytest.raises(anyccl.Error, match="gather with root 0") as caught:
        dist.all_reduce(tensor) if rank.number else dist.gather(tensor, list(torch.ones(2, 4)))
    assert " 0 bytes" not in str(caught.value)


def test_the_error_of_a_gather_gives_no_wrong_size():
    run(gather_against_all_reduce, "cpu,cpu")


def threads(rank):
    """Each has a tag, and sends singly or in batches."""
    peer = 1 - rank.number
    sys.setswitchinterval(1e-5)

    def exchange(tag):
        for step in range(50):
            halves = (dist.isend, mine(rank, 3, tag + step)), (dist.irecv, found := blank(rank, 3))
            if tag % 2:
                works = dist.batch_isend_irecv([dist.P2POp(*h, peer, tag=tag) for h in halves])
            else:
                works = [call(tensor, peer, tag=tag) for call, tensor in halves]
            for work in works:
                work.wait()
            same(found, data(peer, 3, tag + step))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(exchange, range(4)))


def test_threads_send_and_receive_at_once():
    run(threads, "cpu,cpu")


def broken_batch(rank):
    """PyTorch raises between two of its messages, and the first is then as if never posted."""
    peer, tensor = 1 - rank.number, mine(rank, 3)

    def break_off(call):
        operations = [dist.P2POp(call, tensor, peer), dist.P2POp(dist.isend, tensor, peer)]
        operations[1].tensor = None
        with pytest.raises(TypeError):
            dist.batch_isend_irecv(operations)

    break_off(dist.irecv)
    dist.all_reduce(tensor)
    break_off(dist.isend)
    halves = (dist.isend, mine(rank, 3)), (dist.irecv, tensor)
    for work in dist.batch_isend_irecv([dist.P2POp(*half, peer) for half in halves]):
        work.wait()
    same(tensor, data(peer, 3))
    break_off(dist.isend)


def test_a_batch_that_breaks_off_leaves_nothing_behind():
    run(broken_batch, "cpu,cpu")
