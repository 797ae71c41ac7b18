"""Reads what torchrun, mpirun or srun tell a rank."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from .errors import ArgumentError

# Each launcher's names for the rank, the number of ranks, and the rank within its host. Inner
# launchers come first, since srun often starts one of the others. `anyccl bench` has it built in.
_VARIABLES: list[list[str]] = json.loads(Path(__file__).with_name("launchers.json").read_bytes())
_TORCHRUN_PORT = 29500


@dataclass(frozen=True)
class Launch:
    """This process's place in a job. `host` is that of rank 0, if the launcher has said."""

    rank: int
    size: int
    local_rank: int
    host: str | None
    port: int

    @classmethod
    def detect(cls) -> "Launch":
        """Reads the environment. A process that no launcher started is a job of one rank."""
        names = next((names for names in _VARIABLES if names[0] in os.environ), None)
        rank, size = (_number(names[0]), _number(names[1])) if names else (0, 1)
        if names and rank >= size:
            raise ArgumentError(f"{names[0]}={rank} is not less than {names[1]}={size}")
        # srun sets PMI's rank but only its own local rank, so any launcher's will do.
        local = next((_number(each[2]) for each in _VARIABLES if each[2] in os.environ), rank)
        return cls(rank, size, local, _host(size), _port())

    def export(self) -> "Launch":
        """Sets torchrun's variables, which `init_process_group` reads under any launcher."""
        os.environ.update(
            RANK=str(self.rank),
            WORLD_SIZE=str(self.size),
            LOCAL_RANK=str(self.local_rank),
            MASTER_ADDR=self._known_host(),
            MASTER_PORT=str(self.port),
        )
        return self

    def meeting_point(self) -> str:
        """`HOST:PORT` for anyccl's own start-up, beside the port of PyTorch's store."""
        host, port = self._known_host(), 65534 if self.port == 65535 else self.port + 1
        return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"

    def _known_host(self) -> str:
        if not self.host:
            raise ArgumentError(
                "the ranks have no meeting point; set MASTER_ADDR to the host of rank 0 on all of "
                "them, as in `mpirun -x MASTER_ADDR=HOST`"
            )
        return self.host


def _host(size: int) -> str | None:
    if host := os.getenv("MASTER_ADDR"):
        return host
    # Under mpirun, the step is that of its daemons, which leaves out the first host.
    step = None if "OMPI_COMM_WORLD_RANK" in os.environ else os.getenv("SLURM_STEP_NODELIST")
    if size == 1 or os.getenv("OMPI_COMM_WORLD_LOCAL_SIZE") == str(size):
        return "127.0.0.1"
    if hosts := step or os.getenv("SLURM_JOB_NODELIST"):
        # The first of a list such as `rack[1-2]-gpu[07,09-12],login`.
        return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]
    return None


def _port() -> int:
    if "MASTER_PORT" in os.environ:
        port = _number("MASTER_PORT")
        if not 0 < port < 65536:
            raise ArgumentError(f"MASTER_PORT={port} is not a port")
        return port
    if "SLURM_JOB_ID" not in os.environ:
        return _TORCHRUN_PORT
    # Jobs may share a host, and each takes two ports.
    return 20000 + 2 * (_number("SLURM_JOB_ID") % 4000)


def _number(name: str) -> int:
    text = os.getenv(name)
    if text is None:
        raise ArgumentError(f"the launcher has given a rank, but {name} is not set")
    if not text.isdecimal():
        raise ArgumentError(f"{name}={text} is not a whole number")
    return int(text)
