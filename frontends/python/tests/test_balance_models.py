"""The balancer with micro-batches, and with models that are spread over the ranks."""

import copy
import itertools
import time

import pytest
import torch
import torch.distributed as dist
from anyccl.balance import Balancer, propose_stages
from anyccl.balance.pipeline import Costs, partition
from ranks import run, run_preloaded
from test_balance import gather, pretend_time
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

BATCH = 24


def language_model(device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 7))
    # DDP broadcasts it in a step's first forward pass.
    model.register_buffer("unused", torch.ones(1))
    return model.double().to(device)


def texts(count):
    """Tokens and labels of unequal lengths. Some labels are ignored, and in some rows all."""
    generator = torch.Generator().manual_seed(1)
    lengths = torch.randint(1, 30, (count,), generator=generator).tolist()
    rows = [torch.randint(7, (length, 2), generator=generator) for length in lengths]
    for row in rows:
        row[: torch.randint(6, (), generator=generator), 1] = -100
    return rows, lengths


def collate(rows):
    x, y = pad_sequence(rows, batch_first=True, padding_value=-100).unbind(-1)
    return x.clamp(min=0), y


def labels_in(batch):
    return (batch[1] != -100).sum()


def by_tokens(model, batch, device="cpu"):
    x, y = (each.to(device) for each in batch)
    return functional.cross_entropy(model(x).flatten(0, 1), y.flatten())


def by_samples(model, batch, device="cpu"):
    return model(batch[0][:, 0].to(device)).square().mean()


def whole_batches(rows):
    return DataLoader(rows, BATCH, sampler=DistributedSampler(rows, 1, 0), collate_fn=collate)


def same_gradients(model, twin):
    for found, wanted in zip(model.parameters(), twin.parameters(), strict=True):
        whole = found.grad.full_tensor() if hasattr(found.grad, "full_tensor") else found.grad
        torch.testing.assert_close(whole, wanted.grad, rtol=0, atol=1e-12)
        found.grad = wanted.grad = None


def accumulates(rank):
    rows, lengths = texts(4 * BATCH + 1)
    twin = language_model(rank.device)
    for loss, wrapping in itertools.product([by_tokens, by_samples], ["free", "unseen", "static"]):
        model = DistributedDataParallel(copy.deepcopy(twin), static_graph=wrapping == "static")
        options = {"model": None if wrapping == "unseen" else model, "accumulate": True}
        options["lengths"] = lengths if loss is by_tokens else None
        balancer = Balancer(len(rows), BATCH, limit=[1, 5][rank.number], **options)
        loader = DataLoader(rows, batch_sampler=balancer.sampler, collate_fn=collate)
        steps = balancer.steps(loader, count=labels_in if loss is by_tokens else None)
        for number, (step, whole) in enumerate(zip(steps, whole_batches(rows), strict=True)):
            total = 0
            for batch in step:
                assert len(batch[0]) <= [1, 5][rank.number]
                (weighted := balancer.weigh(loss(model, batch, rank.device))).backward()
                total += weighted.item()
            (wanted := loss(twin, whole, rank.device)).backward()
            same_gradients(model, twin)
            assert sum(gather(total)) / 2 == pytest.approx(wanted.item())
            first, second = gather(len(step))
            assert first > second if wrapping == "free" and number < 4 else first == second


def test_micro_batches_give_the_gradient_of_one_process():
    run(accumulates, "cpu,cpu")


