"""Runs a Trainer subclass's `_save_checkpoint` in a temporary folder.

In `output_dir`, a kill during the save would leave a partial checkpoint.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import Trainer

from stepmeter.engine.patches import Patches
from stepmeter.engine.rng import rng_preserved
from stepmeter.store import commit
from stepmeter.transformers._internals import Lasting, Loop, Saving
from stepmeter.transformers.model_files import read_folder


@contextlib.contextmanager
def redirected(trainer: Any, parent: Path) -> Iterator[Path]:
    """Have the trainer save under `parent`, and yield the checkpoint folder that it will use."""
    args, patches = trainer.args, Patches()
    # A subclass finds its folder from `output_dir`, and may also use that directory's name.
    stand_in = parent / Path(args.output_dir).resolve().name
    stand_in.mkdir(parents=True, exist_ok=True)
    Saving.folder.replace(trainer, patches, str(stand_in))
    Loop.output_dir.replace(trainer, patches, lambda *args, **kwargs: str(stand_in))
    Lasting.push_checkpoint.replace(trainer, patches, lambda *args: None)
    # Otherwise the Trainer would record the hidden folder as its best checkpoint.
    Saving.strategy.replace(trainer, patches, type(args.save_strategy)("no"))
    try:
        yield stand_in / f"checkpoint-{trainer.state.global_step}"
    finally:
        patches.undo()


def added_files(trainer: Any, save_checkpoint: Callable[..., None]) -> dict[str, bytes]:
    """What the subclass adds to the Trainer's checkpoint. Its other files go to `output_dir`."""
    patches, stock = Patches(), Loop.save_checkpoint.get(Trainer)

    def skip(owner: Any, *args: Any, **kwargs: Any) -> None:
        if owner is not trainer:
            stock(owner, *args, **kwargs)

    with tempfile.TemporaryDirectory() as parent, rng_preserved(trainer.args.device):
        with redirected(trainer, Path(parent, "output")) as folder:
            folder.mkdir()
            # `super()` looks in the class, and not in the trainer.
            Loop.save_checkpoint.replace(Trainer, patches, skip)
            try:
                save_checkpoint(trainer.model_wrapped, None)
            finally:
                patches.undo()
        files = read_folder(folder.rename(Path(parent, "checkpoint")))
        commit.move_contents(folder.parent, Path(trainer.args.output_dir))
    return files
