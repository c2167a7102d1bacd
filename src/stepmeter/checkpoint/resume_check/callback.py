"""Checks a resumed launch's first steps, and reports the result once."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import asdict

from stepmeter.checkpoint.data_order import say_inexact
from stepmeter.checkpoint.resume_check.given import given_changes, is_lr
from stepmeter.checkpoint.resume_check.parameters import (
    state_changes,
    trained_changes,
    trained_flags,
)
from stepmeter.checkpoint.resume_check.record import LaunchRecord
from stepmeter.checkpoint.resume_check.repeated_steps import RepeatedSteps
from stepmeter.checkpoint.resume_check.settings import setting_changes
from stepmeter.engine.callback import Callback
from stepmeter.engine.plan import Override
from stepmeter.engine.run import Run
from stepmeter.records.totals import Resume
from stepmeter.records.types import Ending, Step
from stepmeter.store.secrets import hide_secrets
from stepmeter.text import counted

_DOUBT = "may differ"
_MOST_REASONS = 5


class Doubts(Callback):
    """Collects every warning that the resumed run may differ, from any source, for the summary."""

    def __init__(self) -> None:
        self.texts: list[str] = []

    def on_event(self, event: Mapping[str, Any]) -> None:
        if event["kind"] == "warning" and _DOUBT in event["text"]:
            if not self.texts and "result" not in event:
                text = hide_secrets(event["text"])
                self.run.totals.resume = Resume(self.run.first_step, _DOUBT, text)
            self.texts.append(event["text"])


class StateCheck(Callback):
    """Compares the launch with what its checkpoint recorded, until the first step has run."""

    optional = True

    def __init__(
        self,
        record: LaunchRecord,
        saved: Mapping[str, Any],
        doubts: Doubts,
        on_overrides: Callable[[Iterable[Override]], None],
    ) -> None:
        """`on_overrides` receives the script's settings that the checkpoint's values replaced."""
        self._record = record
        self._saved = saved
        self._doubts = doubts
        self._on_overrides = on_overrides
        self._loaded = record.given.read()
        self._given_before = dict(saved.get("given") or record.given.loaded_base_lr())
        self._set_overrides(record.given.overrides(self._given_before))
        self._state_reasons: list[str] = []
        self._trained_at_start: str | None = None
        self._trained_at_batch: str | None = None
        self._rates: dict[str, float] = {}
        self._attributes: dict[str, float] = {}
        self._attributes_at_update: dict[str, float] = {}
        self._begins_epoch = False
        self.checked: list[str] = []
        """What has been compared, in words."""
        self.is_done = False

    def begin(self, has_schedule: bool, may_change_lr: bool) -> None:
        """Compare the settings and the learning rate. Call it after every `on_train_begin`.

        `has_schedule` says whether a stepmeter schedule sets the learning rate.
        """
        run, saved = self.run, self._saved
        self._begins_epoch = not run.epoch_open
        if has_schedule:
            self._given_before = {k: v for k, v in self._given_before.items() if not is_lr(k)}
            self._set_overrides(self._record.given.overrides(self._given_before))
        reasons: list[str] = []
        update_changed = False
        if "settings" in saved and self._record.settings is not None:
            self.checked.append("settings")
            settings = self._record.settings.read()
            reasons += setting_changes(saved["settings"], settings)
            update_changed = settings["update"] != saved["settings"]["update"]
        if run.step != run.total_steps:
            reasons += self._lr_changes(has_schedule, update_changed, may_change_lr)
        if run.rank:
            # The checkpoint's record is of rank 0.
            run.remove_callback(self)
            return
        self._say(reasons)
        # With Hugging Face, other callbacks' hooks for the new epoch may run before ours.
        if run.plan.trainer == "transformers" and not run.epoch_open:
            self._look_at_start()

    def on_epoch_begin(self, run: Run) -> None:
        if self._trained_at_start is None:
            self._look_at_start()

    def on_batch_begin(self, batch: Any) -> None:
        if self._trained_at_batch is None:
            self._trained_at_batch = trained_flags(self.run.plan.model.parameters())

    def on_after_update(self, run: Run) -> None:
        self._rates = self._record.given.read(current_lr=True)
        if self._attributes and (attributes := self._record.attributes) is not None:
            self._attributes_at_update = attributes.differing(self._saved["attributes"])

    def on_step_close(self, run: Run) -> None:
        run.remove_callback(self)
        saved, attributes, reasons = self._saved, self._record.attributes, self._given_changes()
        flags = trained_flags(run.plan.model.parameters())
        # Code that toggles `requires_grad` within a step, as for a GAN, needs no saved flags.
        if "trained" in saved and self._trained_at_batch in (None, flags):
            self.checked.append("trained parameters")
            at_start = self._trained_at_start or flags
            reasons += trained_changes(run.plan, saved["trained"], at_start, flags)
        if not any("optimizer state" in text for text in self._doubts.texts):
            reasons += self._state_reasons
        if attributes is not None and "attributes" in saved:
            reasons += attributes.losses(
                saved["attributes"],
                self._attributes,
                self._attributes_at_update,
                self._begins_epoch,
            )
        self._say(reasons)
        self.is_done = True

    def _look_at_start(self) -> None:
        plan, saved, attributes = self.run.plan, self._saved, self._record.attributes
        self._trained_at_start = trained_flags(plan.model.parameters())
        if attributes is not None and "parameters" in saved:
            self._state_reasons += state_changes(plan, saved["parameters"])
            self.checked.append("optimizer state")
        if attributes is not None and "attributes" in saved:
            self._attributes = attributes.differing(saved["attributes"])

    def _lr_changes(self, has_schedule: bool, update_changed: bool, mend: bool) -> Iterator[str]:
        record, step, length = self._record, self.run.step + 1, self._saved.get("length")
        longer = ""
        if length is not None and self.run.total_steps not in (None, length):
            longer = f"the run's length was {length} steps and is now {self.run.total_steps}, and "
        # Without a launch record, a learning rate of 0 shows that the schedule had ended.
        rates = record.given.read(current_lr=True)
        has_run_out = not self._saved and not any(rates[key] for key in filter(is_lr, rates))
        before = now = None
        if has_schedule:
            before, now = self._saved.get("next_lr"), record.next_lr()
        elif longer or update_changed or has_run_out:
            before, now = record.given.stale_lr(mend) or (None, None)
        if before is None or now is None or before == now:
            return
        if has_schedule or mend:
            yield f"{longer}step {step} has a learning rate of {now:.4g} in place of {before:.4g}"
        else:
            yield (
                f"{longer}step {step} keeps the saved learning rate of {before:.4g}, where the "
                f"schedule now gives {now:.4g} (sm.Checkpoint would set that)"
            )

    def _given_changes(self) -> list[str]:
        """Describe the optimizer and scheduler settings that differ from the checkpoint's.

        An override no longer counts if a hook or the loop has set the script's value again.
        """
        given = self._record.given
        now, rates = given.read(), self._rates
        self._set_overrides(
            {
                key: override
                for key, override in self._overrides.items()
                if now.get(key) == self._loaded.get(key) and rates.get(key) != override.given
            }
        )
        return list(given_changes(self._given_before, given.values, self._overrides))

    def _set_overrides(self, overrides: dict[str, Override]) -> None:
        self._overrides, record = overrides, self._record
        record.holding = record.given.values | {key: each.used for key, each in overrides.items()}
        self._on_overrides(overrides.values())

    def _say(self, reasons: list[str]) -> None:
        if reasons:
            say_inexact(self.run, "; ".join(reasons[:_MOST_REASONS]))


class Verdict(Callback):
    """Compares the repeated steps, if there are any, and then gives the resume's result."""

    optional = passive = True

    def __init__(
        self, repeated: RepeatedSteps, state: StateCheck, doubts: Doubts, record: LaunchRecord
    ) -> None:
        self._repeated = repeated
        self._state = state
        self._doubts = doubts
        self._record = record

    def on_event(self, event: Mapping[str, Any]) -> None:
        if event["kind"] == "control" and "lr_scale" in event:
            self._repeated.note_change(event["step"], event["asked_time"])

    def on_step_end(self, step: Step) -> None:
        if not self._repeated.is_done:
            self._repeated.compare(step)
        if self._repeated.is_done:
            self._conclude()

    def on_train_end(self, ending: Ending) -> None:
        if self._repeated.matched:
            self._conclude()

    def _conclude(self) -> None:
        run, difference = self.run, self._repeated.difference
        run.remove_callback(self)
        if self._repeated.is_done:
            self._record.unfinished = None
        if difference is not None:
            step, column, now, before = difference
            text = (
                f"the resume from step {run.first_step} differs at step {step}: {column} is {now} "
                f"and was {before}. The result {_DOUBT} from that of a run that was never stopped."
            )
            result = Resume(run.first_step, "differs", text, self._repeated.matched, step, column)
            run.console.warn(text)
            self._report("warning", result)
        elif not self._doubts.texts and (agreement := self._agreement()):
            run.console.print(agreement.text)
            self._report("resume_check", agreement)

    def _agreement(self) -> Resume | None:
        step, matched, tolerance = (
            self.run.first_step,
            self._repeated.matched,
            self._repeated.tolerance,
        )
        checked = self._state.checked if self._state.is_done else []
        # A step's row is made before its update, so one row says nothing of the optimizer.
        if matched > 1 or (matched and "optimizer state" in checked):
            loss = f"to within {tolerance:.1%}" if tolerance else "exactly"
            text = (
                f"verified the resume from step {step} over {counted(matched, 'repeated step')}: "
                f"the loss repeats {loss}"
            )
            return Resume(step, "verified", text, matched)
        if not checked:
            return None
        *others, last = sorted(checked, key=lambda part: part != "settings")
        parts = f"{', '.join(others)} and {last}" if others else last
        rows = "too few steps repeat to compare them" if matched else "no step repeats"
        text = f"the resume from step {step} has the checkpoint's {parts}; {rows}"
        return Resume(step, "checked", text, matched)

    def _report(self, kind: str, result: Resume) -> None:
        self.run.totals.resume = result
        self.run.event(kind, **asdict(result))
