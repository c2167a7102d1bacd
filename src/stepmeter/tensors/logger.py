"""Writes `tensors.log`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stepmeter.checks import check_count, check_switch
from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.records.types import Ending, Step, Update
from stepmeter.tensors.log_output import (
    TRAIN,
    VALIDATION,
    TensorOutput,
    open_log,
    rank_file,
    run_id,
)

Chooser = Callable[[Any, Any], Mapping[str, Any] | None]


class TensorLogger(Callback):
    """Write tensors from each batch of every `every_steps`, and of each validation.

    Args:
        tensors: Names of entries in the outputs or the batch, of modules (for their output) or of
            weights. Or `function(batch, outputs)`, which returns a dict, or `None` to skip a batch.
        per_example: Whether each row is an observation of its own, so that batches can differ in
            size. Otherwise, or when a weight is named, a batch is one observation.
        all_ranks: Whether the other ranks write too, to `tensors-rank1.log` and so on.
        budget_bytes: The most host memory for tensors that are on their way to the file.
    """

    passive = True

    _output: TensorOutput | None = None

    def __init__(
        self,
        tensors: str | Sequence[str] | Chooser,
        every_steps: int = 1,
        *,
        validation: bool = True,
        per_example: bool = True,
        all_ranks: bool = False,
        budget_bytes: int = 256 * 2**20,
    ) -> None:
        tensors = [tensors] if isinstance(tensors, str) else tensors
        if not callable(tensors) and not (
            isinstance(tensors, Sequence) and tensors and all(isinstance(n, str) for n in tensors)
        ):
            raise TypeError(
                'tensors must be names, such as ["losses"], or a function of the batch and the '
                f"outputs; got {tensors!r}"
            )
        self.tensors = tensors
        self.every_steps = check_count("every_steps", every_steps)
        self.validation = check_switch("validation", validation)
        self.per_example = check_switch("per_example", per_example)
        self.all_ranks = check_switch("all_ranks", all_ranks)
        self.budget_bytes = check_count("budget_bytes", budget_bytes)
        self._progress: dict[str, Any] = dict.fromkeys(
            ("run", "directory", "validated_step", "writer")
        )

    def on_train_begin(self, run: Run) -> None:
        if sum(isinstance(callback, TensorLogger) for callback in run.callbacks) > 1:
            raise ValueError("Monitor takes one TensorLogger. Name all the tensors in that one.")
        progress = self._progress
        if self.all_ranks:
            progress["run"] = run.ranks.on_first(lambda: run_id(run, progress))
            for rank in range(1, run.plan.world_size) if run.directory else ():
                assert run.directory is not None
                run.directory.history.leave(rank_file(rank))
        if run.rank == 0 or self.all_ranks:
            self._output = TensorOutput(self, run, *open_log(run, progress))
        progress["directory"] = str(run.dir)

    def on_step_begin(self, run: Run) -> None:
        if self._output is not None:
            self._output.begin(run.step + 1, TRAIN, (run.step + 1) % self.every_steps == 0)

    def on_validation_begin(self, run: Run) -> None:
        if self._output is not None:
            self._output.begin(run.step, VALIDATION, self.validation)

    def on_batch_outputs(self, batch: Any, outputs: Any) -> None:
        if self._output is not None and self._output.context:
            self._output.add(batch, outputs)

    def on_before_update(self, update: Update) -> None:
        # Only the hooks go: in Lightning's manual optimization the outputs come after the update.
        if self._output is not None and self._output.context:
            self._output.taps.remove()

    def on_step_end(self, step: Step) -> None:
        if self._output is not None:
            self._output.write_up_to(step.step)

    def on_validation_batches_end(self, run: Run) -> None:
        self._progress["validated_step"] = run.step
        if self._output is not None:
            self._output.end()
            self._output.write_up_to(run.step)

    def on_train_end(self, ending: Ending) -> None:
        self._progress = self.state_dict()
        output, self._output = self._output, None
        if output is not None:
            output.close(failed=ending.error is not None)

    def state_dict(self) -> dict[str, Any]:
        if self._output is None:
            return self._progress
        return self._progress | {"writer": self._output.writer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._progress = state

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_output": None}
