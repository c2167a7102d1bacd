"""`run.request_pause`, through the real trainers."""

import pytest

import stepmeter as sm
from support.resuming import At, again, job, record_of, steps_in
from support.toy import same_weights


def pause(run):
    run.request_pause("lunch")


@pytest.mark.parametrize("step", [2, 3])
def test_the_same_command_goes_on_to_the_result_of_an_unbroken_run(adapter, step, tmp_path):
    whole = job(adapter, tmp_path / "whole").run()
    paused = job(adapter, tmp_path, sm.Checkpoint(100), At(step, pause))
    with pytest.raises(SystemExit) as exit_info:
        paused.run()
    assert (exit_info.value.code, steps_in(paused.run_dir)) == (75, [step])
    assert paused.summary["ended"] == {"cause": "paused", "detail": "lunch"}
    resumed = again(adapter, tmp_path, sm.Checkpoint(100), At(step, pause))
    assert same_weights(resumed.model, whole.model)
    assert record_of(resumed.run_dir) == record_of(whole.run_dir)
    assert [event["cause"] for event in resumed.events("end")] == ["paused", "finished"]
