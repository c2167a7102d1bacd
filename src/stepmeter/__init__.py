"""A true record of every training step.

`Monitor` comes from the adapter for your trainer: `stepmeter.lightning`,
`stepmeter.pytorch_lightning` or `stepmeter.transformers`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepmeter import schedules as schedules
    from stepmeter import tensorlog as tensorlog
    from stepmeter.analysis.reading import read_run as read_run
    from stepmeter.callbacks.csv_logger import CsvLogger as CsvLogger
    from stepmeter.callbacks.dashboard import Dashboard as Dashboard
    from stepmeter.callbacks.early_stopping import EarlyStopping as EarlyStopping
    from stepmeter.callbacks.gpu_monitor import GpuMonitor as GpuMonitor
    from stepmeter.callbacks.lr_scheduler import LearningRateScheduler as LearningRateScheduler
    from stepmeter.callbacks.memory_report import MemoryReport as MemoryReport
    from stepmeter.callbacks.nan_guard.callback import NanGuard as NanGuard
    from stepmeter.callbacks.nan_guard.callback import NonFiniteError as NonFiniteError
    from stepmeter.callbacks.notify.callback import Notify as Notify
    from stepmeter.callbacks.phases import Phase as Phase
    from stepmeter.callbacks.phases import Phases as Phases
    from stepmeter.callbacks.profiler.callback import Profiler as Profiler
    from stepmeter.callbacks.progress_bar.callback import ProgressBar as ProgressBar
    from stepmeter.callbacks.run_log.callback import RunLog as RunLog
    from stepmeter.callbacks.slow_rank_detector import SlowRankDetector as SlowRankDetector
    from stepmeter.callbacks.slow_steps.callback import SlowStepDetector as SlowStepDetector
    from stepmeter.callbacks.spike_guard.callback import SpikeGuard as SpikeGuard
    from stepmeter.callbacks.summary import Summary as Summary
    from stepmeter.callbacks.validation import Validation as Validation
    from stepmeter.callbacks.watchdog.callback import Watchdog as Watchdog
    from stepmeter.checkpoint.callback import Checkpoint as Checkpoint
    from stepmeter.checkpoint.finding import CheckpointError as CheckpointError
    from stepmeter.checkpoint.finding import latest_checkpoint as latest_checkpoint
    from stepmeter.checkpoint.time_limit import TimeLimit as TimeLimit
    from stepmeter.control.callback import Control as Control
    from stepmeter.engine.callback import Callback as Callback
    from stepmeter.engine.run import Run as Run
    from stepmeter.logging import enable_logging as enable_logging
    from stepmeter.logging import get_logger as get_logger
    from stepmeter.mfu.callback import Mfu as Mfu
    from stepmeter.records.types import Ending as Ending
    from stepmeter.records.types import Epoch as Epoch
    from stepmeter.records.types import Evaluation as Evaluation
    from stepmeter.records.types import Step as Step
    from stepmeter.tensors.language_model_stats import LanguageModelStats as LanguageModelStats
    from stepmeter.tensors.logger import TensorLogger as TensorLogger
    from stepmeter.tensors.stats import TensorStats as TensorStats

# Loaded on first use, so that importing the package costs nothing and needs no torch.
_HOMES = {
    "Callback": "engine.callback",
    "Checkpoint": "checkpoint.callback",
    "CheckpointError": "checkpoint.finding",
    "Control": "control.callback",
    "CsvLogger": "callbacks.csv_logger",
    "Dashboard": "callbacks.dashboard",
    "EarlyStopping": "callbacks.early_stopping",
    "Ending": "records.types",
    "Epoch": "records.types",
    "Evaluation": "records.types",
    "GpuMonitor": "callbacks.gpu_monitor",
    "LanguageModelStats": "tensors.language_model_stats",
    "LearningRateScheduler": "callbacks.lr_scheduler",
    "MemoryReport": "callbacks.memory_report",
    "Mfu": "mfu.callback",
    "NanGuard": "callbacks.nan_guard.callback",
    "NonFiniteError": "callbacks.nan_guard.callback",
    "Notify": "callbacks.notify.callback",
    "Phase": "callbacks.phases",
    "Phases": "callbacks.phases",
    "Profiler": "callbacks.profiler.callback",
    "ProgressBar": "callbacks.progress_bar.callback",
    "Run": "engine.run",
    "RunLog": "callbacks.run_log.callback",
    "SlowRankDetector": "callbacks.slow_rank_detector",
    "SlowStepDetector": "callbacks.slow_steps.callback",
    "Step": "records.types",
    "SpikeGuard": "callbacks.spike_guard.callback",
    "Summary": "callbacks.summary",
    "TensorLogger": "tensors.logger",
    "TensorStats": "tensors.stats",
    "TimeLimit": "checkpoint.time_limit",
    "Validation": "callbacks.validation",
    "Watchdog": "callbacks.watchdog.callback",
    "enable_logging": "logging",
    "get_logger": "logging",
    "latest_checkpoint": "checkpoint.finding",
    "read_run": "analysis.reading",
}
_MODULES = ("schedules", "tensorlog")

__all__ = [*_HOMES, *_MODULES]


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return import_module(f"stepmeter.{name}")
        if name in _HOMES:
            return getattr(import_module(f"stepmeter.{_HOMES[name]}"), name)
        hint = "; import it from stepmeter.lightning or stepmeter.transformers"
        raise AttributeError(f"stepmeter has no {name!r}{hint if name == 'Monitor' else ''}")
