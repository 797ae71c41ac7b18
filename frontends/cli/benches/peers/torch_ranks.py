"""All-reduce through several of PyTorch's backends in the same processes, in alternating rounds.

Rank 0 prints a line of JSON for each figure.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from math import inf
from pathlib import Path

import anyccl  # noqa: F401 (it registers the backend)
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
NAMES = {"anyccl": "anyccl", "nccl": "NCCL", "gloo": "Gloo"}
ROUND_SECONDS = 0.05
BATCH = (4, 257)


def tell(
    library: str, collective: str, kind: str, size: int, seconds: float, **more: float
) -> None:
    if dist.get_rank() == 0:
        figure = {"library": library, "collective": collective, "type": kind, "bytes": size}
        print(json.dumps(figure | {"time_us": seconds * 1e6} | more), flush=True)


def slowest(value: float) -> float:
    tensor = torch.tensor([value], dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


def timed(call: Callable[[], object], calls: int, device: torch.device) -> tuple[float, float]:
    """The seconds of one call on the slowest rank, and the cores that all ranks keep busy."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    slowest(0)
    busy_before, start = time.process_time(), time.perf_counter()
    for _ in range(calls):
        call()
    wait()
    seconds = time.perf_counter() - start
    busy = torch.tensor([time.process_time() - busy_before], dtype=torch.float64)
    seconds = slowest(seconds)
    dist.all_reduce(busy)
    return seconds / calls, busy.item() / seconds


def all_reduce(
    groups: dict[str, dist.ProcessGroup], data: torch.Tensor, kind: str, rounds: int
) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    # The same on every rank, and small enough for sums to be exact.
    torch.manual_seed(0)
    pattern = torch.randint(-16, 16, data.shape, dtype=torch.int8).to(data.device, data.dtype)
    calls, wrong = {}, {}
    for name, group in groups.items():
        data.copy_(pattern + rank)
        dist.all_reduce(data, group=group)
        wrong[name] = int(slowest((data != size * pattern + sum(range(size))).sum().item()))
        seconds, _ = timed(partial(dist.all_reduce, data, group=group), 1, data.device)
        calls[name] = max(1, min(100, int(ROUND_SECONDS / seconds)))
    for _ in range(rounds):
        for name, group in groups.items():
            # Sums in place grow, and stay finite for as many calls as a round has.
            data.normal_(std=1e-30)
            call = partial(dist.all_reduce, data, group=group)
            seconds, cores = timed(call, calls[name], data.device)
            tell(name, "all-reduce", kind, data.nbytes, seconds, wrong=wrong[name], cores=cores)


class Texts(IterableDataset):
    """Batches that each take so much processor time."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def __iter__(self) -> Iterator[torch.Tensor]:
        while True:
            end = time.thread_time() + self.seconds
            while time.thread_time() < end:
                torch.rand(1 << 16)
            yield torch.randint(256, BATCH)


def gpt2(groups: dict[str, dist.ProcessGroup], device: torch.device, rounds: int) -> None:
    sys.path.append(str(Path(__file__).resolve().parents[4] / "examples"))
    from ddp_gpt2 import Gpt2

    same = repeat(torch.randint(256, BATCH, device=device))
    steps = {}
    for name, group in groups.items():
        model = DistributedDataParallel(Gpt2(12, 12, 768, 256).to(device), process_group=group)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

        def step(
            batches: Iterator[torch.Tensor],
            model: torch.nn.Module = model,
            optimizer: torch.optim.Optimizer = optimizer,
        ) -> None:
            optimizer.zero_grad()
            model(next(batches).to(device)).backward()
            optimizer.step()

        steps[name] = step
        timed(partial(step, same), 3, device)

    def measure(what: str, batches: Iterator[torch.Tensor], untimed: int, calls: int) -> float:
        shortest = inf
        for _ in range(rounds):
            for name, call in steps.items():
                for _ in range(untimed):
                    call(batches)
                seconds, cores = timed(partial(call, batches), calls, device)
                tell(name, what, "", 0, seconds, cores=cores)
                shortest = min(seconds, shortest)
        return shortest

    shortest = measure("GPT-2 step", same, 0, 2)
    # To keep up with the fastest library, the ranks' loaders need half of the cores.
    workers = max(1, len(os.sched_getaffinity(0)) // 2 // dist.get_world_size())
    loader = DataLoader(Texts(shortest * workers), None, num_workers=workers, prefetch_factor=1)
    # The untimed steps use up what was loaded during another library's.
    measure("GPT-2 step with a data loader", iter(loader), workers, 2 * workers)


def pcie(size: int) -> None:
    """Copies to and from the GPU at once."""
    hosts = [torch.ones(size, dtype=torch.uint8).pin_memory() for _ in range(2)]
    gpus, streams = [host.cuda() for host in hosts], [torch.cuda.Stream() for _ in range(2)]
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for stream, (to, source) in zip(
            streams, [(gpus[0], hosts[0]), (hosts[1], gpus[1])], strict=True
        ):
            with torch.cuda.stream(stream):
                to.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        tell("bare PCIe, each way", "copy", "", size, time.perf_counter() - start)


def be_rank(rank: int, options: argparse.Namespace) -> None:
    devices = options.devices.split(",")
    # NCCL lets processes share a GPU only if each poses as a host.
    os.environ.update(NCCL_HOSTID=f"host{rank}", ANYCCL_HOSTID="here", ANYCCL_DEVICE=devices[rank])
    device = torch.device(devices[rank])
    if device.type == "cuda":
        torch.cuda.set_device(0)
    # As torchrun does.
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rank=rank, world_size=len(devices))
    groups, first = {}, torch.ones(1 << 22, device=device)
    for backend in options.backends.split(","):
        before = len(os.listdir("/proc/self/task"))
        groups[NAMES[backend]] = group = dist.new_group(backend=backend)
        timed(partial(dist.all_reduce, first, group=group), 1, device)
        added = slowest(len(os.listdir("/proc/self/task")) - before)
        tell(NAMES[backend], "threads", "", 0, added / 1e6)
    for kind in options.types.split(","):
        for size in map(int, options.sizes.split(",")):
            data = torch.empty(size // TYPES[kind].itemsize, dtype=TYPES[kind], device=device)
            all_reduce(groups, data, kind, options.rounds)
    if options.gpt2:
        gpt2(groups, device, options.rounds)
    if options.pcie and rank == 0:
        pcie(size)
    if rank == 0:
        print(json.dumps({"versions": {"PyTorch": torch.__version__}}), flush=True)
    slowest(0)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "devices", "backends", "--types", "--sizes":
        parser.add_argument(name)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--gpt2", action="store_true")
    parser.add_argument("--pcie", action="store_true")
    chosen = parser.parse_args()
    count = len(chosen.devices.split(","))
    torch.multiprocessing.start_processes(be_rank, (chosen,), count, start_method="fork")
