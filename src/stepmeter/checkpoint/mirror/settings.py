"""What a `Checkpoint` was told about its mirror."""

from dataclasses import dataclass, field

from stepmeter.checks import Seconds, check_seconds
from stepmeter.store.mirror.remote import Remote
from stepmeter.store.mirror.url import check_url


@dataclass
class Mirror:
    """It holds no connection, so it can be pickled for another process."""

    url: str = field(repr=False)
    wait_seconds: float | None = None
    subdirectory: str = ""
    """For a later trainer of an opted-in script."""
    starts_over: bool = False
    """Whether a fresh start was asked for, so that another run in the mirror is set aside."""

    @classmethod
    def given(cls, url: str | None, wait_seconds: Seconds | None) -> "Mirror | None":
        if url is None and wait_seconds is not None:
            raise ValueError('mirror_wait_seconds needs a mirror: pass mirror="s3://bucket/run"')
        if wait_seconds is not None:
            wait_seconds = check_seconds("mirror_wait_seconds", wait_seconds, zero_allowed=True)
        return None if url is None else cls(check_url(url), wait_seconds)

    def __setstate__(self, state: dict[str, object]) -> None:
        """A new process has to learn the credentials before it writes its command line."""
        check_url(state["url"])
        vars(self).update(state)

    def connect(self) -> Remote:
        return Remote(self.url).inside(self.subdirectory)
