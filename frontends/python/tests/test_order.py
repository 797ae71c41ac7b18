"""Calls that use the same memory give the result of the calls in order, with no wait between."""

import contextlib
import itertools
import time

import anyccl
import pytest
import torch
import torch.distributed as dist
from ranks import ON_GPU, run
from test_collectives import LARGE, blank, data, everyones, mine, same

SERIAL = itertools.count()


@contextlib.contextmanager
def ahead(rank):
    """Rank 0 makes the block's calls before any can end. It then waits for them, the last first."""
    name, works = f"ahead-{next(SERIAL)}", []
    if rank.number:
        # A GPU's call may wait for a new link.
        time.sleep(0.1) if ON_GPU else rank.expect(name)
    yield works
    rank.signal(name)
    for work in reversed(works):
        work.wait()


def collectives(rank):
    size, groups = rank.size, [None, dist.new_group()]
    total = everyones(rank, 12).sum(0).view(3, 4)
    views = [lambda x: x, lambda x: x.T, lambda x: x[:, 1]]
    for first, second, group in itertools.product(views, views, groups):
        x, wanted = mine(rank, 12).view(3, 4), everyones(rank, 12).view(size, 3, 4)
        with ahead(rank) as works:
            works.append(dist.all_reduce(first(x), async_op=True))
            works.append(dist.all_reduce(second(x), group=group, async_op=True))
        for view in first, second:
            summed = sum(view(each) for each in wanted)
            for each in wanted:
                view(each).copy_(summed)
        same(x, wanted[rank.number])

    def after_a_sum(call, x=None):
        x = mine(rank, 12).view(3, 4) if x is None else x
        with ahead(rank) as works:
            works += dist.all_reduce(x, async_op=True), call(x)
        return x

    # Each of these copies its input, or its output.
    scaled = dist._make_nccl_premul_sum(2.0)
    same(after_a_sum(lambda x: dist.all_reduce(x, scaled, async_op=True)), 2 * size * total)
    narrow = mine(rank, 12).view(3, 4).short()
    same(after_a_sum(lambda x: dist.all_reduce(x, async_op=True), narrow), size * total)
    out = blank(rank, 3, 4)
    after_a_sum(lambda x: dist.reduce_scatter(out, [x] * size, async_op=True))
    same(out, size * total)
    rows = mine(rank, size)
    after_a_sum(lambda x: dist.all_to_all_single(x, x, async_op=True), rows)
    same(rows, everyones(rank, size).sum(0)[rank.number].expand(size))
    on_host = data(rank.number, 12).view(3, 4)
    same(after_a_sum(lambda x: dist.all_reduce(x, async_op=True), on_host), size * total)

    whole = blank(rank, size, 4)
    with ahead(rank) as works:
        works.append(dist.all_gather(list(whole), mine(rank, 4), async_op=True))
        works.append(dist.all_reduce(whole, async_op=True))
    same(whole, size * everyones(rank, 4))

    # A blocking call follows too.
    for first, second in itertools.permutations(views[:2]):
        x = mine(rank, 12).view(3, 4)
        time.sleep(0.1 * rank.number)
        work = dist.all_reduce(first(x), async_op=True)
        dist.all_reduce(second(x))
        same(x, size * total)
        work.wait()


