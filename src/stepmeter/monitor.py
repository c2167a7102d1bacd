"""The part of `Monitor` that all trainers share: its settings, and the user's own metrics."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from stepmeter.callbacks.csv_logger import CsvLogger
from stepmeter.callbacks.dashboard import Dashboard
from stepmeter.callbacks.gpu_monitor import GpuMonitor
from stepmeter.callbacks.memory_report import MemoryReport
from stepmeter.callbacks.progress_bar.callback import ProgressBar
from stepmeter.callbacks.run_log.callback import RunLog
from stepmeter.callbacks.slow_rank_detector import SlowRankDetector
from stepmeter.callbacks.slow_steps.callback import SlowStepDetector
from stepmeter.callbacks.summary import Summary
from stepmeter.callbacks.watchdog.callback import Watchdog
from stepmeter.checkpoint.callback import mirror_of
from stepmeter.checkpoint.finding import find_with_mirror, latest_checkpoint, newer
from stepmeter.checkpoint.resume import resume
from stepmeter.checkpoint.resume_check.given import GivenSettings
from stepmeter.checkpoint.time_limit import default_time_limit
from stepmeter.checks import check_switch
from stepmeter.config import read_arguments
from stepmeter.control.callback import Control
from stepmeter.engine import device
from stepmeter.engine.adapter import Adapter
from stepmeter.engine.callback import Callback
from stepmeter.engine.console import VERBOSITIES, Console, Verbosity
from stepmeter.engine.counting import Counting
from stepmeter.engine.engine import Engine
from stepmeter.engine.plan import Plan
from stepmeter.engine.run import Run
from stepmeter.engine.sections import SectionTimer
from stepmeter.logging import current_rank
from stepmeter.mfu.callback import Mfu
from stepmeter.store.directory import local_path

DEFAULTS: tuple[type[Callback], ...] = (
    RunLog,
    MemoryReport,
    CsvLogger,
    ProgressBar,
    Mfu,
    GpuMonitor,
    SlowStepDetector,
    SlowRankDetector,
    Watchdog,
    Summary,
    Dashboard,
    Control,
)
_MOST_EARLY_EVENTS = 1000


class BaseMonitor:
    """The callback that records every optimizer step and runs stepmeter's own callbacks.

    Args:
        callbacks: stepmeter callbacks, in any order. Give the trainer's own callbacks to the
            trainer.
        run_dir: The directory for the run's logs and checkpoints. The default is the trainer's own
            output directory.
        defaults: Pass `False` to run only the callbacks that you give. Otherwise the default
            callbacks are added, and one that you give replaces the default of its class.
        verbosity: How much is printed: `"silent"`, `"quiet"`, `"default"` or `"verbose"`. The files
            are the same at every level.
        samples: A function that takes a batch and returns its number of samples. You need it only
            when stepmeter cannot count them itself.
        units: A function that takes a batch and returns its number of tokens, or other units,
            without padding.
        source_units: The size of the raw input, such as bytes of text or seconds of audio. Pass a
            function that takes a batch, or one number for every sample.
        unit: What the output calls one unit, such as `"frame"`. The default is `"token"`.
        source_unit: What the output calls one source unit. The default is `"byte"`.
        config: A YAML file with more callbacks and options. Options that you pass here override the
            file's, and a callback replaces the file's callback of the same class.

    Example:
        ```python
        from stepmeter.lightning import Monitor

        monitor = Monitor(sm.EarlyStopping("val_loss"), sm.Checkpoint(), run_dir="runs/gpt")
        ```
    """

    def __init__(
        self,
        *callbacks: Callback,
        run_dir: str | os.PathLike[str] | None = None,
        defaults: bool | None = None,
        verbosity: Verbosity | None = None,
        samples: Callable[[Any], Any] | None = None,
        units: Callable[[Any], Any] | None = None,
        source_units: Callable[[Any], Any] | float | None = None,
        unit: str | None = None,
        source_unit: str | None = None,
        config: str | os.PathLike[str] | None = None,
    ) -> None:
        for callback in callbacks:
            _check_callback(callback)
        from_file = {} if config is None else read_arguments(config, BaseMonitor)

        # Only `None` can mean "not chosen", since LightningCLI passes every default.
        def choose(name: str, given: Any, default: Any = None) -> Any:
            return next(
                (each for each in (given, from_file.get(name)) if each is not None), default
            )

        kept = [
            named
            for named in from_file.get("callbacks", ())
            if not any(isinstance(callback, type(named)) for callback in callbacks)
        ]
        adds_defaults = check_switch("defaults", choose("defaults", defaults, True))
        self.callbacks = _with_defaults([*kept, *callbacks], adds_defaults)
        self.callbacks += default_time_limit(self.callbacks) if adds_defaults else []
        run_dir = choose("run_dir", run_dir)
        self.run_dir = None if run_dir is None else local_path(run_dir)
        self.verbosity: Verbosity = choose("verbosity", verbosity, "default")
        if self.verbosity not in VERBOSITIES:
            raise ValueError(f"verbosity must be one of {VERBOSITIES}; got {verbosity!r}")
        self.counting = Counting(
            samples,
            units,
            choose("source_units", source_units),
            choose("unit", unit, Counting.unit),
            choose("source_unit", source_unit, Counting.source_unit),
        )
        self.engine: Engine | None = None
        """The engine of the run in progress."""
        self._early_events: deque[tuple[str, dict[str, Any]]] = deque(maxlen=_MOST_EARLY_EVENTS)
        self._sections = SectionTimer()
        self.given: GivenSettings | None = None
        """From the adapter, before it lets a checkpoint be loaded into the optimizers."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def record(self, name: str, value: Any) -> None:
        """Log a metric to `metrics.csv`, without a GPU sync.

        Values recorded within one step, or one validation, are averaged. Outside training this does
        nothing.

        Args:
            name: The metric's name.
            value: A number or a one-element tensor.
        """
        if self.engine is not None:
            self.engine.run.record(name, value)

    def message(self, text: str) -> None:
        """Print a note, and write it to the event log.

        Args:
            text: The note.
        """
        self._note(str(text), "message", text=str(text))

    @contextlib.contextmanager
    def section(self, name: str) -> Iterator[None]:
        """Time a block of your code, as in `with monitor.section("augment"):`.

        The time is wall-clock time on the CPU, and appears in the summary and the verdict. The
        first calls also go to the console and the event log. Sections can be nested. In a
        `DataLoader` worker this does nothing.

        Args:
            name: What the summary calls the block.
        """
        if torch.utils.data.get_worker_info() is not None:
            yield
            return
        entered = self._sections.enter(str(name), self._current_run)
        try:
            yield
        finally:
            if report := self._sections.exit(*entered, self._current_run):
                self._note(report.line, "section", **report.fields)

    @property
    def _current_run(self) -> Run | None:
        return None if (engine := self.engine) is None else engine.run

    @property
    def has_bar(self) -> bool:
        return any(isinstance(callback, ProgressBar) for callback in self.callbacks)

    @staticmethod
    def require_only_one(trainer_callbacks: Iterable[object]) -> None:
        if sum(isinstance(callback, BaseMonitor) for callback in trainer_callbacks) > 1:
            raise ValueError("A Trainer takes one Monitor. Pass all the callbacks to that one.")

    def run_directory(self, default: Callable[[], str | os.PathLike[str]]) -> Path:
        return (self.run_dir or local_path(default())).absolute()

    def last_checkpoint(self, trainers_directory: str | None) -> str | None:
        """What a trainer's own "resume from the last" means: ours, or else the trainer's."""
        folders = dict.fromkeys(Path(each) for each in (self.run_dir, trainers_directory) if each)
        ours, trainers, *_ = (*folders, None, None)
        if ours and (mirror := mirror_of(self.callbacks)) is not None:
            latest = find_with_mirror(ours, mirror)
        else:
            latest = latest_checkpoint(ours) if ours else None
        return newer(latest, latest_checkpoint(trainers) if trainers else None)

    def make_engine(self, plan: Plan, adapter: Adapter) -> Engine:
        queue = device.queue_of(plan.device)
        if isinstance(queue, device.CudaQueue):
            queue = queue.covering(plan.devices)
        return Engine(plan, adapter, self.callbacks, self.counting, self.verbosity, queue)

    def begin_run(self, engine: Engine) -> None:
        self.engine = engine
        given, self.given = self.given, None
        try:
            resume(engine, given)
        except BaseException as error:
            self.end_run(error)
            raise
        self._sections.begin_run(engine.run)
        while self._early_events:
            kind, fields = self._early_events.popleft()
            engine.run.event(kind, **fields)

    def end_run(self, error: BaseException | None = None) -> None:
        if (engine := self.engine) is not None:
            try:
                engine.finish(error)
            finally:
                self.engine = None
                engine.run.ranks.part()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"engine": None, "given": None}

    def _note(self, line: str, kind: str, **fields: Any) -> None:
        if self.engine is not None:
            self.engine.run.console.print(line)
            self.engine.run.event(kind, **fields)
            return
        if current_rank() == 0:
            Console(self.verbosity).print(line)
        self._early_events.append((kind, {"time": time.time(), **fields}))


