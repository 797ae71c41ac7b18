"""Turns figures into tables and a plot."""

import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

Row = Mapping[str, Any]
# Below this a time says more than a bandwidth.
SMALL = 1 << 20


def bus_speed(row: Row) -> float:
    """GB/s, as nccl-tests defines bus bandwidth."""
    share = (row["ranks"] - 1) / row["ranks"]
    factor = {"all-reduce": 2 * share, "broadcast": 1, "copy": 1}.get(row["collective"], share)
    return factor * row["bytes"] / row["seconds"] / 1e9


def size_name(size: int) -> str:
    unit = max((power for power in range(3) if size % 1024**power == 0), default=0)
    return f"{size // 1024**unit} {('B', 'KiB', 'MiB')[unit]}"


def cell(row: Row) -> str:
    if row["collective"] == "threads":
        return f"{row['seconds'] * 1e6:.0f}"
    if row["bytes"] >= SMALL:
        return f"{bus_speed(row):.3g} GB/s"
    micros = row["seconds"] * 1e6
    return f"{micros:.3g} us" if micros < 999 else f"{micros / 1e3:.4g} ms"


def by_case(results: Mapping[str, Any]) -> dict[str, list[Row]]:
    cases = defaultdict(list)
    for row in results["rows"]:
        cases[row["case"]].append(row)
    return cases


def tables(results: Mapping[str, Any]) -> str:
    versions = "".join(f" {name} {version}." for name, version in results["versions"].items())
    lines = [f"{results['machine']}.{versions} Medians of {results['rounds']} rounds."]
    for case, rows in by_case(results).items():
        sizes = sorted({row["bytes"] for row in rows} - {0})
        grid: dict[str, dict[int, str]] = defaultdict(dict)
        notes = defaultdict(list)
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
                grid[f"{name} | {row['library']}"][row["bytes"]] = cell(row)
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
            lines.append(f"| {name} | {' | '.join(cells.get(size, '') for size in sizes)} |")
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
    cases = by_case(results)
    if not cases:
        return
    columns = min(len(cases), 3)
    figure = Figure(figsize=(4.6 * columns, 3.4 * -(-len(cases) // columns)), layout="constrained")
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
        axes.legend(fontsize=7)
    figure.savefig(path, dpi=80)
