"""The base class of every callback."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NoReturn

from torch import Tensor

from stepmeter.engine.run import Run
from stepmeter.records.types import (
    Boundary,
    Ending,
    Epoch,
    Evaluation,
    Logged,
    SaveDecision,
    Step,
    Update,
)


class Callback:
    """The base class of callbacks. Override the hooks you need, and pass an instance to `Monitor`.

    Hooks run on every rank, in the training thread. `self.run` is set before the first one.

    Example:
        ```python
        class PrintLoss(sm.Callback):
            def on_step_end(self, step):
                print(step.step, step.loss)
        ```
    """

    run: Run

    optional: ClassVar[bool] = False
    """If true, an exception in a hook warns once and switches the callback off."""

    passive: ClassVar[bool] = False
    """Set it if `on_step_end` only observes. Steps may then arrive in groups, which is faster."""

    keeps_stop: ClassVar[bool] = False
    """If true, a stopped run stays stopped when this callback is added, removed or changed.

    Each new default needs it, or an upgrade would restart the runs that had stopped.
    """

    run_attributes: ClassVar[tuple[str, ...]] = ()
    """The attributes that belong to one run, such as an open file. A copy or pickle omits them."""

    def on_train_begin(self, run: Run) -> None:
        """Training starts or resumes. Saved state has been loaded."""

    def on_epoch_begin(self, run: Run) -> None:
        """Epoch `run.epoch` starts or resumes."""

    def on_step_begin(self, run: Run) -> None:
        """Step `run.step + 1` starts."""

    def on_batch_begin(self, batch: Any) -> None:
        """A training micro-batch is about to run its forward pass."""

    def on_batch_outputs(self, batch: Any, outputs: Any) -> None:
        """A micro-batch has run its forward pass. Check `self.run.validating` for a validation."""

    def on_before_backward(self, loss: Tensor) -> None:
        """A backward pass is next. The loss may already be divided for gradient accumulation."""

    def on_before_update(self, update: Update) -> None:
        """The gradients are complete and the optimizer is about to use them."""

    def on_after_update(self, run: Run) -> None:
        """An optimizer has stepped, and the trainer's scheduler has not yet."""

    def on_step_close(self, run: Run) -> None:
        """The step has run, or was thrown away. What is recorded now still belongs to it."""

    def on_step_end(self, step: Step) -> None:
        """A step's metrics have arrived. On a GPU or with several ranks, that is two steps late."""

    def on_scalars(self, step: int, values: Mapping[str, float]) -> None:
        """Scalars recorded during `step`, or right after it, have arrived."""

    def on_event(self, event: Mapping[str, Any]) -> None:
        """An event was logged, such as a checkpoint or a warning. `event["kind"]` says which."""

    def on_refresh(self) -> None:
        """A moment to redraw or poll. It comes often, and at different steps on each rank."""

    def on_request(self, request: object) -> None:
        """Some rank has called `run.request`. All ranks receive it between the same two steps."""

    def validation_due(self, boundary: Boundary) -> Callable[[], Mapping[str, Any]] | None:
        """To run a validation here, return a function that computes metrics, on every rank."""
        return None

    def on_validation_begin(self, run: Run) -> None:
        """A validation starts."""

    def on_validation_batches_end(self, run: Run) -> None:
        """A validation's batches are done. What is recorded now still joins its metrics."""

    def on_validation(self, evaluation: Evaluation) -> None:
        """A validation ended. `on_step_end` has been called for every step before it."""

    def on_validations_end(self, run: Run) -> None:
        """Between two steps, once any validations have run and the epoch's values are in."""

    def on_logged(self, logged: Logged) -> None:
        """Called between steps on every rank, with the metrics from `run.request_metric`."""

    def on_epoch_end(self, epoch: Epoch) -> None:
        """An epoch ended, after any validation due at its last step."""

    def checkpoint_due(self, boundary: Boundary) -> bool:
        """Return true on every rank to pause training here for `on_checkpoint`."""
        return False

    def on_checkpoint(self, decision: SaveDecision) -> None:
        """Save your own files here. It runs after any validation, and before a stop."""

    def on_boundary(self, boundary: Boundary) -> None:
        """Between two steps, after any validation and save there, and before the next fetch."""

    def on_train_end(self, ending: Ending) -> None:
        """Training ended, for whatever reason. After an error, run no collective here."""

    def on_trainer_return(self, run: Run) -> None:
        """The trainer has run the last of its own hooks without an error. The logs are closed.

        `Loop` has no hooks of its own, and does not call this one.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return the progress to keep in checkpoints, as JSON-safe values. Leave settings out."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. A fresh run restores the callback's initial state."""

    def __getstate__(self) -> dict[str, Any]:
        omitted = ("run", *self.run_attributes)
        return {name: value for name, value in vars(self).items() if name not in omitted}

    # These are the first things that Lightning and Hugging Face ask of a callback of their own.
    @property
    def state_key(self) -> NoReturn:
        self._refuse_trainer("lightning")

    def on_init_end(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse_trainer("transformers")

    def _refuse_trainer(self, adapter: str) -> NoReturn:
        name = type(self).__name__
        raise TypeError(
            f"{name} is a stepmeter callback, so it goes inside a Monitor:\n"
            f"    from stepmeter.{adapter} import Monitor\n"
            f"    Trainer(..., callbacks=[Monitor({name}(...))])"
        )
