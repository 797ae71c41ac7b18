"""The peers that `mpirun` starts, each with its defaults and with one usual tuning."""

import os
import re
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from programs import HERE, Bench, Missing, Variables, run

ON_LOOPBACK = {
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "PRTE_MCA_oob_tcp_if_include": "lo",
    "HYDRA_IFACE": "lo",
    "I_MPI_HYDRA_IFACE": "lo",
    "UCX_NET_DEVICES": "lo",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "CCL_KVS_IFACE": "lo",
}
# What keeps each library to one transport.
TRANSPORTS = {
    "shm": {
        "OMPI_MCA_btl": "self,vader",
        "UCX_TLS": "self,sm,tcp",
        "I_MPI_FABRICS": "shm",
        "CCL_ATL_SHM": "1",
        "FI_PROVIDER": "shm,tcp",
    },
    "tcp": {
        "OMPI_MCA_btl": "self,tcp",
        "UCX_TLS": "self,tcp",
        "MPIR_CVAR_NOLOCAL": "1",
        "I_MPI_FABRICS": "ofi",
        "I_MPI_COLL_INTRANODE": "pt2pt",
    },
}


@dataclass(frozen=True)
class Peer:
    name: str
    launcher: list[object]
    program: Path
    variables: Variables = field(default_factory=dict)
    has_only_all_reduce: bool = False

    def tuned(self, how: str, *flags: str, **variables: str) -> "Peer":
        return replace(
            self,
            name=f"{self.name}, {how}",
            launcher=[*self.launcher, *flags],
            variables={**self.variables, **variables},
        )

    def measure(
        self, bench: Bench, case: str, ranks: int, transport: str, collective: str, sizes: str
    ) -> None:
        if collective == "all-reduce" or not self.has_only_all_reduce:
            command = [*self.launcher, "-n", ranks, self.program, collective, sizes]
            output = run(command, {**ON_LOOPBACK, **TRANSPORTS[transport], **self.variables})
            bench.lines(case, ranks, output, self.name)


def find(bench: Bench) -> list[Peer]:
    on_path = [Path(found).parents[1] for found in [shutil.which("mpicc")] if found]
    prefixes = bench.mpi_prefixes or on_path
    if not prefixes:
        raise Missing("there is no mpicc")
    return [peer for prefix in prefixes for peer in of_prefix(bench, prefix.resolve())]


def of_prefix(bench: Bench, prefix: Path) -> list[Peer]:
    variables = {"OMPI_CC": "cc", "MPICH_CC": "cc", "I_MPI_ROOT": str(prefix)}
    variables["PATH"] = f"{prefix}/bin:{os.environ['PATH']}"
    about = run([prefix / "bin/mpirun", "--version"], variables)
    version = re.findall(r"\d+(?:\.\d+)+", about)[0]
    program = Path(bench.scratch.name) / f"mpi-{version}"

    def build(program: Path, *more: object) -> Path:
        if not program.exists():
            flags = ["-O2", f"-Wl,-rpath,{prefix}/lib", "-o", program]
            run([prefix / "bin/mpicc", *flags, HERE / "mpi.c", *more], variables)
        return program

    launcher: list[object] = [prefix / "bin/mpirun"]
    if "Open MPI" in about:
        launcher += ["--allow-run-as-root", "--oversubscribe"]
        variables["OMPI_MCA_pml"] = "ob1"
        peer = Peer(f"Open MPI {version}", launcher, build(program), variables)
        ucx = {"OMPI_MCA_pml": "ucx", "OMPI_MCA_opal_common_ucx_tls": "any"}
        ucx["OMPI_MCA_opal_common_ucx_devices"] = "any"
        bound = ("--bind-to", "core:overload-allowed")
        return [peer, peer.tuned("UCX, bound to cores", *bound, **ucx)]
    if "Intel" not in about:
        peer = Peer(f"MPICH {version}", launcher, build(program), variables)
        return [peer, peer.tuned("bound to cores", "-bind-to", "core")]
    peer = Peer(f"Intel MPI {version}", launcher, build(program), variables)
    peers = [peer, peer.tuned("shared heap", "-genv", "LD_PRELOAD", "libmpi_shm_heap_proxy.so")]
    # The shared library is for GPUs.
    if (archive := prefix / "lib/ccl/cpu/lib/libccl.a").exists():
        sources = [HERE / "oneccl.cpp", archive, "-lintlc", "-lhwloc", "-lstdc++", "-lm"]
        variables = variables | {"CCL_ROOT": str(prefix)}
        peer = Peer("oneCCL", launcher, build(Path(f"{program}-ccl"), *sources), variables, True)
        peers += [peer, peer.tuned("no worker thread", CCL_WORKER_OFFLOAD="0")]
    return peers


def oneccl_on_sycl(bench: Bench) -> Peer:
    """On the CPU device of the SYCL runtime that lies beside it."""
    prefixes = [each.resolve() for each in bench.mpi_prefixes]
    prefix = next((each for each in prefixes if (each / "lib/libccl.so.1").exists()), None)
    if prefix is None:
        raise Missing("no --mpi prefix has oneCCL")
    intel = of_prefix(bench, prefix)[0]
    variables = {**intel.variables, "CCL_ROOT": str(prefix), "LD_LIBRARY_PATH": f"{prefix}/lib"}
    program = Path(bench.scratch.name) / "oneccl-sycl"
    sources = [HERE / "mpi.c", HERE / "oneccl.cpp", "-l:libccl.so.1", "-lsycl", "-lstdc++", "-lm"]
    flags = ["-O2", "-w", "-DCCL_ENABLE_SYCL", "-DCCL_ENABLE_ZE", "-o", program]
    run([prefix / "bin/mpicc", *flags, *sources], variables)
    return Peer("oneCCL", intel.launcher, program, variables, True)
