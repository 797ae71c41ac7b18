"""The balancer's decisions, on simulated ranks."""

import itertools
import math
import random

import pytest
from anyccl.balance.dealer import Dealer
from anyccl.balance.policy import Policy, split
from anyccl.balance.schedule import Schedule

# The steps between a measurement and the first batch that it can change.
LAG = 3


def simulate(costs_at, steps, batch, noise=0.0, fixed=0.0, limits=None, seed=0):
    """Gives each step's shares. A rank takes its cost for each sample, and for `fixed` more."""
    generator = random.Random(seed)
    policy = Policy(batch, limits or [batch] * len(costs_at(0)))
    history, times = [], []
    for step in range(steps):
        history.append(policy.shares)
        exact = [(share + fixed) * cost for share, cost in zip(policy.shares, costs_at(step))]
        times.append([each * generator.lognormvariate(0, noise) for each in exact])
        if step >= LAG - 1:
            policy.observe(history[-LAG], times[-LAG])
    return history


def efficiency(shares, costs, fixed=0.0):
    ideal = (sum(shares) + fixed * len(costs)) / sum(1 / cost for cost in costs)
    return ideal / max((share + fixed) * cost for share, cost in zip(shares, costs))


def changes(history):
    return sum(before != after for before, after in itertools.pairwise(history))


def test_no_split_within_the_limits_is_faster():
    generator = random.Random(0)
    for _ in range(200):
        costs = [generator.choice([1, 1, 2, 3.7, 100]) for _ in range(3)]
        limits = [generator.randint(1, 9) for _ in range(3)]
        total = generator.randint(3, sum(limits))
        allowed = itertools.product(*(range(1, limit + 1) for limit in limits))
        scores = {each: efficiency(each, costs) for each in allowed if sum(each) == total}
        assert scores[tuple(split(total, costs, limits))] == max(scores.values())


@pytest.mark.parametrize("seed", range(10))
def test_it_recovers_within_20_steps(seed):
    history = simulate(lambda step: [1, 2] if step < 60 else [4, 2], 81, 120, 0.03, 4, seed=seed)
    assert efficiency(history[20], [1, 2], 4) > 0.95
    assert efficiency(history[80], [4, 2], 4) > 0.95


@pytest.mark.parametrize("noise", [0.02, 0.1, 0.25])
@pytest.mark.parametrize("costs", [[1, 1], [1, 2], [1, 1, 1, 1, 2, 2, 3, 3]])
def test_noise_does_not_make_it_oscillate(costs, noise):
    history = simulate(lambda _: costs, 1200, 64 * len(costs), noise)
    assert changes(history[200:]) <= 4
    assert efficiency(history[-1], costs) > 0.98 - noise / 2


def test_a_hiccup_changes_nothing():
    history = simulate(lambda step: [10, 1] if step % 25 in (10, 11) else [1, 1], 500, 64, 0.02)
    assert changes(history) == 0


def test_a_large_fixed_cost_is_balanced_too():
    history = simulate(lambda _: [1, 2], 200, 120, fixed=60)
    assert efficiency(history[-1], [1, 2], 60) > 0.97


def test_a_fast_rank_stops_at_its_memory_limit():
    history = simulate(lambda _: [1, 10, 20], 60, 100, 0.01, limits=[40, 100, 100])
    assert max(shares[0] for shares in history) == 40
    assert history[-1] == [40, 40, 20]


@pytest.mark.parametrize("drop_last", [False, True])
def test_an_epoch_has_each_sample_once_and_no_empty_pass(drop_last):
    for samples in range(10, 45):
        schedule, places = Schedule(samples, 10, drop_last, Dealer([6] * 3), [6, 3, 1]), []
        promised = len(schedule)
        for number, batch in enumerate(schedule.draw(range(samples).__getitem__), 1):
            assert all(1 <= len(part) <= 6 for rank in range(3) for part in batch.samples(rank))
            places += [place for (part,) in batch.shares for place in part]
            assert len(places) == min(10 * number, samples)
            schedule.advance()
            schedule.change([2, 2, 6] if number % 2 else [6, 3, 1], ahead=0)
        assert places == list(range(samples - samples % 10 if drop_last else samples))
        assert (number, schedule.epoch, schedule.position) == (promised, 1, 0)


def test_too_few_samples_are_refused():
    with pytest.raises(ValueError, match="drop_last"):
        Schedule(2, 3, True, Dealer([3]), [1])


@pytest.mark.parametrize("in_lockstep", [False, True])
@pytest.mark.parametrize("has_lengths", [False, True])
def test_micro_batches_are_as_few_as_the_limits_allow(in_lockstep, has_lengths):
    generator = random.Random(0)
    for _ in range(200):
        limits, speeds = ([generator.randint(1, 9) for _ in range(3)] for _ in range(2))
        lengths = [generator.randint(1, 99) for _ in range(generator.randint(1, 40))]
        dealer = Dealer(limits, True, in_lockstep, lengths if has_lengths else None)
        shares = dealer.deal(range(len(lengths)), speeds)
        dealt = [sample for share in shares for part in share for sample in part]
        assert sorted(dealt) == list(range(len(lengths)))
        needs = [max(1, math.ceil(sum(map(len, s)) / limit)) for s, limit in zip(shares, limits)]
        assert list(map(len, shares)) == ([max(needs)] * 3 if in_lockstep else needs)
        assert all(len(part) <= limit for share, limit in zip(shares, limits) for part in share)


@pytest.mark.parametrize("is_padded", [False, True])
def test_no_cut_of_a_batch_by_length_is_faster(is_padded):
    def time(parts):
        tokens = [len(part) * max(part) if is_padded else sum(part) for part in parts]
        return max(each / speed for each, speed in zip(tokens, speeds))

    generator = random.Random(0)
    for _ in range(100):
        speeds = [generator.randint(3, 9) for _ in range(3)]
        lengths = sorted((generator.randint(1, 99) for _ in range(14)), reverse=True)
        shares = Dealer([8] * 3, lengths=lengths, is_padded=is_padded).deal(range(14), speeds)
        ends = itertools.combinations(range(1, 14), 2)
        cuts = [[lengths[:a], lengths[a:b], lengths[b:]] for a, b in ends]
        best = min(time(cut) for cut in cuts if max(map(len, cut)) <= 8)
        found = time([[lengths[sample] for sample in part] for (part,) in shares])
        assert found == pytest.approx(best, rel=1e-3)
