"""Takes one rank's tensors from its batches to its tensor log."""

import uuid
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from stepmeter.engine.layer_hooks import LayerHooks, main_output, named_modules, named_weights
from stepmeter.engine.read_back import LAG
from stepmeter.engine.run import Run
from stepmeter.store import layout
from stepmeter.tensorlog import Observation, Spec, Writer, read
from stepmeter.tensors.rank_log import RankLog
from stepmeter.tensors.transfer import HostTransfer

if TYPE_CHECKING:
    from stepmeter.tensors.logger import TensorLogger

TRAIN, VALIDATION = "train", "val"
_FILE = "tensors.log"
_STEP = "step"


class TensorOutput:
    def __init__(
        self, settings: "TensorLogger", run: Run, writer: Writer, own: RankLog | None
    ) -> None:
        """`own` is the file of a rank other than 0."""
        self.writer = writer
        self.context: str | None = None
        """Set while batches are being logged."""
        self._settings = settings
        self._run = run
        self._own = own
        self._first_step = run.step
        self._ferry = HostTransfer(run.plan.device, settings.budget_bytes, self._write)
        names = () if callable(settings.tensors) else settings.tensors
        modules = {name: m for name, m in named_modules(run.model).items() if name in names}
        self.taps = LayerHooks(modules, self._hear)
        self._weights = {name: w for name, w in named_weights(run.model) if name in names}
        if self._weights and run.plan.sharded:
            raise ValueError(f"TensorLogger cannot log the sharded weights {list(self._weights)}")
        self._per_example = settings.per_example and not self._weights
        self._heard: dict[str, Tensor] = {}
        self._step = 0
        self._saw_outputs = False
        self._unflushed = False

    def begin(self, step: int, context: str, wanted: bool) -> None:
        self.end()
        if wanted:
            if context == TRAIN:
                self._ferry.discard(step)
            self._step, self.context, self._saw_outputs = step, context, False
            self.taps.place()

    def end(self) -> None:
        if self.context:
            if not self._saw_outputs:
                self._warn(
                    f"saw no {self.context} outputs. It cannot after model.compile(), where "
                    "torch.compile(model) works, nor in a Validation that is given no data."
                )
            self._stop_listening()

    def add(self, batch: Any, outputs: Any) -> None:
        self._saw_outputs = True
        self.taps.check()
        try:
            chosen = self._choose(batch, outputs)
        except (LookupError, TypeError, AttributeError) as error:
            # Many validation steps return less than training's, which must not end a long run.
            if self.context == TRAIN:
                raise
            return self._warn(f"leaves out validation batches that lack its tensors: {error!r}")
        finally:
            self._heard = {}
        if chosen is None:
            return None
        tensors = {name: _as_tensor(name, value) for name, value in chosen.items()}
        waited = self._ferry.send(self._step, self.context, tensors)
        if self.context == VALIDATION:
            self._ferry.receive(self._step, LAG)
        elif waited:
            self._warn("filled budget_bytes and had to wait for the device. Raise the budget.")
        return None

    def write_up_to(self, step: int) -> None:
        self._ferry.receive(step)
        # The run directory sees to rank 0's file. This one must be whole at any checkpoint too.
        if self._own is not None and self._unflushed:
            self._unflushed = False
            if step > self._first_step:
                self._own.take_over()
            self._own.writer.flush()

    def close(self, failed: bool) -> None:
        if failed:
            self._stop_listening()
        self.end()
        if self._own is not None:
            if self._run.step > self._first_step:
                self._own.take_over()
            self._own.writer.close()

    def _stop_listening(self) -> None:
        self.context, self._heard = None, {}
        self.taps.remove()

    def _hear(self, name: str, kwargs: object, output: Any) -> None:
        if (tensor := main_output(output)) is not None:
            # The next module may work in place.
            self._heard[name] = tensor.clone()

    def _choose(self, batch: Any, outputs: Any) -> Mapping[str, Any] | None:
        tensors = self._settings.tensors
        if callable(tensors):
            with torch.no_grad():
                chosen = tensors(batch, outputs)
            if chosen is not None and not isinstance(chosen, Mapping):
                raise TypeError(
                    'The function of a TensorLogger must return a dict such as {"losses": losses}; '
                    f"got a {type(chosen).__name__}"
                )
            return chosen
        known: dict[str, Any] = {**self._weights, **self._heard}
        for source in (batch, {"loss": outputs} if _is_scalar(outputs) else outputs):
            known.update(source.items() if isinstance(source, Mapping) else ())
        if missing := [name for name in tensors if name not in known]:
            raise LookupError(
                f"TensorLogger found no {missing} in the outputs or the batch, which hold "
                f"{list(known)}, nor such a weight or a module that ran outside compiled code."
            )
        return {name: known[name] for name in tensors}

    def _write(self, step: int, context: str, tensors: dict[str, Tensor]) -> None:
        features = {_STEP: step, **tensors}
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


def rank_file(rank: int) -> str:
    return f"tensors-rank{rank}.log"


def run_id(run: Run, progress: Mapping[str, Any]) -> str:
    """Only rank 0's log has a checksum. If it is not the checkpoint's, nor are the others."""
    assert run.directory is not None
    is_continued = progress["run"] and not run.directory.log(_FILE).is_empty
    return str(progress["run"]) if is_continued else uuid.uuid4().hex


def open_log(run: Run, progress: Mapping[str, Any]) -> tuple[Writer, RankLog | None]:
    """This rank's file, and a writer that continues whatever it holds from before `run.step`."""
    saved, stamp, own = progress["writer"], None, None
    if run.directory is not None:
        log = run.directory.log(_FILE)
        state = None if log.is_empty else saved
        if not log.is_empty and (saved is None or saved["size_bytes"] != log.mark().length):
            # The attempt that made the checkpoint ran without a TensorLogger.
            run.directory.take_over()
            state = read(layout.locate(run.directory.prepare(), _FILE)).state_before(
                lambda observation: False
            )
    else:

        def is_later(observation: Observation) -> bool:
            step = int(observation.features[_STEP])
            is_redone = observation.context == VALIDATION and step != progress["validated_step"]
            return step > run.step or (step == run.step and is_redone)

        path, stamp = run.dir / rank_file(run.rank), Spec(progress["run"], "uint8", (0,))
        folders = list(run.plan.checkpoint.resolve().parents)[:2] if run.plan.checkpoint else []
        folders += [Path(progress["directory"])] if progress["directory"] else []
        # The console of the other ranks is silent.
        own = RankLog(path, stamp, folders, is_later, warnings.warn)
        log, state = own.log, own.state
    if saved is not None and saved["size_bytes"] and log.is_empty:
        text = f"found no {log.name} of steps 1 to {run.step}; it starts after them"
        (warnings.warn if run.rank else run.warn)(text)
    return Writer(log, advice=stamp, state=state), own


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0


def _as_tensor(name: str, value: Any) -> Tensor:
    if name == _STEP:
        raise ValueError(f"TensorLogger writes the feature {_STEP!r} itself. Choose another name.")
    try:
        tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name!r} must be a tensor or an array of numbers: {error}") from None
    if tensor.layout is not torch.strided or tensor.is_nested or hasattr(tensor, "full_tensor"):
        raise ValueError(f"{name!r} must be a dense tensor, not a sparse, nested or sharded one.")
    Spec(name, tensor.dtype)  # Refuses now a name or a type that no log can hold.
    return tensor
