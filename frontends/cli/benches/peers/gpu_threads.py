"""anyccl and NCCL through NCCL's C interface, with ranks that are threads on one GPU.

It prints a line of JSON for each figure.
"""

import argparse
import ctypes
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import torch

BF16, SUM = 9, 0
CALLS_IN_GRAPH, REPLAYS = 100, 5
SIDE, PRODUCTS = 8192, 150
# PyTorch's default for DDP.
BUCKET = 25 << 20


class Id(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_byte * 128)]


def tell(library: str, collective: str, size: int, seconds: float, **more: float) -> None:
    figure = {"library": library, "collective": collective, "type": "bf16", "bytes": size}
    print(json.dumps(figure | {"time_us": seconds * 1e6} | more), flush=True)


def check(code: int) -> None:
    if code:
        raise RuntimeError(f"a call of the library gave the error {code}")


def new_id(library: ctypes.CDLL) -> Id:
    made = Id()
    check(library.ncclGetUniqueId(byref(made)))
    return made


def load_as_host(path: Path, rank: int) -> ctypes.CDLL:
    """NCCL lets ranks share a GPU only if each poses as a host, which a copy of it decides once."""
    with tempfile.TemporaryDirectory() as folder:
        # PyTorch's own NCCL must not get the copy's calls to itself.
        library = ctypes.CDLL(shutil.copy(path, folder), mode=os.RTLD_DEEPBIND)
    os.environ["NCCL_HOSTID"] = f"host{rank}"
    alone = c_void_p()
    check(library.ncclCommInitRank(byref(alone), 1, new_id(library), 0))
    check(library.ncclCommDestroy(alone))
    return library


