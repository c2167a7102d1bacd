"""Each piece of advice is taken from a real verdict's text and applied to that trainer."""

import tempfile
from pathlib import Path

import pytest

from support.following import choices, follow_to_the_end, followed
from support.planted_costs import CASES, Plant, run
from support.stalls import SimulatedClock
from support.trainers import skip_if_it_resumes_badly

CORES = 3
EACH_CASE = [(name, kind) for name, kinds in CASES.items() for kind in kinds]


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr("stepmeter.callbacks.summary_setup.cores_for_each_rank", lambda _: CORES)
    return SimulatedClock().install(monkeypatch)


_first_runs = {}


def first_run(name, kind, clock):
    """The plant, its summary and its seconds. The check for untested advice needs them all."""
    if name.startswith("lost"):
        skip_if_it_resumes_badly(kind)
    plant = Plant(kind, clock=clock, **CASES[name][kind])
    if (name, kind) not in _first_runs:
        with tempfile.TemporaryDirectory() as directory:
            _first_runs[name, kind] = run(plant, Path(directory))
    return plant, *_first_runs[name, kind]


@pytest.mark.parametrize(("name", "kind"), EACH_CASE)
def test_the_advice_trains_and_saves_about_what_was_promised(name, kind, clock, tmp_path):
    plant, before, seconds = first_run(name, kind, clock)
    verdict = before["verdict"]
    assert verdict["cause"] == name.partition(":")[0]
    after, seconds_after = follow_to_the_end(plant, verdict, tmp_path)
    assert 0.5 < (seconds - seconds_after) / verdict["seconds"] < 2
    others = [followed(plant, choice) for choice in choices(verdict["advice"])[1:]]
    for place, choice in enumerate(choices(verdict["advice"])[1:]):
        # Less of a planted sleep cannot make a trainer fail.
        if "=" in choice or "sm." in choice:
            assert_trained_alike(run(others[place], tmp_path / str(place))[0], before)
    assert_trained_alike(after, before)
    if name.startswith("data"):
        assert after["samples"] == before["samples"]


def assert_trained_alike(after, before):
    assert after["ended"]["cause"] == "finished"
    assert bool(after["validations"]) == bool(before["validations"])
    assert after["saves"] or not before["saves"]
