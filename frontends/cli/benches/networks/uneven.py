"""The cost model's choice on a network with one slow host, and the memory that ranks need."""

import json
import subprocess
from pathlib import Path
from typing import Any

import layouts
from lab import PATH, Lab, Node, finish

KIB, MIB = 1 << 10, 1 << 20
ALGORITHMS = [
    "two-shot",
    "one-shot",
    "ring",
    "halving-doubling",
    "tree",
    "hierarchical",
    "butterfly",
]


def measure_choice(program: Path, lab: Lab) -> None:
    print("The automatic choice against the best forced one (target: within 15%)")
    layouts.one_slow_host(lab)

    def sweep(algorithm: str) -> list[dict[str, Any]]:
        sizes = ["-b", "1K", "-e", "1M", "-f", 4, "--rounds", 5, "--measure-network"]
        command = [program, "bench", "all-reduce", "--out-of-place", "--json", *sizes]
        output = finish(lab.start(command, {"NCCL_ALGO": algorithm}), 120)[0][0]
        return list(json.loads(output)["results"])

    for chosen, *forced in zip(*map(sweep, ["", *ALGORITHMS]), strict=True):
        best = min(forced, key=lambda row: row["time_us"])
        times = [f"{row['time_us'] / 1000:7.2f} ms {row['algorithm']:16}" for row in (chosen, best)]
        excess = chosen["time_us"] / best["time_us"] - 1
        print(
            f"  {chosen['bytes'] // KIB:5} KiB {' against '.join(times)} {excess:+.0%}", flush=True
        )


def measure_memory(program: Path, host: Node) -> None:
    print("The most extra memory of any of 8 local ranks (target: under 128 MiB)")
    for transport in ("shm", "tcp"):
        for size in (MIB, 16 * MIB, 256 * MIB):
            flags = f"-n 8 --transports {transport} --out-of-place --warmup 0 --iters 1 --json"
            command = host.enter(
                program, "bench", "all-reduce", *flags.split(), "-b", size, "-e", size
            )
            memory = json.loads(subprocess.check_output(command, env={"PATH": PATH}))["memory"]
            links, resident = (
                max(rank[key] for rank in memory) / MIB for key in ("link_bytes", "resident_bytes")
            )
            print(
                f"  {transport} {size // MIB:3} MiB: {links:.1f} MiB of links, {resident:.1f} MiB more resident"
            )
