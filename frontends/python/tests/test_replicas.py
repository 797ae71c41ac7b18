"""Training that loses and gains ranks ends with the weights that one process would have."""

import gc
import os
import re
import sys
import time

import anyccl
import pytest
import ranks
import torch
import torch.distributed as dist
from anyccl.backend.group import Group
from anyccl.balance import Balancer
from anyccl.elastic import Replicas, admission, regroup, replicas, snapshot
from ranks import PATIENCE, REPOSITORY, run, succeed
from test_shrink import die_at
from torch.distributed.tensor import distribute_tensor
from torch.nn.parallel import DistributedDataParallel

STEPS = 6


def parts(device="cpu", width=3):
    torch.manual_seed(0)
    model = torch.nn.Linear(width, 1, dtype=torch.float64).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def batch(step):
    """Any number of ranks up to four can split it evenly."""
    return torch.randn(12, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(step))


def undisturbed():
    model, optimizer, scheduler = parts().values()
    for step in range(STEPS):
        optimizer.zero_grad()
        (model(batch(step)) - 1).square().mean().backward()
        optimizer.step()
        scheduler.step()
    return model.state_dict()


class Job:
    """A rank's training. A test overrides what happens before a backward pass and between steps."""

    def __init__(self, rank, width=3, **options):
        self.rank, self.parts, self.progress = rank, parts(rank.device, width), {"sizes": []}
        self.replicas = Replicas({**self.parts, "progress": self.progress}, **options)
        self.in_step = self.between_steps = lambda step: None
        self.lost = []
        # Each new group collects garbage, which would have to look through all of PyTorch.
        gc.freeze()

    def train(self):
        self.lost += self.replicas.lost
        model, optimizer, scheduler = self.parts.values()
        wrapped = DistributedDataParallel(model)
        while (step := len(self.progress["sizes"])) < STEPS:
            self.between_steps(step)
            own = batch(step).chunk(dist.get_world_size())[dist.get_rank()].to(self.rank.device)
            loss = (wrapped(own) - 1).square().mean()
            self.in_step(step)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            self.progress["sizes"].append(dist.get_world_size())
            self.replicas.commit()
        return self.progress["sizes"]

    def finish(self, **options):
        """Returns how many ranks made each step."""
        sizes = self.replicas.run(self.train, timeout=PATIENCE, **options)
        weights = self.parts["model"].state_dict()
        torch.testing.assert_close(weights, undisturbed(), check_device=False)
        return sizes

    def die_in(self, victim, fatal_step, end=lambda: os._exit(0)):
        """It waits until the others are in that step too, so that they have the last commit."""

        def in_step(step):
            if step == fatal_step:
                self.rank.signal(f"in-step-{self.rank.number}")
                if self.rank.number == victim:
                    for other in range(dist.get_world_size()):
                        self.rank.expect(f"in-step-{other}")
                    end()

        self.in_step = in_step


def test_the_example_loses_a_rank_and_takes_a_new_one(devices):
    example = REPOSITORY / "examples/elastic_training.py"
    options = "--devices", devices, "--steps", 12, "--width", 16
    output = succeed(sys.executable, example, *options, timeout=3 * PATIENCE)
    size = len(devices.split(","))
    changes = [(int(a), int(b)) for a, b in re.findall(r"from step (\d+): (\d+) ranks", output)]
    assert [count for _, count in changes] == [size, size - 1, size] and changes[2][0] == 8
    assert float(re.search(r"undisturbed run: (\S+)", output)[1]) < 1e-4
    assert "each of 288 samples was used once" in output
    ranks.record_note(re.search(r"\S+ s after the kill", output)[0])


