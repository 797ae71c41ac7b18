"""Measures anyccl beside its peers and the bare hardware, and writes a table and plots.

    python3 frontends/cli/benches/peers PREFIX [SUITE...] [--before OLD_PREFIX] [--out FOLDER]

PREFIX is what `make install-python` filled. Every library runs with its defaults unless its name
says otherwise, in alternating rounds, and every result is checked. A suite whose peer or hardware
is missing is skipped, and says why. With --before, the peer is another tree of anyccl.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import report
import suites
import trees
from programs import Bench, Missing

SUITES = suites.SUITES | trees.SUITES


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prefix", type=Path)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; default: all")
    parser.add_argument("--before", type=Path, help="a tree to compare with, in the trees-* suites")
    parser.add_argument(
        "--mpi",
        type=Path,
        action="append",
        default=[],
        help="the prefix of an Open MPI, MPICH or Intel MPI; repeat it for several; default: PATH's",
    )
    parser.add_argument("--out", type=Path, default=Path("peers"), help="default: peers")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--largest", type=int, default=256 << 20, help="bytes; default: 256 MiB")
    parser.add_argument("--report-only", action="store_true", help="from OUT/results.json")
    options = parser.parse_intermixed_args()
    for tree in filter(None, [options.prefix, options.before]):
        if not options.report_only and not (tree / "bin/anyccl").exists():
            parser.error(f"{tree} has no bin/anyccl; give a folder that `make install` filled")
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    options.suites = options.suites or list(trees.SUITES if options.before else suites.SUITES)
    return options


def main() -> int:
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    path, failures = options.out / "results.json", 0
    if not options.report_only:
        bench = Bench(options)
        for name in options.suites:
            start = time.monotonic()
            try:
                SUITES[name](bench)
                outcome = f"took {time.monotonic() - start:.0f} s"
            except Missing as reason:
                outcome = f"skipped: {reason}"
            except RuntimeError as error:
                outcome, failures = f"FAILED: {error}", failures + 1
            print(f"# {name}: {outcome}", flush=True)
            path.write_text(json.dumps(bench.results()))
    results = json.loads(path.read_text())
    text = report.tables(results)
    (options.out / "results.md").write_text(text)
    print(text)
    report.plot(results, options.out / "results.png")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
