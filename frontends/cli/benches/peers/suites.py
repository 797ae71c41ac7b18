"""What is measured, and beside what."""

from collections.abc import Callable
from functools import partial

import mpi
from programs import Bench

KIB, MIB = 1 << 10, 1 << 20
ALL = [8, 256, 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 16 * MIB, 64 * MIB, 256 * MIB]
FEW = [8, 64 * KIB, MIB, 16 * MIB, 256 * MIB]
LARGE = [MIB, 16 * MIB, 256 * MIB]
OTHERS = ["all-gather", "reduce-scatter", "broadcast", "all-to-all"]
# NCCL's socket threads, and the sockets of each.
SOCKETS = [(2, 2), (4, 1), (4, 4)]
FEW_CORES = 4


def gpu_tcp(bench: Bench, ranks: int) -> None:
    bench.need(gpu=True)
    case = f"{ranks} GPU threads, loopback TCP"
    flags = f"--threads --devices cuda --transports tcp --beside nccl --rounds {bench.rounds}"
    bench.anyccl(case, ranks, f"all-reduce {flags} -d f32,bf16 --sizes {bench.sizes(ALL)}")
    for threads, sockets in SOCKETS:
        tuned = {"NCCL_SOCKET_NTHREADS": str(threads), "NCCL_NSOCKS_PERTHREAD": str(sockets)}
        names = ("anyccl", f"NCCL, {threads}x{sockets} sockets")
        arguments = f"all-reduce {flags} --sizes {bench.sizes(LARGE[1:])}"
        bench.anyccl(case, ranks, arguments, tuned, names)
    for collective in OTHERS:
        bench.anyccl(case, ranks, f"{collective} {flags} --sizes {bench.sizes(LARGE)}")
    bench.bare(case, ranks, "tcp", ranks)


def gpu_cores(bench: Bench) -> None:
    """anyccl takes more cores than NCCL if it finds them, so both also get the same few."""
    bench.need(cores=FEW_CORES, gpu=True)
    flags = f"--threads --devices cuda --transports tcp --beside nccl --rounds {bench.rounds}"
    arguments = f"all-reduce {flags} --sizes {bench.sizes([*FEW, 64 * MIB])}"
    for cores in sorted({bench.cores, FEW_CORES}, reverse=True):
        with bench.on_cores(cores):
            bench.anyccl(f"2 GPU threads, loopback TCP, on {cores} cores", 2, arguments)


def gpu_serving(bench: Bench, ranks: int) -> None:
    """Graphs of small calls, and what large calls take from a matrix product."""
    bench.need(gpu=True)
    arguments = f"--nccl --products --sizes {8 * KIB},{32 * KIB},{128 * KIB}"
    case = f"{ranks} GPU threads, loopback TCP"
    bench.gpu_threads(case, ranks, arguments, {"ANYCCL_TRANSPORTS": "tcp"})


def gpu_memory(bench: Bench) -> None:
    bench.need(gpu=True)
    flags = f"all-reduce --threads --devices cuda --rounds {bench.rounds}"
    # A round of small calls is over in milliseconds, and the host's pace changes from run to run.
    for _ in range(bench.rounds):
        for place, variables in ("host", {"ANYCCL_P2P_DISABLE": "1"}), ("device", {}):
            case = f"2 GPU threads, {place} memory"
            bench.anyccl(case, 2, f"{flags} -d f32,bf16 --sizes {bench.sizes(ALL)}", variables)
            variants(bench, case, 2, f"{flags} --sizes {bench.sizes(LARGE)}", variables)
        bench.bare_launch(case)
    bench.gpu_threads(case, 2, "--sizes 8", {})


def variants(bench: Bench, case: str, ranks: int, flags: str, variables: dict[str, str]) -> None:
    reproducible = variables | {"ANYCCL_REPRODUCIBLE": "1"}
    bench.anyccl(case, ranks, flags, reproducible, ("anyccl, reproducible", ""))
    bench.anyccl(case, ranks, f"{flags} --offset 4", variables, ("anyccl, unaligned", ""))


def torch_gpus(bench: Bench) -> None:
    bench.need(gpu=True)
    arguments = f"anyccl,nccl,gloo --types f32,bf16 --sizes {bench.sizes(FEW)} --gpt2"
    bench.torch("2 PyTorch processes on one GPU", ["cuda", "cuda"], arguments, {})


