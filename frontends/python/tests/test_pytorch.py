"""What PyTorch builds on its dispatcher and its registry of backends. Releases differ most here."""

import gc
import os
import pickle
import re
import sys
import time
import weakref
from datetime import timedelta

import anyccl
import pytest
import torch
import torch.distributed as dist
from ranks import run, succeed
from test_collectives import backend_of, blank, data, everyones, mine, same
from torch import nn
from torch._C import _distributed_c10d as c10d
from torch.distributed import ReduceOp, distributed_c10d
from torch.nn.parallel import DistributedDataParallel


def check_sum(rank, group=None, members=slice(None)):
    dist.all_reduce(tensor := mine(rank, 9), group=group)
    same(tensor, everyones(rank, 9)[members].sum(0))


def linear(rank, seed=0):
    torch.manual_seed(seed)
    return nn.Linear(4, 4).to(rank.device)


def compiled(rank):
    def loss(model, inputs):
        return model(inputs).square().mean()

    twin = linear(rank)
    model = torch.compile(DistributedDataParallel(linear(rank)), backend="aot_eager")
    for step in range(3):
        loss(model, mine(rank, 4, step)).backward()
        loss(twin, everyones(rank, 4, step).to(rank.device)).backward()
        same(model.module.weight.grad, twin.weight.grad.cpu())

    @torch.compile(backend="aot_eager", fullgraph=True)
    def twice_the_sum(tensor):
        dist.all_reduce(tensor := 2 * tensor)
        return tensor

    same(twice_the_sum(mine(rank, 9)), 2 * everyones(rank, 9).sum(0))


def checkpoints(rank):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    wanted, folder = linear(rank).state_dict(), rank.folder / "checkpoint"
    dcp.async_save(wanted, checkpoint_id=folder).result()
    dcp.load(found := linear(rank, 1).state_dict(), checkpoint_id=folder)
    torch.testing.assert_close(found, wanted)

    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    model = linear(rank, 2)
    set_model_state_dict(model, {} if rank.number else dict(wanted), options=options)
    torch.testing.assert_close(model.state_dict(), wanted)


def tools(rank):
    from torch.distributed.tensor.debug import CommDebugMode

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        check_sum(rank)
        dist.broadcast(mine(rank, 9), 0, async_op=True).wait()
    names = {event.name for event in profile.events()}
    assert names >= {"c10d::allreduce_", "anyccl:all_reduce", "anyccl:broadcast"}
    with CommDebugMode() as mode:
        check_sum(rank)
    assert mode.get_comm_counts() == {torch.ops.c10d.allreduce_: 1}


def sparse_gradients(rank):
    def embedding():
        torch.manual_seed(0)
        return nn.Embedding(9, 3, sparse=True).to(rank.device)

    def rows(number):
        return torch.arange(number, 3 * number, device=rank.device)

    model, twin = DistributedDataParallel(embedding()), embedding()
    model(rows(rank.number)).square().sum().backward()
    for number in range(rank.size):
        (twin(rows(number)).square().sum() / rank.size).backward()
    assert model.module.weight.grad.is_sparse
    same(model.module.weight.grad.to_dense(), twin.weight.grad.to_dense().cpu())


def uneven_inputs(rank):
    """A rank has one step more than the one before, and the mean is over those that are left."""
    model = DistributedDataParallel(linear(rank))
    with model.join(divide_by_initial_world_size=False):
        for step in range(rank.number + 1):
            model.zero_grad()
            model(mine(rank, 4, step)).sum().backward()
            same(model.module.weight.grad[0], everyones(rank, 4, step)[step:].mean(0))


def builtin_hooks(rank):
    for kind in dist.BuiltinCommHookType.ALLREDUCE, dist.BuiltinCommHookType.FP16_COMPRESS:
        model = DistributedDataParallel(linear(rank))
        model._register_builtin_comm_hook(kind)
        assert model._get_ddp_logging_data()["comm_hook"] == str(kind)
        model(mine(rank, 4)).sum().backward()
        found, wanted = model.module.weight.grad[0].cpu(), everyones(rank, 4).mean(0)
        torch.testing.assert_close(found, wanted, rtol=0.01, atol=0.01)
        if kind == dist.BuiltinCommHookType.FP16_COMPRESS:
            assert torch.equal(found, found.half().float())


