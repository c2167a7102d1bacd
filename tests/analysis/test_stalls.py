"""The verdict `stalls` beside the steady causes, on runs whose times are exact."""

import pytest
from pytest import approx

from stepmeter.analysis.stalls import slow_step_figures
from stepmeter.analysis.verdict import verdict
from stepmeter.records.pace import Times
from stepmeter.records.setup import Setup
from stepmeter.records.stalls import SlowStep, Stalls
from stepmeter.records.totals import SlowRank, Totals
from stepmeter.records.types import Step


def run_with(slow, ms=400.0, part="forward", cause="code", rank=0, steps=500, data=0.0):
    """Steps of 10 ms and `data`, of which those in `slow` lose `ms`."""
    totals = Totals(stalls=Stalls())
    for number in range(1, steps + 1):
        times = {"data": data, "forward": 4.0, "backward": 4.0, "optimizer": 2.0, "other": 0.0}
        if number in slow:
            times[waited_in := "backward" if rank else part] += ms
            found = SlowStep(number, 10 + ms, 10, part, {waited_in: ms}, cause, f"a.py:{number}")
            found.rank = rank
            totals.stalls.add(found)
        parts = {f"{name}_ms": each for name, each in times.items() if name != "other"}
        totals.add_step(Step(number, 1, 0.0, sum(times.values()), **parts))
    totals.wall_seconds = totals.steps.wall_ms / 1e3
    return totals


def causes(totals):
    found = verdict(totals, "loop")
    return [each["cause"] for each in (found, *found["also"])]


@pytest.mark.parametrize("part", ["data", "forward", "other"])
def test_four_of_nine_seconds_lost_to_one_step_in_fifty_are_stalls(part):
    totals = run_with(range(50, 501, 50), part=part, cause="data" if part == "data" else "code")
    assert causes(totals) == ["stalls"]
    assert "lost 4 s" in verdict(totals, "loop")["evidence"]
    assert "every 50th step" in verdict(totals, "loop")["evidence"]


def test_a_wait_in_each_round_of_the_workers_is_data():
    totals = run_with(range(16, 501, 16), part="data", cause="data")
    assert causes(totals) == ["stalls"]
    totals.loader_workers = 16
    assert causes(totals) == ["data"]


def test_frequent_work_outside_the_model_is_other():
    assert causes(run_with(range(12, 501, 3), 50, "other")) == ["other"]
    assert causes(run_with(range(12, 501, 3), 50, "other", "gc")) == ["stalls"]


def test_the_outliers_of_a_loader_that_is_always_slow_are_data():
    assert causes(run_with({100, 300}, 4000, "data", "data", data=30)) == ["data"]


def test_only_the_cause_that_the_advice_removes_is_promised():
    totals = run_with(range(50, 501, 50))
    for step in range(50, 501, 100):
        moved = {"forward": 300.0}
        totals.stalls.add(SlowStep(step + 1, 310, 10, "forward", moved, "gc"))
        totals.pace.total += Times(step=300.0, forward=300.0)
    found = verdict(totals, "loop")
    assert found["evidence"].startswith("15 slow steps lost 5.5 s")
    assert (found["seconds"], "gc" in found["advice"]) == (approx(4), False)


def test_prefetching_is_advised_for_another_ranks_wait_as_for_rank_0s():
    found = []
    for rank in (0, 1):
        totals = run_with(range(25, 501, 25), 100, "data", "data", rank)
        totals.setup = Setup(has_data_loader=True, cores=1)
        found.append(verdict(totals, "loop")["advice"])
    assert all("prefetch_factor=11" in text for text in found)


def test_a_rank_is_no_straggler_through_its_stalls():
    totals = run_with(range(20, 501, 20), rank=1)
    totals.slow_rank = SlowRank(1, "forward", 22 * 400 / 496)
    assert causes(totals) == ["stalls"]


@pytest.mark.parametrize(
    ("slow", "period"),
    [
        (range(21, 500, 21), (21, True)),
        ({50, 99, 150, 202, 250, 301}, (51, False)),
        ({20, 31, 90, 300, 320}, None),
        ({20, 21, 40, 41, 60, 61, 80, 81, 100}, (20, True)),
        ({100, 200}, None),
        (range(100, 110), None),
    ],
)
def test_a_period_is_named_only_where_there_is_one(slow, period):
    found = slow_step_figures(run_with(slow))["causes"][0]["period"]
    assert (found and (found["steps"], found["exact"])) == period


def test_the_totals_stay_small_and_survive_a_checkpoint():
    few, many = (run_with(range(20, steps, 5), steps=steps) for steps in (500, 5000))
    state = many.state_dict()
    assert len(str(state["stalls"])) < 1.2 * len(str(few.state_dict()["stalls"]))
    assert Totals.from_state(state).stalls == many.stalls
