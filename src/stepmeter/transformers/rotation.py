"""Keeps an earlier `Checkpoint`'s folders from making the Trainer delete its own checkpoints."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from stepmeter.engine.patches import Patches
from stepmeter.store.index import Index
from stepmeter.transformers import _internals


def rotate_ours_first(trainer: Any, patches: Patches) -> None:
    """Have `save_total_limit`, which counts every folder, delete stepmeter's checkpoints first."""
    if trainer.args.save_total_limit:
        _internals.wrap_checkpoint_order(trainer, patches, partial(_ours_first, trainer))


def _ours_first(trainer: Any, original: Callable[..., list[str]], *args: Any, **kw: Any) -> Any:
    best = Path(trainer.state.best_model_checkpoint or "")

    def is_trainers(name: str) -> bool:
        folder = Path(name)
        made = Index.read(folder.parent).maker_of(folder)
        if made is None or made.for_trainer or folder == best:
            return True
        # A folder that the user has added files to is treated as the Trainer's.
        return any(p.relative_to(folder).as_posix() not in made.files for p in folder.rglob("*"))

    return sorted(original(*args, **kw), key=is_trainers)
