"""Which changes to its callbacks let a stopped run go on."""

import pytest

import stepmeter as sm
from support.resuming import At, again


class Counted(sm.Callback):
    pass


class Uncounted(sm.Callback):
    keeps_stop = True


class OwnWatchdog(sm.Watchdog):
    pass


@pytest.mark.parametrize(
    ("make", "steps"),
    [(Counted, 4), (Uncounted, 0), (lambda: OwnWatchdog(900), 0), (lambda: sm.TimeLimit("9d"), 0)],
)
def test_a_stop_lasts_through_callbacks_that_say_so(make, steps, tmp_path):
    again("loop", tmp_path, sm.Checkpoint(), At(2, sm.Run.request_stop))
    assert len(again("loop", tmp_path, sm.Checkpoint(), At(2, None), make()).truth) == steps
