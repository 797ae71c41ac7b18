"""Turns figures into tables and a plot."""

import statistics
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

Row = Mapping[str, Any]
# Below this a time says more than a bandwidth.
SMALL = 1 << 20
# The figures that are counts.
UNITS = {"threads": "", "GPU memory": " MiB"}
# The names of two trees that are compared.
BEFORE, AFTER = "before", "after"


def bus_speed(row: Row) -> float:
    """GB/s, as nccl-tests defines bus bandwidth."""
    share = (row["ranks"] - 1) / row["ranks"]
    factor = {"all-reduce": 2 * share, "broadcast": 1, "copy": 1}.get(row["collective"], share)
    return factor * row["bytes"] / row["seconds"] / 1e9


def size_name(size: int) -> str:
    unit = max((power for power in range(3) if size % 1024**power == 0), default=0)
    return f"{size // 1024**unit} {('B', 'KiB', 'MiB')[unit]}"


def cell(row: Row) -> str:
    micros = row["seconds"] * 1e6
    if row["collective"] in UNITS:
        return f"{micros:.0f}{UNITS[row['collective']]}"
    cores = f" ({row['cores']:.1f})" if row.get("cores") else ""
    if row["bytes"] >= SMALL and not row["collective"].startswith("first"):
        return f"{bus_speed(row):.3g} GB/s{cores}"
    return (f"{micros:.3g} us" if micros < 999 else f"{micros / 1e3:.4g} ms") + cores


def change(before: Row, after: Row) -> str:
    """The median change in time between runs that were next to each other, and its quartiles."""
    # A suite that failed may have left one run without its partner.
    pairs = zip(before["samples"], after["samples"], strict=False)
    changes = [new / old - 1 for old, new in pairs]
    if len(changes) < 2:
        return f"{changes[0]:+.1%}"
    low, median, high = statistics.quantiles(changes, method="inclusive")
    return f"{median:+.1%} ({low:+.0%} to {high:+.0%})"


def by_case(results: Mapping[str, Any]) -> dict[str, list[Row]]:
    cases = defaultdict(list)
    for row in results["rows"]:
        cases[row["case"]].append(row)
    return cases


def tables(results: Mapping[str, Any]) -> str:
    versions = "".join(f" {name} {version}." for name, version in results["versions"].items())
    lines = [f"{results['machine']}.{versions} Medians of {results['rounds']} rounds."]
    lines.append("In brackets are the cores that all ranks kept busy.")
    for case, rows in by_case(results).items():
        sizes = sorted({row["bytes"] for row in rows} - {0})
        grid: dict[str, dict[int, str]] = defaultdict(dict)
        notes = defaultdict(list)
        earlier = {(r["collective"], r["bytes"]): r for r in rows if r["library"] == BEFORE}
        for row in sorted(
            rows,
            key=lambda row: (
                row["collective"] != "all-reduce",
                row["collective"],
                row["type"] != "f32",
            ),
        ):
            if row["bytes"]:
                name = f"{row['collective']} {row['type']}".strip()
                label, size = f"{name} | {row['library']}", row["bytes"]
                grid[label][size] = cell(row)
                if row["library"] == AFTER and (before := earlier.get((row["collective"], size))):
                    label = f"{name} | change in time, {len(row['samples'])} pairs"
                    grid[label][size] = change(before, row)
            else:
                notes[row["collective"]].append(f"{row['library']} {cell(row)}")
        lines += [
            "",
            f"### {case}",
            "",
            f"| Call | Library | {' | '.join(map(size_name, sizes))} |",
        ]
        lines.append("|---" * (2 + len(sizes)) + "|")
        for name, cells in grid.items():
            figures = " | ".join(cells.get(size, "") for size in sizes)
            lines.append(f"| {name} | {figures} |")
        lines += [
            f"\n{name[0].upper()}{name[1:]}: {'; '.join(each)}." for name, each in notes.items()
        ]
    return "\n".join(lines) + "\n"


def plot(results: Mapping[str, Any], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("# no plot, since there is no matplotlib", file=sys.stderr)
        return
    cases = {
        case: rows
        for case, rows in by_case(results).items()
        if any(row["collective"] == "all-reduce" for row in rows)
    }
    if not cases:
        return
    columns = min(len(cases), 3)
    figure = Figure(figsize=(4.6 * columns, 4.2 * -(-len(cases) // columns)), layout="constrained")
    figure.suptitle(f"f32 all-reduce on {results['machine']}", fontsize=10)
    colors: dict[str, str] = {}
    for place, (case, rows) in enumerate(cases.items(), 1):
        axes = figure.add_subplot(-(-len(cases) // columns), columns, place)
        curves = defaultdict(list)
        for row in rows:
            if row["collective"] == "copy":
                axes.axhline(bus_speed(row), color="gray", linestyle=":", label=row["library"])
            elif (row["collective"], row["type"]) == ("all-reduce", "f32") and row["bytes"] >= 4096:
                curves[row["library"]].append((row["bytes"], bus_speed(row)))
        for library, points in curves.items():
            if not library.startswith("anyccl,"):
                color = colors.setdefault(library, f"C{len(colors)}")
                axes.plot(
                    *zip(*sorted(points), strict=True), marker="o", color=color, label=library
                )
        ticks = [1 << 12, 1 << 16, 1 << 20, 1 << 24, 1 << 28]
        axes.set(xscale="log", ylabel="Bus bandwidth, GB/s", title=case, ylim=(0, None))
        axes.set_xticks(ticks, [size_name(tick) for tick in ticks])
        axes.minorticks_off()
        axes.legend(fontsize=7, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.1))
    figure.savefig(path, dpi=80)
