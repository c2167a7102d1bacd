"""Tells whether a signal handler or a hook has cut into stepmeter's own work."""

from types import FrameType

# The adapters are left out: their wrappers are on the stack for the whole of training.
_PACKAGES = tuple(f"stepmeter.{name}." for name in ("core", "callbacks", "saving", "store"))


def is_inside_engine(frame: FrameType | None) -> bool:
    """Whether `frame` or a caller of it is halfway through changing a run's state.

    It looks at the stack, because a flag would have to be set and cleared in every step.
    """
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(_PACKAGES):
            return True
        frame = frame.f_back
    return False