class Ranks:
    """One library's communicator, with a thread and a stream for each rank."""

    def __init__(self, name: str, libraries: list[ctypes.CDLL]) -> None:
        self.name, self.libraries, self.size = name, libraries, len(libraries)
        self.threads = ThreadPoolExecutor(self.size, initializer=torch.cuda.synchronize)
        self.streams = [torch.cuda.Stream() for _ in libraries]
        self.comms = [c_void_p() for _ in libraries]
        # Small enough for sums to be exact.
        self.inputs = torch.randint(-16, 16, (self.size, BUCKET // 2), device="cuda").bfloat16()
        self.outputs = torch.empty_like(self.inputs)
        self.addresses = [
            [c_void_p(row.data_ptr()) for row in rows]
            for rows in zip(self.inputs, self.outputs, strict=True)
        ]
        self.expected = self.inputs.sum(0)
        self.count_wrong(8)
        free, shared = torch.cuda.mem_get_info()[0], new_id(libraries[0])
        join = [library.ncclCommInitRank for library in libraries]
        self.timed(lambda rank: check(join[rank](byref(self.comms[rank]), self.size, shared, rank)))
        self.timed(lambda rank: self.all_reduce(rank, BUCKET))
        used = (free - torch.cuda.mem_get_info()[0]) / self.size
        tell(name, "GPU memory", 0, used / (1 << 20) / 1e6, wrong=self.count_wrong(BUCKET))

    def all_reduce(self, rank: int, size: int) -> None:
        buffers, count = self.addresses[rank], c_size_t(size // 2)
        comm, stream = self.comms[rank], c_void_p(self.streams[rank].cuda_stream)
        check(self.libraries[rank].ncclAllReduce(*buffers, count, BF16, SUM, comm, stream))

    def timed(self, work: Callable[[int], object]) -> tuple[float, float]:
        """The seconds until every rank's work has run, and the cores that were busy."""

        def run(rank: int) -> None:
            with torch.cuda.stream(self.streams[rank]):
                work(rank)
            self.streams[rank].synchronize()

        busy, start = time.process_time(), time.perf_counter()
        list(self.threads.map(run, range(self.size)))
        seconds = time.perf_counter() - start
        return seconds, (time.process_time() - busy) / seconds

    def count_wrong(self, size: int) -> int:
        """It also spoils the outputs for the next call."""
        wrong = int((self.outputs != self.expected)[:, : size // 2].sum())
        self.outputs.fill_(torch.nan)
        torch.cuda.synchronize()
        return wrong

    def capture(self, size: int) -> list[torch.cuda.CUDAGraph]:
        self.timed(lambda rank: self.all_reduce(rank, size))
        self.count_wrong(size)
        graphs = [torch.cuda.CUDAGraph() for _ in self.streams]
        for rank, graph in enumerate(graphs):
            with torch.cuda.graph(graph, stream=self.streams[rank], capture_error_mode="relaxed"):
                for _ in range(CALLS_IN_GRAPH):
                    self.all_reduce(rank, size)
        self.replay(graphs)
        return graphs

    def replay(self, graphs: list[torch.cuda.CUDAGraph]) -> tuple[float, float]:
        return self.timed(lambda rank: [graphs[rank].replay() for _ in range(REPLAYS)])


def serving(libraries: list[Ranks], size: int, rounds: int) -> None:
    graphs = [ranks.capture(size) for ranks in libraries]
    for _ in range(rounds):
        for ranks, own in zip(libraries, graphs, strict=True):
            seconds, cores = ranks.replay(own)
            seconds /= CALLS_IN_GRAPH * REPLAYS
            wrong = ranks.count_wrong(size)
            tell(ranks.name, "all-reduce in a graph", size, seconds, cores=cores, wrong=wrong)


def products(libraries: list[Ranks], rounds: int) -> None:
    """Each library carries the traffic that the slowest can just keep up."""
    matrix = torch.randn(SIDE, SIDE, device="cuda").bfloat16()
    result, stream = torch.empty_like(matrix), torch.cuda.Stream()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def beside(work: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            start.record()
            for _ in range(PRODUCTS):
                torch.mm(matrix, matrix, out=result)
            end.record()
        work()
        torch.cuda.synchronize()
        return start.elapsed_time(end) / 1e3 / PRODUCTS

    def traffic(ranks: Ranks, calls: int, period: float) -> float:
        first = time.perf_counter()

        def work(rank: int) -> None:
            for call in range(calls):
                time.sleep(max(0, first + call * period - time.perf_counter()))
                ranks.all_reduce(rank, BUCKET)

        return ranks.timed(work)[0] / calls

    alone = [beside(lambda: None) for _ in range(2)][-1]
    period = 1.1 * max(traffic(ranks, 5, 0) for ranks in libraries)
    calls = int(1.3 * alone * PRODUCTS / period) + 1
    for _ in range(rounds):
        tell("alone", "matrix product", 0, beside(lambda: None))
        for ranks in libraries:
            seconds = beside(lambda ranks=ranks: traffic(ranks, calls, period))  # type: ignore[misc]
            name = f"beside {ranks.name}"
            tell(name, "matrix product", 0, seconds, wrong=ranks.count_wrong(BUCKET))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    for name in "--ranks", "--rounds":
        parser.add_argument(name, type=int)
    parser.add_argument("--sizes", default="", help="of the calls in graphs")
    parser.add_argument("--products", action="store_true")
    parser.add_argument("--nccl", action="store_true")
    options = parser.parse_args()
    # Or one rank's stream may wait behind another's, or its thread for a peer's kernel.
    os.environ.update(CUDA_DEVICE_MAX_CONNECTIONS="32", NCCL_RUNTIME_CONNECT="0")
    os.environ.update(ANYCCL_DEVICE="cuda", ANYCCL_HOSTID="here")
    maps = Path("/proc/self/maps").read_text().split()
    nccl = next(Path(word) for word in maps if "libnccl.so" in word)
    ours = ctypes.CDLL(str(options.prefix / "lib/libnccl.so.2"))
    libraries = [Ranks("anyccl", [ours] * options.ranks)]
    if options.nccl:
        libraries.append(Ranks("NCCL", [load_as_host(nccl, rank) for rank in range(options.ranks)]))
    if options.products:
        products(libraries, options.rounds)
    for size in filter(None, options.sizes.split(",")):
        serving(libraries, int(size), options.rounds)
    # Ending one copy of NCCL may wait for another's threads.
    os._exit(0)


if __name__ == "__main__":
    main()