def misuses(rank):
    rows, _ = texts(BATCH)

    def train(message, after=lambda model: None, loss=by_samples, **options):
        model = DistributedDataParallel(language_model())
        balancer = Balancer(len(rows), BATCH, limit=4, accumulate=True, model=model)
        loader = DataLoader(rows, batch_sampler=balancer.sampler, collate_fn=collate)
        with pytest.raises((RuntimeError, ValueError), match=message):
            for step in balancer.steps(loader):
                for batch in step:
                    balancer.backward(loss(model, batch), **options)
                    if after(model) == "break":
                        break

    train("count=", loss=by_tokens)
    train("count=function", loss=by_tokens, over=3)
    train("zeroed, clipped", lambda model: model.zero_grad())
    train("zeroed, clipped", lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    train("lockstep=True", lambda _: dist.all_reduce(torch.ones(1)))
    train("before its last micro-batch", lambda _: "break")
    with pytest.raises(ValueError, match="checksum of lengths"):
        Balancer(2, 2, lengths=[1, 1 + rank.number])
    with pytest.raises(ValueError, match="each of the 3 samples"):
        Balancer(3, 2, lengths=[1, 1])


def test_what_would_spoil_an_accumulated_gradient_is_refused():
    run(misuses, "cpu,cpu")


def counts_tokens(rank):
    spend, (rows, lengths) = pretend_time(), texts(60 * BATCH)
    model = DistributedDataParallel(language_model())
    balancer = Balancer(len(rows), BATCH, limit=3, accumulate=True, lengths=lengths, model=model)
    loader = DataLoader(rows, batch_sampler=balancer.sampler, collate_fn=collate, num_workers=1)
    times = []
    for step in balancer.steps(loader, count=labels_in):
        times.append(0)
        for batch in step:
            spend(seconds := batch[0].numel() * (1 + rank.number))
            times[-1] += seconds
            balancer.backward(by_tokens(model, batch))
    fast, slow = torch.tensor(gather(times[20:]))
    assert (2 * fast + slow).sum() / (3 * torch.maximum(fast, slow)).sum() > 0.97


def test_the_ranks_end_each_step_together_although_lengths_differ():
    run(counts_tokens, "cpu,cpu")


def until_the_slow_rank_has_less(rank, model, twin, is_slow, **options):
    """The ranks meet after the delay and before the backward pass, so all take equally long."""
    rows, _ = texts(300 * BATCH)
    balancer = Balancer(len(rows), BATCH, limit=16, accumulate=True, model=model, **options)
    loader = DataLoader(rows, batch_sampler=balancer.sampler, collate_fn=collate)
    for step, whole in zip(balancer.steps(loader, count=labels_in), whole_batches(rows)):
        for batch in step:
            time.sleep(0.01 * len(batch[0]) * is_slow)
            balancer.backward(by_tokens(model, batch, rank.device))
        by_tokens(twin, whole, rank.device).backward()
        same_gradients(model, twin)
        if balancer.shares[0] >= 3 * balancer.shares[1]:
            assert gather(balancer.shares) == [balancer.shares] * rank.size
            return
    pytest.fail(f"the shares are still {balancer.shares}, with times of {balancer.seconds}")


def fsdp2(rank):
    from torch.distributed.fsdp import fully_shard

    model, twin = language_model(rank.device), language_model(rank.device)
    mesh = dist.init_device_mesh(rank.device, (2,))
    for module in model[1], model[3], model:
        fully_shard(module, mesh=mesh)
    until_the_slow_rank_has_less(rank, model, twin, rank.number == 1)


@pytest.mark.parametrize("backend", ["anyccl", "gloo"])
def test_waiting_under_fsdp2_is_not_taken_for_work(backend):
    run(fsdp2, "cpu,cpu", backend=backend)


def tensor_parallel(rank, is_sharded):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    model, twin = language_model(), language_model()
    shape = (2, 2) if is_sharded else (1, 2)
    mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
    plan = {"1": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, mesh["tp"], plan)
    if is_sharded:
        fully_shard(model, mesh=mesh["dp"])
    with pytest.raises(ValueError, match="tensor-parallel group"):
        Balancer(100, BATCH, model=model)
    group = mesh["dp"].get_group()
    if is_sharded:
        until_the_slow_rank_has_less(rank, model, twin, rank.number == 3, group=group)
        return
    # Rank 0 waits for rank 1 in DTensor's operators, and each has a balancer of its own.
    balancer, busy = Balancer(BATCH * 10, BATCH, group=group), []
    for _ in balancer:
        time.sleep(0.2 * rank.number)
        balancer.backward(model(torch.ones(BATCH, dtype=torch.long)).square().mean())
        busy += balancer.seconds
    waiting, working = gather(min(busy))
    assert waiting < working - 0.1


def test_a_replica_is_as_slow_as_its_slowest_rank():
    run(tensor_parallel, "cpu,cpu,cpu,cpu", True)


def test_waiting_under_tensor_parallelism_is_not_taken_for_work():
    run(tensor_parallel, "cpu,cpu", False, backend="gloo")


@pytest.mark.gpu
@pytest.mark.parametrize("check", [accumulates, fsdp2])
def test_over_the_preloaded_nccl(check):
    run_preloaded(check, "cuda,cuda")


def keeps_subclasses_whole(_):
    class Own(dist.ProcessGroup):
        def barrier(self, *arguments):
            calls.append("barrier")
            return super().barrier(*arguments)

    calls = []
    for _ in Balancer(1, 1):
        with pytest.raises(RuntimeError, match="[Bb]ackend"):
            Own(0, 1).barrier(dist.BarrierOptions())
    assert calls == ["barrier"]


def test_timing_the_waits_leaves_a_process_group_in_python_as_it_was():
    run(keeps_subclasses_whole, "cpu", backend="gloo")


def stages(rank):
    spend = pretend_time()
    layers = [nn.Linear(8, 8, bias=False) for _ in range(9)]
    for layer in layers:
        layer.register_forward_hook(lambda *_: spend(1 + rank.number))
    sample = torch.ones(4, 8)
    found = propose_stages(layers, sample)
    assert (found.layers, found.seconds) == ([range(6), range(6, 9)], [6, 6])
    # A weight with its gradient and two states, and the input of each micro-batch in flight.
    first, second = 4 * 256 + 2 * 128, 4 * 256 + 128
    assert found.bytes == [6 * first, 3 * second]
    bounded = propose_stages(layers, sample, memory=[5 * first - 1, None][rank.number])
    assert bounded.layers == [range(4), range(4, 9)]
    with pytest.raises(ValueError, match="no split of 9 layers"):
        propose_stages(layers, sample, memory=4 * first)
    assert all(layer.weight.grad is None for layer in layers)


def test_stages_follow_speed_and_memory():
    run(stages, "cpu,cpu")


def test_no_split_of_the_layers_that_fits_is_faster():
    def total(numbers, stage):
        return sum(numbers[stage.start : stage.stop])

    torch.manual_seed(0)
    for _ in range(100):
        ranks = [Costs(*torch.randint(1, 10, (2, 8)).tolist(), memory=30) for _ in range(3)]
        times = {}
        for a, b in itertools.combinations(range(1, 8), 2):
            split = range(a), range(a, b), range(b, 8)
            if all(total(costs.bytes, stage) <= 30 for costs, stage in zip(ranks, split)):
                times[split] = max(total(c.seconds, stage) for c, stage in zip(ranks, split))
        assert times[tuple(partition(8, ranks).layers)] == min(times.values())