def uneven_commit(rank):
    """Rank 1 has the third commit and rank 0 has not, as when a death cuts that call short."""
    job, maximum, calls = Job(rank), replicas.maximum, []

    def cut_short(*arguments):
        calls.append(result := maximum(*arguments))
        if len(calls) == 3 and rank.number == 2:
            rank.expect("agreed-0"), rank.expect("agreed-1")
            os._exit(0)
        if len(calls) == 3:
            rank.signal(f"agreed-{rank.number}")
            if rank.number == 0:
                maximum(*arguments)
        return result

    replicas.maximum = cut_short
    assert job.finish() == [3, 3, 3, 2, 2, 2]


def death_while_restoring(rank):
    job = Job(rank, snapshot_device="cpu")
    job.die_in(3, 1)
    if rank.number == 0:
        die_at(snapshot.Snapshot, "_broadcast", call=2)
    assert (job.finish(), job.lost) == ([4, 2, 2, 2, 2, 2], [0, 3])
    assert job.replicas.commits == STEPS


def death_at_the_end(rank):
    job = Job(rank)
    if rank.number == 1:
        die_at(Group, "await_calls")
    assert job.finish()[:-1] == [3] * (STEPS - 1) and dist.get_world_size() == 2


def own_exception(rank):
    """Rank 1 lives on, and must not keep the others waiting."""
    job = Job(rank)
    job.die_in(1, 2, end=lambda: 1 / 0)
    if rank.number == 1:
        with pytest.raises(ZeroDivisionError):
            job.finish()
        return rank.expect("finished")
    assert (job.finish(), job.lost) == ([3, 3, 2, 2, 2, 2], [1])
    rank.signal("finished")


def balancer_of_one_group(rank):
    """A balancer that is given the wrapped model lasts only as long as that."""
    job, place, used = Job(rank), {}, {"samples": torch.zeros(24)}
    job.die_in(1, 1)
    model = job.parts["model"]
    replicas = Replicas({"model": model, "place": place, "used": used})

    def train():
        wrapped = DistributedDataParallel(model)
        balancer = Balancer(24, 8, limit=2, accumulate=True, model=wrapped)
        if place:
            balancer.load_state_dict(place)
        for step in balancer:
            job.in_step(replicas.commits)
            counts = torch.zeros(24)
            for own in step:
                balancer.backward(wrapped(batch(0)[: len(own)]).mean(), over="samples")
                counts[own] += 1
            dist.all_reduce(counts)
            used["samples"] += counts
            place.update(balancer.state_dict())
            replicas.commit()

    replicas.run(train)
    assert (used["samples"].tolist(), dist.get_world_size()) == ([1] * 24, 2)


def too_few(rank):
    job = Job(rank, min_ranks=3)
    job.die_in(2, 1)
    with pytest.raises(anyccl.RemoteError, match="2 ranks, but min_ranks is 3"):
        job.finish()


@pytest.mark.parametrize(
    ("check", "size"),
    [
        *((uneven_commit, 3), (death_while_restoring, 4), (death_at_the_end, 3)),
        *((own_exception, 3), (balancer_of_one_group, 3), (too_few, 3)),
    ],
)
def test_every_loss_ends_in_the_right_weights_or_an_error(check, size):
    run(check, ",".join(["cpu"] * size))


def joining_job(rank, members=2, secret="right", **options):
    """The first ranks are the job, and the others stay outside it."""
    os.environ["ANYCCL_SECRET"] = secret
    if rank.number < members:
        rank.size = members
        rank.join()
    return Job(rank, store=dist.FileStore(str(rank.folder / "joins"), -1), **options)


def idle_until(job, at, condition):
    """Has the job commit without training before that step, until a rank sees the condition."""

    def between_steps(step):
        while step == at and not snapshot.maximum(condition(), torch.device("cpu")):
            job.rank.signal("idle")
            job.replicas.commit()
            time.sleep(0.01)

    job.between_steps = between_steps


def replacement(rank):
    job = joining_job(rank)
    job.die_in(0, 1)
    idle_until(job, 3, lambda: dist.get_world_size() == 3)
    if rank.number >= 2:
        rank.expect("idle")
    assert job.finish(join=rank.number >= 2) == [2, 1, 1, 3, 3, 3]


