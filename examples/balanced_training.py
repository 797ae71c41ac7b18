"""Trains a small language model on two CPU ranks, of which one is half as fast as the other.

    torchrun --nproc-per-node 2 examples/balanced_training.py

It compares an even split and a balanced one with what the ranks do apart, then slows the fast rank
to half the other's speed, and plots loss and throughput.

Each rank has one core and one thread. A rank is made `n` times slower by keeping that core busy for
`n - 1` times as long as it has just computed, in the forward pass, the backward pass and the
optimizer. The balancer is not told of it, and every throughput is measured.

The text is the part of Python's manual that comes with Python (`pydoc_data`), which is the Python
Software Foundation's, under the PSF License.
"""

import argparse
import copy
import os
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import anyccl
import torch
import torch.distributed as dist
from anyccl.balance import Balancer
from ddp_gpt2 import Gpt2
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

CONTEXT = 64
ROUNDS = 4


@dataclass
class Step:
    phase: str
    loss: float
    seconds: float
    shares: list[int]


class Brake:
    """Stretches the CPU time that this thread uses. DDP's waiting uses none."""

    def __init__(self, factor: float) -> None:
        self.factor = factor
        self._since = time.thread_time()

    def __call__(self, *_: object) -> None:
        now = time.thread_time()
        end = now + (self.factor - 1) * (now - self._since)
        while now < end:
            now = time.thread_time()
        self._since = now

    def barrier(self) -> None:
        """Starts the ranks together. A barrier polls, which is no work to stretch."""
        dist.barrier()
        self._since = time.thread_time()

    def fit(self, model: nn.Module) -> torch.optim.Optimizer:
        """Slows a model, and gives it an optimizer that is slowed too."""
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        optimizer.register_step_post_hook(self)
        model.register_forward_hook(self)
        for parameter in model.parameters():
            parameter.register_hook(self)
        return optimizer


def train(
    model: nn.Module, optimizer: torch.optim.Optimizer, balancer: Balancer, rows: Tensor
) -> Iterator[float]:
    """An ordinary loop. It gives this rank's part of each step's loss."""
    while True:
        for own in balancer:
            loss = model(rows[own])
            balancer.backward(loss, over="samples")
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item() * balancer.weight


def train_alone(
    model: nn.Module, optimizer: torch.optim.Optimizer, batch: Tensor, seconds: float
) -> float:
    """This rank's samples a second without communication. The other rank works meanwhile too."""
    start, steps = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds or not steps:
        model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        steps += 1
    return steps * len(batch) / elapsed


def gather(own: float) -> list[float]:
    everyones = [0.0] * dist.get_world_size()
    dist.all_gather_object(everyones, own)
    return everyones


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=144, help="over both ranks")
    parser.add_argument("--width", type=int, default=96)
    parser.add_argument("--steps", type=int, default=15, help="of a balanced stretch")
    parser.add_argument("--backend", choices=["anyccl", "gloo"], default="anyccl")
    parser.add_argument("--plot", type=Path, default=Path("balanced_training.png"))
    return parser.parse_args()


