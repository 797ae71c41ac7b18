"""Each of PyTorch's collectives, against arithmetic that every rank can do alone."""

import os

import anyccl
import pytest
import torch
import torch.distributed as dist
from ranks import run
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional

# More than a link holds, so that a sender must wait for its receiver.
LARGE = 6 << 20


def data(rank, count, seed=0):
    """Numbers from 1 to 3: sums and products of three are exact in every type."""
    generator = torch.Generator().manual_seed(1000 * seed + rank)
    return torch.randint(1, 4, (count,), generator=generator, dtype=torch.float32)


def mine(rank, count, seed=0):
    return data(rank.number, count, seed).to(rank.device)


def everyones(rank, count, seed=0):
    return torch.stack([data(each, count, seed) for each in range(rank.size)])


def blank(rank, *shape):
    return torch.full(shape, -1.0, device=rank.device)


def same(found, wanted):
    torch.testing.assert_close(found.cpu(), wanted.to(found.dtype))


def backend_of(group, device="cpu"):
    return group._get_backend(torch.device(device))


def reductions(rank):
    types = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
    types += [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
    ops = {ReduceOp.SUM: torch.sum, ReduceOp.PRODUCT: torch.prod}
    ops |= {ReduceOp.MAX: torch.amax, ReduceOp.MIN: torch.amin}
    for dtype in types:
        for op, reference in ops.items():
            tensor = mine(rank, 1001).to(dtype)
            dist.all_reduce(tensor, op)
            same(tensor, reference(everyones(rank, 1001), 0))
    for count in 0, 1, 1 << 20:
        tensor = mine(rank, count)
        dist.all_reduce(tensor, ReduceOp.AVG, async_op=True).wait()
        same(tensor, everyones(rank, count).mean(0))

    truths = mine(rank, 50) > 2
    dist.all_reduce(truths)
    assert truths.view(torch.uint8).tolist() == (everyones(rank, 50) > 2).any(0).int().tolist()
    tensor = mine(rank, 9) * (1 + 2j)
    dist.all_reduce(tensor)
    same(tensor, everyones(rank, 9).sum(0) * (1 + 2j))
    tensor = mine(rank, 9)
    dist.all_reduce(tensor, dist._make_nccl_premul_sum(float(rank.number)))
    same(tensor, torch.arange(float(rank.size)) @ everyones(rank, 9))

    tensor = mine(rank, 77)
    dist.reduce(tensor, 1)
    same(tensor, everyones(rank, 77).sum(0) if rank.number == 1 else data(rank.number, 77))

    sums, whole = everyones(rank, 5 * rank.size).sum(0), mine(rank, 5 * rank.size)
    for call in (dist.reduce_scatter_tensor, lambda o, i: dist.reduce_scatter(o, list(i.split(5)))):
        call(output := blank(rank, 5), whole)
        same(output, sums.split(5)[rank.number])
    sizes = [*range(rank.size - 1), len(sums) - sum(range(rank.size - 1))]
    dist.reduce_scatter(output := blank(rank, sizes[rank.number]), list(whole.split(sizes)))
    same(output, sums.split(sizes)[rank.number])


def movement(rank):
    size, me = rank.size, rank.number
    dist.broadcast(tensor := mine(rank, 300_000), 1)
    same(tensor, data(1, 300_000))
    dist.all_gather_into_tensor(whole := blank(rank, size, 7), mine(rank, 7))
    same(whole, everyones(rank, 7))
    dist.all_gather(parts := list(blank(rank, size, 7)), mine(rank, 7))
    same(torch.stack(parts), everyones(rank, 7))
    dist.all_gather(parts := [blank(rank, 3 * r) for r in range(size)], mine(rank, 3 * me))
    same(torch.cat(parts), torch.cat([data(r, 3 * r) for r in range(size)]))

    parts = list(blank(rank, size, 7)) if me == 1 else None
    dist.gather(mine(rank, 7), parts, dst=1)
    if parts:
        same(torch.stack(parts), everyones(rank, 7))
    dist.scatter(tensor := blank(rank, 7), parts, src=1)
    same(tensor, data(me, 7))
    if hasattr(dist, "gather_single"):
        whole = blank(rank, size * 7) if me == 1 else None
        dist.gather_single(mine(rank, 7), whole, dst=1)
        if me == 1:
            same(whole, everyones(rank, 7).flatten())

    dist.all_to_all_single(whole := blank(rank, 4 * size), mine(rank, 4 * size))
    same(whole, everyones(rank, 4 * size)[:, 4 * me : 4 * me + 4].flatten())
    dist.all_to_all_single(whole, whole)
    same(whole, data(me, 4 * size))
    # Rank a has a + 2b rows for rank b.
    gives = [mine(rank, 2 * (me + 2 * b), seed=b).view(me + 2 * b, 2) for b in range(size)]
    wanted = torch.cat(
        [data(a, 2 * (a + 2 * me), seed=me).view(a + 2 * me, 2) for a in range(size)]
    )
    rows = [a + 2 * me for a in range(size)]
    whole = blank(rank, sum(rows), 2)
    dist.all_to_all_single(whole, torch.cat(gives), rows, [len(each) for each in gives])
    same(whole, wanted)
    dist.all_to_all(parts := [blank(rank, each, 2) for each in rows], gives)
    same(torch.cat(parts), wanted)


def coalesced(rank):
    size, counts = rank.size, [3, 1000, 40]
    tensors = [mine(rank, count) for count in counts]
    gathered = [blank(rank, size * count) for count in counts]
    with dist._coalescing_manager(async_ops=True) as manager:
        for whole, tensor in zip(gathered, tensors):
            dist.all_gather_into_tensor(whole, tensor)
    manager.wait()
    lists = [[blank(rank, count) for count in counts] for _ in range(size)]
    dist.all_gather_coalesced(lists, tensors)
    with dist._coalescing_manager(device=torch.device(rank.device)):
        for tensor in tensors:
            dist.all_reduce(tensor)
    shards = [blank(rank, count) for count in counts]
    with dist._coalescing_manager():
        for shard, whole in zip(shards, gathered):
            dist.reduce_scatter_tensor(shard, whole)
    for index, count in enumerate(counts):
        same(gathered[index], everyones(rank, count).flatten())
        same(torch.stack([each[index] for each in lists]), everyones(rank, count))
        same(tensors[index], everyones(rank, count).sum(0))
        same(shards[index], size * data(rank.number, count))

    # These come through PyTorch's C++.
    world, all = dist.group.WORLD, everyones(rank, 2 * size)
    own, part = mine(rank, 2 * size), slice(2 * rank.number, 2 * rank.number + 2)
    same(functional.all_reduce(own, "sum", world) + 0, all.sum(0))
    same(functional.all_gather_tensor(own, 0, world) + 0, all.flatten())
    same(functional.reduce_scatter_tensor(own, "max", 0, world) + 0, all.amax(0)[part])
    same(functional.all_to_all_single(own, None, None, world) + 0, all[:, part].flatten())


def objects(rank):
    # Before any tensor has shown which device the rank is on.
    dist.barrier()
    dist.all_gather_object(found := [None] * rank.size, {"rank": "x" * rank.number})
    assert found == [{"rank": "x" * each} for each in range(rank.size)]
    dist.broadcast_object_list(items := [rank.number, "text"], src=1)
    assert items == [1, "text"]
    dist.gather_object(rank.number, found if rank.number == 0 else None)
    dist.scatter_object_list(own := [None], [-each for each in range(rank.size)], src=1)
    assert own == [-rank.number]
    if rank.number == 0:
        assert found == list(range(rank.size))
        dist.send_object_list([{1, 2}], dst=1)
    if rank.number == 1:
        dist.recv_object_list(own, src=0)
        assert own == [{1, 2}]
    dist.all_reduce(tensor := mine(rank, 5))
    same(tensor, everyones(rank, 5).sum(0))
    assert backend_of(dist.group.WORLD).group.collectives.device.type == rank.device

    rank.signal(f"arrived-{rank.number}")
    work = dist.all_reduce(tensor, async_op=True)
    dist.barrier()
    assert len(list(rank.folder.glob("arrived-*"))) == rank.size and work.is_completed()


def awkward_tensors(rank):
    matrix = mine(rank, 12).view(3, 4)
    dist.all_reduce(matrix[:, 1], async_op=True).wait()
    wanted = data(rank.number, 12).view(3, 4)
    wanted[:, 1] = everyones(rank, 12).sum(0).view(3, 4)[:, 1]
    same(matrix, wanted)
    # Ranks need not lay a tensor out alike.
    matrix = mine(rank, 12).view(3, 4)
    matrix = matrix.T.contiguous().T if rank.number else matrix
    dist.broadcast(matrix, 0)
    same(matrix, data(0, 12).view(3, 4))
    with torch.inference_mode():
        strided = mine(rank, 12)[::2]
        dist.all_reduce(strided, async_op=True).wait()
        same(strided, everyones(rank, 12).sum(0)[::2])
    dist.all_reduce(scalar := torch.tensor(2.0, device=rank.device, requires_grad=True))
    assert scalar.item() == 2 * rank.size
    # On the CPU, whatever the rank's device.
    future = dist.all_reduce(data(rank.number, 9), async_op=True).get_future()
    same(future.wait()[0], everyones(rank, 9).sum(0))


def mistakes(rank):
    tensor = mine(rank, 7)
    with pytest.raises(anyccl.ArgumentError, match="is not . of 7"):
        dist.all_gather_into_tensor(blank(rank, 8), tensor)
    with pytest.raises(anyccl.ArgumentError, match="do not split"):
        dist.all_to_all_single(blank(rank, 7), tensor)
    with pytest.raises(anyccl.Unsupported, match="BXOR"):
        dist.all_reduce(tensor, ReduceOp.BXOR)
    with pytest.raises(anyccl.Unsupported, match="dense"):
        dist.all_reduce(tensor.cpu().to_sparse(), ReduceOp.MAX)
    with pytest.raises(anyccl.ArgumentError, match="no rank 9"):
        dist.group.WORLD.broadcast(tensor, 9)
    dist.all_reduce(tensor)
    same(tensor, everyones(rank, 7).sum(0))


def sub_groups(rank):
    last = rank.size - 1
    for members in [0, last], [1], list(range(1, rank.size)):
        group = dist.new_group(members)
        if rank.number in members:
            dist.all_reduce(tensor := mine(rank, 9), group=group)
            same(tensor, everyones(rank, 9)[members].sum(0))
            dist.broadcast(tensor := mine(rank, 9), members[-1], group=group)
            same(tensor, data(members[-1], 9))
            assert dist.get_backend(group) == group.name() == "anyccl"
            dist.destroy_process_group(group)
    # Again, with a store that has been used.
    dist.destroy_process_group()
    rank.join(device_id=torch.device("cuda:0") if rank.device == "cuda" else None)
    dist.all_reduce(tensor := mine(rank, 9))
    same(tensor, everyones(rank, 9).sum(0))


def batches(rank):
    me, size = rank.number, rank.size
    after, before = (me + 1) % size, (me - 1) % size
    for count in 5, LARGE, 5:
        received, own = blank(rank, count), blank(rank, 3)
        operations = [
            dist.P2POp(dist.isend, mine(rank, count), after),
            dist.P2POp(dist.isend, mine(rank, 3), me),
            dist.P2POp(dist.irecv, own, me),
            dist.P2POp(dist.irecv, received, before),
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        same(received, data(before, count))
        same(own, data(me, 3))


def messages(rank):
    me, size = rank.number, rank.size
    after, before = (me + 1) % size, (me - 1) % size
    # Every rank sends first. On a GPU, only a batch promises that for more than a link holds.
    count = 1000 if os.getenv("CHECK_ON_GPU") else LARGE
    for _ in range(2):
        sent = dist.isend(mine(rank, count), after)
        dist.recv(received := blank(rank, count), before)
        sent.wait()
        same(received, data(before, count))

    # A receive holds up neither a collective nor another tag.
    if me == 0:
        early = dist.irecv(first := blank(rank, 4), 1, tag=1)
    dist.all_reduce(mine(rank, 4))
    if me == 0:
        dist.recv(second := blank(rank, LARGE), 1, tag=2)
        early.wait()
        same(torch.cat([first, second]), torch.cat([data(1, 4, 1), data(1, LARGE, 2)]))
    if me == 1:
        dist.send(mine(rank, LARGE, 2), 0, tag=2)
        dist.send(mine(rank, 4, 1), 0, tag=1)
    dist.barrier()
    # Destroying the group must not wait for this.
    dist.irecv(blank(rank, 4), before, tag=3)
    with pytest.raises(
        anyccl.Error, match=f"receive of 16 bytes from rank {before}|rank {before} on"
    ):
        dist.destroy_process_group()


def overlap(rank):
    dist.all_reduce(mine(rank, 1000))
    dist.barrier()
    tensor = mine(rank, 1000)
    if rank.number:
        rank.expect("started")
    work = dist.all_reduce(tensor, async_op=True)
    if rank.number == 0:
        assert not work.is_completed()
        rank.signal("started")
        # The others finish while this rank makes no call.
        rank.expect("done-1")
    work.wait()
    same(tensor, everyones(rank, 1000).sum(0))
    rank.signal(f"done-{rank.number}")

    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    twice = dist.all_reduce(mine(rank, 9), async_op=True).get_future().then(again)
    same(twice.wait(), rank.size * everyones(rank, 9).sum(0))


@pytest.mark.parametrize(
    "check",
    [
        *(reductions, movement, coalesced, objects, awkward_tensors),
        *(mistakes, sub_groups, batches, messages, overlap),
    ],
)
def test_backend(check, devices):
    run(check, devices)


def stream_order(rank):
    count, busy = 1 << 20, 200_000_000
    own, wanted = mine(rank, count), everyones(rank, count).sum(0)
    for stream in torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream():
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            # The call follows a slow producer, and both kinds of wait order the consumer.
            for by_future in False, True:
                tensor = torch.zeros_like(own)
                torch.cuda._sleep(busy * (1 + rank.number))
                tensor += own
                work = dist.all_reduce(tensor, async_op=True)
                (work.get_future() if by_future else work).wait()
                same(tensor.clone(), wanted)

            # An input that is dropped at once is not reused while the other rank is late.
            whole = blank(rank, count // rank.size)
            torch.cuda._sleep(busy * rank.number)
            work = dist.reduce_scatter_tensor(whole, own.clone(), async_op=True)
            del work
            junk = [torch.full_like(own, 99) for _ in range(4)]
            dist.barrier()
            same(whole, wanted.chunk(rank.size)[rank.number])
            del junk


def through_the_host(rank):
    os.environ["ANYCCL_DEVICE"] = "cpu"
    with pytest.warns(UserWarning, match="through host memory"):
        dist.all_reduce(tensor := mine(rank, 1000), async_op=True).wait()
    same(tensor, everyones(rank, 1000).sum(0))


@pytest.mark.gpu
@pytest.mark.parametrize("check", [stream_order, through_the_host])
def test_gpus(check):
    run(check, "cuda,cuda")
