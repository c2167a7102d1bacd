"""Gives each step its FLOPs and its share of the device's peak."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch

from stepmeter.checks import check_number
from stepmeter.engine.callback import Callback
from stepmeter.engine.guard import WarnOnError
from stepmeter.engine.run import Run
from stepmeter.engine.step_sums import Value
from stepmeter.mfu.counting_pass import CountingPass
from stepmeter.mfu.description import FlopDescription
from stepmeter.mfu.estimator import FlopEstimator
from stepmeter.mfu.formula import TransformerFlops, transformer_flops
from stepmeter.mfu.peak import PeakThroughput
from stepmeter.mfu.step_flops import COUNTS_IN_A_ROW, StepFlops
from stepmeter.records.types import Update

_RECHECK_SECONDS = 2.0


class Mfu(Callback):
    """Measure model FLOPs utilization (MFU): the fraction of the GPU's peak FLOP/s that a step
    uses.

    It is a default callback, and needs no arguments for most models on a well-known GPU.

    Args:
        flops: The FLOPs of a forward and backward pass, if stepmeter cannot count them. Pass a
            number for each token or sample, or a function that takes a micro-batch and returns its
            FLOPs.
        per: What a number in `flops` is for: `"token"` (padding included) or `"sample"`. The
            default is `"token"` if the batches have tokens.
        peak: The peak FLOP/s of one device, or `"measure"` to time a large matmul. The default
            comes from the GPU's datasheet.

    Example:
        ```python
        mfu = sm.Mfu(flops=6 * 124e6, per="token", peak=989e12)
        ```
    """

    optional = True

    def __init__(
        self,
        flops: float | Callable[[Any], float] | None = None,
        *,
        per: Literal["token", "sample"] | None = None,
        peak: float | Literal["measure"] | None = None,
    ) -> None:
        is_number = flops is not None and not callable(flops)
        if per not in (None, "token", "sample") or (per and not is_number):
            raise ValueError(
                'per must be "token" or "sample", and goes with a number, as in '
                f'Mfu(flops=6e9, per="token"); got per={per!r}'
            )
        if isinstance(peak, str) and peak != "measure":
            raise ValueError(f'peak must be one device\'s FLOP/s or "measure"; got {peak!r}')
        self.flops = check_number("flops", flops) if is_number else flops
        self.per = per
        self.peak = peak if peak in (None, "measure") else check_number("peak", peak)

    def on_train_begin(self, run: Run) -> None:
        peak, guard = PeakThroughput(run, self.peak), WarnOnError(run, "counting FLOPs")
        # Last, so that no other callback's work on a batch is counted as the model's.
        if self.flops is not None:
            run.add_callback(_GivenFlops(peak, guard, self.flops, self.per), last=True)
        elif peak.has_peak:
            run.add_callback(_InferredFlops(run, peak, guard), last=True)
        elif formula := _formula_of(run):

            def describe(batch: Any) -> None:
                with guard:
                    formula.refresh()
                    peak.announce(formula.describe(*run.batch_size, batch))

            run.add_callback(_AtNextBatch(describe))


def _formula_of(run: Run) -> TransformerFlops | None:
    if formula := transformer_flops(run.model):
        formula.ranks_per_sequence = run.plan.ranks_per_sequence
    return formula


class _AtNextBatch(Callback):
    """Calls a function once, so that later steps cost nothing."""

    def __init__(self, action: Callable[[Any], None]) -> None:
        self._action = action

    def on_batch_begin(self, batch: Any) -> None:
        self.run.remove_callback(self)
        self._action(batch)


class _AfterThisBatch(_AtNextBatch):
    """Calls a function once, as soon as the current micro-batch has run."""

    def on_before_update(self, update: Update) -> None:
        self.on_batch_begin(None)

    def on_validation_begin(self, run: Run) -> None:
        self.on_batch_begin(None)


class _InferredFlops(Callback):
    """Works out the FLOPs without the user's help, after each micro-batch has run."""

    def __init__(self, run: Run, peak: PeakThroughput, guard: WarnOnError) -> None:
        self._peak = peak
        self._guard = guard
        self._formula = _formula_of(run)
        self._parameters = list(run.model.parameters())
        self._by_trained: dict[bytes, StepFlops] = {}
        self._current: StepFlops | None = None
        self._open: StepFlops | None = None
        self._stepped = 0
        self._checked = 0.0
        if len(run.plan.optimizers) > 1:
            # Only with several optimizers, since this hook costs time in every step.
            vars(self)["on_before_update"] = self._note_update

    def on_batch_begin(self, batch: Any) -> None:
        self._end_batch()
        try:
            current = self._current or self._follow_freezing()
            current.begin(*self.run.batch_size, batch)
        except Exception as error:
            self._fail(error)
        else:
            self._open, self._stepped = current, 0

    def on_step_close(self, run: Run) -> None:
        self._end_batch()

    def on_validation_begin(self, run: Run) -> None:
        self._end_batch()

    def on_refresh(self) -> None:
        if time.monotonic() - self._checked > _RECHECK_SECONDS:
            self._recheck()

    def on_epoch_begin(self, run: Run) -> None:
        self._recheck()

    def on_event(self, event: Mapping[str, Any]) -> None:
        if event["kind"] == "phase":
            self._recheck()
        elif event["kind"] == "generation":
            self._end_batch()
            self.run.remove_callback(self)
            self._peak.hint("the FLOPs of generation are not counted")

    def _end_batch(self) -> None:
        if (opened := self._open) is None:
            return
        self._open = None
        try:
            flops = opened.end(self._stepped)
        except Exception as error:
            self._fail(error)
            return
        self.run.record_flops(flops)
        if flops is math.nan and opened.can_count():
            self._recheck()

    def _note_update(self, update: Update) -> None:
        for place, optimizer in enumerate(self.run.plan.optimizers):
            self._stepped |= (optimizer is update.optimizer) << place

    def _fail(self, error: Exception) -> None:
        self.run.record_flops(math.nan)
        self.run.remove_callback(self)
        with self._guard:
            raise error

    def _recheck(self) -> None:
        """Check for frozen weights again at the next batch, after the user's own hooks have run."""
        self._current = None

    def _follow_freezing(self) -> StepFlops:
        self._checked = time.monotonic()
        if self._formula:
            self._formula.refresh()
        trained = bytes(parameter.requires_grad for parameter in self._parameters)
        if trained not in self._by_trained:
            self._by_trained[trained] = StepFlops(
                self.run,
                FlopEstimator(self._formula, self.run.plan.ranks_per_token),
                1 if self._by_trained else COUNTS_IN_A_ROW,
                self._peak.announce,
                self._peak.hint,
            )
        self._current = self._by_trained[trained]
        return self._current