def timeout_in_seconds(rank):
    work = dist.all_reduce(tensor := mine(rank, 9), async_op=True)
    assert work.wait(60.0)
    same(tensor, everyones(rank, 9).sum(0))


def bitwise(rank):
    def bits(number, dtype):
        generator = torch.Generator().manual_seed(number)
        return torch.randint(-(2**62), 2**62, (5 * rank.size,), generator=generator).to(dtype)

    ops = {ReduceOp.BAND: torch.bitwise_and, ReduceOp.BOR: torch.bitwise_or}
    for op, reference in (ops | {ReduceOp.BXOR: torch.bitwise_xor}).items():
        for dtype in torch.bool, torch.uint8, torch.int16, torch.int64:
            wanted = bits(0, dtype)
            for number in range(1, rank.size):
                wanted = reference(wanted, bits(number, dtype))
            tensor = bits(rank.number, dtype).to(rank.device)
            dist.reduce_scatter_tensor(part := tensor.new_empty(5), tensor, op)
            assert torch.equal(part.cpu(), wanted.split(5)[rank.number])
            dist.all_reduce(tensor, op)
            assert torch.equal(tensor.cpu(), wanted)


@pytest.mark.parametrize(
    "check",
    [
        compiled,
        checkpoints,
        tools,
        sparse_gradients,
        uneven_inputs,
        builtin_hooks,
        timeout_in_seconds,
        bitwise,
    ],
)
def test_what_works_on_gloo(check, devices):
    run(check, devices)


def sharded_tensor(rank):
    from torch.distributed._shard import shard_parameter, sharding_spec

    places = [f"rank:{number}/cpu" for number in range(rank.size)]
    shard_parameter(model := linear(rank), "weight", sharding_spec.ChunkShardingSpec(0, places))
    model.weight.gather(0, whole := None if rank.number else blank(rank, 4, 4))
    if rank.number == 0:
        same(whole, linear(rank).weight.detach())


def test_a_sharded_tensor_is_gathered_without_a_gpu():
    run(sharded_tensor, "cpu,cpu")


def flights(rank):
    check_sum(rank)
    dist.broadcast(mine(rank, 5), 0, async_op=True).wait()
    dist.barrier()
    own = {"backend": "anyccl"} if "backend" in c10d._dump_fr_trace.__doc__ else {}
    first, second, _ = pickle.loads(c10d._dump_fr_trace(**own))["entries"]
    for entry, name, size in (first, "all_?reduce", 9), (second, "broadcast", 5):
        assert re.search(f":{name}$", entry["profiling_name"]), entry["profiling_name"]
        assert (entry["input_sizes"], entry["retired"]) == ([[size]], True)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="only PyTorch's own backends can record")
def test_the_flight_recorder_has_each_call():
    run(flights, "cpu,cpu")


def test_the_backend_is_found_without_an_import():
    program = """
import sys, torch, torch.distributed as dist
assert "anyccl" not in sys.modules
dist.init_process_group("anyccl", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(x := torch.ones(1))
print(dist.group.WORLD.name(), x.item())
"""
    assert succeed(sys.executable, "-c", program) == "anyccl 1.0\n"


def timeouts(rank):
    short = timedelta(seconds=0.5)

    def after_set_timeout(group):
        (getattr(dist, "set_timeout", None) or distributed_c10d._set_pg_timeout)(short, group)
        dist.all_reduce(mine(rank, 9), group=group)

    def barrier(group):
        group.barrier(timeout=short).wait()

    for call, origin in (after_set_timeout, "group"), (barrier, "call"):
        for is_first in True, False:
            group, name = dist.new_group(), f"{origin}-{is_first}"
            if not is_first:
                check_sum(rank, group)
            if rank.number == 0:
                with pytest.raises(anyccl.Timeout, match=f"rank 1.* the {origin}'s timeout"):
                    call(group)
                rank.signal(name)
            rank.expect(name)
            group.abort()

    # A call's timeout ends with it.
    check_sum(rank)
    dist.group.WORLD.barrier(timeout=timedelta(seconds=2)).wait()
    time.sleep(2.5 * rank.number)
    check_sum(rank)


def test_a_timeout_can_be_set_later_or_for_one_call():
    run(timeouts, "cpu,cpu")


