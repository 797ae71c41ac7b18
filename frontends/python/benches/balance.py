"""Measures how much of their speed two unequal ranks keep when they train together.

    torchrun --nproc-per-node 2 frontends/python/benches/balance.py trainer
    torchrun --nproc-per-node 2 frontends/python/benches/balance.py fsdp2
    torchrun --nproc-per-node 2 frontends/python/benches/balance.py trainer --devices cuda,cpu

Each figure is a share of the sum of the ranks apart: both at once in a bare loop that does not
communicate, each with as many samples as it had together. Stretches together and apart take turns,
so that a machine whose speed drifts favours neither. A round is left out if other programs took more
than `--disturbance` of the cores' time. It needs transformers and accelerate.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import anyccl
import torch
import torch.distributed as dist
import transformers
from anyccl.balance import Balancer, enable
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

VOCABULARY = 256
# Steps for the shares to settle in, before anything is timed.
SETTLING = 40


class Round(NamedTuple):
    together: float
    """In samples a second, as are those of each rank `apart`."""
    apart: list[float]
    disturbance: float
    """The part of the cores' time that went to other programs."""

    @property
    def kept(self) -> float:
        return self.together / sum(self.apart)


class Brake:
    """Makes a rank slower, by keeping it busy after each block, the head and the optimizer.

    Its hooks lie inside FSDP2's, so it never stretches a wait. The balancer is not told of it.
    """

    def __init__(self, factor: float, device: torch.device) -> None:
        self.factor, self._device, self._since = factor, device, 0.0

    def fit(self, model: Any) -> torch.optim.Optimizer:
        """Slows a model, which must be sharded first if at all, and gives it an optimizer."""
        for module in [*model.transformer.h, model.lm_head]:
            module.register_forward_pre_hook(self._enter)
            module.register_forward_hook(self._leave, prepend=True)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
        optimizer.register_step_pre_hook(self._begin)
        optimizer.register_step_post_hook(self._stretch)
        return optimizer

    def _enter(self, _: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        own = arguments[0].view_as(arguments[0])
        own.register_hook(self._stretch)
        self._begin()
        return own, *arguments[1:]

    def _leave(self, _: nn.Module, _arguments: object, output: Tensor) -> Tensor:
        self._stretch()
        output.register_hook(self._begin)
        return output.view_as(output)

    def _now(self) -> float:
        if self._device.type == "cpu":
            return time.thread_time()
        torch.cuda.current_stream().synchronize()
        return time.perf_counter()

    def _begin(self, *_: object) -> None:
        if self.factor > 1:
            self._since = self._now()

    def _stretch(self, *_: object) -> None:
        if self.factor > 1:
            end = self._since + self.factor * (self._now() - self._since)
            while self._now() < end:
                pass


class Bench:
    """The data, and a spare model that trains apart between the stretches of another."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.rank = options, dist.get_rank()
        self.device = torch.device(options.devices[self.rank])
        self.slowdown = options.slowdown if self.rank == 1 else 1.0
        self.brake = Brake(self.slowdown, self.device)
        samples = options.batch * (SETTLING + options.rounds * (options.steps + 1))
        torch.manual_seed(0)
        self.rows = torch.randint(VOCABULARY, (samples, options.context))
        self._spare = self.model()
        self._optimizer = self.brake.fit(self._spare)

    def model(self) -> Any:
        options = self.options
        config = transformers.GPT2Config(
            vocab_size=VOCABULARY,
            n_positions=options.context,
            n_embd=options.width,
            n_layer=options.layers,
            n_head=4,
            bos_token_id=0,
            eos_token_id=0,
            use_cache=False,
        )
        torch.manual_seed(0)
        return transformers.GPT2LMHeadModel(config).to(self.device)

    def loss(self, model: nn.Module, rows: Tensor) -> Tensor:
        rows = rows.to(self.device)
        return model(input_ids=rows, labels=rows).loss

    def now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def begin_round(self) -> None:
        self._began = self.now(), time.process_time(), busy_seconds(self.options.cores)

    def end_round(self, share: int) -> Round:
        """To be called after the steps together. It adds as long a stretch apart."""
        start, own, busy = self._began
        seconds = max(gather(self.now() - start))
        self._alone(share, 0)
        dist.barrier()
        apart = gather(self._alone(share, seconds))
        cores = self.options.cores
        others = busy_seconds(cores) - busy - sum(gather(time.process_time() - own))
        disturbance = others / len(cores) / (self.now() - start)
        return Round(self.options.steps * self.options.batch / seconds, apart, disturbance)

    def _alone(self, share: int, seconds: float) -> float:
        start, steps = self.now(), 0
        while (elapsed := self.now() - start) < seconds or not steps:
            self.loss(self._spare, self.rows[:share]).backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
            steps += 1
        return steps * share / elapsed


def busy_seconds(cores: list[int]) -> float:
    lines = (line.split() for line in Path("/proc/stat").read_text().splitlines())
    own = [line for line in lines if line[0] in [f"cpu{core}" for core in cores]]
    # All but the idle ticks, and those that wait for a disk.
    ticks = sum(int(each) for line in own for each in line[1:4] + line[6:9])
    return ticks / os.sysconf("SC_CLK_TCK")


def gather(own: Any) -> list[Any]:
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, own)
    return everyones


def under_trainer(bench: Bench, is_balanced: bool) -> None:
    options, rounds = bench.options, []
    # Beside a GPU, a CPU rank takes seconds for half of the batch.
    settling, count = (SETTLING, options.rounds) if is_balanced else (1, 1)
    even = [options.batch // 2] * 2

    def shares() -> list[int]:
        return loop.balancer.shares if loop and loop.balancer else even

    class Turns(transformers.TrainerCallback):
        def on_step_end(self, _arguments: Any, state: Any, _control: Any, **_: Any) -> None:
            # A round's first step warms the caches again.
            done, place = divmod(state.global_step - settling, options.steps + 1)
            if place == 1:
                bench.begin_round()
            elif place == 0 and done > 0:
                rounds.append(bench.end_round(shares()[bench.rank]))

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=bench.device.type == "cpu",
            per_device_train_batch_size=even[0],
            max_steps=settling + count * (options.steps + 1),
            ddp_find_unused_parameters=False,
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        model = bench.model()
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=[{"input_ids": row, "labels": row} for row in bench.rows],
            optimizers=(bench.brake.fit(model), None),
            callbacks=[Turns()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        loop = enable(trainer, limit=options.limit or options.batch) if is_balanced else None
        trainer.train()
    report("balanced" if is_balanced else "even split", rounds, shares(), options.disturbance)


def under_fsdp2(bench: Bench) -> None:
    options, model = bench.options, bench.model()
    mesh = dist.init_device_mesh(bench.device.type, (2,))
    for module in [*model.transformer.h, model]:
        fully_shard(module, mesh=mesh)
    optimizer, even = bench.brake.fit(model), [options.batch // 2] * 2
    balancer = Balancer(
        len(bench.rows), options.batch, limit=options.limit, accumulate=True, model=model
    )

    def balanced() -> Iterator[list[int]]:
        for step in balancer:
            for own in step:
                balancer.backward(bench.loss(model, bench.rows[own]), over="samples")
            optimizer.step()
            optimizer.zero_grad()
            yield balancer.shares

    def plain() -> list[int]:
        bench.loss(model, bench.rows[: even[0]]).backward()
        optimizer.step()
        optimizer.zero_grad()
        return even

    take_step = balanced().__next__
    for _ in range(SETTLING):
        take_step()
    cases: dict[str, tuple[Callable[[], list[int]], float]] = {
        "even split": (plain, bench.slowdown),
        "balanced": (take_step, bench.slowdown),
    }
    if options.devices[0] == options.devices[1]:
        cases["equal ranks"] = plain, 1.0
    rounds: dict[str, list[Round]] = {name: [] for name in cases}
    for _ in range(options.rounds):
        for name, (step, bench.brake.factor) in cases.items():
            step()
            bench.begin_round()
            shares = [step() for _ in range(options.steps)][-1]
            rounds[name].append(bench.end_round(shares[bench.rank]))
    kept = {
        name: report(
            name, each, balancer.shares if name == "balanced" else even, options.disturbance
        )
        for name, each in rounds.items()
    }
    if kept["balanced"] and kept.get("equal ranks"):
        print(f"balanced: {kept['balanced'] / kept['equal ranks']:.1%} of what equal ranks keep")


def report(name: str, rounds: list[Round], shares: list[int], disturbance: float) -> float:
    """Rank 0 prints the medians, and gives the share of the sum. Otherwise it gives 0."""
    if dist.get_rank() != 0:
        return 0
    quiet = [each for each in rounds if each.disturbance <= disturbance]
    if not quiet:
        least = min(each.disturbance for each in rounds)
        print(f"{name}: other programs took at least {least:.0%} of the cores in every round")
        return 0
    kept = [each.kept for each in quiet]
    first, second = (statistics.median(each.apart[rank] for each in quiet) for rank in (0, 1))
    print(
        f"{name}: {statistics.median(kept):.1%} ({min(kept):.1%} to {max(kept):.1%}) of the sum, "
        f"with shares {shares}; apart {first:.1f} + {second:.1f} samples/s, or "
        f"{first / second:.2f} to 1; {len(quiet)} of {len(rounds)} rounds",
        flush=True,
    )
    return statistics.median(kept)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("loop", choices=["trainer", "fsdp2"])
    parser.add_argument(
        "--devices",
        type=lambda text: text.split(","),
        default=["cpu", "cpu"],
        help="of the two ranks, as cuda,cpu. With cuda,cuda they share a GPU if there is only one",
    )
    parser.add_argument("--slowdown", type=float, help="of rank 1: 2, or 1 if the devices differ")
    parser.add_argument("--batch", type=int, default=96, help="over both ranks")
    parser.add_argument("--limit", type=int, help="the most samples in a micro-batch")
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--width", type=int, default=96)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=8, help="in a round")
    parser.add_argument("--disturbance", type=float, default=0.05)
    parser.add_argument("--backend", choices=["anyccl", "gloo", "nccl"], default="anyccl")
    options = parser.parse_args()
    if len(options.devices) != 2 or not set(options.devices) <= {"cpu", "cuda"}:
        parser.error("--devices takes two of cpu and cuda")
    if options.batch % 2:
        parser.error("the batch must be even")
    if options.slowdown is None:
        options.slowdown = 2.0 if options.devices[0] == options.devices[1] else 1.0
    return options


def main() -> None:
    options, launch = parse_options(), anyccl.Launch.detect().export()
    if launch.size != 2:
        raise SystemExit("start two ranks")
    cores = sorted(os.sched_getaffinity(0))
    options.cores = cores if "cuda" in options.devices else cores[:2]
    if options.devices[launch.rank] == "cuda":
        if not torch.cuda.is_available():
            raise SystemExit("PyTorch sees no GPU")
        index = launch.local_rank % torch.cuda.device_count()
        torch.cuda.set_device(index)
        # accelerate takes this for the number of the GPU.
        os.environ["LOCAL_RANK"] = str(index)
    elif "cuda" in options.devices:
        torch.set_num_threads(max(1, len(cores) - 2))
    else:
        os.sched_setaffinity(0, {cores[launch.local_rank % len(cores)]})
        torch.set_num_threads(1)
    # The brake's, which nothing writes to.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    transformers.logging.set_verbosity_error()
    dist.init_process_group(options.backend)
    bench = Bench(options)
    if options.loop == "trainer":
        under_trainer(bench, is_balanced=False)
        under_trainer(bench, is_balanced=True)
    else:
        under_fsdp2(bench)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