def _with_defaults(given: Sequence[Callback], add_missing: bool) -> list[Callback]:
    """The default kinds go first, so that a failure in another callback is still recorded."""
    ordered = []
    for kind in DEFAULTS:
        of_kind = [callback for callback in given if isinstance(callback, kind)]
        if len(of_kind) > 1:
            raise ValueError(f"Monitor takes one {kind.__name__}; got {len(of_kind)}")
        ordered += of_kind or ([kind()] if add_missing else [])
    return ordered + [callback for callback in given if not isinstance(callback, DEFAULTS)]


def _check_callback(callback: object) -> None:
    if isinstance(callback, Callback):
        return
    if isinstance(callback, type) and issubclass(callback, Callback):
        raise TypeError(f"Pass an instance, not the class: Monitor({callback.__name__}(...))")
    if isinstance(callback, list | tuple):
        raise TypeError("Pass the callbacks one by one, not in a list: Monitor(*callbacks)")
    if isinstance(callback, str | os.PathLike):
        option = "config" if Path(callback).suffix in (".yaml", ".yml") else "run_dir"
        raise TypeError(f"Name the option: Monitor({option}={os.fspath(callback)!r})")
    kind = callback if isinstance(callback, type) else type(callback)
    if hasattr(callback, "on_train_end"):
        raise TypeError(
            f"{kind.__module__}.{kind.__name__} is the trainer's own callback, so it goes beside "
            f"the Monitor:\n    Trainer(..., callbacks=[Monitor(), {kind.__name__}(...)])"
        )
    raise TypeError(f"Monitor takes instances of stepmeter.Callback; got {callback!r}")
