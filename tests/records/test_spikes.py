"""The rule finds planted spikes in made-up series, and nothing else."""

import json
import math
import random

import pytest

from stepmeter.records.spikes import Spike, SpikeRule
from stepmeter.records.totals import Totals
from stepmeter.records.types import LAG, Step

SEEDS = range(10)
# The first steps of examples/gpt_lightning.py.
OPENING = [5.47, 5.01, 4.7, 4.36, 4.13, 4.08, 3.79, 3.57, 3.42, 3.35, 3.27, 3.37, 3.34, 8.88, 3.29]


def noisy(levels, seed=0, deviation=0.03):
    draw = random.Random(seed)
    return [level * draw.lognormvariate(0, deviation) for level in levels]


def steps_of(losses, norms=None, epoch_steps=10**9):
    rows = zip(losses, norms or [None] * len(losses), strict=True)
    return [
        Step(index + 1, index // epoch_steps + 1, 0.0, 1.0, loss=loss, grad_norm=norm)
        for index, (loss, norm) in enumerate(rows)
    ]


def judged(*series, max_in_a_row=50, **options):
    rule, steps = SpikeRule(), steps_of(*series, **options)
    rule.max_in_a_row = max_in_a_row
    for step in steps:
        rule.add(step)
    return steps


def flagged(*series, **options):
    return [step.step for step in judged(*series, **options) if step.spike]


def new_levels(*series, **options):
    return [step.step for step in judged(*series, **options) if step.new_level]


def test_a_jump_is_found_while_the_first_losses_are_still_falling():
    rule = SpikeRule()
    [spike] = [spike for step in steps_of(OPENING) for spike in rule.add(step)]
    assert spike == Spike(14, "loss", 8.88, pytest.approx(3.3, abs=0.1))


def test_the_first_losses_soon_cease_to_hide_a_spike():
    losses = noisy(2 + 9 * 0.8**step for step in range(60))
    losses[39] = 4.0
    assert flagged(losses) == [40]


@pytest.mark.parametrize("height", [3, 1e20, 1e300])
@pytest.mark.parametrize("scale", [1e-8, 1, 1e6])
def test_every_step_of_a_burst_is_found_and_does_not_hide_the_next(height, scale):
    for seed in SEEDS:
        first = random.Random(seed).randint(11, 300)
        bad = [*range(first, first + 30), first + 35]
        levels = [scale * (height if step in bad else 1) for step in range(1, 400)]
        assert flagged(noisy(levels, seed)) == bad


def test_within_a_burst_the_margin_is_halved_and_near_misses_do_not_raise_it():
    burst = [2, 2, 2] + [1.04, 1.08] * 20
    losses = [1.0] * 200 + burst + [1.0] * 13 + [1.08]
    assert flagged(losses) == [201, 202, 203, *range(205, 244, 2)]


def test_the_longer_a_burst_lasts_the_less_a_norm_has_to_stand_out():
    calm = [1.0] * 200
    assert flagged([2.0] * 210, [*calm, 9, 1, 1, *[1.3] * 7]) == [201]
    norms = [*calm, *[9] * 5, *[1.3] * 20, *[1.0] * 13, 2.5]
    assert flagged([2.0] * len(norms), norms) == [*range(201, 206), *range(207, 226)]


HEALTHY = {
    "flat": lambda draw, step: 1.5 + 1e-7 * (step == 500),
    "falling": lambda draw, step: (2 + 50 / (step + 5)) * draw.gauss(1, 0.05),
    "rising": lambda draw, step: 1 + step / 20,
    "small batches": lambda draw, step: draw.lognormvariate(0, 1.5),
    "skewed": lambda draw, step: draw.expovariate(1),
    "about zero": lambda draw, step: draw.gauss(0, 0.3),
    "through zero": lambda draw, step: 3 - step / 100 + draw.gauss(0, 0.1),
    "far below zero": lambda draw, step: draw.gauss(-4000, 60),
    "mostly zero": lambda draw, step: draw.gauss(0, 0.05) * (draw.random() < 0.2),
    "rounding errors": lambda draw, step: draw.gauss(0, 1e-9 if step < 200 else 0.01),
    "every fifth step higher": lambda draw, step: draw.gauss(1 if step % 5 else 4, 0.05),
}


@pytest.mark.parametrize("kind", HEALTHY)
def test_a_healthy_loss_has_under_one_spike_in_a_thousand_steps(kind):
    draws = map(random.Random, SEEDS)
    runs = [[HEALTHY[kind](draw, step) for step in range(1, 1001)] for draw in draws]
    assert sum(len(flagged(losses)) for losses in runs) < len(runs)


@pytest.mark.parametrize(("level", "spike"), [(0, 5), (-2, 0), (-4000, -1000)])
def test_a_loss_that_is_not_positive_has_spikes_too(level, spike):
    draw = random.Random(0)
    losses = [draw.gauss(level, 0.05) for _ in range(200)]
    losses[149] = spike
    assert flagged(losses) == [150]


@pytest.mark.parametrize("losses", [[2.0] * 200, [None] * 200, [0.0] * 200])
def test_the_norm_flags_a_step_by_itself_but_not_for_doubling(losses):
    norms = noisy([1] * 200)
    norms[99], norms[149] = 2.5, 5
    norms[::7] = [None] * len(norms[::7])
    assert flagged(losses, norms) == [150]


@pytest.mark.parametrize("most", [3, 4, 50, 300])
def test_a_lasting_rise_is_the_new_level_after_exactly_so_many_spikes(most):
    losses = noisy([1] * 100 + [5] * (most + 20) + [25])
    assert flagged(losses, max_in_a_row=most) == [*range(101, 101 + most), len(losses)]
    assert new_levels(losses, max_in_a_row=most) == [100 + most]


@pytest.mark.parametrize("length", [47, 48, 49])
def test_a_burst_that_ends_just_in_time_keeps_the_old_level(length):
    losses = noisy([1] * 100 + [5] * length + [1] * (LAG + 1) + [5])
    assert flagged(losses) == [*range(101, 101 + length), len(losses)]
    assert new_levels(losses) == []


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_non_finite_value_is_no_spike_and_does_not_end_a_burst(bad):
    losses = noisy([1] * 100 + [5] * 100)
    losses[49] = losses[119] = losses[148] = bad
    assert flagged(losses) == [step for step in range(101, 151) if step not in (120, 149)]
    assert new_levels(losses) == [150]


@pytest.mark.parametrize("length", [10, 90, 150, 900])
def test_a_loss_that_drops_and_comes_back_has_no_spike(length):
    for seed in SEEDS:
        losses = noisy([2] * 300 + [1] * length + [2] * 100 + [6], seed)
        assert flagged(losses) == [len(losses)]


def test_a_level_from_long_before_a_drop_is_forgotten():
    assert flagged(noisy([2] * 300 + [1] * 1200 + [2])) == [1501]


@pytest.mark.parametrize("length", [101, 102, 500])
def test_an_epoch_may_begin_as_high_as_the_one_before_it(length):
    for seed in SEEDS:
        levels = [3, 3, 3] + [2 - step / length for step in range(length - 3)]
        losses = noisy(levels * 3 + levels[:20] + [6], seed, deviation=0.02)
        assert flagged(losses, epoch_steps=length) == [len(losses)]


def test_a_higher_start_of_an_epoch_is_accepted_as_soon_as_it_is_seen():
    losses = noisy([1] * 500 + [3] * 500)
    assert flagged(losses, epoch_steps=500) == [501, 502, 503]
    assert new_levels(losses, epoch_steps=500) == []
    assert len(flagged(noisy([1] * 40 + [5] * 30), epoch_steps=20)) == 30


@pytest.mark.parametrize("cycle", [12, 25, 50])
def test_a_cycle_such_as_batches_sorted_by_length_is_learned_when_it_first_comes_round(cycle):
    for seed in SEEDS:
        losses = noisy([3 - step % cycle / cycle * 1.6 for step in range(1000)] + [9], seed)
        *false, last = flagged(losses)
        assert last == len(losses)
        assert len(false) <= 6
        assert max(false, default=0) <= cycle + 10


def test_a_burst_below_the_first_losses_is_found_whole_once_they_are_a_cycle_away():
    levels = [2 + 9 * 0.8**step for step in range(60)] + [4] * 30
    assert flagged(noisy(levels)) == [*range(61, 91)]


def test_a_second_kind_of_batch_is_not_flagged_for_ever():
    losses = noisy([1] * 200 + [1, 1, 1, 4] * 500)
    assert 100 <= len(flagged(losses)) <= 115


def wild_steps(seed):
    draw, level, rows = random.Random(seed), 1.0, []
    for _ in range(600):
        if draw.random() < 0.01:
            level = draw.choice([1.0, 1.0, 0.1, 30.0, -3.0, 1e308])
        odd = draw.choice([None, 0.0, math.nan, math.inf, 50.0, 5e-324])
        rows.append([odd if draw.random() < 0.02 else level * draw.gauss(1, 0.05) for _ in "ab"])
    return steps_of(*zip(*rows, strict=True), epoch_steps=96 + seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_limits_are_known_in_advance_and_a_resume_changes_nothing(seed):
    unbroken, resumed, announced = SpikeRule(), SpikeRule(), {}
    steps = wild_steps(seed)
    for step, same, coming in zip(steps, wild_steps(seed), steps[LAG + 1 :], strict=False):
        if step.step % 5 == seed % 5:
            resumed = SpikeRule(json.loads(json.dumps(resumed.state_dict(), allow_nan=False)))
        assert unbroken.add(step) == resumed.add(same)
        assert (step.spike, step.new_level) == (same.spike, same.new_level)
        limits = announced.get(step.step, (math.inf, math.inf))
        pairs = zip((step.loss, step.grad_norm), limits, strict=True)
        assert step.spike == any(v is not None and limit < v < math.inf for v, limit in pairs)
        announced[coming.step] = unbroken.limits(coming.step, coming.epoch)
    assert any(step.spike for step in steps)
    assert len(json.dumps(unbroken.state_dict())) < 12_000


def test_the_windows_of_format_version_1_give_limits_at_once():
    rule = SpikeRule({"loss": [*noisy([2] * 98), 0.0, 2.0], "grad_norm": []})
    assert 2.2 < rule.limits(101, 1).loss < 2.6
    assert rule.limits(101, 1).grad_norm == math.inf


def test_the_totals_keep_the_three_largest_bursts_across_a_resume():
    totals = Totals()
    spikes = [(20, "grad_norm", 900), (50, "loss", 3), (80, "loss", 9), (110, "loss", 4)]
    spikes += [(140, "grad_norm", 99), (141, "loss", 20), (141, "grad_norm", 99), (145, "loss", 5)]
    for spike in [*spikes, (200, "loss", 2.5)]:
        totals.add_spike(Spike(*spike, usual=2.0))
        totals = Totals.from_state(json.loads(json.dumps(totals.state_dict())))
    assert (totals.spikes, totals.first_spike_step) == (6, 20)
    assert [
        (b.first_step, b.last_step, b.steps, b.step, b.value) for b in totals.bursts.largest
    ] == [
        (140, 145, 3, 141, 20),
        (80, 80, 1, 80, 9),
        (110, 110, 1, 110, 4),
    ]