class _GivenFlops(Callback):
    """Applies the user's own number or function."""

    def __init__(
        self,
        peak: PeakThroughput,
        guard: WarnOnError,
        flops: float | Callable[[Any], float],
        per: Literal["token", "sample"] | None,
    ) -> None:
        self._peak = peak
        self._guard = guard
        self._flops = flops
        self._per = per
        self._has_announced = False

    def on_batch_begin(self, batch: Any) -> None:
        samples, positions = self.run.batch_size
        unit = self._per or ("token" if positions else "sample")
        count = positions if unit == "token" else samples
        flops = self._count(count, batch)
        # Each rank that has a piece of a sample counts the whole of it.
        is_per_sample = unit == "sample" and not callable(self._flops)
        repeats = self.run.plan.ranks_per_sequence if is_per_sample else 1
        self.run.record_flops(
            math.nan if flops is None else flops / repeats if repeats > 1 else flops
        )
        if not self._has_announced:
            self._has_announced = True
            with self._guard:
                self._announce(flops, unit, count)
        if self._guard.failed or not self._peak.has_peak:
            self.run.remove_callback(self)

    def _count(self, count: int, batch: Any) -> Value | None:
        if not callable(self._flops):
            return count * self._flops or None
        with self._guard:
            counted = self._flops(batch)
            return counted if isinstance(counted, torch.Tensor) else float(counted) or None
        return None

    def _announce(self, flops: Value | None, unit: Literal["token", "sample"], count: int) -> None:
        peak, description = self._peak, None
        if flops is None:
            if peak.has_peak and not self._guard.failed:
                peak.hint("the batch does not show the lengths of its samples")
        elif count:
            parts = {} if isinstance(flops, torch.Tensor) else {"model": flops / count}
            description = FlopDescription("given", unit, parts)
        if not peak.doubts_dtype:
            peak.announce(description)
            return
        watched = CountingPass(self.run)

        def announce_as_seen(batch: Any) -> None:
            watched.finish()
            with self._guard:
                peak.announce(description, watched.observer)

        self.run.add_callback(_AfterThisBatch(announce_as_seen))
