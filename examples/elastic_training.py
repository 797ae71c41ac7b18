"""Trains with DDP and the balancer, loses a rank in mid-step, goes on, and later takes a new rank.

    python examples/elastic_training.py
    python examples/elastic_training.py --devices cuda,cpu,cpu

It starts its own processes, since torchrun would end them all when one dies. Rank 0 is killed in
the middle of a backward pass. No checkpoint is written. In the end it compares each step's loss and
samples with those of one process that nothing has disturbed, and fails if they differ.

The text is the part of Python's manual that comes with Python (`pydoc_data`), which is the Python
Software Foundation's, under the PSF License.
"""

import argparse
import json
import multiprocessing
import multiprocessing.connection
import os
import secrets
import signal
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from anyccl.balance import Balancer
from anyccl.elastic import Replicas
from ddp_gpt2 import Gpt2
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

CONTEXT = 32
# The largest relative difference between two losses that counts as rounding.
TOLERANCE = 1e-4

Steps = list[dict[str, Any]]


def prepare(
    options: argparse.Namespace, device: str
) -> tuple[Tensor, Gpt2, torch.optim.Optimizer, Balancer]:
    """The data is one epoch, so each sample must be used exactly once."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    text = torch.tensor(list("\n".join(topics.values()).encode()), device=device)
    rows = text.unfold(0, CONTEXT + 1, 4)[: options.steps * options.batch]
    model = Gpt2(layers=2, heads=4, width=options.width, context=CONTEXT).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    return rows, model, optimizer, Balancer(len(rows), options.batch, optimizer=optimizer)


def run_rank(options: argparse.Namespace, folder: Path, rank: int | None) -> None:
    """Without a `rank`, the process joins the running job, on the device of the one that died."""
    size, device = len(options.devices), options.devices[rank or 0]
    if rank is not None:
        store = dist.FileStore(str(folder / "start"), -1)
        dist.init_process_group("anyccl", store=store, rank=rank, world_size=size)
    rows, model, optimizer, balancer = prepare(options, device)
    log: dict[str, Steps] = {"steps": []}
    replicas = Replicas(
        {"model": model, "optimizer": optimizer, "balancer": balancer, "log": log},
        store=dist.FileStore(str(folder / "joins"), -1),
    )

    def train() -> None:
        wrapped = DistributedDataParallel(model)
        for own in balancer if balancer.epoch == 0 else ():
            loss = wrapped(rows[own])
            balancer.backward(loss, over="samples")
            optimizer.step()
            optimizer.zero_grad()
            log["steps"].append(describe_step(loss.item(), own))
            replicas.commit()
            # Or so short a run could end before the new rank has started.
            while len(log["steps"]) == options.steps * 2 // 3 and dist.get_world_size() < size:
                (folder / "wanted").touch()
                time.sleep(0.05)
                replicas.commit()

    def die_in_time(_gradient: Tensor) -> None:
        if len(log["steps"]) == options.steps // 3:
            (folder / "killed").write_text(str(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)

    if rank == 0:
        next(model.blocks[1].parameters()).register_hook(die_in_time)
    replicas.run(train, join=rank is None)
    if dist.get_rank() == 0:
        (folder / "steps").write_text(json.dumps(log["steps"]))
    dist.destroy_process_group()


def describe_step(loss: float, own: list[int]) -> dict[str, Any]:
    """What all ranks have done in it."""
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, (loss, own))
    samples = [sample for _, part in parts for sample in part]
    return {
        "loss": sum(mean * len(part) for mean, part in parts) / len(samples),
        "samples": sorted(samples),
        "shares": [len(part) for _, part in parts],
        "time": time.time(),
    }


def run_disturbed(options: argparse.Namespace, folder: Path) -> Steps:
    """Does a cluster manager's work: it starts the ranks, and later a replacement."""
    os.environ.setdefault("ANYCCL_SECRET", secrets.token_hex(32))
    context = multiprocessing.get_context("forkserver")
    # It saves each CPU rank the slow imports.
    is_on_cpus = set(options.devices) == {"cpu"}
    context.set_forkserver_preload(["torch._dynamo" if is_on_cpus else "torch"])

    def start(rank: int | None) -> Any:
        process = context.Process(target=run_rank, args=(options, folder, rank), daemon=True)
        process.start()
        return process

    _victim, *others = (start(rank) for rank in range(len(options.devices)))
    is_replaced = False
    while running := [each.sentinel for each in others if each.is_alive()]:
        multiprocessing.connection.wait(running, 0.05)
        if any(each.exitcode for each in others):
            break
        if not is_replaced and (folder / "wanted").exists():
            others.append(start(None))
            is_replaced = True
    if any(each.exitcode for each in others):
        raise SystemExit("a rank has failed")
    return json.loads((folder / "steps").read_text())


def run_undisturbed(options: argparse.Namespace) -> Steps:
    rows, model, optimizer, balancer = prepare(options, "cpu")
    steps = []
    for batch in balancer:
        loss = model(rows[batch])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.append({"loss": loss.item(), "samples": sorted(batch)})
    return steps


def report(steps: Steps, expected: Steps, killed_at: float) -> bool:
    """Returns whether the two runs agree."""
    for number, step in enumerate(steps):
        before = len(steps[number - 1]["shares"]) if number else 0
        if (ranks := len(step["shares"])) != before:
            print(f"from step {number}: {ranks} ranks, with shares {step['shares']}")
        if ranks < before:
            print(f"  that step was done {step['time'] - killed_at:.2f} s after the kill")
    pairs = list(zip(steps, expected, strict=True))
    difference = max(abs(step["loss"] / other["loss"] - 1) for step, other in pairs)
    print(f"loss: {steps[0]['loss']:.4f} at first, {steps[-1]['loss']:.4f} at the end")
    print(f"largest relative difference from the undisturbed run: {difference:.1e}")
    samples = sorted(sample for step in steps for sample in step["samples"])
    is_exact = samples == list(range(len(samples)))
    is_exact &= all(step["samples"] == other["samples"] for step, other in pairs)
    print(f"each of {len(samples)} samples was used once" if is_exact else "the samples differ")
    return is_exact and difference < TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=lambda text: text.split(","), default="cpu,cpu,cpu")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch", type=int, default=24, help="over all ranks")
    parser.add_argument("--width", type=int, default=64)
    options = parser.parse_args()
    if len(options.devices) < 2 or options.steps < 6:
        parser.error("it needs at least two devices and six steps")
    with tempfile.TemporaryDirectory() as name:
        steps = run_disturbed(options, Path(name))
        killed_at = float(Path(name, "killed").read_text())
    if not report(steps, run_undisturbed(options), killed_at):
        raise SystemExit("the run differs from an undisturbed one")


if __name__ == "__main__":
    main()
