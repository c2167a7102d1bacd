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
    from stepmeter.callbacks.checkpoint import Checkpoint as Checkpoint
    from stepmeter.callbacks.csv_logger import CsvLogger as CsvLogger
    from stepmeter.callbacks.dashboard import Dashboard as Dashboard
    from stepmeter.callbacks.early_stopping import EarlyStopping as EarlyStopping
    from stepmeter.callbacks.gpu_monitor import GpuMonitor as GpuMonitor
    from stepmeter.callbacks.language_model_stats import LanguageModelStats as LanguageModelStats
    from stepmeter.callbacks.lr_scheduler import LearningRateScheduler as LearningRateScheduler
    from stepmeter.callbacks.mfu import Mfu as Mfu
    from stepmeter.callbacks.nan_guard import NanGuard as NanGuard
    from stepmeter.callbacks.nan_guard import NonFiniteError as NonFiniteError
    from stepmeter.callbacks.phases import Phase as Phase
    from stepmeter.callbacks.phases import Phases as Phases
    from stepmeter.callbacks.progress_bar import ProgressBar as ProgressBar
    from stepmeter.callbacks.run_log import RunLog as RunLog
    from stepmeter.callbacks.summary import Summary as Summary
    from stepmeter.callbacks.tensor_logger import TensorLogger as TensorLogger
    from stepmeter.callbacks.tensor_stats import TensorStats as TensorStats
    from stepmeter.callbacks.validation import Validation as Validation
    from stepmeter.core.callback import Callback as Callback
    from stepmeter.core.records import Ending as Ending
    from stepmeter.core.records import Epoch as Epoch
    from stepmeter.core.records import Evaluation as Evaluation
    from stepmeter.core.records import Step as Step
    from stepmeter.core.run import Run as Run
    from stepmeter.logging import enable_logging as enable_logging
    from stepmeter.logging import get_logger as get_logger
    from stepmeter.store.checkpoints import CheckpointError as CheckpointError
    from stepmeter.store.checkpoints import latest_checkpoint as latest_checkpoint

# Loaded on first use, so that importing the package costs nothing and needs no torch.
_HOMES = {
    "Callback": "core.callback",
    "Checkpoint": "callbacks.checkpoint",
    "CheckpointError": "store.checkpoints",
    "CsvLogger": "callbacks.csv_logger",
    "Dashboard": "callbacks.dashboard",
    "EarlyStopping": "callbacks.early_stopping",
    "Ending": "core.records",
    "Epoch": "core.records",
    "Evaluation": "core.records",
    "GpuMonitor": "callbacks.gpu_monitor",
    "LanguageModelStats": "callbacks.language_model_stats",
    "LearningRateScheduler": "callbacks.lr_scheduler",
    "Mfu": "callbacks.mfu",
    "NanGuard": "callbacks.nan_guard",
    "NonFiniteError": "callbacks.nan_guard",
    "Phase": "callbacks.phases",
    "Phases": "callbacks.phases",
    "ProgressBar": "callbacks.progress_bar",
    "Run": "core.run",
    "RunLog": "callbacks.run_log",
    "Step": "core.records",
    "Summary": "callbacks.summary",
    "TensorLogger": "callbacks.tensor_logger",
    "TensorStats": "callbacks.tensor_stats",
    "Validation": "callbacks.validation",
    "enable_logging": "logging",
    "get_logger": "logging",
    "latest_checkpoint": "store.checkpoints",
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
