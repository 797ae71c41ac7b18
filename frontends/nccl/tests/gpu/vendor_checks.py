"""A rank of the vendor suite: the real NCCL inside anyccl, which is preloaded in its place.

The argument has a character for each rank: `.` is a CPU rank, and a letter names the vendor group of a
GPU rank. Each poses to NCCL as a host, so that all can share one GPU.
"""

import ctypes
import os
import re
import sys
import time
from ctypes import byref, c_int, c_size_t, c_void_p
from statistics import median

import numpy
from rank import FOLDER, RANK, SIZE, by_name, expect, meet, run_checks

LAYOUT = sys.argv[1]
ON_GPU, IS_ONE_ISLAND = LAYOUT[RANK] != ".", len(set(LAYOUT)) == 1
SPANS_HOSTS = "ANYCCL_VENDOR_ACROSS_HOSTS" in os.environ
OUR_LOG, NCCLS_LOG = FOLDER / f"{RANK}.log", FOLDER / f"{RANK}.nccl"
os.environ.update(
    ANYCCL_DEVICE="cuda" if ON_GPU else "cpu",
    ANYCCL_VENDOR="always",
    # Segments of 1 MiB.
    ANYCCL_CHUNK_BYTES="256K",
    ANYCCL_HOSTID=str(RANK) if SPANS_HOSTS else LAYOUT[RANK].replace(".", "a"),
    ANYCCL_DEBUG_FILE=str(OUR_LOG),
    ANYCCL_DEBUG_SUBSYS="INIT",
    NCCL_HOSTID=f"host-{RANK}",
    NCCL_DEBUG_FILE=str(NCCLS_LOG),
    # Logging each call would spoil the timings.
    NCCL_DEBUG_SUBSYS="INIT" if IS_ONE_ISLAND else "INIT,COLL",
    NCCL_IB_DISABLE="1",
)
if ON_GPU:
    import cupy

    cupy.cuda.Device(RANK % cupy.cuda.runtime.getDeviceCount()).use()
    STREAM = cupy.cuda.Stream(non_blocking=True)
    STREAM.use()

ANYCCL = ctypes.CDLL("libnccl.so.2")
QUEUE = c_void_p(STREAM.ptr if ON_GPU else 0)
TYPES = {"int32": 2, "float16": 6, "float32": 7}
SUM, PRODUCT, MAX, MIN, AVERAGE = range(5)
FLOAT, LONG = TYPES["float32"], 600_001
INPUTS = numpy.random.default_rng(0).integers(1, 4, (SIZE, SIZE * LONG)).astype("f")


class Id(ctypes.Structure):
    _fields_ = (("words", ctypes.c_uint64 * 16),)


class Buffer:
    """A copy of an array, in this rank's device."""

    def __init__(self, array: numpy.ndarray) -> None:
        self.data = cupy.asarray(array) if ON_GPU else array.copy()

    def at(self, index: int = 0) -> c_void_p:
        start = self.data.data.ptr if ON_GPU else self.data.ctypes.data
        return c_void_p(start + index * self.data.itemsize)

    def holds(self, wanted: numpy.ndarray, start: int = 0) -> bool:
        found = self.data.get() if ON_GPU else self.data
        return bool((found[start : start + wanted.size] == wanted.ravel()).all())


def ok(result: int) -> None:
    if result != 0:
        ANYCCL.ncclGetLastError.restype = ctypes.c_char_p
        raise RuntimeError(f"result {result}: {ANYCCL.ncclGetLastError(None)}")


def join(library: ctypes.CDLL) -> c_void_p:
    unique_id, comm = Id(), c_void_p()
    if RANK == 0:
        ok(library.ncclGetUniqueId(byref(unique_id)))
    unique_id = Id.from_buffer_copy(meet(bytes(unique_id)))
    ok(library.ncclCommInitRank(byref(comm), SIZE, unique_id, RANK))
    return comm


def call(name: str, source: c_void_p, target: c_void_p, count: int, *rest: int) -> None:
    function = getattr(ANYCCL, f"nccl{name}")
    ok(function(source, target, c_size_t(count), *rest, COMM, QUEUE))


def state() -> int:
    """The communicator's error, once its work is done."""
    if ON_GPU:
        STREAM.synchronize()
    found = c_int()
    ok(ANYCCL.ncclCommGetAsyncError(COMM, byref(found)))
    return found.value


def collectives() -> None:
    for count, in_place, root in (3, True, 0), (LONG, False, 1), (1 << 19, True, 2):
        root, own = root % SIZE, RANK * count
        heads, total = INPUTS[:, :count], INPUTS.sum(0)
        # The result, the other arguments, and where the two sides start when in place.
        cases = {
            "AllReduce": (total[:count], [SUM], 0, 0),
            "Reduce": (total[: count * (RANK == root)], [SUM, root], 0, 0),
            "Broadcast": (heads[root], [root], 0, 0),
            "ReduceScatter": (total[own : own + count], [SUM], 0, own),
            "AllGather": (heads, [], own, 0),
        }
        for name, (wanted, rest, start, end) in cases.items():
            source = Buffer(numpy.roll(INPUTS[RANK], start))
            target = source if in_place else Buffer(numpy.zeros_like(total))
            call(name, source.at(start), target.at(end), count, FLOAT, *rest)
            expect(target.holds(wanted, end), f"{name} of {count}")
    expect(state() == 0, "the communicator has failed")


