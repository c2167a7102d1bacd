"""How a run that has been saved leaves its script."""

PAUSED_STATUS = 75
"""`EX_TEMPFAIL` of `sysexits.h`: try again later."""


class Paused(SystemExit):
    """Ends the script, so that nothing goes on to test, export or push a half-trained model."""

    def __init__(self, reason: str) -> None:
        super().__init__(PAUSED_STATUS)
        self.reason = reason
