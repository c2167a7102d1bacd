"""Gives each step its FLOPs and its share of the device's peak."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch

from stepmeter.checks import check_number
from stepmeter.engine.callback import Callback
from stepmeter.engine.guard import WarnOnError, attach, detach
from stepmeter.engine.run import Run
from stepmeter.engine.step_sums import Value
from stepmeter.mfu.counting_pass import CountingPass
from stepmeter.mfu.description import FlopDescription
from stepmeter.mfu.evidence import Evidence
from stepmeter.mfu.formula import transformer_flops
from stepmeter.mfu.peak import PeakThroughput
from stepmeter.mfu.step_flops import IN_A_ROW, StepFlops
from stepmeter.records.types import Update

_RECHECK_SECONDS = 2.0


class Mfu(Callback):
    """Model FLOPs utilisation. It needs no arguments for most models on a well-known GPU.

    Args:
        flops: The FLOPs of a forward and backward pass: a function that gives those of a
            micro-batch, or a number for each token or sample, as `per` says.
        per: `"token"` (padding included) or `"sample"`. The default is a token where the batches
            have tokens.
        peak: One device's FLOP/s, or `"measure"` to time a large matrix product.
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
        light, guard = PeakThroughput(run, self.peak), WarnOnError(run, "counting FLOPs")
        if self.flops is not None:
            _GivenMeter(run, light, guard, self.flops, self.per)
        elif light.has_peak:
            _Meter(run, light, guard)
        elif formula := transformer_flops(run.model):

            def describe_once(samples: int, positions: int, batch: Any) -> None:
                run.count_flops = None
                with guard:
                    formula.refresh()
                    light.announce(formula.describe(samples, positions, batch))

            run.count_flops = describe_once


class _Meter:
    """Finds the FLOPs itself. They are settled as the step closes, when it is known what ran."""

    def __init__(self, run: Run, light: PeakThroughput, guard: WarnOnError) -> None:
        self._run = run
        self._light = light
        self._guard = guard
        self._formula = transformer_flops(run.model)
        self._parameters = list(run.model.parameters())
        self._by_trained: dict[bytes, StepFlops] = {}
        self._current: StepFlops | None = None
        self._open: StepFlops | None = None
        self._stepped = 0
        self._checked = 0.0
        self._flops: list[Value] = []
        run.count_flops, run.take_flops = self._begin_batch, self._take
        attach(run, "validation_begin", self._end_batch)
        attach(run, "refresh", self._now_and_then)
        attach(run, "epoch_begin", self._recheck)
        attach(run, "event", self._recheck_at_phase)
        if len(run.plan.optimizers) > 1:
            attach(run, "before_update", self._note_update)

    def _begin_batch(self, samples: int, positions: int, batch: Any) -> float | None:
        self._end_batch()
        try:
            current = self._current or self._follow_freezing()
            current.begin(samples, positions, batch)
        except Exception as error:
            self._fail(error)
            return None
        self._open, self._stepped = current, 0
        return 0.0

    def _end_batch(self, *_: object) -> None:
        if (opened := self._open) is None:
            return
        self._open = None
        try:
            flops = opened.end(self._stepped)
        except Exception as error:
            self._fail(error)
            flops = math.nan
        self._flops.append(flops)
        if flops is math.nan and opened.can_watch():
            self._recheck()

    def _note_update(self, update: Update) -> None:
        for place, optimizer in enumerate(self._run.plan.optimizers):
            self._stepped |= (optimizer is update.optimizer) << place

    def _take(self) -> list[Value]:
        self._end_batch()
        flops, self._flops = self._flops, []
        return flops

    def _fail(self, error: Exception) -> None:
        self._run.count_flops = None
        with self._guard:
            raise error

    def _now_and_then(self) -> None:
        if time.monotonic() - self._checked > _RECHECK_SECONDS:
            self._recheck()

    def _recheck_at_phase(self, event: Mapping[str, Any]) -> None:
        if event["kind"] == "phase":
            self._recheck()

    def _recheck(self, *_: object) -> None:
        """Not now but at the next batch, by when the user's own hooks have run."""
        self._current = None

    def _follow_freezing(self) -> StepFlops:
        self._checked = time.monotonic()
        if self._formula:
            self._formula.refresh()
        trained = bytes(parameter.requires_grad for parameter in self._parameters)
        if trained not in self._by_trained:
            self._by_trained[trained] = StepFlops(
                self._run,
                Evidence(self._formula, self._run.plan.ranks_per_batch),
                1 if self._by_trained else IN_A_ROW,
                self._light.announce,
                self._light.hint,
            )
        self._current = self._by_trained[trained]
        return self._current


class _GivenMeter:
    """Applies the user's own figure."""

    def __init__(
        self,
        run: Run,
        light: PeakThroughput,
        guard: WarnOnError,
        flops: float | Callable[[Any], float],
        per: Literal["token", "sample"] | None,
    ) -> None:
        self._run = run
        self._light = light
        self._guard = guard
        self._flops = flops
        self._per = per
        run.count_flops = self._count_first

    def _count(self, samples: int, positions: int, batch: Any) -> Value | None:
        flops = self._flops
        if not callable(flops):
            return (positions if self._unit(positions) == "token" else samples) * flops or None
        with self._guard:
            counted = flops(batch)
            return counted if isinstance(counted, torch.Tensor) else float(counted) or None
        self._run.count_flops = None
        return None

    def _count_first(self, samples: int, positions: int, batch: Any) -> Value | None:
        light, unit, description = self._light, self._unit(positions), None
        self._run.count_flops = self._count if light.has_peak else None
        flops = self._count(samples, positions, batch)
        with self._guard:
            if flops is None:
                if light.has_peak and not self._guard.failed:
                    light.hint("the batch does not show the lengths of its samples")
            elif count := (positions if unit == "token" else samples):
                parts = {} if isinstance(flops, torch.Tensor) else {"model": flops / count}
                description = FlopDescription("given", unit, parts)
            if light.doubts_dtype:
                self._announce_as_seen(description)
            else:
                light.announce(description)
        return flops

    def _announce_as_seen(self, description: FlopDescription | None) -> None:
        run, watched = self._run, CountingPass(self._run)
        ends = ("before_update", "batch_begin", "validation_begin")

        def announce(*_: object) -> None:
            watched.finish()
            for name in ends:
                detach(run, name, announce)
            with self._guard:
                self._light.announce(description, watched.observer)

        for name in ends:
            attach(run, name, announce)

    def _unit(self, positions: int) -> Literal["token", "sample"]:
        return self._per or ("token" if positions else "sample")
