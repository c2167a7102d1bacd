"""What `watch` and `control` exit with, by the state in which they leave a run."""

from stepmeter.analysis.status import DEAD, HUNG, LIVE

_STATUSES = {LIVE: 0, "finished": 0, "stopped": 0, DEAD: 3, HUNG: 4, "paused": 75}


def exit_status(state: str) -> int:
    """Return the exit status for a run's state. It is 1 if the run failed or was interrupted."""
    return _STATUSES.get(state, 1)
