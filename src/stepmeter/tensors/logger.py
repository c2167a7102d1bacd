"""Takes the tensors that a user names from each batch to `tensors.log`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepmeter.checks import check_count, check_switch
from stepmeter.engine.callback import Callback
from stepmeter.engine.layer_hooks import LayerHooks, main_output, named_modules, named_weights
from stepmeter.engine.run import Run
from stepmeter.records.types import LAG, Ending, Step, Update
from stepmeter.tensorlog import Spec, Writer
from stepmeter.tensors.log_files import (
    STEP,
    TRAIN,
    VALIDATION,
    RankLog,
    open_log,
    rank_file,
    run_id,
)
from stepmeter.tensors.transfer import HostTransfer

Chooser = Callable[[Any, Any], Mapping[str, Any] | None]


class TensorLogger(Callback):
    """Save tensors from training and validation batches to `tensors.log`.

    Args:
        tensors: The names of the tensors to save: keys of the model's outputs or of the batch,
            names of modules (for their output) or names of weights. It can also be a
            `function(batch, outputs)` that returns a dict of tensors, or `None` to skip the batch.
        every_steps: Save the tensors every this many steps, from each micro-batch of that step.
        validation: Whether to save them from validation batches too.
        per_example: Whether each row is saved as its own observation, so that batches can differ in
            size. Otherwise, or when you name a weight, a whole batch is one observation.
        all_ranks: Whether the other ranks save theirs too, to `tensors-rank1.log` and so on.
        budget_bytes: The most CPU memory to use for tensors that are waiting to be written.

    Example:
        ```python
        from stepmeter.lightning import Monitor

        monitor = Monitor(sm.TensorLogger(["input_ids", "losses"], every_steps=10))
        ```
    """

    passive = True

    run_attributes = ("_output",)
    _output: "_TensorOutput | None" = None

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
            self._output = _TensorOutput(self, run, *open_log(run, progress))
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
        # Remove only the hooks: in Lightning's manual optimization the outputs come after the
        # update.
        if self._output is not None and self._output.context:
            self._output.hooks.remove()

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


class _TensorOutput:
    """Takes one rank's tensors from its batches to its log, for the length of one run."""

    def __init__(
        self, settings: TensorLogger, run: Run, writer: Writer, rank_log: RankLog | None
    ) -> None:
        """`rank_log` is given on the ranks other than 0."""
        self.writer = writer
        self.context: str | None = None
        """Set while batches are being logged."""
        self._settings = settings
        self._run = run
        self._rank_log = rank_log
        self._first_step = run.step
        self._transfer = HostTransfer(run.plan.device, settings.budget_bytes, self._write)
        names = () if callable(settings.tensors) else settings.tensors
        modules = {name: m for name, m in named_modules(run.model).items() if name in names}
        self.hooks = LayerHooks(modules, self._on_output)
        self._weights = {name: w for name, w in named_weights(run.model) if name in names}
        if self._weights and run.plan.shards_weights:
            raise ValueError(f"TensorLogger cannot log the sharded weights {list(self._weights)}")
        self._per_example = settings.per_example and not self._weights
        self._module_outputs: dict[str, Tensor] = {}
        self._step = 0
        self._saw_outputs = False
        self._unflushed = False

    def begin(self, step: int, context: str, wanted: bool) -> None:
        self.end()
        if wanted:
            if context == TRAIN:
                self._transfer.discard(step)
            self._step, self.context, self._saw_outputs = step, context, False
            self.hooks.place()

    def end(self) -> None:
        if self.context:
            if not self._saw_outputs:
                self._warn(
                    f"saw no {self.context} outputs. Use torch.compile(model) instead of "
                    "model.compile(), and pass data to any sm.Validation."
                )
            self._stop_capturing()

    def add(self, batch: Any, outputs: Any) -> None:
        self._saw_outputs = True
        self.hooks.check()
        try:
            selected = self._select(batch, outputs)
        except (LookupError, TypeError, AttributeError) as error:
            # Many validation steps return fewer outputs than training steps, which must not end a
            # long run.
            if self.context == TRAIN:
                raise
            return self._warn(f"leaves out validation batches that lack its tensors: {error!r}")
        finally:
            self._module_outputs = {}
        if selected is None:
            return None
        tensors = {name: _as_tensor(name, value) for name, value in selected.items()}
        waited = self._transfer.send(self._step, self.context, tensors)
        if self.context == VALIDATION:
            self._transfer.receive(self._step, LAG)
        elif waited:
            self._warn("filled budget_bytes and had to wait for the device. Raise the budget.")
        return None

    def write_up_to(self, step: int) -> None:
        self._transfer.receive(step)
        # The run directory flushes rank 0's file. This rank's must be complete at any checkpoint
        # too.
        if self._rank_log is not None and self._unflushed:
            self._unflushed = False
            if step > self._first_step:
                self._rank_log.take_over()
            self._rank_log.writer.flush()

    def close(self, failed: bool) -> None:
        if failed:
            self._stop_capturing()
        self.end()
        if self._rank_log is not None:
            if self._run.step > self._first_step:
                self._rank_log.take_over()
            self._rank_log.writer.close()

    def _stop_capturing(self) -> None:
        self.context, self._module_outputs = None, {}
        self.hooks.remove()

    def _on_output(self, name: str, kwargs: object, output: Any) -> None:
        if (tensor := main_output(output)) is not None:
            # The next module may work in place.
            self._module_outputs[name] = tensor.clone()

    def _select(self, batch: Any, outputs: Any) -> Mapping[str, Any] | None:
        tensors = self._settings.tensors
        if callable(tensors):
            with torch.no_grad():
                selected = tensors(batch, outputs)
            if selected is not None and not isinstance(selected, Mapping):
                raise TypeError(
                    'The function of a TensorLogger must return a dict such as {"losses": losses}; '
                    f"got a {type(selected).__name__}"
                )
            return selected
        known: dict[str, Any] = {**self._weights, **self._module_outputs}
        for source in (batch, {"loss": outputs} if _is_scalar(outputs) else outputs):
            known.update(source.items() if isinstance(source, Mapping) else ())
        if missing := [name for name in tensors if name not in known]:
            raise LookupError(
                f"TensorLogger found no {missing} in the outputs or the batch, which hold "
                f"{list(known)}. No weight has that name either, and no module that ran outside "
                "compiled code."
            )
        return {name: known[name] for name in tensors}

    def _write(self, step: int, context: str, tensors: dict[str, Tensor]) -> None:
        features = {STEP: step, **tensors}
        self._unflushed = self._run.rank != 0
        try:
            if self._per_example:
                self.writer.write_rows(features, context=context)
            else:
                self.writer.write(features, context=context)
        except ValueError as error:
            rows = " Each row is an observation, unless per_example=False." * self._per_example
            raise ValueError(f"TensorLogger, at {context} step {step}: {error}{rows}") from None

    def _warn(self, text: str) -> None:
        self._run.warn_once(f"TensorLogger {text}")


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0


def _as_tensor(name: str, value: Any) -> Tensor:
    if name == STEP:
        raise ValueError(f"TensorLogger writes the feature {STEP!r} itself. Choose another name.")
    try:
        tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name!r} must be a tensor or an array of numbers: {error}") from None
    if tensor.layout is not torch.strided or tensor.is_nested or hasattr(tensor, "full_tensor"):
        raise ValueError(f"{name!r} must be a dense tensor, not a sparse, nested or sharded one.")
    Spec(name, tensor.dtype)  # Refuses now a name or a type that no log can hold.
    return tensor