def operators() -> None:
    count, scaled = 1001, c_int()
    for name, data_type in TYPES.items():
        inputs, scalars = INPUTS[:, :count].astype(name), numpy.arange(SIZE, dtype=name)
        scalar = c_void_p(scalars[RANK:].ctypes.data)
        ok(ANYCCL.ncclRedOpCreatePreMulSum(byref(scaled), scalar, data_type, 1, COMM))
        results = {
            PRODUCT: inputs.prod(0),
            MAX: inputs.max(0),
            AVERAGE: inputs.mean(0).astype(name),
            scaled.value: scalars @ inputs,
        }
        for op, wanted in results.items():
            data = Buffer(inputs[RANK])
            call("AllReduce", data.at(), data.at(), count, data_type, op)
            expect(data.holds(wanted), f"operator {op} on {name}")
        ok(ANYCCL.ncclRedOpDestroy(scaled, COMM))


def late_group() -> None:
    data, blocks = Buffer(INPUTS[RANK]), Buffer(INPUTS[RANK])
    received, count = Buffer(INPUTS[RANK]), 1000
    time.sleep(0.3 * (RANK == SIZE // 2))
    ok(ANYCCL.ncclGroupStart())
    call("AlltoAll", blocks.at(), received.at(), count, FLOAT)
    call("AllReduce", data.at(), data.at(), LONG, FLOAT, SUM)
    ok(ANYCCL.ncclGroupEnd())
    expect(data.holds(INPUTS.sum(0)[:LONG]), "the all-reduce")
    expect(received.holds(INPUTS[:, RANK * count :][:, :count]), "the all-to-all")


def graph() -> None:
    data = Buffer(INPUTS[RANK])
    arguments = "AllReduce", data.at(), data.at(), LONG, FLOAT, SUM
    call(*arguments)
    if ON_GPU:
        STREAM.synchronize()
        STREAM.begin_capture()
        call(*arguments)
        captured = STREAM.end_capture()
    for _ in range(2):
        if ON_GPU:
            captured.launch(STREAM)
        else:
            call(*arguments)
    call(*arguments)
    expect(data.holds(INPUTS.sum(0)[:LONG] * SIZE**3), "two replays between two calls")


def real_nccl_ran() -> str:
    """By NCCL's own log, since anyccl alone would give the same results."""
    ours = OUR_LOG.read_text()
    uses = re.findall(r"the vendor group of .*", ours)
    if ON_GPU:
        expect(len(uses) == 1 and "uses NCCL" in uses[0], f"anyccl logged {uses}")
        theirs = NCCLS_LOG.read_text() if NCCLS_LOG.exists() else ""
        expect("Init COMPLETE" in theirs, "NCCL logged no start-up")
        calls = set(re.findall(r"NCCL INFO (\w+): opCount", theirs))
        expect(IS_ONE_ISLAND or {"Reduce", "Broadcast"} <= calls, f"NCCL ran {calls}")
    return meet(" ".join(uses))


def overhead() -> str:
    """Medians of all-reduces through anyccl, and of the same library called directly."""
    # The prefix keeps `anyccl run` from redirecting the request.
    direct = ctypes.CDLL("/." + re.findall(r"NCCL [\d.]+ is (/.*)", OUR_LOG.read_text())[0])
    sides, notes = [(ANYCCL, COMM), (direct, join(direct))], []
    for count, calls in (2, 25), (1 << 22, 5):
        data = Buffer(numpy.zeros(count, "f"))
        arguments = data.at(), data.at(), c_size_t(count), FLOAT, SUM
        enqueues: list[list[float]] = [[], []]
        totals: list[list[float]] = [[], []]
        for side in [0, 1, 1, 0] * 4:
            function, comm = sides[side][0].ncclAllReduce, sides[side][1]
            ok(function(*arguments, comm, QUEUE))
            STREAM.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                before = time.perf_counter()
                result = function(*arguments, comm, QUEUE)
                enqueues[side].append(time.perf_counter() - before)
                ok(result)
            STREAM.synchronize()
            totals[side].append((time.perf_counter() - start) / calls)
        for what, times in ("enqueue", enqueues), ("call", totals):
            ours, theirs = (median(each) * 1e6 for each in times)
            notes.append(f"{4 * count} B {what}: {ours:.2f} us, direct {theirs:.2f} us")
    ok(direct.ncclCommDestroy(sides[1][1]))
    return "; ".join(notes)


def abort() -> None:
    """The last rank leaves the others in a call, which must give an error and hold its stream."""
    data = Buffer(INPUTS[RANK])
    if RANK == SIZE - 1:
        time.sleep(0.2)
    else:
        arguments = data.at(), data.at(), c_size_t(LONG), FLOAT, SUM
        found = c_int()
        is_enqueued = ANYCCL.ncclAllReduce(*arguments, COMM, QUEUE) == 0
        while found.value == 0:
            ok(ANYCCL.ncclCommGetAsyncError(COMM, byref(found)))
        time.sleep(0.5)
        expect(not (is_enqueued and (not ON_GPU or STREAM.done)), "a call without a peer ended")
    ok(ANYCCL.ncclCommAbort(COMM))
    if ON_GPU:
        STREAM.synchronize()
    COMM.value = None


COMM = join(ANYCCL)
CHECKS = by_name(collectives, operators, late_group, graph, real_nccl_ran)
if IS_ONE_ISLAND:
    CHECKS |= by_name(overhead)
# Two islands end in the orderly way instead.
if "b" not in LAYOUT:
    CHECKS |= by_name(abort)
run_checks(CHECKS)
ok(ANYCCL.ncclCommDestroy(COMM))
