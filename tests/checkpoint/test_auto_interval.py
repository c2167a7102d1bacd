"""The rule behind `every_seconds="auto"`, on simulated runs whose true cost is known."""

import json
import math
import random
from statistics import fmean

import pytest
from pytest import approx

from stepmeter.checkpoint import auto_interval
from stepmeter.checkpoint.auto_interval import AutoInterval


def add_save(rule, blocked, beside=(), alone=(), write=0.0, asynchronous=True):
    rule.begin_save()
    rule.add_blocked(blocked)
    rule.add_write(write, asynchronous)
    for steps, is_beside in ((beside, True), (alone, False)):
        for seconds in steps:
            rule.add_step(seconds, is_beside)


def past_first_save():
    add_save(rule := AutoInterval(0), 0.0)
    return rule


def simulate(draw_step, blocked, slowdown, slowed_steps, saves=40):
    """The share of the time that the saves after the first few really cost."""
    rule, spent, cost = AutoInterval(0), 0.0, 0.0
    for save in range(saves):
        plain = [draw_step() for _ in range(slowed_steps)]
        beside = [seconds * (1 + slowdown) for seconds in plain]
        add_save(rule, blocked * (1 if save else 30), beside)
        elapsed = sum(beside)
        while elapsed < (interval := rule.seconds):
            while elapsed < interval:
                rule.add_step(seconds := draw_step(), False)
                elapsed += seconds
        if save >= 4:
            spent, cost = spent + elapsed + blocked, cost + blocked + slowdown * sum(plain)
    return cost / spent


@pytest.mark.parametrize("seed", range(12))
def test_saves_cost_about_one_percent_whatever_the_steps_are_like(seed):
    rng = random.Random(seed)
    step = rng.uniform(0.1, 2)
    draw_step = rng.choice(
        [
            lambda: step * rng.lognormvariate(0, 0.2),
            # Skewed: the median step is far below the mean.
            lambda: step * (2 if rng.random() < 0.3 else 1),
            # Rare stalls, which fall on a write now and then.
            lambda: step * (50 if rng.random() < 0.001 else 1),
        ]
    )
    blocked, slowdown = step * rng.uniform(1, 3), rng.uniform(0.2, 0.5)
    assert simulate(draw_step, blocked, slowdown, rng.randint(3, 10)) == approx(0.01, rel=0.2)


def test_the_cost_is_the_blocked_time_and_the_slowdown():
    add_save(rule := past_first_save(), 0.25, beside=[1.2] * 5, alone=[0.9, 1.1], write=6)
    assert (rule.cost, rule.seconds) == (approx((0.25, 1.0, 6)), approx(125))


def test_a_write_that_leaves_no_step_alone_is_judged_by_earlier_steps():
    add_save(rule := AutoInterval(0), 9, alone=[1.0])
    add_save(rule, 0, beside=[1.5] * 4)
    assert rule.seconds == approx(200)


def test_the_save_that_makes_the_buffers_does_not_count_but_a_blocking_first_one_does():
    add_save(background := AutoInterval(0), 7.0)
    add_save(blocking := AutoInterval(0), 7.0, asynchronous=False)
    assert (background.cost, blocking.seconds) == (None, approx(700))


def test_a_save_that_wrote_nothing_does_not_count():
    (rule := past_first_save()).begin_save()
    rule.add_blocked(3)
    assert rule.cost is None


@pytest.mark.parametrize("place", range(1, 8))
def test_one_slow_save_changes_nothing(place):
    rule = past_first_save()
    for save in range(8):
        add_save(rule, 30 if save == place else 0.5)
        assert rule.seconds == approx(50)


def test_it_follows_a_lasting_change():
    rule = past_first_save()
    for blocked in [0.5] * 20 + [2.0] * auto_interval.RECENT_SAVES:
        add_save(rule, blocked)
    assert (rule.seconds, len(rule.costs)) == (approx(200), auto_interval.RECENT_SAVES)


def test_noise_alone_adds_little_to_the_cost():
    rng, rule, slowdowns = random.Random(0), past_first_save(), []
    for _ in range(200):
        add_save(rule, 1, *([rng.gauss(1, 0.1) for _ in range(count)] for count in (25, 200)))
        slowdowns.append(rule.cost.slowdown)
    # One save's error is 0.5 s, and cutting each off at zero would leave a mean of 0.2 s.
    assert fmean(slowdowns) < 0.12


def test_a_save_that_costs_nothing_leaves_the_disk_idle_most_of_the_time():
    add_save(rule := past_first_save(), 0.001, write=8)
    assert rule.seconds == approx(80)


@pytest.mark.parametrize(("state_bytes", "seconds"), [(0, 5), (1.5e9, 75), (1e12, 600)])
def test_the_first_interval_goes_by_the_size_of_the_state(state_bytes, seconds):
    assert AutoInterval(state_bytes).seconds == approx(seconds)


@pytest.mark.parametrize("seed", range(20))
def test_any_times_give_a_bounded_interval_which_a_resume_takes_over(seed):
    rng, rule = random.Random(seed), AutoInterval(0)

    def times(count):
        return [rng.choice([0, math.exp(rng.uniform(-12, 9))]) for _ in range(count)]

    for _ in range(15):
        blocked, write = times(2)
        beside, alone = times(rng.randint(0, 3)), times(rng.randint(0, 3))
        add_save(rule, blocked, beside, alone, write, rng.random() < 0.7)
        assert 5 <= rule.seconds <= 3600
        assert AutoInterval(0, json.loads(json.dumps(rule.costs))).seconds == rule.seconds
