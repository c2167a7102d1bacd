"""Makes sure that the model has the right weights when the trainer returns.

The trainer's last hooks run after the last save, and may swap in an average of the weights.
"""

from pathlib import Path

import torch

from stepmeter.checkpoint.sending import CopyError, readable
from stepmeter.checkpoint.trainer_state import TrainerState, WeightCheck
from stepmeter.checkpoint.weights import Digest, digest, local_weights, trained_names
from stepmeter.engine.run import Run
from stepmeter.store.files import replace_file


class BestWeights:
    """Loads a checkpoint's weights, and loads them again if a later hook changes them."""

    def __init__(self, run: Run, state: TrainerState, path: Path, description: str) -> None:
        self._run = run
        self._state = state
        self._path = path
        self._description = description
        self._digest: Digest | None = None

    def restore(self) -> None:
        run = self._run
        for optimizer in run.plan.optimizers:
            # Calling the optimizer's `eval()` later would change the restored weights.
            if callable(to_evaluation_mode := getattr(optimizer, "eval", None)):
                to_evaluation_mode()
        try:
            with readable(run, self._path) as path:
                check = WeightCheck.of_all(run.ranks.gather(self._state.load_weights(run, path)))
        except CopyError as error:
            run.warn(f"could not restore {self._description}: {error}")
            return
        if check.differing is not None:
            run.warn(
                f"could not restore {self._description}: after loading {self._path}, the model's "
                f"{check.differing} differs from the file's"
            )
            return
        self._digest = digest(local_weights(run.plan))
        if check.compared:
            run.message(f"restored {self._description}")
        else:
            run.message(f"loaded {self._description}, in a format that cannot be checked")

    def settle(self) -> None:
        run = self._run
        if self._digest is None:
            return
        now = digest(local_weights(run.plan))
        changes = run.ranks.gather((now.keys() != self._digest.keys(), now != self._digest))
        if any(of_layers for of_layers, _ in changes):
            run.warn(f"a hook changed the model's layers after the restore of {self._description}")
        elif any(of_weights for _, of_weights in changes):
            run.message("a hook at the end of training has changed the weights")
            self.restore()


class FinalWeights:
    """Gives a finished run, when it is launched again, the final weights of its first launch."""

    def __init__(self, run: Run) -> None:
        self._run = run
        rank = f"-rank{run.rank}" * run.plan.sharded
        self._name = f"stepmeter-final-weights{rank}.pt"
        self._saved: Digest | None = None
        self._saved_step = -1
        if run.plan.checkpoint is not None and (run.dir / self._name).exists():
            self.note_last_save(replace=True)

    def note_last_save(self, replace: bool) -> None:
        """Record a digest of the weights as they were last saved.

        Without `replace`, an earlier digest from this step is kept, because nothing was saved
        since.
        """
        if replace or self._saved_step != self._run.step:
            self._saved, self._saved_step = digest(local_weights(self._run.plan)), self._run.step

    def settle(self, folder: Path) -> None:
        run, path = self._run, folder / self._name
        if self._saved is None:
            return
        weights = local_weights(run.plan)
        if run.step == run.first_step:
            stored = torch.load(path, weights_only=True, mmap=True) if path.exists() else {}
            if stored.get("after") == self._saved and stored["weights"].keys() <= weights.keys():
                for name, tensor in stored["weights"].items():
                    weights[name].data.copy_(tensor)
        elif run.rank == 0 or run.plan.sharded:
            now = digest(weights)
            changed = {name for name in now if now[name] != self._saved.get(name)}
            if not changed or now.keys() != self._saved.keys():
                path.unlink(missing_ok=True)
                return
            names = sorted(changed.union(trained_names(run.plan)))
            with replace_file(path) as file:
                copies = {name: weights[name].cpu() for name in names}
                torch.save({"after": self._saved, "weights": copies}, file)
