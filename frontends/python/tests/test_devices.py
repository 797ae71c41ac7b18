"""Tensors on an accelerator that is not a GPU. Its stand-in has host memory, as the `toy` plugin does."""

import os
import shutil

import anyccl
import pytest
import torch
import torch.distributed as dist
from anyccl.backend.devices import choose
from ranks import REPOSITORY, run, succeed
from test_collectives import backend_of, data, everyones, same

CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def make_accelerator(name):
    """Registers PyTorch's `privateuse1` with the operators to make, view and copy a tensor."""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(name)
    aten, memory = torch.ops.aten, []

    def alias(tensor, device):
        storage = tensor.untyped_storage()
        storage = torch._C._construct_storage_from_data_pointer(
            storage.data_ptr(), device, storage.nbytes()
        )
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        empty = torch.empty(0, dtype=tensor.dtype)
        if device.type == name:
            empty = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
        return aten.set_.source_Storage_storage_offset.redispatch(
            CPU_KERNEL, empty, storage, *place
        )

    def empty(shape, *stride, dtype=None, **_):
        memory.append((torch.empty_strided if stride else torch.empty)(shape, *stride, dtype=dtype))
        return alias(memory[-1], torch.device(name, 0))

    def copy(source, target, non_blocking=False):
        alias(target, torch.device("cpu")).copy_(alias(source, torch.device("cpu")))
        return target

    library = torch.library.Library("aten", "IMPL", "PrivateUse1")
    library.impl("empty.memory_format", empty)
    library.impl("empty_strided", empty)
    library.impl("_copy_from", copy)
    for view in aten.view.default, aten.as_strided.default:
        library.impl(view, lambda *arguments, view=view: view.redispatch(CPU_KERNEL, *arguments))
    return library


def on_accelerator(rank, name, plugins, served_by):
    os.environ["ANYCCL_PLUGIN_PATH"] = f"{plugins}:{anyccl.PREFIX}/lib/anyccl"
    _library = make_accelerator(name) if rank.number else None
    rank.join()

    def mine(count):
        return data(rank.number, count).to(name if rank.number else "cpu")

    dist.all_reduce(tensor := mine(100_000))
    same(tensor, everyones(rank, 100_000).sum(0))
    device = backend_of(dist.group.WORLD).group.collectives.device
    assert device.type == (served_by if rank.number else "cpu")
    dist.all_reduce(strided := mine(12)[::2], async_op=True).wait()
    same(strided, everyones(rank, 12).sum(0)[::2])
    dist.all_gather(parts := [mine(5) for _ in range(rank.size)], mine(5))
    same(torch.stack([part.cpu() for part in parts]), everyones(rank, 5))
    sent = dist.isend(mine(7), (rank.number + 1) % rank.size)
    dist.recv(tensor := mine(7), before := (rank.number - 1) % rank.size)
    sent.wait()
    same(tensor, data(before, 7))
    dist.barrier()


@pytest.mark.parametrize(("name", "served_by"), [("toy", "toy"), ("npu", "cpu")])
def test_it_takes_part_through_its_plugin_or_else_through_the_host(name, served_by, tmp_path):
    shutil.copytree(REPOSITORY / "examples/device-plugin", tmp_path, dirs_exist_ok=True)
    succeed("make", "-C", tmp_path, f"INCLUDE={anyccl.PREFIX}/include", "CFLAGS=-O0")
    run(on_accelerator, "cpu,cpu,cpu", name, tmp_path, served_by, backend=None)


def on_numbered_device(rank, plugins):
    _library = make_accelerator("toy")
    os.environ.update(ANYCCL_PLUGIN_PATH=str(plugins), ANYCCL_DEVICE="toy:1")
    tensor = torch.ones(3).to("toy")
    with pytest.raises(ValueError, match="ANYCCL_DEVICE is toy:1, but this rank uses toy:0"):
        choose(tensor, None, 0)
    assert choose(None, torch.device("toy", 1), 0) == torch.device("toy", 1)


def test_a_number_in_the_setting_must_agree_with_the_tensors(tmp_path):
    shutil.copytree(REPOSITORY / "examples/device-plugin", tmp_path, dirs_exist_ok=True)
    succeed("make", "-C", tmp_path, f"INCLUDE={anyccl.PREFIX}/include", "CFLAGS=-O0")
    run(on_numbered_device, "cpu", tmp_path, backend=None)