def torch_mixed(bench: Bench) -> None:
    bench.need(gpu=True)
    arguments = f"anyccl,gloo --types f32,bf16 --sizes {bench.sizes(FEW)} --pcie"
    bench.torch("1 GPU and 1 CPU process, PyTorch", ["cuda", "cpu"], arguments, {})


def cpu(bench: Bench, ranks: int, transport: str) -> None:
    bench.need(cores=ranks)
    case = f"{ranks} CPU ranks, {'shared memory' if transport == 'shm' else 'loopback TCP'}"
    flags = f"--devices cpu --transports {transport}"
    peers = mpi.find(bench)
    collectives = {"all-reduce": bench.sizes(ALL)}
    if (ranks, transport) == (8, "shm"):
        collectives |= dict.fromkeys(OTHERS, bench.sizes(LARGE))
    # Where the system puts the ranks decides much, so each round starts them anew.
    for _ in range(bench.rounds):
        for collective, sizes in collectives.items():
            bench.anyccl(case, ranks, f"{collective} {flags} --sizes {sizes}")
            for peer in peers:
                peer.measure(bench, case, ranks, transport, collective, sizes)
        bench.anyccl(case, ranks, f"all-reduce {flags} --sizes {bench.sizes(ALL)} -d bf16")
        if transport == "shm":
            variants(bench, case, ranks, f"all-reduce {flags} --sizes {bench.sizes(LARGE)}", {})
    bench.bare(case, ranks, transport, ranks)
    if transport == "tcp":
        bench.torch(case, ["cpu"] * ranks, f"gloo --types f32,bf16 --sizes {bench.sizes(FEW)}", {})


def sycl(bench: Bench) -> None:
    bench.need(cores=2, plugin="sycl")
    case = "2 ranks on SYCL's CPU device, shared memory"
    peer = mpi.oneccl_on_sycl(bench)
    sizes = bench.sizes([8, 64 * KIB, MIB, 16 * MIB, 64 * MIB])
    flags = f"all-reduce --transports shm --sizes {sizes}"
    for _ in range(bench.rounds):
        bench.anyccl(case, 2, f"{flags} --devices sycl", {"ONEAPI_DEVICE_SELECTOR": "*:cpu"})
        peer.measure(bench, case, 2, "shm", "all-reduce", sizes)
        bench.anyccl(case, 2, f"{flags} --devices cpu", names=("anyccl, cpu plugin", ""))


def cpu_many(bench: Bench, ranks: int) -> None:
    """Far more ranks than cores, so it shows the work of all ranks together, and not a latency."""
    case = f"{ranks} CPU ranks on {bench.cores} cores, shared memory"
    peer = mpi.find(bench)[0]
    sizes = bench.sizes([KIB, MIB])
    for _ in range(bench.rounds):
        for collective in "all-gather", "reduce-scatter", "all-to-all":
            bench.anyccl(
                case, ranks, f"{collective} --devices cpu --transports shm --sizes {sizes}"
            )
            peer.measure(bench, case, ranks, "shm", collective, sizes)


SUITES: dict[str, Callable[[Bench], None]] = {
    "gpu-tcp-2": partial(gpu_tcp, ranks=2),
    "gpu-tcp-4": partial(gpu_tcp, ranks=4),
    "gpu-cores": gpu_cores,
    "gpu-serving-2": partial(gpu_serving, ranks=2),
    "gpu-serving-4": partial(gpu_serving, ranks=4),
    "gpu-memory": gpu_memory,
    "torch-gpus": torch_gpus,
    "torch-mixed": torch_mixed,
    "cpu-shm-2": partial(cpu, ranks=2, transport="shm"),
    "cpu-shm-8": partial(cpu, ranks=8, transport="shm"),
    "cpu-tcp-2": partial(cpu, ranks=2, transport="tcp"),
    "cpu-tcp-8": partial(cpu, ranks=8, transport="tcp"),
    "sycl-cpu-2": sycl,
    "cpu-many-64": partial(cpu_many, ranks=64),
    "cpu-many-256": partial(cpu_many, ranks=256),
}
