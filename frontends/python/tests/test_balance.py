"""The balancer in real training loops."""

import copy
import itertools
import time
import types

import pytest
import torch
import torch.distributed as dist
from anyccl.balance import Balancer, clock, largest_batch
from ranks import run, run_preloaded
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

BACKENDS = pytest.mark.parametrize("backend", ["anyccl", "gloo"])


def gather(own):
    dist.all_gather_object(everyones := [None] * dist.get_world_size(), own)
    return everyones


def pretend_time():
    """Puts the balancer on a clock that only the function given here moves."""
    now = [0.0]
    clock.time = types.SimpleNamespace(perf_counter=lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def gradients(rank):
    torch.manual_seed(0)
    twin = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1)).double().to(rank.device)
    x, y = torch.randn(101, 6, dtype=torch.float64).to(rank.device).split(5, 1)
    model = DistributedDataParallel(copy.deepcopy(twin))
    balancer = Balancer(len(x), 20, limit=3 if rank.number == 0 else None)
    totals = []
    for own in balancer:
        balancer.backward(functional.mse_loss(model(x[own]), y[own]))
        parts = zip(gather(own), balancer.shares)
        whole = [index for share, size in parts for index in share[:size]]
        functional.mse_loss(twin(x[whole]), y[whole]).backward()
        for found, wanted in zip(model.parameters(), twin.parameters()):
            torch.testing.assert_close(found.grad, wanted.grad, rtol=0, atol=1e-14)
            found.grad = wanted.grad = None
        assert balancer.shares[0] <= 3
        totals.append(len(whole))
    assert totals == [20, 20, 20, 20, 20, 1]


@BACKENDS
def test_the_balanced_gradient_equals_that_of_one_process(backend):
    run(gradients, "cpu,cpu,cpu", backend=backend)


def text(rank):
    """A model, its twin, and rows of tokens of unequal length."""
    torch.manual_seed(0)
    twin = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7)).double().to(rank.device)
    x, y = torch.randint(7, (2, 24, 9), device="cpu").to(rank.device)
    y[(torch.arange(9) >= torch.randint(1, 10, (24, 1))).to(rank.device)] = -100
    return DistributedDataParallel(copy.deepcopy(twin)), twin, x, y


def entropy(model, x, y, **options):
    return functional.cross_entropy(model(x).flatten(0, 1), y.flatten(), **options)


def same_gradients(model, twin):
    for found, wanted in zip(model.parameters(), twin.parameters()):
        torch.testing.assert_close(found.grad, wanted.grad, rtol=0, atol=1e-12)
        found.grad = wanted.grad = None


def tokens(rank):
    model, twin, x, y = text(rank)
    # In the first batch, rank 0 has no token at all.
    y[:3] = -100
    balancer = Balancer(len(x), 8, limit=3 if rank.number == 0 else None, shuffle=False)
    for step, own in enumerate(balancer):
        count, whole = (y[own] != -100).sum(), slice(8 * step, 8 * step + 8)
        loss = entropy(model, x[own], y[own])
        if step == 1:
            balancer.weigh(loss, over=count.item()).backward()
        else:
            balancer.backward(loss, over=count)
        entropy(twin, x[whole], y[whole]).backward()
        same_gradients(model, twin)
        assert balancer.weight == pytest.approx((2 * count / (y[whole] != -100).sum()).item())


def losses(rank):
    model, twin, x, y = text(rank)

    def each(model, x, y):
        return entropy(model, x, y, reduction="none").view(y.shape)

    def penalty(model):
        return 0.1 * sum(weights.square().sum() for weights in model.parameters())

    class Opaque(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, value: value.clone())

    of_samples = [
        lambda m, x, y: entropy(m, x, y.clamp(min=0), label_smoothing=0.25) / 4 + penalty(m),
        lambda m, x, y: entropy(m, x, y, reduction="sum") / len(x),
        lambda m, x, y: (each(m, x, y).sum(-1) / (y != -100).sum(-1)).mean(),
        lambda m, x, y: each(m, x, y).mean(-2).sum(),
        lambda m, x, y: torch.stack([(out := m(x)).mean(), out.abs().mean()]).mean(),
    ]
    others = [
        entropy,
        lambda m, x, y: entropy(m, x, y).float().mean() / 4 + penalty(m),
        lambda m, x, y: each(m, x, y)[y != -100].mean(),
        lambda m, x, y: each(m, x, y).sum() / (y != -100).sum(),
        lambda m, x, y: each(m, x, y).sum() * (1 / (y != -100).sum().item()),
        lambda m, x, y: (each(m, x, y) * ((y != -100) / (y != -100).sum())).sum(),
        lambda m, x, y: (each(m, x, y) * ((y != -100) / (y != -100).double().mean())).mean(),
        lambda m, x, y: entropy(m, x, y, reduction="sum"),
        lambda m, x, y: Opaque.apply(entropy(m, x, y)).mean(),
    ]
    for limit, function in itertools.product([3, 4], of_samples + others):
        balancer = Balancer(len(x), 8, limit=limit if rank.number == 0 else None, shuffle=False)
        own = next(steps := iter(balancer))
        if function in others:
            with pytest.raises(ValueError, match=r"backward\(loss, over="):
                balancer.backward(function(model, x[own], y[own]))
            model.zero_grad()
        else:
            balancer.backward(function(model, x[own], y[own]))
            function(twin, x[:8], y[:8]).backward()
            same_gradients(model, twin)
        steps.close()


