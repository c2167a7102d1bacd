"""What Lightning's entry points add to a trainer when the environment opts in."""

from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from stepmeter.checkpoint.callback import has_checkpoint
from stepmeter.engine.pause import exit_if_ranks_paused
from stepmeter.engine.ranks import Ranks
from stepmeter.launch import auto_resume, environment
from stepmeter.launch.fingerprint import command_name
from stepmeter.lightning._internals import choose_checkpoint
from stepmeter.lightning.monitor import LightningMonitor


class LightningOptIn:
    """Adds a `Monitor` in a fit's `setup`, by which time the script has added any of its own."""

    monitor_class: ClassVar[type[LightningMonitor]]

    def __init__(self) -> None:
        self.monitor = monitor = self.monitor_class(**environment.chosen_options())
        self.supplies_last = monitor.supplies_last
        self._subdirectory = ""
        self._command_dir: Path | None = None
        if monitor.run_dir is not None or has_checkpoint(monitor.callbacks):
            # Claim it now, because the workers of `ddp_spawn` know nothing of earlier trainers.
            self._subdirectory = auto_resume.claim(monitor.run_dir, monitor)
        if monitor.run_dir is not None:
            monitor.run_dir /= self._subdirectory

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        monitor = self.monitor
        # Lightning appends to the script's list of callbacks, which an earlier trainer may have
        # used.
        newest = [each for each in trainer.callbacks if isinstance(each, LightningOptIn)][-1]
        if stage != "fit" or trainer.fast_dev_run or self is not newest:
            return
        if auto_resume.has_own_monitor(trainer.callbacks, monitor):
            return
        if monitor.run_dir is None and has_checkpoint(monitor.callbacks):
            # The default, `version_N`, is a new directory at each launch.
            name = trainer.strategy.broadcast(command_name())
            root = monitor.run_directory(lambda: trainer.default_root_dir)
            self._command_dir = root / "stepmeter_runs" / name
            monitor.run_dir = self._command_dir / self._subdirectory
        choose_checkpoint(trainer, partial(self._checkpoint, trainer))
        if monitor not in trainer.callbacks:
            monitor.attach(trainer)
            monitor.setup(trainer, pl_module, stage)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Remove this callback. `setup` is too early, since the Tuner sets up its own fit first."""
        trainer.callbacks = [each for each in trainer.callbacks if each is not self]

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Exit if the ranks paused. Under `ddp_spawn`, only the workers have the `Monitor`."""
        exit_if_ranks_paused(exception)

    def _checkpoint(self, trainer: Any, scripts_own: Any) -> Any:
        if scripts_own:
            return scripts_own
        ranks = Ranks(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)
        monitor = self.monitor
        return auto_resume.resume_point(
            monitor, monitor.run_dir, ranks, self._subdirectory, self._command_dir
        )
