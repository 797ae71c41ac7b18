"""Runs the programs that measure, and keeps their figures."""

import argparse
import json
import os
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
LONGEST_RUN = 240
Variables = Mapping[str, str]
# The case, collective, type, library and size of a figure.
Key = tuple[str, str, str, str, int]


class Missing(Exception):
    """A peer or a device that is not on this machine."""


class Bench:
    """The figures so far. Each is the seconds of one call, or for `threads` a count."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.prefix: Path = options.prefix.resolve()
        self.before: Path | None = options.before
        self.mpi_prefixes: list[Path] = options.mpi
        self.rounds: int = options.rounds
        self.largest: int = options.largest
        self.cores = len(os.sched_getaffinity(0))
        self.versions: dict[str, str] = {}
        self.samples: dict[Key, list[float]] = defaultdict(list)
        self.busy_cores: dict[Key, list[float]] = defaultdict(list)
        self.ranks: dict[str, int] = {}
        self.scratch = tempfile.TemporaryDirectory()

    def add(self, case: str, ranks: int, library: str, result: Mapping[str, Any]) -> None:
        if result.get("wrong"):
            raise RuntimeError(f"{library} got wrong values in {case}: {result}")
        self.ranks[case] = ranks
        key = (case, result["collective"], result["type"], library, result["bytes"])
        self.samples[key].append(result["time_us"] / 1e6)
        if "cores" in result:
            self.busy_cores[key].append(result["cores"])
        if "first_us" in result and key[1:3] == ("all-reduce", "f32"):
            first = (case, "first all-reduce", *key[2:])
            self.samples[first].append(result["first_us"] / 1e6)

    def results(self) -> dict[str, Any]:
        names = ("case", "collective", "type", "library", "bytes")
        rows = [
            dict(
                zip(names, key, strict=True),
                ranks=self.ranks[key[0]],
                seconds=statistics.median(all),
                samples=all,
                cores=statistics.median(self.busy_cores[key]) if key in self.busy_cores else None,
            )
            for key, all in self.samples.items()
        ]
        machine = f"{self.cores} cores of {processor()}" + (f", {self.gpu}" if self.gpu else "")
        return {"machine": machine, "versions": self.versions, "rounds": self.rounds, "rows": rows}

    def sizes(self, sizes: Sequence[int]) -> str:
        return ",".join(map(str, sorted({min(size, self.largest) for size in sizes})))

    @cached_property
    def gpu(self) -> str:
        return self.first_device("cuda")

    def first_device(self, plugin: str) -> str:
        plugins = json.loads(run([self.prefix / "bin/anyccl", "info", "--json"]))["plugins"]
        devices = next((p.get("devices") for p in plugins if p["name"] == plugin), None)
        return devices[0]["name"] if devices else ""

    @cached_property
    def site(self) -> str:
        """A folder with the Python package, on the libraries of the tree."""
        package = Path(self.scratch.name) / "anyccl"
        source = HERE.parents[3] / "frontends/python/anyccl"
        shutil.copytree(source, package, ignore=shutil.ignore_patterns("_tree"))
        (package / "_tree").symlink_to(self.prefix)
        return self.scratch.name

    def need(self, cores: int = 1, gpu: bool = False, plugin: str = "") -> None:
        if plugin and not self.first_device(plugin):
            raise Missing(f"the tree has no {plugin} device")
        if gpu and not self.gpu:
            raise Missing("there is no NVIDIA GPU")
        if self.cores < cores:
            raise Missing(f"it needs {cores} cores")

    @contextmanager
    def on_cores(self, count: int) -> Iterator[None]:
        """Keeps the programs that start meanwhile to the first few cores."""
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, sorted(allowed)[:count])
        try:
            yield
        finally:
            os.sched_setaffinity(0, allowed)

    def figures(
        self, tree: Path, ranks: int, arguments: str, variables: Variables | None
    ) -> dict[str, Any]:
        """The output of a tree's `anyccl bench`."""
        command = [tree / "bin/anyccl", "bench", *arguments.split(), "-n", ranks]
        output: dict[str, Any] = json.loads(run([*command, "--out-of-place", "--json"], variables))
        for result in output["results"]:
            result["collective"] = output["collective"]
        return output

    def anyccl(
        self,
        case: str,
        ranks: int,
        arguments: str,
        variables: Variables | None = None,
        names: tuple[str, str] = ("anyccl", "NCCL"),
    ) -> None:
        """`anyccl bench`, whose figures are those of the first name, and of the peer beside it."""
        output = self.figures(self.prefix, ranks, arguments, variables)
        for result in output["results"]:
            self.add(case, ranks, names[0], result)
            if result["bytes"] == 8 and not output["members"][0]["device"]["is_host"]:
                enqueue = {"collective": "enqueue", "time_us": result["enqueue_us"]}
                self.add(case, ranks, names[0], {"type": result["type"], "bytes": 8} | enqueue)
            if "beside" in result:
                self.add(case, ranks, names[1], result | result["beside"])
        if output["beside"]:
            self.versions["NCCL"] = output["beside"]["version"]
        for name, source in zip(names, (output, output["beside"]), strict=True):
            if source and output["collective"] == "all-reduce" and not name.startswith("anyccl,"):
                for note, field in ("start-up", "start_up_us"), ("threads", "added_threads"):
                    result = {"collective": note, "type": "", "bytes": 0}
                    self.add(case, ranks, name, result | {"time_us": source[field]})

    def need_torch(self) -> None:
        if not find_spec("torch") or not (self.prefix / "lib/libanyccl_python.so").exists():
            raise Missing("it needs PyTorch, and a tree from `make install-python`")

    def gpu_threads(self, case: str, ranks: int, arguments: str, variables: Variables) -> None:
        self.need_torch()
        command = [sys.executable, HERE / "gpu_threads.py", self.prefix, *arguments.split()]
        output = run([*command, "--ranks", ranks, "--rounds", self.rounds], variables)
        self.lines(case, ranks, output)

    def torch(
        self, case: str, devices: Sequence[str], arguments: str, variables: Variables
    ) -> None:
        """`torch_ranks.py`, with a process for each device."""
        self.need_torch()
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        command = [sys.executable, HERE / "torch_ranks.py", ",".join(devices), *arguments.split()]
        common = {"PYTHONPATH": self.site, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        output = run([*command, "--rounds", self.rounds], common | dict(variables))
        self.lines(case, len(devices), output)

    def bare(self, case: str, ranks: int, *arguments: object) -> None:
        output = run([self.compiled("bare.c"), *arguments, self.largest])
        self.lines(case, ranks, output)

    def bare_launch(self, case: str) -> None:
        self.lines(case, 2, run([self.compiled("launch.c")]))

    def lines(self, case: str, ranks: int, output: str, library: str = "") -> None:
        for result in (json.loads(line) for line in output.splitlines() if line.startswith("{")):
            self.versions.update(result.get("versions", {}))
            if "time_us" in result:
                self.add(case, ranks, result.get("library", library), result)

    def compiled(self, source: str) -> Path:
        program = Path(self.scratch.name) / Path(source).stem
        if not shutil.which("cc"):
            raise Missing("there is no cc")
        if not program.exists():
            run(["cc", "-O2", "-pthread", HERE / source, "-ldl", "-o", program])
        return program


def run(command: Sequence[object], variables: Variables | None = None) -> str:
    """The output of a command that has none of the caller's settings, and stays on loopback."""
    environment = {n: v for n, v in os.environ.items() if not n.startswith(("NCCL_", "ANYCCL_"))}
    environment |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    environment |= {"ANYCCL_VENDOR": "off", **(variables or {})}
    words, pipe = list(map(str, command)), subprocess.PIPE
    with subprocess.Popen(
        words, env=environment, stdout=pipe, stderr=pipe, text=True, start_new_session=True
    ) as process:
        try:
            output, errors = process.communicate(timeout=LONGEST_RUN)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output, errors = process.communicate()
    if process.returncode:
        raise RuntimeError(f"{' '.join(words)} ended with {process.returncode}: {errors[-1500:]}")
    return output


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    return next(names, "an unknown processor")
