"""Decides where to resume a script that was given a `Monitor` from outside, in any trainer."""

import sys
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from stepmeter.callbacks.run_log.callback import RunLog
from stepmeter.checkpoint.callback import has_checkpoint, mirror_of
from stepmeter.checkpoint.finding import find_latest, find_with_mirror
from stepmeter.engine.ranks import Ranks
from stepmeter.launch import environment
from stepmeter.launch.fingerprint import experiment, fingerprint, portable, same_script_pattern
from stepmeter.monitor import BaseMonitor
from stepmeter.store.events import Event, launches
from stepmeter.store.secrets import Redactor

_GO_ON = f"`stepmeter run --resume` or {environment.RESUME}=1"
_START_OVER = f"`stepmeter run --fresh` or {environment.RESUME}=0"

_trainers: Counter[Path | None] = Counter()
_run_dirs: list[Path] = []
"""The run directories of this process's trainers so far."""


def claim(run_dir: Path | None, monitor: BaseMonitor) -> str:
    """Return the subdirectory of `run_dir` for the next trainer, which is "" for the first.

    One fold or stage of a script must neither resume from another's checkpoint nor move it away.
    """
    _trainers[run_dir] += 1
    subdirectory = f"trainer-{_trainers[run_dir]}" if _trainers[run_dir] > 1 else ""
    if (mirror := mirror_of(monitor.callbacks)) is not None:
        mirror.subdirectory = subdirectory
    return subdirectory


def has_own_monitor(callbacks: Iterable[object], ours: BaseMonitor) -> bool:
    """Whether the script has a `Monitor` of its own."""
    own = [each for each in callbacks if isinstance(each, BaseMonitor) and each is not ours]
    if own and any(environment.chosen_options().values()):
        own[0].message(
            "The script has its own Monitor, so the config and run directory from the command "
            "line or the environment are ignored."
        )
    return bool(own)


def resume_point(
    monitor: BaseMonitor,
    run_dir: Path | None,
    ranks: Ranks,
    subdirectory: str,
    command_dir: Path | None = None,
) -> str | None:
    """The checkpoint for a script that asked for none. Call it on every rank.

    `subdirectory` is the result of `claim`. `command_dir` is given if the run directory is named
    after the command, so that `--resume` also searches the directories next to it.
    """
    choice, saves = environment.resume_choice(), has_checkpoint(monitor.callbacks)
    is_first = not (subdirectory or _run_dirs)
    checkpoint = None
    if run_dir is not None:
        # The workers of `ddp_spawn` know only the first trainer's directory.
        _run_dirs.extend([run_dir.parent, run_dir] if subdirectory else [run_dir])
        mirror = mirror_of(monitor.callbacks)
        # On every rank, since the nodes may share no disk.
        fetched = find_with_mirror(run_dir, mirror) if mirror and choice is not False else None
        checkpoint = ranks.on_first(lambda: _choose(monitor, run_dir, subdirectory, command_dir))
        if mirror is not None:
            if checkpoint is not None and run_dir in Path(checkpoint).parents:
                checkpoint = fetched
            mirror.starts_over = checkpoint is None
    if checkpoint is not None:
        monitor.message(f"Resuming from {checkpoint}. To start over, use {_START_OVER}.")
    elif choice and is_first and not saves:
        raise FileNotFoundError(
            f"There is no checkpoint to resume in {run_dir or 'a new log directory'}, and the "
            "config has no Checkpoint. Add one, name the directory that holds the checkpoints "
            f"with --run-dir, or use {_START_OVER}."
        )
    elif choice:
        monitor.message(f"There is no checkpoint to resume in {run_dir}. Starting at step 1.")
    return checkpoint


def _choose(
    monitor: BaseMonitor, run_dir: Path, subdirectory: str, command_dir: Path | None
) -> str | None:
    """Choose the checkpoint, and give `RunLog` the fields that the next launch will check."""
    choice, saves = environment.resume_choice(), has_checkpoint(monitor.callbacks)
    if choice is None and not saves:
        return None
    fresh_time = time.time() if choice is False else _last_fresh_time(_run_dirs)
    for log in monitor.callbacks:
        if isinstance(log, RunLog):
            log.launch = {"fingerprint": fingerprint(experiment()), "fresh_time": fresh_time}
    if choice is False:
        return None
    checkpoint = _checkpoint_since(fresh_time, run_dir)
    if (
        checkpoint is None
        and choice
        and command_dir
        and (other := _newest_run(command_dir, subdirectory))
    ):
        return _checkpoint_since(_last_fresh_time([*_run_dirs, other.parent]), other)
    if checkpoint is not None and not choice and (origin := _other_origin(_last_launch(run_dir))):
        raise FileExistsError(
            f"{checkpoint} was made by {origin}. To resume from it, use {_GO_ON}. To move that "
            f"run to abandoned/ and start over, use {_START_OVER}. To keep both, choose another "
            "run directory."
        )
    return checkpoint


def _newest_run(own: Path, subdirectory: str) -> Path | None:
    """Find the newest resumable run of this script with other arguments, such as fewer epochs."""
    if subdirectory:
        # A later fold resumes only from the run that the first fold resumed from.
        folders = (Path(each["checkpoint"]).parent for each in launches(own) if each["checkpoint"])
        others = [folder / subdirectory for folder in folders if folder.name != own.name]
        return others[-1] if others else None
    runs = own.parent.glob(same_script_pattern(own.name))
    times = {run: each["time"] for run in runs for each in launches(run)}
    return next(filter(find_latest, sorted(times, key=lambda run: -times[run])), None)


def _last_launch(run_dir: Path) -> Event:
    return next(reversed(launches(run_dir)), {})


def _last_fresh_time(run_dirs: Iterable[Path]) -> float | None:
    times = (_last_launch(run_dir).get("fresh_time") for run_dir in set(run_dirs))
    return max(filter(None, times), default=None)


def _checkpoint_since(fresh_time: float | None, run_dir: Path) -> str | None:
    """Return the latest checkpoint, unless its launch came before the last `--fresh`.

    So `--fresh` also discards the later folds, which its own launch may never reach.
    """
    if fresh_time and _last_launch(run_dir).get("time", fresh_time) < fresh_time:
        return None
    return find_latest(run_dir)


def _other_origin(launch: Event) -> str | None:
    if not (earlier := launch.get("fingerprint")):
        return "an unknown command"
    if fingerprint(experiment(), like=earlier) == earlier:
        return None
    if portable(launch["command"]) == portable(Redactor().command(sys.argv)):
        return "this command before its script, a config or a hidden argument changed"
    return f"another command, {portable(launch['command'])}"