def test_two_new_ranks_get_the_state_after_rank_0_has_died():
    run(replacement, "cpu,cpu,cpu,cpu", backend=None)


MOMENTS = {
    "with its answer": (admission, "_ask", 1, True),
    "before the meeting": (regroup, "_meet"),
    "after the meeting": (regroup, "_meet", 1, True),
}


def bad_joiner(rank, fault):
    """Rank 2 fails to join, and rank 3 then succeeds."""
    is_bad = rank.number == 2
    secret = "wrong" if is_bad and fault == "key" else "right"
    job = joining_job(rank, secret=secret, width=4 if is_bad and fault == "model" else 3)
    idle_until(job, 2, lambda: rank.number == 3 and dist.get_world_size() == 3)
    if is_bad:
        rank.expect("idle")
        if fault in MOMENTS:
            die_at(*MOMENTS[fault], last_word=lambda: rank.signal("failed"))
        with pytest.raises(RuntimeError, match="ANYCCL_SECRET" if fault == "key" else "mismatch"):
            job.finish(join=True)
        return rank.signal("failed")
    if rank.number == 3:
        rank.expect("failed")
    assert job.finish(join=rank.number == 3) == [2, 2, 3, 3, 3, 3]


@pytest.mark.parametrize("fault", ["key", "model", *MOMENTS])
def test_a_process_that_fails_to_join_stops_neither_the_job_nor_the_next(fault):
    run(bad_joiner, "cpu,cpu,cpu,cpu", fault, backend=None)


def death_during_a_join(rank):
    job = joining_job(rank)
    idle_until(job, 2, lambda: rank.number == 2)
    if rank.number == 0:
        die_at(regroup, "_meet")
    if rank.number == 2:
        rank.expect("idle")
    assert job.finish(join=rank.number == 2) == [2] * STEPS


def test_a_new_rank_tries_again_if_rank_0_dies_while_it_joins():
    run(death_during_a_join, "cpu,cpu,cpu", backend=None)


def broken_store(rank):
    log = rank.folder / "warnings"
    os.environ["NCCL_DEBUG_FILE"] = str(log)
    dist.FileStore(str(rank.folder / "joins"), -1).set("anyccl/tickets", "nonsense")
    job = joining_job(rank, members=1)
    idle_until(job, 1, lambda: log.exists() and "no new ranks" in log.read_text())
    assert job.finish() == [1] * STEPS


def test_training_outlives_the_store_for_new_ranks():
    run(broken_store, "cpu", backend=None)


def mistakes(rank):
    def refuses(text):
        return pytest.raises(anyccl.Error, match=text)

    with refuses("same ANYCCL_SECRET"):
        Replicas({}, store=dist.HashStore())
    with refuses("must be a dict"):
        Replicas({"step": 0})
    with refuses("give Replicas a store"):
        Replicas({}).run(print, join=True)
    with refuses("only the training function"):
        Replicas({}).commit()
    os.environ["ANYCCL_SECRET"] = "right"
    with pytest.raises(anyccl.Timeout, match="no job has answered"):
        Replicas({}, store=dist.HashStore()).run(print, join=True, timeout=0.05)
    rank.join()
    with refuses("pass its module"):
        Replicas({"model": DistributedDataParallel(torch.nn.Linear(1, 1))})
    shard = distribute_tensor(torch.ones(2), dist.init_device_mesh("cpu", (1,)))
    with refuses("whole state"):
        Replicas({"extra": {"shard": shard}}).run(print)
    with refuses("add_safe_globals"):
        Replicas({"extra": {"rank": rank}}).run(print)
    os.environ["ANYCCL_COMM_ID"] = "127.0.0.1:29501"
    with refuses("unset them"):
        Replicas({}).run(print)


def test_mistakes_are_refused_before_any_training():
    run(mistakes, "cpu", backend=None)
