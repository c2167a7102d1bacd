"""Which callbacks a `Monitor` runs, and in what order."""

from collections.abc import Sequence

from stepmeter.callbacks.csv_logger import CsvLogger
from stepmeter.callbacks.dashboard import Dashboard
from stepmeter.callbacks.gpu_monitor import GpuMonitor
from stepmeter.callbacks.progress_bar.callback import ProgressBar
from stepmeter.callbacks.run_log.callback import RunLog
from stepmeter.callbacks.summary import Summary
from stepmeter.engine.callback import Callback
from stepmeter.mfu.callback import Mfu

DEFAULTS: tuple[type[Callback], ...] = (
    RunLog,
    CsvLogger,
    ProgressBar,
    Mfu,
    GpuMonitor,
    Summary,
    Dashboard,
)


def with_defaults(given: Sequence[Callback], add_missing: bool) -> list[Callback]:
    """The default kinds go first, so that a failure in another callback is still recorded."""
    ordered = []
    for kind in DEFAULTS:
        of_kind = [callback for callback in given if isinstance(callback, kind)]
        if len(of_kind) > 1:
            raise ValueError(f"Monitor takes one {kind.__name__}; got {len(of_kind)}")
        ordered += of_kind or ([kind()] if add_missing else [])
    return ordered + [callback for callback in given if not isinstance(callback, DEFAULTS)]
