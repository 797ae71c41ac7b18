"""Reads what torchrun, mpirun or srun tell a rank."""

import os
from dataclasses import dataclass

from . import _native
from .errors import ArgumentError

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
        if not (place := _native.launch()):
            port = os.getenv("MASTER_PORT", "").strip()
            host = os.getenv("MASTER_ADDR") or "127.0.0.1"
            return cls(0, 1, 0, host, int(port) if port.isdecimal() else _TORCHRUN_PORT)
        rank, size, local_rank, port, host = place.split(" ", 4)
        return cls(int(rank), int(size), int(local_rank), host or None, int(port))

    def export(self) -> "Launch":
        """Sets torchrun's variables, which `init_process_group` reads under any launcher."""
        if not self.host:
            raise ArgumentError(
                "the ranks have no rendezvous address; set MASTER_ADDR to the host of rank 0 on all of "
                "them, as in `mpirun -x MASTER_ADDR=HOST`"
            )
        os.environ.update(
            RANK=str(self.rank),
            WORLD_SIZE=str(self.size),
            LOCAL_RANK=str(self.local_rank),
            MASTER_ADDR=self.host,
            MASTER_PORT=str(self.port),
        )
        return self
