"""Measures all-reduce on irregular networks, with no settings, beside Gloo and Open MPI.

Hosts are network namespaces, and `tc tbf` sets the rates. Run it with a Python that has PyTorch.
"""

import argparse
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import layouts
import simulator
import uneven
from lab import MEGABYTE, Lab
from peers import Figure, Runner

NETWORKS: dict[str, Callable[[Lab], None]] = {
    "cabled-ring": layouts.cabled_ring,
    "slow-host": layouts.one_slow_host,
    "two-cables": layouts.two_cables,
    "two-sites": layouts.two_sites,
    "nat": layouts.behind_nat,
    "forwarded-port": layouts.one_forwarded_port,
    "far-apart": layouts.far_apart,
}
PARTS = [*NETWORKS, "choice", "memory", "simulator"]


def compare(arguments: argparse.Namespace, name: str, lab: Lab) -> None:
    program, ranks = arguments.prefix / "bin/anyccl", len(lab.hosts)
    run = Runner(lab, arguments.mebibytes << 20, arguments.patience)
    # The interfaces that every host has.
    common = sorted(set.intersection(*(set(host.addresses) for host in lab.hosts)))
    rows: dict[str, Callable[[], list[Figure]]] = {
        "anyccl": partial(run.anyccl, program),
        "anyccl, ANYCCL_MEASURE=0": partial(run.anyccl, program, ANYCCL_MEASURE="0"),
    }
    if name == "slow-host":
        rows["anyccl, flat ring"] = partial(run.anyccl, program, NCCL_ALGO="ring")
    if arguments.gpu:
        on_gpu = partial(run.anyccl, program, "--devices", "cuda", "--rounds", "1")
        rows = {"anyccl": on_gpu}
        # NCCL needs an interface that joins every pair, and anyccl obeys the same variable.
        if not lab.rendezvous:
            rows[f"anyccl on {common[-1]}|NCCL on {common[-1]}"] = partial(
                on_gpu, "--beside", "nccl", NCCL_SOCKET_IFNAME=common[-1]
            )
    else:
        for interfaces in dict.fromkeys([common[-1], ",".join(common)]):
            rows[f"Gloo on {interfaces}"] = partial(run.gloo, interfaces)
        rows["Open MPI"] = partial(run.open_mpi, arguments.mpi, {})
        if any(len(host.addresses) > 1 for host in lab.hosts):
            only = {"btl_tcp_if_include": common[-1]}
            rows[f"Open MPI on {common[-1]}"] = partial(run.open_mpi, arguments.mpi, only)
    for libraries, measure in rows.items():
        try:
            for library, figure in zip(libraries.split("|"), measure(), strict=True):
                bus = run.size / figure.seconds * 2 * (ranks - 1) / ranks / MEGABYTE
                figures = f"{bus:6.2f} MB/s {figure.cores:5.2f} cores"
                print(f"  {library:26} {figures}  {figure.note}", flush=True)
        except ChildProcessError as error:
            print(f"  {libraries:26} fails, or takes over {run.patience:g} s", flush=True)
            print(error, file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="an installed release build")
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}")
    parser.add_argument("--mpi", type=Path, default=Path(sys.prefix), help="Open MPI's prefix")
    parser.add_argument("--gpu", action="store_true", help="use GPU ranks, beside NCCL alone")
    parser.add_argument("--mebibytes", type=int, default=16, help="the size of a call")
    parser.add_argument("--patience", type=float, default=90, help="seconds for each library")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    arguments.prefix = arguments.prefix.resolve()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    program = arguments.prefix / "bin/anyccl"
    for part in arguments.parts or PARTS:
        with Lab() as lab:
            if part == "choice":
                uneven.measure_choice(program, lab)
            elif part == "memory":
                uneven.measure_memory(program, lab.node("host"))
            elif part == "simulator":
                simulator.measure_simulator(program, lab)
            else:
                print(f"{part}: bus bandwidth at {arguments.mebibytes} MiB", flush=True)
                NETWORKS[part](lab)
                compare(arguments, part, lab)


main()
