"""Every private name of Lightning that stepmeter uses, and everything that it patches.

Each group's docstring names the object that its dotted paths start from. `check` looks the paths up
before the first step.
"""

import contextlib
import copy
import inspect
import warnings
from collections.abc import Callable, Iterator
from functools import wraps
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torchmetrics import SumMetric

from stepmeter.engine.patches import Patch, Patches, Private, require_all


class Loop:
    """From the trainer: what every `Monitor` needs of the loops."""

    run = Patch("fit_loop.run")
    begin_epoch = Patch("fit_loop.on_advance_start")
    end_epoch = Patch("fit_loop.on_advance_end")
    begin_batch = Patch("fit_loop.epoch_loop.batch_progress.increment_ready")
    end_batch = Patch("fit_loop.epoch_loop.on_advance_end")
    validate = Patch("fit_loop.epoch_loop.val_loop.run")
    save_checkpoint = Patch("save_checkpoint")
    ran_out: Private[Callable[[], bool]] = Private("fit_loop.epoch_loop._num_ready_batches_reached")
    logger_step: Private[int] = Private("fit_loop.epoch_loop._batches_that_stepped")
    training_results: Private[Any] = Private("fit_loop.epoch_loop._results")
    validation_results: Private[Any] = Private("fit_loop.epoch_loop.val_loop._results")
    load_checkpoint = Patch("_checkpoint_connector._restore_modules_and_callbacks")


class Step:
    """From the trainer: the parts of a step."""

    forward = Patch("strategy.training_step")
    backward = Patch("strategy.backward")
    optimizer_step = Patch("strategy.optimizer_step")
    after_closure = Patch("strategy.precision_plugin._after_closure")
    clip = Patch("strategy.precision_plugin.clip_grad_by_norm")


class Results:
    """From a loop's collection of what the module passed to `self.log`."""

    update = Patch("update_metrics")
    value: Private[Callable[[Any, bool], Tensor | None]] = Private("_get_cache")
    name: Private[Callable[[Any, bool], tuple[str, str]]] = Private("_forked_name")


class Metric:
    """From a torchmetric."""

    last_value: Private[Any] = Private("_forward_cache")
    update_count: Private[int] = Private("_update_count")


class Saving:
    """From the trainer: what only a run with a `Checkpoint` needs."""

    dump: Private[Callable[[bool], dict[str, Any]]] = Private(
        "_checkpoint_connector.dump_checkpoint"
    )
    checkpoint_io = Patch("strategy._checkpoint_io")
    sigterm = Patch("_signal_connector._sigterm_notifier_fn")
    requeue = Patch("_signal_connector._slurm_sigusr_handler_fn")
    earlier_handlers: Private[dict[int, Any]] = Private("_signal_connector._original_handlers")
    before_iterator = Patch("fit_loop._load_combined_loader_states")
    reset_batches = Patch("fit_loop.epoch_loop.reset")
    begin_batches = Patch("fit_loop.epoch_loop.on_run_start")
    set_up_data = Patch("fit_loop.setup_data")
    set_up_validation_data = Patch("fit_loop.epoch_loop.val_loop.setup_data")
    fetcher: Private[Any] = Private("fit_loop._data_fetcher")
    restarting: Private[bool] = Private("fit_loop._restarting")
    reload_epoch: Private[float] = Private("fit_loop._last_train_dl_reload_epoch")
    validation_reload_epoch: Private[float] = Private(
        "fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch"
    )
    training_loader: Private[Any] = Private("fit_loop._combined_loader")
    validation_loader: Private[Any] = Private("fit_loop.epoch_loop.val_loop._combined_loader")


class Sharding:
    """From the trainer, under `ModelParallelStrategy` or DeepSpeed. These names are public."""

    weights = Patch("strategy.lightning_module_state_dict")
    optimizer = Patch("strategy.optimizer_state")
    broadcast = Patch("strategy.broadcast")


SAVES_SHARDS: Private[bool] = Private("strategy._save_distributed_checkpoint")
"""From the trainer, under `ModelParallelStrategy`."""


class Validating:
    """From the trainer: what is swapped out while a validation runs on request."""

    loop = Patch("fit_loop.epoch_loop.val_loop")
    metrics = Patch("_logger_connector")
    stage = Patch("state.stage")
    batches = Patch("num_sanity_val_steps")
    callbacks = Patch("callbacks")


class Loader:
    """From a `CombinedLoader`."""

    iterator: Private[Any] = Private("_iterator")
    loaders: Private[list[Any]] = Private("_flattened")


class Hook:
    """From the module, an optimizer or a callback. These names are public."""

    teardown = Patch("teardown")
    optimizer_step = Patch("step")
    log = Patch("log")
    log_learning_rates = Patch("on_train_epoch_start")


class AtImport:
    """From `trainer.connectors`. These stay patched: see `note_choices`."""

    add_default_callbacks = Patch("callback_connector._CallbackConnector.on_trainer_init")
    parse_path = Patch("checkpoint_connector._CheckpointConnector._parse_ckpt_path")


_BAR_SETTINGS = (
    "refresh_rate",
    "process_position",
    "theme",
    "is_enabled",
    "_leave",
    "_console_kwargs",
)


def check(trainer: Any, pl: ModuleType, saves: bool) -> None:
    for group in (Loop, Step, Validating, *[Saving, Sharding] * saves):
        require_all(group, trainer)
    require_all(Results, Loop.training_results.get(trainer))
    require_all(Metric, SumMetric())
    require_all(Loader, import_module(f"{pl.__name__}.utilities").CombinedLoader([]))


