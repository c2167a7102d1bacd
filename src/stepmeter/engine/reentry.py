"""Tells whether a signal handler or a hook has interrupted stepmeter's own code."""

from types import FrameType

from stepmeter.engine.frames import frames_from

# The adapters are left out: their wrappers are on the stack for the whole of training.
_PACKAGES = tuple(
    f"stepmeter.{name}."
    for name in ("engine", "records", "callbacks", "checkpoint", "store", "tensors", "mfu")
)
# Narrower than `_PACKAGES`: a run is often stuck in a loader or collective that the engine called.
_WRITERS_OF_ROWS = tuple(
    f"stepmeter.{name}" for name in ("engine.delivery", "callbacks.", "tensors.", "store.")
)
_STEP_WRAPPERS = tuple(f"stepmeter.{name}.steps" for name in ("lightning", "transformers"))


def is_inside_engine(frame: FrameType | None) -> bool:
    """Whether `frame` or a caller of it is halfway through changing a run's state.

    It looks at the stack, because a flag would have to be set and cleared in every step.
    """
    return _is_called_from(frame, _PACKAGES)


def is_writing_rows(frame: FrameType | None) -> bool:
    """Whether `frame` or a caller of it is halfway through delivering a step or writing a log."""
    return _is_called_from(frame, _WRITERS_OF_ROWS)


def is_inside_step(frame: FrameType | None) -> bool:
    """Whether `frame` is inside a forward pass, a backward pass or an update."""
    return _is_called_from(frame, _STEP_WRAPPERS)


def _is_called_from(frame: FrameType | None, modules: tuple[str, ...]) -> bool:
    names = (each.f_globals.get("__name__", "") for each in frames_from(frame))
    return any(name.startswith(modules) for name in names)
