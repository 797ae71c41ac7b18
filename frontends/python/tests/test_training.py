"""Training on several ranks against one process that has the whole batch."""

import copy
import sys

import anyccl
import pytest
import torch
import torch.distributed as dist
from ranks import REPOSITORY, run
from torch import nn
from torch.nn.parallel import DistributedDataParallel

sys.path.append(str(REPOSITORY / "examples"))
from ddp_gpt2 import Gpt2, topics


def start(rank):
    """A model on the rank's device, its twin on the CPU, and rows of real text."""
    torch.manual_seed(0)
    twin = Gpt2(layers=2, heads=2, width=32, context=16)
    text = torch.tensor(list("".join(topics.values()).encode()[: 17 * 720]))
    return copy.deepcopy(twin).to(rank.device), twin, text.view(-1, 17)


def step(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def follow(rank, model, twin, rows):
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, twin)]
    curves = []
    for batch in rows.split(24):
        own = model(batch.chunk(rank.size)[rank.number].to(rank.device))
        own.backward()
        whole = twin(batch)
        whole.backward()
        for optimizer in optimizers:
            step(optimizer)
        dist.all_reduce(own := own.detach(), dist.ReduceOp.AVG)
        curves.append([own.item(), whole.item()])
    check_curves(rank, curves)


def check_curves(rank, curves):
    shared, alone = torch.tensor(curves).T
    worst = (shared - alone).abs().max()
    rank.note(f"loss {alone[0]:.3f} -> {alone[-1]:.3f}; at most {worst:.1e} from one process")
    assert alone[-1] < alone[0] - 1
    torch.testing.assert_close(shared, alone, rtol=0, atol=2e-3)


def ddp(rank):
    model, twin, rows = start(rank)
    model.register_buffer("noise", torch.rand(3, device=rank.device) + rank.number)
    follow(rank, DistributedDataParallel(model, bucket_cap_mb=0.02), twin, rows)
    assert model.noise.max() < 1


def ddp_with_unused_parameters(rank):
    model, twin, rows = start(rank)
    model.unused = nn.Linear(2, 2, device=rank.device)
    follow(rank, DistributedDataParallel(model, find_unused_parameters=True), twin, rows)


def fsdp2(rank):
    from torch.distributed.fsdp import fully_shard

    model, twin, rows = start(rank)
    mesh = dist.init_device_mesh(rank.device, (rank.size,))
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh)
    follow(rank, model, twin, rows)
    torch.testing.assert_close(model.tokens.full_tensor().cpu(), twin.tokens, rtol=0, atol=2e-3)


def balanced(rank):
    model, twin, rows = start(rank)
    model = DistributedDataParallel(model)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, twin)]
    balancer = anyccl.balance.Balancer(len(rows), 24, limit=4 if rank.number == 1 else None)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    curves = []
    for own, batch in zip(balancer, order.split(24), strict=True):
        balancer.backward(loss := model(rows[own].to(rank.device)))
        whole = twin(rows[batch])
        whole.backward()
        for optimizer in optimizers:
            step(optimizer)
        dist.all_reduce(loss := loss.detach() * balancer.weight / rank.size)
        curves.append([loss.item(), whole.item()])
    check_curves(rank, curves)


@pytest.mark.parametrize("check", [ddp, ddp_with_unused_parameters, fsdp2, balanced])
def test_the_loss_follows_one_process(check, devices):
    run(check, devices)


def overlapping(rank):
    model = nn.Sequential(nn.Linear(600, 600), nn.Linear(600, 600), nn.Linear(600, 600))
    wrapped = DistributedDataParallel(model, bucket_cap_mb=1)

    def hook(_, bucket):
        def note(future):
            if is_last_step:
                rank.signal(f"reduced-{rank.number}")
            return future.value()[0]

        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(note)

    def hold(_):
        # Rank 0 gets here only if its first bucket does not block, and leaves only if that bucket
        # is reduced while the pass stands still.
        rank.signal(f"held-{rank.number}")
        rank.expect(f"reduced-{rank.number}")

    wrapped.register_comm_hook(None, hook)
    for is_last_step in False, False, True:
        loss = wrapped(torch.ones(600)).sum()
        if is_last_step:
            model[0].weight.register_hook(hold)
            if rank.number:
                rank.expect("held-0")
        loss.backward()
    assert (rank.folder / f"held-{rank.number}").exists()


def test_a_bucket_is_reduced_during_the_backward_pass():
    run(overlapping, "cpu,cpu")
