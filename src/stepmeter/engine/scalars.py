"""Users' scalars, held by step until they can leave the device."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from stepmeter.engine.gradients import whole
from stepmeter.engine.step_sums import Keep, Means
from stepmeter.store.secrets import safe_name


class Scalars:
    """Averages what is recorded under one name within a step, or within a validation."""

    def __init__(self, keep: Keep) -> None:
        self._keep = keep
        self.by_step: dict[int, Means] = {}
        self.step = 0
        """The step that a value recorded now belongs to."""
        self.validation: Means | None = None
        """Takes the values instead while a validation runs."""

    def record(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and value.numel() == 1 and isinstance(name, str):
            value = self._keep(value if type(value) is Tensor else whole(value.detach()))
        elif not (type(value) is float and type(name) is str and name):
            value = as_number(name, value)
        means = self.validation or self.by_step.get(self.step)
        if means is None:
            means = self.by_step[self.step] = Means()
        # A validation's names are sanitized at its end, once the ranks have matched them up.
        means.add(name if means is self.validation else safe_name(name), value)

    def record_outputs(self, outputs: Mapping[str, Any]) -> None:
        """Record the scalars that a model returned beside its loss."""
        for name, value in outputs.items():
            if name != "loss" and (
                value.ndim == 0 if isinstance(value, Tensor) else isinstance(value, float)
            ):
                self.record(str(name), value)

    def take(self, last_step: int) -> dict[int, Means]:
        return {step: self.by_step.pop(step) for step in sorted(self.by_step) if step <= last_step}


def as_number(name: object, value: Any) -> float:
    if not isinstance(name, str) or not name:
        raise TypeError(f"A recorded value's name must be a non-empty string; got {name!r}")
    if not is_number(value):
        shape = getattr(value, "shape", None)
        found = repr(value)[:60] if not shape else f"shape {tuple(shape)}"
        raise TypeError(
            f"{name!r} must be one number; got {found}. Reduce it first, as with .mean()."
        )
    return float(value if isinstance(value, Real) else value.item())


def is_number(value: Any) -> bool:
    if isinstance(value, Real):
        return True
    if (shape := getattr(value, "shape", None)) is None or any(size != 1 for size in shape):
        return False
    if isinstance(value, Tensor):
        return not value.is_complex()
    # NumPy's texts and dates have a shape too.
    return hasattr(value, "item") and isinstance(value.item(), Real)
