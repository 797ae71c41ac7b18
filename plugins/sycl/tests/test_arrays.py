"""dpnp's arrays and dpctl's queues, on ranks that are threads."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import anyccl
import dpctl
import dpnp
import numpy as np
import pytest
from anyccl import Communicator

COUNT = 100_003


def together(function, *arguments):
    """Calls it on a thread for each rank. dpnp can deadlock if two threads use a part of it for the
    first time, so they get arrays that are made already."""
    with ThreadPoolExecutor(len(arguments[0])) as pool:
        return list(pool.map(function, *arguments))


@contextmanager
def ranks(*devices, **options):
    id, size = anyccl.unique_id(), len(devices)

    def join(rank):
        return Communicator(id, rank, size, device=devices[rank], timeout=200, **options)

    comms = together(join, range(size))
    yield comms
    together(Communicator.close, comms)


def own_context():
    return dpctl.SyclContext([dpctl.SyclDevice()])


@pytest.mark.parametrize("kind", ["device", "shared", "host"])
def test_dpnp_and_numpy_ranks_get_the_same_exact_results(kind):
    def placed(all):
        """Each rank's row, which on the device starts within its allocation."""
        on_device = dpnp.asarray(all, usm_type=kind)
        return [on_device[0], all[1].copy(), on_device[2]]

    def check(arrays, expected):
        np.testing.assert_array_equal([dpnp.asnumpy(each) for each in arrays], expected)

    all = np.random.default_rng(1).integers(-100, 100, (3, 3, COUNT))
    with ranks("sycl", "cpu", "sycl") as comms:
        for dtype in np.int8, np.int64, np.float16, np.float32, np.float64:
            together(Communicator.all_reduce, comms, data := placed(all.astype(dtype)))
            check(data, [all.sum(0).astype(dtype)] * 3)
        together(Communicator.all_reduce, comms, data := placed(all.astype("f4")), ["mean"] * 3)
        check(data, [all.sum(0).astype("f4") / 3] * 3)
        together(Communicator.all_gather, comms, placed(all[0]), out := placed(all * 0))
        check(out, [all[0]] * 3)
        together(Communicator.all_to_all, comms, placed(all > 0), out := placed(all > 100))
        check(out, all.swapaxes(0, 1) > 0)


def test_arrays_of_the_programs_own_context_need_a_rank_in_it():
    queue = dpctl.SyclQueue(context := own_context(), dpctl.SyclDevice())
    data = [dpnp.asarray([value], sycl_queue=queue) for value in (1.0, 2.0)]
    with ranks("sycl", "sycl", context=context) as comms:
        children = together(Communicator.split, comms, [0, 0])
        together(Communicator.all_reduce, children, data)
        together(Communicator.close, children)
        assert [each.asnumpy().tolist() for each in data] == [[3], [3]]
        with pytest.raises(anyccl.ArgumentError, match="another SYCL context"):
            comms[0].all_reduce(dpnp.ones(1))
    with ranks("sycl") as [comm], pytest.raises(anyccl.ArgumentError, match="another SYCL context"):
        comm.all_reduce(data[0])


def test_wrong_arrays_are_refused():
    frozen = dpnp.ones(4)
    frozen.flags.writable = False
    with ranks("sycl") as [comm]:
        for array, words in (
            (np.ones(4), "is on cpu, but this rank is on sycl:0"),
            (dpnp.ones(4)[::2], "not contiguous"),
            (frozen, "read-only"),
        ):
            with pytest.raises(anyccl.ArgumentError, match=words):
                comm.all_reduce(array)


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
        together(function, range(2))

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


def test_a_call_on_an_array_follows_the_work_in_its_queue(nccl):
    data = [dpnp.asarray([1], "i4", sycl_queue=dpctl.SyclQueue()) for _ in range(2)]
    out = dpnp.asarray([0], "i4")

    def double(rank):
        nccl.sum_int32(rank, data[rank].get_array().usm_data, data[rank].sycl_queue)

    nccl.each(double)
    with ranks("sycl") as [comm], ThreadPoolExecutor() as pool:
        # This holds the array's queue until the other rank has its call.
        double(0)
        copy = pool.submit(comm.all_reduce, data[0], out=out)
        wait([copy], 0.5)
        double(1)
        copy.result()
    data[1].sycl_queue.wait()
    assert out.asnumpy().tolist() == [4]


def test_a_queue_of_another_context_is_refused(nccl):
    def main(rank):
        queue = dpctl.SyclQueue(own_context(), dpctl.SyclDevice())
        with pytest.raises(RuntimeError, match="of another device or context"):
            nccl.sum_int32(rank, dpctl.memory.MemoryUSMDevice(4, queue=queue), queue)

    nccl.each(main)
