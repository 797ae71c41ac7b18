"""Suites that compare two installed trees of anyccl, which take turns."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from programs import Bench, Missing, Variables
from report import AFTER, BEFORE
from suites import KIB, MIB

SIZES = [8, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB]
# No round starts once a suite has run for this many seconds.
LONGEST_SUITE = 60
GPU = "--threads --devices cuda"
ENCRYPTED = {"ANYCCL_ENCRYPT": "1"}


@dataclass(frozen=True)
class Case:
    name: str
    ranks: int
    arguments: str
    variables: Variables = field(default_factory=dict)

    @property
    def is_on_gpu(self) -> bool:
        return GPU in self.arguments


def compare(bench: Bench, cases: list[Case]) -> None:
    if not bench.before:
        raise Missing("it needs --before")
    bench.need(cores=2, gpu=all(case.is_on_gpu for case in cases))
    possible = [c for c in cases if c.ranks <= bench.cores and (bench.gpu or not c.is_on_gpu)]
    for case in cases:
        if case not in possible:
            print(f"# skipped {case.name}, for want of cores or a GPU")
    trees, start = [(BEFORE, bench.before), (AFTER, bench.prefix)], time.monotonic()
    for _ in range(bench.rounds):
        for case in possible:
            arguments = f"{case.arguments} --rounds 3 --sizes {bench.sizes(SIZES)}"
            for name, tree in trees:
                for result in bench.figures(tree, case.ranks, arguments, case.variables)["results"]:
                    bench.add(case.name, case.ranks, name, result)
        # Whichever goes first may be at a disadvantage.
        trees.reverse()
        if time.monotonic() - start > LONGEST_SUITE:
            return


def cpu(ranks: int, transport: str, collective: str = "all-reduce") -> Case:
    medium = "shared memory" if transport == "shm" else "loopback TCP"
    arguments = f"{collective} --devices cpu --transports {transport}"
    return Case(f"Two trees: {ranks} CPU ranks, {medium}", ranks, arguments)


def gpu(medium: str, flags: str = "", **variables: str) -> Case:
    return Case(f"Two trees: 2 GPU threads, {medium}", 2, f"all-reduce {GPU} {flags}", variables)


SUITES: dict[str, Callable[[Bench], None]] = {
    "trees-cpu": partial(
        compare, cases=[cpu(2, "shm"), cpu(2, "shm", "all-to-all"), cpu(8, "shm")]
    ),
    "trees-gpu": partial(
        compare, cases=[gpu("device memory"), gpu("host memory", ANYCCL_P2P_DISABLE="1")]
    ),
    "trees-tcp": partial(compare, cases=[cpu(2, "tcp"), gpu("loopback TCP", "--transports tcp")]),
    "trees-encrypted": partial(
        compare,
        cases=[
            Case("Two trees: 2 CPU ranks, encrypted TCP", 2, cpu(2, "tcp").arguments, ENCRYPTED),
            gpu("encrypted TCP", "--transports tcp", **ENCRYPTED),
        ],
    ),
}