@pytest.mark.parametrize("check", [tokens, losses])
def test_a_mean_over_tokens_is_weighed_by_its_count_or_refused(check):
    run(check, "cpu,cpu")


class EveryOther:
    """Shards a batch sampler, as a framework does that takes it for the whole job's."""

    def __init__(self, sampler, rank):
        self.sampler, self.rank = sampler, rank

    def __len__(self):
        return len(self.sampler) // 2

    def __iter__(self):
        return itertools.islice(self.sampler, self.rank, None, 2)


def misuses(rank):
    weight = torch.ones(1, requires_grad=True)

    def start():
        balancer = Balancer(64, 8)
        return balancer, DataLoader(range(64), batch_sampler=balancer.sampler)

    balancer, loader = start()
    # The first thing that `accelerator.prepare` does with a batch sampler.
    with pytest.raises(RuntimeError, match="out of accelerator.prepare"):
        getattr(loader.batch_sampler, "batch_size", None)
    sharded = DataLoader(range(64), batch_sampler=EveryOther(balancer.sampler, rank.number))
    for wrapped in sharded, (batch for batch in sharded):
        with pytest.raises(RuntimeError, match="out of accelerator.prepare"):
            list(balancer.steps(wrapped))

    balancer, loader = start()
    with pytest.raises(RuntimeError, match=r"accelerator.backward\(balancer.weigh\(loss\)\)"):
        for _ in balancer.steps(loader):
            (weight.sum() * balancer.weight).backward()
    with pytest.raises(RuntimeError, match=r"balancer.steps\(loader\)"):
        for _ in loader:
            weight.sum().backward()

    # A look at the batches, and a step that is skipped, are no misuse.
    balancer, loader = start()
    assert len(list(loader)) == 8
    for step, _ in enumerate(balancer.steps(loader)):
        if step % 2:
            balancer.backward(weight.sum())
    assert balancer.epoch == 1


def test_a_framework_that_goes_round_the_balancer_is_told_what_to_write():
    run(misuses, "cpu,cpu")


def adapts(rank, by_framework):
    spend, model = pretend_time(), DistributedDataParallel(nn.Linear(1, 1))

    def wait_for_the_others(_, bucket):
        torch.autograd.Variable._execution_engine.queue_callback(lambda: spend(1000))
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(first)

    def first(future):
        return future.value()[0]

    model.register_comm_hook(None, wait_for_the_others)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    balancer, shares, seen = Balancer(6000, 60, optimizer=optimizer), [], []
    # Loaders draw ahead, and not all as far.
    loader = DataLoader(range(6000), batch_sampler=balancer.sampler, num_workers=rank.number)
    for step, own in enumerate(balancer.steps(loader)):
        spend(len(own) * ([1, 2] if step < 50 else [4, 2])[rank.number])
        with balancer.paused():
            spend(1000 * rank.number)
        loss = model(own[:, None].float()).mean()
        (2 * balancer.weigh(loss)).backward() if by_framework else balancer.backward(loss)
        spend(1000)
        optimizer.step(lambda: spend(0.5))
        shares.append(balancer.shares)
        seen += own.tolist()
    assert shares[20:50] == [[40, 20]] * 30 and shares[70:] == [[20, 40]] * 30
    assert balancer.seconds == [80.5, 80.5]
    assert sorted(each for part in gather(seen) for each in part) == list(range(6000))


@pytest.mark.parametrize(("backend", "by_framework"), [("anyccl", True), ("gloo", False)])
def test_shares_follow_the_speeds_and_not_the_waiting(backend, by_framework):
    run(adapts, "cpu,cpu", by_framework, backend=backend)


def resumes(rank):
    weight = torch.ones(1, requires_grad=True)

    def train(balancer, steps, workers=0):
        batches = []
        while balancer.epoch < 2 and len(batches) < steps:
            loader = DataLoader(range(50), batch_sampler=balancer.sampler, num_workers=workers)
            for own in balancer.steps(loader):
                balancer.backward(weight.sum())
                batches.append(own.tolist())
                if len(batches) == steps:
                    break
        return batches

    def together(batches):
        return [index for step in zip(*gather(batches)) for share in step for index in share]

    wanted = together(train(Balancer(50, 8, seed=3), 99))
    assert sorted(wanted[:50]) == sorted(wanted[50:]) == list(range(50))
    assert wanted[:50] != wanted[50:]
    for steps in 3, 7, 9:
        first = Balancer(50, 8, seed=3)
        begun = together(train(first, steps, workers=1))
        second = Balancer(50, 8)
        second.load_state_dict(state := first.state_dict())
        assert begun + together(train(second, 99)) == wanted

    with pytest.raises(ValueError, match="rank 1 .*'batch': 9"):
        Balancer(50, 8 + rank.number)
    with pytest.raises(ValueError, match="at most its limit"):
        Balancer(50, 8, limit=3)
    with pytest.raises(ValueError, match="of 50 samples, not 60"):
        Balancer(60, 8).load_state_dict(state)
    # On one rank, with another batch size.
    dist.destroy_process_group()
    alone = Balancer(50, 5)
    alone.load_state_dict(state)
    assert begun + [index for batch in train(alone, 99) for index in batch] == wanted


