"""Measures what compression gains on shaped links, beside ANYCCL_COMPRESS=0 and Gloo or NCCL.

Hosts are network namespaces with one rank each. The tensors are those of `gpt2_tensors.py`. Run it
with a Python that has PyTorch.
"""

import argparse
import json
import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import layouts
from lab import Lab, finish

HERE = Path(__file__).parent
PATIENCE = 300
# The shaper must take the kernel's offloaded packets whole. If it cuts them up, no library fills it.
BURST = 192 << 10
# The part of a wire that is TCP's payload.
PAYLOAD = 1448 / 1514
OFF = "ANYCCL_COMPRESS=0"


@dataclass(frozen=True)
class Call:
    collective: str
    kind: str
    data: str


CALLS = {
    "all-gather": Call("all-gather", "bf16", "weights.bf16"),
    "broadcast": Call("broadcast", "u8", "weights.bf16"),
    "bf16": Call("all-reduce", "bf16", "gradients.bf16"),
    "autocast": Call("all-reduce", "f32", "autocast.f32"),
    "f32": Call("all-reduce", "f32", "gradients.f32"),
    "noise": Call("all-reduce", "f32", "noise"),
}
# For each library, the figures of each round.
Rounds = dict[str, list[dict[str, Any]]]


def shape(lab: Lab, ranks: int, gigabits: float) -> None:
    hosts = layouts.on_a_switch(lab, [None] * ranks)
    for host in hosts if gigabits else ():
        host.limit("eth0", gigabits * 125, BURST)
        lab.nodes["switch"].limit(host.name, gigabits * 125, BURST)


def measure(options: argparse.Namespace, lab: Lab, call: Call) -> Rounds:
    size = options.kibibytes << 10
    data = call.data if call.data == "noise" else options.tensors.resolve() / call.data
    command = [options.prefix.resolve() / "bin/anyccl", "bench", call.collective, "-d", call.kind]
    command += ["--data", data, "--sizes", size, "--out-of-place", "--json", "--rounds", 3]
    command += ["--devices", "cuda" if options.gpu else "cpu", "--measure-network"]
    rounds: Rounds = defaultdict(list)
    given = dict(each.split("=", 1) for each in options.set)
    libraries = [("anyccl", given), (OFF, given | {"ANYCCL_COMPRESS": "0"})]
    for _ in range(options.rounds):
        for name, variables in libraries:
            beside = ["--beside", "nccl"] if options.gpu and name == OFF else []
            output = finish(lab.start([*command, *beside], variables), PATIENCE)[0][0]
            [row] = json.loads(output)["results"]
            rounds[name].append(row)
            if beside:
                rounds["NCCL"].append(row["beside"])
        libraries.reverse()
    if not options.gpu and not options.alone:
        program = [sys.executable, HERE / "gloo.py", call.collective, call.kind, size]
        output = finish(lab.start(program, {"GLOO_SOCKET_IFNAME": "eth0"}), PATIENCE)[0][0]
        rounds["Gloo"].append(json.loads(output))
    return rounds


def median(rows: list[dict[str, Any]], field: str) -> float:
    return float(statistics.median(row[field] for row in rows))


def describe(rounds: Rounds, gigabits: float) -> tuple[str, float]:
    """A line of figures, and the gain."""
    ours = rounds["anyccl"]
    gain = median(rounds[OFF], "time_us") / median(ours, "time_us")
    # What a microsecond's time is worth, in bus bandwidth.
    moved = ours[0]["busbw"] * ours[0]["time_us"]
    parts = [f"{gain:.2f}x, saved {median(ours, 'bytes_saved') / ours[0]['bytes_sent']:.1%}"]
    for name, rows in rounds.items():
        bus = 8 * moved / median(rows, "time_us")
        rate = f"{bus / gigabits / PAYLOAD:.2f} of the wire" if gigabits else f"{bus:.2f} Gbit/s"
        parts.append(f"{name} {rate} ({median(rows, 'cores'):.1f} cores)")
    return "; ".join(parts), gain


def plot(gains: dict[str, dict[float, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, points in gains.items():
        rates = sorted(filter(None, points))
        label = f"{CALLS[name].collective} of {CALLS[name].data}"
        axes.plot(rates, [points[rate] for rate in rates], marker="o", label=label)
        axes.set_xscale("log")
        axes.set_xticks(rates, [f"{rate:g}" for rate in rates])
    axes.minorticks_off()
    axes.set(xlabel="Link rate, Gbit/s", ylabel=f"Times as fast as with {OFF}")
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prefix", type=Path, help="an installed release build")
    add("tensors", type=Path, help="the folder that gpt2_tensors.py filled")
    add("--calls", nargs="+", choices=CALLS, default=list(CALLS))
    add("--gigabits", nargs="+", type=float, default=[1, 10], help="0 leaves a link unshaped")
    add("--ranks", type=int, default=2)
    add("--cores", type=int, default=0, help="give each host so many; by default all share all")
    add("--kibibytes", type=int, default=32 << 10, help="the size of a call")
    add("--rounds", type=int, default=3)
    add("--set", nargs="+", default=[], metavar="NAME=VALUE", help="settings of both anyccl runs")
    add("--gpu", action="store_true", help="use GPU ranks, beside NCCL")
    add("--alone", action="store_true", help="leave Gloo out")
    add("--plot", type=Path, help="an image of the gain by link rate")
    options = parser.parse_args()
    gains: dict[str, dict[float, float]] = defaultdict(dict)
    for gigabits in options.gigabits:
        print(f"{options.ranks} ranks at {gigabits or 'unlimited'} Gbit/s", flush=True)
        with Lab() as lab:
            lab.cores = options.cores
            shape(lab, options.ranks, gigabits)
            for name in options.calls:
                line, gains[name][gigabits] = describe(measure(options, lab, CALLS[name]), gigabits)
                print(f"  {name:10} {line}", flush=True)
    if options.plot:
        plot(gains, options.plot)


if __name__ == "__main__":
    main()
