"""Throughput, MFU and phase times for the loggers that the trainer already has."""

from stepmeter.engine.callback import Callback
from stepmeter.engine.counting import Counting
from stepmeter.engine.run import Run
from stepmeter.records.types import Step
from stepmeter.text import plural

_PREFIX = "stepmeter/"
_TIMES = ("step_ms", "data_ms", "generation_ms", "forward_ms", "backward_ms", "optimizer_ms")
_MOST_WAITING_STEPS = 256


class Dashboard(Callback):
    """Send throughput, MFU and step times to the trainer's loggers, such as W&B or MLflow.

    It is a default callback. It logs whenever the trainer does, and each metric covers the steps
    since the previous log entry.

    Example:
        ```python
        from stepmeter.lightning import Monitor

        monitor = Monitor(sm.Dashboard(), defaults=False)
        ```
    """

    optional = True

    def on_train_begin(self, run: Run) -> None:
        interval = _Interval(run.counting)
        if run.trainer.connect_loggers(interval.take_metrics):
            run.add_callback(interval)


class _Interval(Callback):
    """Averages the metrics between two log entries, each over only the steps that measured it."""

    passive = True

    def __init__(self, counting: Counting) -> None:
        self._rates = {
            f"{plural(counting.source_unit)}_per_second": "source_units",
            f"{plural(counting.unit)}_per_second": "units",
            "samples_per_second": "samples",
        }
        self._waiting: list[Step] = []
        self._sums: dict[str, tuple[float, float]] = {}

    def on_step_end(self, step: Step) -> None:
        self._waiting.append(step)
        if len(self._waiting) >= _MOST_WAITING_STEPS:
            self._add_up()

    def take_metrics(self) -> dict[str, float]:
        self._add_up()
        sums, self._sums = self._sums, {}
        return {_PREFIX + name: top / bottom for name, (top, bottom) in sums.items() if bottom}

    def _add_up(self) -> None:
        for name, field in self._rates.items():
            pairs = self._measured(field)
            self._add(name, sum(count for count, _ in pairs), sum(ms for _, ms in pairs) / 1e3)
        pairs = self._measured("mfu")
        self._add("mfu", sum(mfu * ms for mfu, ms in pairs), sum(ms for _, ms in pairs))
        for name in _TIMES:
            pairs = self._measured(name)
            self._add(name, sum(ms for ms, _ in pairs), len(pairs))
        self._waiting.clear()

    def _measured(self, field: str) -> list[tuple[float, float]]:
        """The measured values of `field`, each paired with its step's milliseconds."""
        steps = self._waiting
        return [(value, s.step_ms) for s in steps if (value := getattr(s, field)) is not None]

    def _add(self, name: str, top: float, bottom: float) -> None:
        earlier_top, earlier_bottom = self._sums.get(name, (0.0, 0.0))
        self._sums[name] = earlier_top + top, earlier_bottom + bottom