def end_restart(trainer: Any) -> None:
    """Clear the restart flags, with which Lightning guesses where it stopped.

    While they are set, it skips validations and scheduler steps.
    """
    fit_loop = trainer.fit_loop
    for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
        # Older releases have only `_restarting`.
        loop._restarting = loop._resuming_from_checkpoint = False


@contextlib.contextmanager
def validation_time_kept(trainer: Any) -> Iterator[None]:
    """Preserve the timer of time-based validation, which every validation would restart."""
    last = getattr(trainer, "_last_val_time", None)
    try:
        yield
    finally:
        trainer._last_val_time = last


def fetcher_counts(fetcher: Any) -> dict[str, Any]:
    """The batch counters of a fetcher and its iterator. Which ones exist depends on their types."""
    counts = vars(fetcher) | vars(Loader.iterator.get(fetcher.combined_loader))
    names = ("fetched", "_batch_idx", "_idx", "_consumed")
    return {name: copy.copy(counts[name]) for name in names if name in counts}


def load_fetcher_counts(fetcher: Any, counts: dict[str, Any]) -> None:
    for owner in (fetcher, Loader.iterator.get(fetcher.combined_loader)):
        vars(owner).update({name: counts[name] for name in counts.keys() & vars(owner).keys()})


def takes_hooks(optimizer: Optimizer) -> bool:
    """Whether step hooks work. They don't on a wrapper that never called `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def unscales_itself(optimizer: Optimizer) -> bool:
    """Whether the optimizer unscales gradients itself (fused), so Lightning leaves them scaled."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def note_choices(pl: ModuleType) -> None:
    """Note two of the user's choices that Lightning has forgotten by the time of its first hook.

    They are which callbacks the Trainer was given, and whether `ckpt_path` was `"last"`. No
    callback has a trainer that early, so this wraps two methods on Lightning's classes permanently.
    """
    connectors, for_good = import_module(f"{pl.__name__}.trainer.connectors"), Patches()
    configure = AtImport.add_default_callbacks.get(connectors)
    parse = AtImport.parse_path.get(connectors)
    defaults = (pl.callbacks.ProgressBar, pl.callbacks.ModelCheckpoint)

    @wraps(configure)
    def note_defaults(connector: Any, given: Any, *args: Any, **kwargs: Any) -> None:
        given_ids = set(map(id, given if isinstance(given, list) else [given]))
        configure(connector, given, *args, **kwargs)
        connector.trainer._stepmeter_knows_defaults = True
        for callback in connector.trainer.callbacks:
            # Mark the callback itself, since Lightning appends it to a list that the script may
            # reuse.
            if isinstance(callback, defaults) and id(callback) not in given_ids:
                callback._stepmeter_is_default = True

    @wraps(parse)
    def note_last(connector: Any, stage: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = connector.trainer
        trainer._stepmeter_asks_for_last = path == "last"
        if path != "last" or not any(getattr(c, "supplies_last", False) for c in trainer.callbacks):
            return parse(connector, stage, path, *args, **kwargs)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*there is no last checkpoint available")
            return parse(connector, stage, path, *args, **kwargs)

    AtImport.add_default_callbacks.replace(connectors, for_good, note_defaults)
    AtImport.parse_path.replace(connectors, for_good, note_last)


def take_request_for_last(trainer: Any) -> bool:
    """Whether `ckpt_path` was `"last"`.

    This clears the flag, because a later call that uses `trainer.ckpt_path` parses no path.
    """
    asks = getattr(trainer, "_stepmeter_asks_for_last", False)
    trainer._stepmeter_asks_for_last = False
    return asks


def choose_checkpoint(trainer: Any, choose: Callable[[Any], Any]) -> None:
    """Call it in `setup`. The trainer then loads `choose(path)` in place of its own `path`."""
    patches = Patches()

    def restore(original: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        patches.undo()
        original(choose(path), *args, **kwargs)

    Loop.load_checkpoint.wrap(trainer, patches, restore)


def default_bar(trainer: Any, pl: ModuleType) -> Any:
    """The trainer's bar, if Lightning added it and nobody has changed its settings."""
    bar = trainer.progress_bar_callback
    connector = import_module(f"{pl.__name__}.trainer.connectors.callback_connector")
    # Older releases never choose Rich by themselves.
    prefers_rich = getattr(connector, "_RICH_AVAILABLE", False)
    kind = pl.callbacks.RichProgressBar if prefers_rich else pl.callbacks.TQDMProgressBar
    # If the Trainer was built before stepmeter was imported, only the bar's settings show whether
    # it is the default.
    is_given = hasattr(trainer, "_stepmeter_knows_defaults") and not _was_added(bar)
    if type(bar) is not kind or is_given:
        return None
    plain = kind()
    changed = any(getattr(bar, name, None) != getattr(plain, name, None) for name in _BAR_SETTINGS)
    return None if changed else bar


def default_checkpoint_callbacks(trainer: Any, pl: ModuleType) -> list[Any]:
    """The `ModelCheckpoint` callbacks that Lightning added, and whose settings are unchanged."""
    kind = pl.callbacks.ModelCheckpoint
    plain, arguments = vars(kind()), inspect.signature(kind).parameters
    names = [name for argument in arguments for name in (argument, f"_{argument}")]
    return [
        callback
        for callback in trainer.callbacks
        if type(callback) is kind and _was_added(callback)
        if all(vars(callback).get(name) == plain.get(name) for name in names)
    ]


def _was_added(callback: object) -> bool:
    return hasattr(callback, "_stepmeter_is_default")
