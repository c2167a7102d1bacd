"""The exceptions and exit statuses with which a run ends its script after a checkpoint."""

import signal

from torch.multiprocessing.spawn import ProcessExitedException

PAUSED_STATUS = 75
"""`EX_TEMPFAIL` of `sysexits.h`: try again later."""


class Paused(SystemExit):
    """Ends the script, so that nothing goes on to test, export or push a half-trained model."""

    def __init__(self, reason: str) -> None:
        super().__init__(PAUSED_STATUS)
        self.reason = reason


class Signalled(SystemExit):
    """Ends the script with the status of a process that this signal has killed."""

    def __init__(self, number: int, checkpoint: str | None = None) -> None:
        super().__init__(128 + number)
        self.reason = f"received {signal.Signals(number).name}"
        self.reason += f"; the last checkpoint is {checkpoint}" if checkpoint else ""


def let_ranks_exit(trainer: object) -> None:
    """Call it on a Lightning `Trainer` or a `Fabric` that pauses, before any rank can exit.

    Their launcher sends SIGKILL to the script when a rank that it started exits with a status.
    """
    launcher = getattr(getattr(trainer, "strategy", None), "launcher", None)
    getattr(launcher, "procs", []).clear()


def exit_if_ranks_paused(error: BaseException) -> None:
    """In the process that spawned the ranks, exit as paused instead of reporting a crash."""
    if isinstance(error, ProcessExitedException) and error.exit_code == PAUSED_STATUS:
        raise SystemExit(PAUSED_STATUS) from None