def main() -> None:
    options, launch = parse_options(), anyccl.Launch.detect().export()
    if launch.size != 2 or options.batch % 2:
        raise SystemExit("start two ranks, with an even batch")
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[launch.local_rank % len(cores)]})
    torch.set_num_threads(1)
    dist.init_process_group(options.backend)

    text = torch.tensor(list("\n".join(topics.values()).encode()))
    rows = text.unfold(0, CONTEXT + 1, CONTEXT // 4)
    torch.manual_seed(0)
    plain = Gpt2(layers=2, heads=4, width=options.width, context=CONTEXT)
    spare, brake = copy.deepcopy(plain), Brake(1 + launch.rank)
    optimizer, spare_optimizer = brake.fit(plain), brake.fit(spare)
    model = DistributedDataParallel(plain)
    balanced = Balancer(len(rows), options.batch, optimizer=optimizer, drop_last=True)
    # A limit of half the batch leaves no choice.
    even = Balancer(len(rows), options.batch, limit=options.batch // 2, seed=99, drop_last=True)
    loops = {each: train(model, optimizer, each, rows) for each in (balanced, even)}
    steps: list[Step] = []

    def stretch(phase: str, balancer: Balancer, count: int) -> None:
        brake.barrier()
        start = time.perf_counter()
        for _ in range(count):
            loss, now = next(loops[balancer]), time.perf_counter()
            steps.append(Step(phase, loss, now - start, balancer.shares))
            start = now

    def apart() -> list[float]:
        """Each rank on a copy of the model, at the batch size that it has when balanced."""
        seconds = gather(sum(step.seconds for step in steps[-options.steps :]) * 2 / 3)[0]
        own = rows[: balanced.shares[launch.rank]]
        # One step, to warm the caches.
        train_alone(spare, spare_optimizer, own, 0)
        brake.barrier()
        return gather(train_alone(spare, spare_optimizer, own, seconds))

    stretch("start", balanced, 2 * options.steps)
    # In turns, so that a machine whose speed drifts favours none.
    separate = []
    for _ in range(ROUNDS):
        stretch("even", even, options.steps // 2)
        stretch("balanced", balanced, options.steps)
        separate.append(apart())
    brake.factor = [4, 2][launch.rank]
    separate_slowed = []
    for _ in range(ROUNDS):
        stretch("slowed", balanced, options.steps)
        separate_slowed.append(apart())

    losses = torch.tensor([step.loss for step in steps])
    dist.all_reduce(losses)
    for step, loss in zip(steps, losses.tolist(), strict=True):
        step.loss = loss / launch.size
    if launch.rank == 0:
        before, after = (
            [statistics.mean(each) for each in zip(*turns, strict=True)]
            for turns in (separate, separate_slowed)
        )
        report(steps, before, after)
        plot(steps, sum(before), sum(after), options.plot)
    dist.destroy_process_group()


def throughput(steps: list[Step]) -> float:
    return sum(sum(step.shares) for step in steps) / sum(step.seconds for step in steps)


def report(steps: list[Step], before: list[float], after: list[float]) -> None:
    def apart(title: str, speeds: list[float]) -> None:
        ratio = max(speeds) / min(speeds)
        print(f"{title}: {speeds[0]:.1f} + {speeds[1]:.1f} samples/s, or {ratio:.2f} to 1")

    def together(title: str, part: list[Step], speeds: list[float]) -> None:
        rate = throughput(part)
        share = f"{rate / sum(speeds):.1%} of the sum"
        print(f"{title}: {rate:.1f} samples/s, {share}, with shares {part[-1].shares}")

    apart("apart", before)
    for phase in "even", "balanced":
        together(phase, [step for step in steps if step.phase == phase], before)
    slowed = [step for step in steps if step.phase == "slowed"]
    apart("apart, once rank 0 has slowed", after)
    together("balanced again", slowed[len(slowed) // 2 :], after)
    # Recovered: five steps in a row that together reach 95% of the new sum.
    starts = range(len(slowed) - 4)
    first = next((i for i in starts if throughput(slowed[i : i + 5]) >= 0.95 * sum(after)), None)
    print("not back at 95% of the sum" if first is None else f"back at 95% after {first} steps")
    print(f"loss: {steps[0].loss:.3f} at first, {steps[-1].loss:.3f} at the end")


def plot(steps: list[Step], before: float, after: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 6), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    top.plot([step.loss for step in steps])
    top.set_ylabel("loss, nats a byte")
    for label, is_even in ("balanced", False), ("even split", True):
        own = {i: step for i, step in enumerate(steps) if (step.phase == "even") == is_even}
        bottom.plot(list(own), [throughput([step]) for step in own.values()], ".", label=label)
    sums = [after if step.phase == "slowed" else before for step in steps]
    bottom.step(range(len(steps)), sums, "k--", where="mid", label="sum of the ranks apart")
    change = [step.phase for step in steps].index("slowed")
    bottom.axvline(change - 0.5, color="grey", linewidth=0.5, label="rank 0 slows")
    bottom.set(xlabel="step", ylabel="samples a second", ylim=(0, None))
    bottom.legend(loc="lower left")
    figure.savefig(path)
    print(f"the plot is in {path}")


if __name__ == "__main__":
    main()
