"""The verdict's thresholds, on runs whose times are exact."""

import random

import pytest
from pytest import approx

from stepmeter.analysis.slow_rank import PHASES, find_slow_rank
from stepmeter.analysis.stored import read_summary
from stepmeter.analysis.verdict import verdict
from stepmeter.records.hang import Hang
from stepmeter.records.totals import SaveInterval, SlowRank, Throttling, Totals
from stepmeter.records.types import Evaluation, Step


def run_of(steps=100, data=0.2, other=0.5, compute=90.0, units=100, validations=(), saves=()):
    """A time may be a function of the step. The pauses come after the first steps."""
    totals = Totals()
    for number in range(1, steps + 1):
        data_ms, other_ms, compute_ms = (
            ms(number) if callable(ms) else ms for ms in (data, other, compute)
        )
        step = Step(number, 1, 0.0, data_ms + other_ms + compute_ms, units=units, padded_units=100)
        step.data_ms = data_ms
        step.forward_ms = step.backward_ms = step.optimizer_ms = compute_ms / 3
        totals.add_step(step)
        if number <= len(validations):
            totals.add_evaluation(Evaluation(number, 1, {}, "trainer", validations[number - 1], 0))
        if number <= len(saves):
            totals.seconds["checkpoint"] += saves[number - 1]
    totals.wall_seconds = totals.steps.wall_ms / 1e3 + sum(validations) + sum(saves)
    return totals


noise = random.Random(0)

HEALTHY = {
    "plain": {},
    "a tiny model, mostly overhead": {"steps": 5000, "data": 0.6, "other": 1.5, "compute": 0.4},
    "loader workers that take long to start": {"data": lambda step: 30_000 * (step == 1)},
    "a tiny model and one hiccup": {"compute": 1, "other": lambda step: 900 * (step == 40)},
    "one short validation": {"validations": [3]},
    "a noisy machine": {"compute": lambda step: 90 * noise.lognormvariate(0, 1), "data": 5},
    "compilation, twice": {"other": lambda step: 60_000 * (step in (1, 3))},
    "a first validation that compiles": {"validations": [60, 0.2, 0.2]},
    "one last save": {"saves": [30]},
    "a little padding": {"units": 85},
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_is_compute_bound(name):
    found = verdict(run_of(**HEALTHY[name]), "lightning")
    assert (found["cause"], found["advice"], found["also"]) == ("compute", None, [])


def test_two_steps_get_no_verdict():
    found = verdict(run_of(steps=2, data=5000), "lightning")
    assert (found["cause"], found["advice"]) == ("unknown", None)


def test_on_a_cpu_compute_claims_only_the_share_that_was_timed():
    assert "take 99% of a step; what runs inside" in verdict(run_of(), "loop")["evidence"]
    mostly_overhead = verdict(run_of(data=0.5, other=1.5, compute=0.5), "loop")["evidence"]
    assert mostly_overhead.startswith("forward, backward and optimizer take 20% of a step")


@pytest.mark.parametrize(
    ("settings", "cause", "seconds", "setting"),
    [
        ({"data": 50}, "data", 4.9, "dataloader_num_workers"),
        ({"data": lambda step: 400 * (step % 4 == 0)}, "data", 9.9, "dataloader_num_workers"),
        ({"data": lambda step: 1000 * (step in (26, 51, 76))}, "data", 2.9, "num_workers"),
        ({"other": lambda step: 1000 * (step in (26, 51, 76))}, "stalls", 3, "SlowStepDetector"),
        ({"data": lambda step: 20_000 * (step == 50)}, "stalls", 20, "the slow samples"),
        ({"validations": [8]}, "validation", 7.5, "a smaller eval_dataset"),
        ({"units": 50}, "padding", 3, "group_by_length"),
        ({"validations": [1] * 10}, "validation", 9, "eval_steps=100"),
        ({"saves": [0.5] * 10}, "checkpoint", 4.5, "save_steps=100"),
        ({"other": 55}, "other", 5, "monitor.section"),
    ],
)
def test_each_cost_has_its_gain_and_setting(settings, cause, seconds, setting):
    found = verdict(run_of(**settings), "transformers")
    assert (found["cause"], found["seconds"]) == (cause, approx(seconds, rel=0.05))
    assert setting in found["advice"]


@pytest.mark.parametrize(
    ("save_seconds", "is_auto", "is_advised"),
    [(0.01, False, True), (0.01, True, False), (0.3, False, False)],
)
def test_automatic_saves_are_advised_where_they_would_lose_less(save_seconds, is_auto, is_advised):
    totals = run_of(saves=[save_seconds] * 2)
    totals.seconds["lost"], totals.attempts = 20.0, 2
    totals.save_interval = SaveInterval(5.0) if is_auto else None
    found = verdict(totals, "loop")
    assert (found["cause"], '"auto"' in found["advice"]) == ("lost", is_advised)


@pytest.mark.parametrize("part", ["validation", "checkpoint", "other"])
def test_a_one_off_that_outweighs_the_steps_is_not_called_compute_bound(part):
    totals = run_of()
    totals.wall_seconds += 30
    if part != "other":
        totals.seconds[part] += 30
    evidence = verdict(totals, "loop")["evidence"]
    assert f"{part.replace('other', 'work between the steps')} took longer" in evidence
    assert "compute-bound" not in evidence


def test_a_run_that_hung_for_long_is_not_called_compute_bound():
    totals = run_of()
    totals.add_hang(Hang(5, "forward", totals.wall_seconds / 3, [0], "", "report"))
    totals.wall_seconds += totals.seconds["hung"]
    assert verdict(totals, "loop")["evidence"].startswith("the run hung for 25% of its time; forw")


def test_the_largest_cost_comes_first():
    found = verdict(run_of(data=60, saves=[1] * 10), "loop")
    assert [found["cause"], *(each["cause"] for each in found["also"])] == ["checkpoint", "data"]


def test_lost_work_asks_for_more_saves():
    totals = run_of()
    totals.seconds["lost"], totals.attempts = 8.0, 3
    found = verdict(totals, "transformers")
    assert (found["cause"], found["seconds"]) == ("lost", approx(7.2, abs=0.1))
    assert "save_steps=9," in found["advice"]
    assert "2 restarts" in found["evidence"]


def test_a_rank_that_is_slow_because_it_is_throttled_is_one_cause():
    totals = run_of()
    totals.slow_rank, totals.throttling = SlowRank(2, "forward", 50), Throttling(2, "thermal", 0.4)
    found = verdict(totals, "loop")
    assert (found["cause"], found["also"]) == ("throttling", [])


def test_a_rank_that_waits_is_not_taken_for_the_slow_one():
    even = dict.fromkeys(PHASES, 10.0)
    waiting, slow = even | {"forward": 50.0}, even | {"data": 50.0}
    assert find_slow_rank([waiting, slow], 90) == SlowRank(1, "data", 40)
    assert find_slow_rank([waiting] * 5 + [slow, waiting], 90) == SlowRank(5, "data", 40)
    assert find_slow_rank([even, even | {"other": 12.0}], 52) is None


def test_a_directory_without_a_run_says_so(tmp_path):
    with pytest.raises(FileNotFoundError, match="is not a run directory"):
        read_summary(tmp_path)


def test_saves_never_promise_more_time_than_they_took():
    draw = random.Random(0)
    for _ in range(200):
        saves = [draw.lognormvariate(-1, 1.5) for _ in range(draw.randint(2, 12))]
        found = verdict(run_of(12, compute=draw.uniform(1, 90), saves=saves), "transformers")
        assert found["cause"] != "checkpoint" or found["seconds"] <= sum(saves)