def test_a_resumed_run_goes_on_with_the_next_sample():
    run(resumes, "cpu,cpu")


def regroups(rank):
    """Rank 2 leaves in a step that only rank 0 completes, and later joins again."""
    torch.manual_seed(0)
    plain, twin = (layer := nn.Linear(3, 1).double()), copy.deepcopy(layer)
    rows = torch.randn(33, 3, dtype=torch.float64)
    pair, everyone = dist.new_group([0, 1]), dist.new_group()
    batches = torch.randperm(33, generator=torch.Generator().manual_seed(0)).split(8)

    def train(balancer, model, numbers):
        for number, step in zip(numbers, balancer):
            for own in step:
                balancer.backward(model(rows[own]).square().mean())
            twin(rows[batches[number]]).square().mean().backward()
            same_gradients(model, twin)

    options = {"limit": 3, "accumulate": True}
    model = DistributedDataParallel(plain)
    balancer = Balancer(33, 8, model=model, **options)
    train(balancer, model, [0])
    state = balancer.state_dict()
    failed = iter(balancer)
    for own in next(failed):
        if rank.number != 0:
            break
        balancer.backward(plain(rows[own]).mean(), over="samples")
        plain.zero_grad()
    if rank.number < 2:
        model = DistributedDataParallel(plain := copy.deepcopy(twin), process_group=pair)
        balancer.regroup(pair, model=model)
        assert list(failed) == []
        with pytest.raises(RuntimeError, match="load_state_dict"):
            next(iter(balancer))
        balancer.load_state_dict(state)
        train(balancer, model, [1])
        # A step that fails on all ranks needs no state.
        next(iter(balancer))
        balancer.regroup(pair, model=model)
        train(balancer, model, [2])
    model = DistributedDataParallel(copy.deepcopy(twin), process_group=everyone)
    if rank.number < 2:
        balancer.regroup(everyone, model=model)
    else:
        balancer = Balancer(33, 8, model=model, group=everyone, seed=5, **options)
    balancer.load_state_dict(gather(balancer.state_dict())[0])
    train(balancer, model, [3, 4])
    assert balancer.epoch == 1 and sorted(balancer.shares) == [0, 0, 1]


def test_other_ranks_go_on_with_the_same_batches():
    run(regroups, "cpu,cpu,cpu")


def test_a_state_of_the_first_release_loads():
    state = {"samples": 10, "shuffle": True, "seed": 3, "epoch": 1, "position": 4, "shares": [3, 1]}
    balancer = Balancer(10, 4)
    balancer.load_state_dict(state)
    order = torch.randperm(10, generator=torch.Generator().manual_seed(4)).tolist()
    assert list(balancer) == [order[4:8], order[8:]]
    assert balancer.state_dict() == state | {"epoch": 2, "position": 0, "shares": [4]}


def test_a_loader_must_use_the_sampler():
    with pytest.raises(RuntimeError, match="batch_sampler"):
        next(Balancer(10, 2).steps(DataLoader(range(10))))


def test_the_largest_batch_leaves_memory_to_spare():
    def trial(count):
        if count > room:
            raise torch.OutOfMemoryError

    room = 50
    assert [largest_batch(trial, most) for most in (1000, 20)] == [45, 20]
    room = 0
    with pytest.raises(torch.OutOfMemoryError):
        largest_batch(trial, 10)


def really_slower(rank):
    """The ranks share a GPU, so a busy kernel would slow both."""
    model = DistributedDataParallel(nn.Linear(1, 1, device=rank.device))
    balancer = Balancer(60 * 50, 60)
    for own in balancer:
        time.sleep(len(own) * 0.002 * (1 + rank.number))
        balancer.backward(model(torch.ones(len(own), 1, device=rank.device)).mean())
    rank.note(f"shares {balancer.shares}, busy for {[round(s, 3) for s in balancer.seconds]} s")
    assert 35 <= balancer.shares[0] <= 45, (balancer.shares, balancer.seconds)


@pytest.mark.gpu
@pytest.mark.parametrize("check", [gradients, tokens, losses, really_slower])
def test_over_the_preloaded_nccl(check):
    run_preloaded(check, "cuda,cuda")


@pytest.mark.gpu
def test_a_gpu_and_a_cpu_are_timed_alike():
    run(really_slower, "cuda,cpu")
