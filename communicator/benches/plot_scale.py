"""Draws the start-up of `cargo bench -p anyccl --bench scale` by the number of ranks.

for n in 32 64 128 256; do cargo bench -p anyccl --bench scale -- $n; done >scale.txt
python3 communicator/benches/plot_scale.py scale.txt scale.png
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

LABELS = {
    "seconds": "Start-up and an all-reduce, s",
    "MiB": "Memory of a rank, MiB",
    "descriptors": "Descriptors of a rank",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path, help="what the benchmark printed")
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    lines = [line.split() for line in options.table.read_text().splitlines()]
    headers = [line[1:] for line in lines if line[:1] == ["stage"]]
    rows = sorted([float(word) for word in line[1:]] for line in lines if line[:1] == ["start"])
    if not headers or not rows:
        parser.error(f"{options.table} has no table of the benchmark")
    columns = dict(zip(headers[0], zip(*rows, strict=True), strict=True))
    ranks = columns["ranks"]
    figure = Figure(figsize=(10, 3), layout="constrained")
    for axes, (name, label) in zip(figure.subplots(1, len(LABELS)), LABELS.items(), strict=True):
        axes.plot(ranks, columns[name], marker="o")
        axes.set(xscale="log", xlabel="Ranks", title=label)
        if name == "seconds":
            axes.set_yscale("log")
        else:
            axes.set_ylim(0, 1.1 * max(columns[name]))
        axes.set_xticks(ranks, [f"{count:g}" for count in ranks])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.savefig(options.image, dpi=90)


if __name__ == "__main__":
    main()
