"""dpnp's arrays and dpctl's queues, on ranks that are threads."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import anyccl
import dpctl
import dpnp
import numpy as np
import pytest

COUNT = 100_003


def on_threads(function, devices, **options):
    id = anyccl.unique_id()

    def main(rank):
        own = options if devices[rank] == "sycl" else {}
        place = id, rank, len(devices)
        with anyccl.Communicator(*place, device=devices[rank], timeout=200, **own) as comm:
            function(comm)

    with ThreadPoolExecutor(len(devices)) as pool:
        list(pool.map(main, range(len(devices))))


def own_context():
    return dpctl.SyclContext([dpctl.SyclDevice()])


@pytest.mark.parametrize("kind", ["device", "shared", "host"])
def test_dpnp_and_numpy_ranks_get_the_same_exact_results(kind):
    all = np.random.default_rng(1).integers(-100, 100, (3, 3 * COUNT))

    def main(comm):
        def mine(array):
            return array.copy() if comm.device == "cpu" else dpnp.asarray(array, usm_type=kind)

        for dtype in np.int8, np.int64, np.float16, np.float32, np.float64:
            comm.all_reduce(data := mine(all[comm.rank].astype(dtype)))
            np.testing.assert_array_equal(dpnp.asnumpy(data), all.sum(0).astype(dtype))
        comm.all_reduce(data := mine(all[comm.rank].astype(np.float32)), "mean")
        np.testing.assert_array_equal(dpnp.asnumpy(data), all.sum(0).astype(np.float32) / 3)
        comm.all_gather(mine(all)[comm.rank], out := mine(np.zeros_like(all)))
        np.testing.assert_array_equal(dpnp.asnumpy(out), all)
        comm.all_to_all(mine(all[comm.rank] > 0), out := mine(np.zeros((3, COUNT), bool)))
        np.testing.assert_array_equal(dpnp.asnumpy(out), all.reshape(3, 3, -1)[:, comm.rank] > 0)

    on_threads(main, ["sycl", "cpu", "sycl"])


def test_a_call_follows_the_kernels_that_write_its_array():
    def main(comm):
        for _ in range(3):
            data = dpnp.zeros(4 << 20, dtype="f4")
            for _ in range(50):
                data += 1
            comm.all_reduce(data[-8:])
            assert data[-8:].asnumpy().tolist() == [100] * 8

    on_threads(main, ["sycl", "sycl"])


def test_arrays_of_the_programs_own_context_need_a_rank_in_it():
    queue = dpctl.SyclQueue(context := own_context(), dpctl.SyclDevice())

    def inside(comm):
        data = dpnp.asarray([comm.rank + 1.0], sycl_queue=queue)
        with comm.split(0) as child:
            child.all_reduce(data)
        assert data.asnumpy().tolist() == [3]
        with pytest.raises(anyccl.ArgumentError, match="another SYCL context"):
            comm.all_reduce(dpnp.ones(1))

    def outside(comm):
        with pytest.raises(anyccl.ArgumentError, match="another SYCL context"):
            comm.all_reduce(dpnp.ones(1, sycl_queue=queue))

    on_threads(inside, ["sycl", "sycl"], context=context)
    on_threads(outside, ["sycl"])


def test_wrong_arrays_are_refused():
    def main(comm):
        frozen = dpnp.ones(4)
        frozen.flags.writable = False
        for array, words in (
            (np.ones(4), "is on cpu, but this rank is on sycl:0"),
            (dpnp.ones(4)[::2], "not contiguous"),
            (frozen, "read-only"),
        ):
            with pytest.raises(anyccl.ArgumentError, match=words):
                comm.all_reduce(array)

    on_threads(main, ["sycl"])


class Nccl:
    """Two ranks of NCCL's interface, which takes the program's queue as its stream."""

    class Id(ctypes.Structure):
        _fields_ = (("bytes", ctypes.c_byte * 128),)

    def __init__(self):
        self.library = ctypes.CDLL(str(anyccl.PREFIX / "lib/libnccl.so.2"))
        self.library.ncclGetLastError.restype = ctypes.c_char_p
        self.comms = [ctypes.c_void_p(), ctypes.c_void_p()]
        self.call("ncclGetUniqueId", ctypes.byref(id := self.Id()))
        self.each(lambda r: self.call("ncclCommInitRank", ctypes.byref(self.comms[r]), 2, id, r))

    def each(self, function):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(function, range(2)))

    def call(self, name, *arguments):
        if getattr(self.library, name)(*arguments):
            raise RuntimeError(self.library.ncclGetLastError(None).decode())

    def sum_int32(self, rank, memory, queue):
        data, count = ctypes.c_void_p(memory._pointer), ctypes.c_size_t(memory.nbytes // 4)
        stream = ctypes.c_void_p(queue.addressof_ref())
        self.call("ncclAllReduce", data, data, count, 2, 0, self.comms[rank], stream)


@pytest.fixture
def nccl(monkeypatch):
    monkeypatch.setenv("ANYCCL_DEVICE", "sycl")
    yield (nccl := Nccl())
    nccl.each(lambda rank: nccl.call("ncclCommAbort", nccl.comms[rank]))


@pytest.mark.parametrize("order", ["in_order", 0], ids=["in order", "out of order"])
def test_a_call_is_enqueued_in_the_programs_queue(nccl, order):
    first_is_enqueued = threading.Event()

    def main(rank):
        queue = dpctl.SyclQueue(property=order)
        memory = dpctl.memory.MemoryUSMDevice(4 * COUNT, queue=queue)
        # The first call makes the links, for which it waits for its peer.
        nccl.sum_int32(rank, memory, queue)
        queue.wait()

        data, out = np.arange(COUNT, dtype="i4") << rank, np.zeros(COUNT, "i4")
        assert rank == 0 or first_is_enqueued.wait(200)
        queue.memcpy_async(memory, data, data.nbytes)
        nccl.sum_int32(rank, memory, queue)
        copied = queue.memcpy_async(out, memory, out.nbytes)
        was_early = copied.execution_status == dpctl.event_status_type.complete
        first_is_enqueued.set()
        copied.wait()
        assert rank == 1 or not was_early
        np.testing.assert_array_equal(out, 3 * np.arange(COUNT))

    nccl.each(main)


def test_a_queue_of_another_context_is_refused(nccl):
    def main(rank):
        queue = dpctl.SyclQueue(own_context(), dpctl.SyclDevice())
        with pytest.raises(RuntimeError, match="of another device or context"):
            nccl.sum_int32(rank, dpctl.memory.MemoryUSMDevice(4, queue=queue), queue)

    nccl.each(main)
