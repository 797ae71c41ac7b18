"""All-reduce by each library, with a rank on each host of a lab. Each gives the seconds of a call."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lab import PATH, Lab, finish

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Figure:
    seconds: float
    cores: float
    note: str = ""


@dataclass(frozen=True)
class Runner:
    lab: Lab
    size: int
    patience: float

    def anyccl(self, program: Path, *flags: str, **variables: str) -> list[Figure]:
        """With `--beside`, NCCL's figure follows."""
        sizes = ["-b", self.size, "-e", self.size, "--iters", 2, "--warmup", 0]
        command = [program, "bench", "all-reduce", "--out-of-place", "--json", *sizes, *flags]
        output = finish(self.lab.start(command, variables), self.patience)[0][0]
        [row] = json.loads(output)["results"]
        note = f"{row['algorithm']}; the first call took {row['first_us'] / 1e6:.1f} s"
        rows = [(row, note), (row.get("beside"), "")]
        return [Figure(each["time_us"] / 1e6, each["cores"], text) for each, text in rows if each]

    def gloo(self, interfaces: str) -> list[Figure]:
        program = [sys.executable, HERE / "gloo.py", "all-reduce", "f32", self.size]
        ranks = self.lab.start(program, {"GLOO_SOCKET_IFNAME": interfaces})
        row = json.loads(finish(ranks, self.patience)[0][0])
        return [Figure(row["time_us"] / 1e6, row["cores"])]

    def open_mpi(self, prefix: Path, parameters: Mapping[str, str]) -> list[Figure]:
        hosts = self.lab.hosts
        with tempfile.TemporaryDirectory() as folder:
            program, agent = Path(folder, "mpi"), Path(folder, "agent")
            variables = {"PATH": f"{prefix}/bin:{PATH}", "OMPI_CC": "cc"}
            variables |= {"HOME": folder, "TMPDIR": folder}
            flags = ["-O2", f"-Wl,-rpath,{prefix}/lib", HERE.parent / "peers/mpi.c", "-o", program]
            subprocess.run([prefix / "bin/mpicc", *map(str, flags)], env=variables, check=True)
            cases = (
                f'{each.name}) shift; exec nsenter -t {each.pid} --net --uts sh -c "$*";;'
                for each in hosts
            )
            agent.write_text(f"#!/bin/sh\ncase $1 in {' '.join(cases)} esac\n")
            agent.chmod(0o700)
            given = {"plm_rsh_agent": str(agent), "pml": "ob1", "btl": "self,tcp", **parameters}
            command: list[object] = ["timeout", "-k", 2, self.patience, "mpirun"]
            command += ["--allow-run-as-root", "--bind-to", "none"]
            command += ["--host", ",".join(each.name for each in hosts)]
            command += [word for pair in given.items() for word in ("--mca", *pair)]
            entered = hosts[0].enter(*command, program, "all-reduce", self.size)
            done = subprocess.run(
                entered, env=variables, capture_output=True, text=True, check=False, cwd=folder
            )
        if done.returncode:
            raise ChildProcessError(done.stderr[-2000:])
        row = json.loads(done.stdout.splitlines()[0])
        assert row["wrong"] == 0
        return [Figure(row["time_us"] / 1e6, row["cores"])]
