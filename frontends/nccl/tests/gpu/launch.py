"""Starts a job's processes under `anyccl run`, ends them in time, and reads what they left."""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

Environment = Mapping[str, str]


@dataclass
class Outcome:
    verdict: str
    name: str
    seconds: float
    note: str = ""
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.verdict} {self.name} {self.seconds:.1f}s {self.note}".rstrip()


@dataclass
class Site:
    """Where one job runs, and until when."""

    options: argparse.Namespace
    folder: Path
    end: float
    uses_anyccl: bool = True

    def run(self, commands: Sequence[tuple[Sequence[object], Environment]], seconds: float) -> str:
        """Runs the commands side by side. Gives what went wrong, or nothing."""
        self.folder.mkdir(parents=True)
        end = min(self.end, time.monotonic() + seconds)
        if end <= time.monotonic():
            return "not started, for lack of time"
        processes = [self._start(i, *command) for i, command in enumerate(commands)]
        problem = ""
        while not problem and None in [process.poll() for process in processes]:
            time.sleep(0.05)
            if time.monotonic() > end:
                problem = "out of time"
            elif any(process.poll() for process in processes):
                # The others may have something to say about it.
                time.sleep(0.5)
                break
        statuses = [process.poll() for process in processes]
        # A launcher passes SIGTERM on to its ranks, which it cannot do with SIGKILL.
        for stop in subprocess.Popen.terminate, subprocess.Popen.kill:
            for process in processes:
                stop(process)
            for process in processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(5)
        return problem or (f"exit statuses {statuses}" if any(statuses) else "")

    def output(self) -> str:
        return "".join(path.read_text() for path in sorted(self.folder.glob("*.out")))

    def summary(self) -> str:
        """anyccl's warnings, and the end of what each process printed."""
        logs = "".join(path.read_text() for path in self.folder.glob("*.log"))
        warnings = [line for line in logs.splitlines() if " WARN " in line]
        outputs = [path.read_text() for path in sorted(self.folder.glob("*.out"))]
        ends = [re.sub(r"CHECK .*\n", "", output)[-1000:] for output in outputs]
        return "\n".join([*dict.fromkeys(reversed(ends)), *warnings[:3]])

    def logs(self, suffix: str) -> list[str]:
        """Each process's log: anyccl's for `log`, and the real NCCL's for `nccl`."""
        return [path.read_text() for path in sorted(self.folder.rglob(f"*.{suffix}"))]

    def traffic(self) -> list[tuple[int, int]]:
        """The bytes that each process sent and received, as anyccl logged them."""
        pattern = r"anyccl .*calls=\d+ bytes_sent=(\d+) bytes_received=(\d+)"
        logs = [re.findall(pattern, log.read_text()) for log in self.folder.glob("*.log")]
        return [
            (sum(int(sent) for sent, _ in log), sum(int(got) for _, got in log))
            for log in logs
            if log
        ]

    def problem_with_carrier(self, ranks: int) -> str:
        """The real library may be loaded too, so a right result is no proof of anyccl."""
        carried = len(self.traffic())
        if carried == ranks or self.options.rehearse:
            return ""
        return f"anyccl logged the end of {carried} of {ranks} ranks"

    def within(self, name: str) -> "Site":
        return replace(self, folder=self.folder / name)

    def _start(self, index: int, command: Sequence[object], extra: Environment) -> subprocess.Popen:
        if self.uses_anyccl:
            command = [self.options.prefix.resolve() / "bin/anyccl", "run", "--", *command]
        environment = {
            "NCCL_SOCKET_IFNAME": "lo",
            "GLOO_SOCKET_IFNAME": "lo",
            "ANYCCL_VENDOR": "off",
            "OMP_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
            **os.environ,
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_FILE": str(self.folder / "%p.nccl"),
            "ANYCCL_DEBUG_FILE": str(self.folder / "%p.log"),
            **extra,
        }
        with (self.folder / f"{index}.out").open("w") as output:
            return subprocess.Popen(
                [str(part) for part in command],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )


@dataclass
class Job:
    name: str
    ranks: int
    run: Callable[[Site], list[Outcome]]


def skipped(name: str, why: str) -> Job:
    return Job(name, 1, lambda _: [Outcome("SKIP", "", 0, why)])


def gpu_count() -> int:
    return subprocess.check_output(["nvidia-smi", "-L"], text=True).count("GPU ")


def script_job(
    name: str, ranks: int, script: list[str], extra: Environment, counts_traffic: bool = True
) -> Job:
    """A job whose ranks run the checks of a script that uses `rank.py`. In the `extra` variables,
    `%r` stands for the rank.

    A check that raises or hangs leaves the ranks out of step, so new ones take up the rest.
    """

    def attempt(site: Site, done: list[str]) -> str:
        options = site.options
        orders = {
            "size": ranks,
            "folder": str(site.folder),
            "only": options.checks,
            "done": done,
            "patience": options.patience,
            "rehearse": options.rehearse,
        }
        command = [sys.executable, Path(__file__).parent / script[0], *script[1:]]
        environments = [
            {variable: value.replace("%r", str(rank)) for variable, value in extra.items()}
            | {"CHECK_ORDERS": json.dumps({**orders, "rank": rank})}
            for rank in range(ranks)
        ]
        return site.run([(command, each) for each in environments], options.deadline)

    def run(job_site: Site) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for number in range(3):
            site, start = job_site.within(str(number)), time.monotonic()
            problem = attempt(site, [outcome.name for outcome in outcomes])
            finished, unfinished = _read_outcomes(site, ranks)
            outcomes += finished
            if counts_traffic:
                problem = problem or site.problem_with_carrier(ranks)
            if problem:
                seconds = time.monotonic() - start
                stage = unfinished or ("(end)" if finished else "(start)")
                outcomes.append(Outcome("FAIL", stage, seconds, problem, site.summary()))
            if not (problem and unfinished):
                return outcomes
        return [*outcomes, Outcome("FAIL", "(the rest)", 0, "not run")]

    return Job(name, ranks, run)


def _read_outcomes(site: Site, ranks: int) -> tuple[list[Outcome], str]:
    """The checks that every rank finished, and the name of one that was only begun."""
    reports: dict[str, list[Outcome]] = {}
    for line in re.findall(r"CHECK (\[.*\])$", site.output(), re.MULTILINE):
        outcome = Outcome(*json.loads(line))
        ended = reports.setdefault(outcome.name, [])
        ended += [outcome] if outcome.verdict != "BEGIN" else []
    finished = [
        replace(
            max(ended, key=lambda outcome: (outcome.verdict == "FAIL", outcome.seconds)),
            note=" | ".join(dict.fromkeys(outcome.note for outcome in ended)),
        )
        for ended in reports.values()
        if len(ended) == ranks
    ]
    return finished, next((name for name, e in reports.items() if len(e) < ranks), "")