def messages(rank):
    me, size = rank.number, rank.size
    after, before = (me + 1) % size, (me - 1) % size
    total = everyones(rank, 12).sum(0)
    for _ in range(2):
        x, received = mine(rank, 12), blank(rank, 12)
        with ahead(rank) as works:
            works.append(dist.all_reduce(x, async_op=True))
            works += dist.isend(x, after), dist.irecv(received, before)
        same(received, total)

        # What is sent is what the tensor held before the next call.
        x = mine(rank, 12)
        with ahead(rank) as works:
            works += dist.isend(x, after), dist.irecv(received, before)
            works += dist.all_reduce(x, async_op=True), dist.all_reduce(received, async_op=True)
        same(torch.stack([x, received]), total.expand(2, 12))

        # Passed on from the last rank to rank 0 and back.
        x = mine(rank, 12)
        with ahead(rank) as works:
            if me == 0:
                works += dist.irecv(x, size - 1, tag=1), dist.isend(x, size - 1, tag=1)
            if me == size - 1:
                works += dist.isend(x, 0, tag=1), dist.irecv(received.zero_(), 0, tag=1)
        if me == size - 1:
            same(received, data(me, 12))

    # Columns lie between each other, and yet the send does not wait for the receive.
    x = mine(rank, 12).view(3, 4)
    calls = [lambda: dist.irecv(x[:, 0], before), lambda: dist.isend(x[:, 1], after)]
    # On a GPU, only a batch promises that a send gets past a receive.
    for work in [call() for call in calls[:: -1 if ON_GPU else 1]]:
        work.wait()
    same(x[:, 0], data(before, 12).view(3, 4)[:, 1])


def batches(rank):
    me, size = rank.number, rank.size
    after, before = (me + 1) % size, (me - 1) % size

    def batch(*operations):
        return dist.batch_isend_irecv([dist.P2POp(*each) for each in operations])

    x = mine(rank, LARGE)
    for work in batch((dist.isend, x, after), (dist.irecv, x, before)):
        work.wait()
    same(x, data(before, LARGE))
    with pytest.raises(anyccl.ArgumentError, match="put the send first"):
        batch((dist.irecv, x, before), (dist.isend, x, after))

    a, b = mine(rank, 5), mine(rank, 5, seed=1)
    sends, receives = ([(op, x, me) for x in (a, b)] for op in (dist.isend, dist.irecv))
    time.sleep(0.1 * me)
    for work in dist.all_reduce(a, async_op=True), *batch(*sends, *reversed(receives)):
        work.wait()
    same(torch.stack([a, b]), torch.stack([data(me, 5, seed=1), everyones(rank, 5).sum(0)]))


def callbacks(rank):
    """A callback's call comes where its future was taken, however late the callback runs."""

    tensors = {}

    def start(seed):
        tensors[seed] = mine(rank, 4, seed)
        return dist.all_reduce(tensors[seed], async_op=True)

    def then(work, seed):
        if rank.number:
            work.wait()
        return work.get_future().then(lambda _: start(seed).wait())

    for order in [0, 1], [1, 0]:
        tensors.clear()
        with ahead(rank) as works:
            works.append(then(start(2), 3))
            firsts = [start(seed) for seed in (0, 1)]
            works += [then(firsts[index], 4 + index) for index in order]
            works.append(start(6))
        for seed in range(7):
            same(tensors[seed], everyones(rank, 4, seed).sum(0))


def overlapping_arguments(rank):
    me, size = rank.number, rank.size
    for count in 4, 1 << 18:
        total, all = everyones(rank, count).sum(0), everyones(rank, size * count)
        blocks = all.view(size, size, count)
        x = mine(rank, count).view(2, -1)
        with dist._coalescing_manager():
            for view in x, x.T, x:
                dist.all_reduce(view)
        same(x.flatten(), size * size * total)

        x = mine(rank, size * count).view(size, count)
        dist.all_to_all(list(x)[::-1], list(x))
        same(x.flip(0), blocks[:, me])
        x = mine(rank, size * count).view(size, count)
        dist.scatter(x[1], list(x) if me == 0 else None)
        same(x[1], blocks[0, me])
        x = mine(rank, size * count).view(size, count)
        dist.gather(x[1], list(x) if me == 0 else None)
        if me == 0:
            same(x, blocks[:, 1])

        # Parts of unequal length, of which the last is the output.
        x, sizes = mine(rank, size * count), [*range(1, size)]
        sizes.append(size * count - sum(sizes))
        dist.reduce_scatter(output := x[-sizes[me] :], list(x.split(sizes)))
        same(output, all.sum(0).split(sizes)[me])


@pytest.mark.parametrize(
    "check", [collectives, messages, batches, callbacks, overlapping_arguments]
)
def test_in_order(check, devices):
    run(check, devices)
