"""Keeps stepmeter's files out of what the Trainer pushes to the Hub.

The Trainer uploads the whole of `output_dir`, and stepmeter's files can hold training data, the
command line, and the Hub token in an earlier run's checkpoints.
"""

import glob
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import trainer as trainer_module

from stepmeter.callbacks.nan_guard.callback import NanGuard
from stepmeter.callbacks.spike_guard.callback import SpikeGuard
from stepmeter.engine.patches import Patches
from stepmeter.engine.run import Run
from stepmeter.store import layout
from stepmeter.transformers._internals import Hub, Lasting

_PRIVATE = (
    *(f"{layout.ABANDONED}/*", "non-finite-step-*.pt", "tensors.log", "tensors-rank*.log"),
    f"{layout.PROFILES}/*",
    f"{layout.SPIKES}/*",
)
_ANYWHERE = (*_PRIVATE, ".checkpoint-*", ".stepmeter*", "stepmeter-report.html")
_GITIGNORE = ".gitignore"
_HEADING = b"# stepmeter: these can hold training data and tokens"
_LOGS = (layout.STEPS, layout.EVENTS)
# A script may have its own files of these names elsewhere.
_LOGS_AND_SUMMARY = (*_LOGS, layout.METRICS, layout.SUMMARY)
_BESIDE_LOGS: tuple[str, ...] = (
    *_LOGS_AND_SUMMARY,
    ".*.tmp",
    "checkpoint-*",
    "stepmeter-final-weights*",
)
_BESIDE_LOGS += ("hang-rank-*.txt",)


def guard_pushes(trainer: Any) -> None:
    """The patch is permanent, since a script usually pushes after `train` has returned."""
    for method in (Lasting.push, Lasting.push_checkpoint):
        if getattr(method.get(trainer), "func", None) is not _push:
            method.wrap(trainer, Patches(), _push)


def guard_later_pushes(run: Run, output_dir: str) -> None:
    """List private files in `.gitignore`, so that a Trainer without a `Monitor` omits them too."""
    root, run_dir = Path(output_dir).resolve(), run.dir.resolve()
    if run.directory is None or not run_dir.is_relative_to(root):
        return
    # The guards write their files mid-run, and the process may be killed right afterwards.
    expected = any(isinstance(callback, NanGuard | SpikeGuard) for callback in run.callbacks)
    if not expected and not any(path for name in _PRIVATE for path in run_dir.glob(name)):
        return
    folder = Path("/", re.sub(r"([\\*?\[])", r"\\\1", run_dir.relative_to(root).as_posix()))
    rules = [os.fsencode(folder / name).replace(b"\n", b"?") for name in _PRIVATE]
    try:
        with (root / _GITIGNORE).open("a+b") as file:
            file.seek(0)
            lines = file.read().splitlines()
            if missing := [rule for rule in rules if rule not in lines]:
                file.write(b"\n" * bool(lines) + b"\n".join([_HEADING, *missing, b""]))
    except OSError as error:
        run.console.warn(f"cannot keep {_PRIVATE} in {run_dir} out of later uploads: {error}")


def _is_only_ours(gitignore: Path) -> bool:
    lines = filter(None, gitignore.read_bytes().splitlines()) if gitignore.is_file() else ()
    return all(line.endswith((_HEADING, *map(os.fsencode, _PRIVATE))) for line in lines)


def _push(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    patches = Patches()

    def guarded_api(make: Callable[[], Any]) -> Any:
        Hub.upload.wrap(api := make(), patches, _upload)
        return api

    # Releases differ in how they reach the Hub.
    if hasattr(trainer_module, Hub.upload.path):
        Hub.upload.wrap(trainer_module, patches, _upload)
    else:
        Hub.make_api.wrap(trainer_module, patches, guarded_api)
    try:
        return original(*args, **kwargs)
    finally:
        patches.undo()


def _upload(original: Callable[..., Any], **kwargs: Any) -> Any:
    root = Path(kwargs["folder_path"])
    run_dirs = {log.parent.relative_to(root) for name in _LOGS for log in root.rglob(name)}
    ours = [prefix + name for prefix in ("", "*/") for name in _ANYWHERE]
    ours += [
        Path(glob.escape(str(run_dir)), name).as_posix()
        for run_dir in run_dirs
        for name in _BESIDE_LOGS
        if not (name in _LOGS_AND_SUMMARY and layout.is_foreign(root / run_dir / name))
    ]
    if _is_only_ours(root / _GITIGNORE):
        # Uploading our `.gitignore` would replace any that the repository has.
        ours.append(_GITIGNORE)
    return original(**kwargs | {"ignore_patterns": [*(kwargs.get("ignore_patterns") or ()), *ours]})
