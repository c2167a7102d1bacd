"""How a run that has been saved leaves its script."""

PAUSED_STATUS = 75
"""`EX_TEMPFAIL` of `sysexits.h`: try again later."""


class Paused(SystemExit):
    """Ends the script, so that nothing goes on to test, export or push a half-trained model."""

    def __init__(self, reason: str) -> None:
        super().__init__(PAUSED_STATUS)
        self.reason = reason


def let_ranks_exit(trainer: object) -> None:
    """Call it on a Lightning `Trainer` or a `Fabric` that pauses, before any rank can exit.

    Their launcher sends SIGKILL to the script when a rank that it started exits with a status.
    """
    launcher = getattr(getattr(trainer, "strategy", None), "launcher", None)
    getattr(launcher, "procs", []).clear()