def monitored_barriers(rank):
    dist.monitored_barrier()
    if rank.number != 1:
        with pytest.raises(anyccl.Error, match="Rank 1 failed to pass monitoredBarrier in 2000 ms"):
            dist.monitored_barrier(timeout=timedelta(seconds=2))
    check_sum(rank)
    group = dist.new_group()
    if rank.number == 0:
        with pytest.raises(anyccl.Timeout, match="Ranks 1, 2 failed"):
            dist.monitored_barrier(group, timedelta(0), wait_all_ranks=True)
    check_sum(rank, group)


def test_a_monitored_barrier_names_the_late_ranks():
    run(monitored_barriers, "cpu,cpu,cpu")


def splits(rank):
    # PyTorch splits only a group that has a device, and some releases only with an accelerator.
    torch.accelerator.is_available = lambda: True
    torch.accelerator.current_accelerator = lambda **_: torch.device(rank.device)
    dist.group.WORLD.bound_device_id = torch.device(rank.device, 0)
    parts = [[0, 2], [1]] if rank.size > 2 else [[0], [1]]
    (own,) = [part for part in parts if rank.number in part]
    group = dist.split_group(split_ranks=parts)
    assert dist.get_process_group_ranks(group) == own
    check_sum(rank, group, own)
    assert backend_of(group, "cuda").name() == "anyccl"

    group = dist.split_group(split_ranks=[[0, 1]])
    if rank.number < 2:
        check_sum(rank, group, [0, 1])
        check_sum(rank, dist.split_group(group, [[0], [1]]), [rank.number])
    else:
        assert group in (None, dist.GroupMember.NON_GROUP_MEMBER)


def test_a_group_splits(devices):
    run(splits, devices)


def shrinks(rank, dies):
    check_sum(rank)
    rank.signal(f"summed-{rank.number}")
    if rank.number == 1:
        for other in 0, 2:
            rank.expect(f"summed-{other}" if dies else f"shrunk-{other}")
        os._exit(0)
    if dies:
        with pytest.raises(anyccl.RemoteError, match="rank 1 on host"):
            check_sum(rank)
    group = dist.shrink_group([1], shrink_flags=distributed_c10d.SHRINK_ABORT if dies else 0)
    rank.signal(f"shrunk-{rank.number}")
    assert group is dist.group.WORLD
    assert (dist.get_rank(), dist.get_world_size()) == (rank.number // 2, 2)
    check_sum(rank, members=[0, 2])
    dist.broadcast_object_list(items := [rank.number], group_src=1)
    assert items == [2]


@pytest.mark.parametrize("dies", [False, True])
def test_a_group_shrinks(dies):
    run(shrinks, "cpu,cpu,cpu", dies)


def many_groups(rank):
    for _ in range(2):
        check_sum(rank, group := dist.new_group())
        (dist.recv if rank.number else dist.send)(torch.ones(1), 1 - rank.number, group, tag=1)
        freed = weakref.ref(backend_of(group).group)
        dist.destroy_process_group(group)
        del group
        # The first collection may only release what C++ has held.
        for _ in range(2):
            gc.collect()
        assert freed() is None


def test_a_destroyed_group_is_freed():
    run(many_groups, "cpu,cpu")


def beside_gloo(rank):
    assert isinstance(backend_of(dist.group.WORLD), dist.ProcessGroupGloo)
    own = backend_of(dist.group.WORLD, "cuda")
    for group in None, dist.new_group():
        dist.all_reduce(tensor := data(rank.number, 9), group=group)
        same(tensor, everyones(rank, 9).sum(0))
    assert own.group.collectives is None
    model = DistributedDataParallel(linear(rank))
    model(mine(rank, 4)).sum().backward()
    same(model.module.weight.grad[0], everyones(rank, 4).mean(0))
    assert (own.group.collectives is not None) == (rank.device == "cuda")
    dist.barrier()


@pytest.mark.parametrize("ranks", ["cpu,cpu", pytest.param("cuda,cuda", marks=pytest.mark.gpu)])
def test_each_device_has_its_backend(ranks):
    run(beside_gloo, ranks, backend="cpu:gloo,cuda:anyccl")


def in_debug_mode(rank):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    rank.join()
    check_sum(rank)
    dist.all_gather_into_tensor(whole := blank(rank, 2, 9), mine(rank, 9), async_op=True).wait()
    same(whole, everyones(rank, 9))


def test_the_detailed_debug_mode_works():
    run(in_debug_mode, "cpu,cpu", backend=None)
