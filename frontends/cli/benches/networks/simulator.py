"""The simulator of `anyccl plan` against real runs on sixteen hosts."""

import json
import subprocess
from pathlib import Path

import layouts
from lab import MEGABYTE, PATH, Lab, finish

HOSTS = 16
# In MB/s, so slow that two cores keep all ports busy.
RATE = 2
SIZES = "64K,1M"
COLLECTIVES = ["all-reduce", "all-gather", "reduce-scatter", "broadcast"]


def measure_simulator(program: Path, lab: Lab) -> None:
    print(f"The simulator against real runs on {HOSTS} hosts (target: within 20%)")
    layouts.on_a_switch(lab, [RATE] * HOSTS)
    # The plans must be those of the report's speeds, and not of measured ones.
    settings = {
        "ANYCCL_LINK_SPEEDS": f"tcp={RATE * MEGABYTE}",
        "ANYCCL_MEASURE": "0",
        "ANYCCL_COMPRESS": "0",
    }
    for collective in COLLECTIVES:
        call = [collective, "--sizes", SIZES, "--json"]
        bench = [program, "bench", *call, "--out-of-place", "--warmup", 1, "--iters", 2]
        report = finish(lab.start([*bench, "--rounds", 1], settings), 120)[0][0]
        plan = [str(program), "plan", "-", *call]
        planned = subprocess.check_output(plan, input=report, env={"PATH": PATH}, text=True)
        rows = (json.loads(text)["results"] for text in (report, planned))
        for real, simulated in zip(*rows, strict=True):
            times = real["time_us"] / 1000, simulated["simulated_us"] / 1000
            print(
                f"  {collective:14} {real['bytes']:8} B {real['algorithm']:16}"
                f" {times[0]:8.1f} ms, simulated {times[1]:8.1f} ms {times[1] / times[0] - 1:+.0%}",
                flush=True,
            )
