"""Checks an installed anyccl under unmodified programs that use NCCL, on NVIDIA GPUs.

Rank r takes GPU r modulo the number of GPUs, so one GPU is enough.
"""

import argparse
import os
import re
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jobs import SUITES
from launch import Job, Outcome, Site


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prefix", type=Path, help="where `make install` put anyccl")
    add("suites", nargs="*", help=f"any of {', '.join(SUITES)}; default: all")
    add("--nccl-tests", type=Path, metavar="DIR", help="its programs, built with MPI=1")
    add("--wrappers", type=Path, metavar="DIR", help="what `wrappers.py DIR` fetched")
    add("--jobs", default="", metavar="REGEX", help="only jobs with a matching name")
    add("--checks", default="", metavar="REGEX", help="only matching checks of a job")
    add("--logs", type=Path, metavar="DIR", help="default: a new temporary folder")
    add("--parallel", type=int, default=os.cpu_count(), help="the most ranks at once")
    add("--patience", type=float, default=60, help="seconds for one check")
    add("--deadline", type=float, default=540, help="seconds for everything")
    add("--rehearse", action="store_true", help="try the checks on Gloo or CPU ranks")
    options = parser.parse_intermixed_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {', '.join(unknown)}")
    if "nccl-tests" in options.suites and not options.nccl_tests:
        parser.error("nccl-tests needs --nccl-tests DIR")
    if not (options.prefix / "bin/anyccl").is_file():
        parser.error(f"{options.prefix} has no bin/anyccl")
    return options


def run_all(jobs: list[Job], options: argparse.Namespace, logs: Path) -> list[Outcome]:
    """Runs the jobs side by side, in order, as far as `--parallel` lets them."""
    end = time.monotonic() + options.deadline
    room, printing = threading.Semaphore(options.parallel), threading.Lock()

    def run(job: Job, taken: int) -> list[Outcome]:
        try:
            outcomes = job.run(Site(options, logs / job.name, end))
        except Exception:  # noqa: BLE001 (one job must not end the others)
            outcomes = [Outcome("FAIL", "", 0, detail=traceback.format_exc())]
        room.release(taken)
        with printing:
            for outcome in outcomes:
                outcome.name = f"{job.name} {outcome.name}".strip()
                print(outcome, flush=True)
        return outcomes

    with ThreadPoolExecutor(len(jobs)) as pool:
        running = []
        for job in jobs:
            taken = min(job.ranks, options.parallel)
            for _ in range(taken):
                room.acquire()
            running.append(pool.submit(run, job, taken))
        return [outcome for job in running for outcome in job.result()]


def main() -> int:
    options, start = parse_options(), time.monotonic()
    if options.logs:
        options.logs.mkdir(parents=True, exist_ok=True)
    logs = Path(tempfile.mkdtemp(prefix="anyccl-", dir=options.logs)).resolve()
    jobs = [job for suite in options.suites or SUITES for job in SUITES[suite](options)]
    jobs = [job for job in jobs if re.search(options.jobs, job.name)]
    if not jobs:
        sys.exit(f"no job matches {options.jobs}")
    outcomes = run_all(jobs, options, logs)

    failures = [outcome for outcome in outcomes if outcome.verdict == "FAIL"]
    for failure in failures[:4]:
        print(f"\n{failure}\n{failure.detail[-2000:]}")
    passed = sum(outcome.verdict == "PASS" for outcome in outcomes)
    print(
        f"\n{passed} passed, {len(failures)} failed, "
        f"{len(outcomes) - passed - len(failures)} skipped, "
        f"in {time.monotonic() - start:.0f} s; the logs are in {logs}"
    )
    return 1 if failures or not passed else 0


if __name__ == "__main__":
    sys.exit(main())
