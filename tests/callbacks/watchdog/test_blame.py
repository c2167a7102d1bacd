"""Whom the sentence names, from flight recorders as NCCL and gloo fill them."""

import json

import pytest
import torch

import stepmeter as sm
from stepmeter.callbacks.watchdog import collectives
from stepmeter.callbacks.watchdog.blame import RankState, blame
from support.toy import Toy
from support.trainers import train

STEP = ["all_gather", "all_reduce"]


def trace(waiting, groups):
    """The last `waiting` calls of each group are unfinished."""
    entries = [
        {
            "process_group": [group, ""],
            "collective_seq_id": number,
            "profiling_name": f"nccl:{name}",
            "input_sizes": [[8]],
            "retired": False,
            "state": "completed" if number <= len(calls) - waiting.get(group, 0) else "scheduled",
        }
        for group, calls in groups.items()
        for number, name in enumerate(calls, 1)
    ]
    return json.dumps({"entries": entries}).encode()


def rank(number, calls, waiting=0, subgroup=(), waiting_in_subgroup=0):
    dump = trace({"0": waiting, "1": waiting_in_subgroup}, {"0": calls, "1": subgroup})
    is_waiting = bool(waiting or waiting_in_subgroup)
    groups = collectives.parse_traces([dump])
    return RankState(number, 5, f"is at r{number}.py:1", is_waiting=is_waiting, groups=groups)


def test_the_numbers_decide_when_the_host_has_run_ahead():
    ahead = STEP * 30
    found = blame([rank(0, ahead, waiting=55), rank(1, ahead[:5]), rank(2, ahead, waiting=55)], {})
    assert found == ([1], "rank 1 never entered all_reduce 6; it is at r1.py:1")


def test_a_rank_that_waits_in_another_group_is_not_the_suspect():
    states = [
        rank(0, STEP * 2, waiting=1),
        rank(1, STEP + STEP[:1], subgroup=STEP, waiting_in_subgroup=1),
        rank(2, STEP + STEP[:1], subgroup=STEP[:1]),
    ]
    assert blame(states, {}).suspects == [2]


@pytest.mark.parametrize("odd", [0, 1])
def test_of_two_ranks_the_one_with_the_unusual_call_is_named(odd):
    calls = [STEP * 4 + ["broadcast" if number == odd else "all_gather"] for number in (0, 1)]
    found = blame([rank(number, calls[number], waiting=1) for number in (0, 1)], {})
    assert found.suspects == [odd]
    assert f"entered broadcast 9 where rank {1 - odd} entered all_gather 9" in found.text


def test_without_a_history_both_sides_of_a_mismatch_are_named():
    found = blame([rank(0, ["broadcast"], waiting=1), rank(1, ["barrier"], waiting=1)], {})
    assert (found.suspects, "r0.py" in found.text, "r1.py" in found.text) == ([0, 1], True, True)


def test_a_collective_that_all_have_entered_blames_no_single_rank():
    found = blame([rank(number, STEP, waiting=1) for number in range(3)], {})
    assert found.suspects == [0, 1, 2]
    assert found.text.startswith("all ranks wait in all_reduce 2, so suspect the network")


def test_without_a_flight_recorder_the_rank_that_is_not_waiting_is_named():
    found = blame([rank(0, [], waiting=1), rank(1, [])], {})
    assert found == ([1], "rank 1 made no progress; it is at r1.py:1")


def test_many_suspects_make_a_short_sentence():
    found = blame([rank(0, STEP, waiting=1), *(rank(n, STEP[:1]) for n in range(1, 101))], {})
    assert found.text.startswith("ranks 1, 2, 3, 4, 5, 6, 7, 8 and 92 more never entered")
    assert len(found.suspects) == 100


@pytest.mark.gpu
def test_a_stuck_gpu_is_reported(tmp_path):
    def tamper(model, loss):
        if model.step == 4:
            torch.cuda._sleep(10**10)
        return loss

    run = train("loop", tmp_path, sm.Watchdog(2), model=Toy(tamper), device="cuda")
    assert 4 in [event["step"] for event in run.events("hang")]
    assert 4 in [event["step"] for event in run.events("hang_recovered")]
    assert min(filter(None, run.summary["seconds"].values())) > -0.5
