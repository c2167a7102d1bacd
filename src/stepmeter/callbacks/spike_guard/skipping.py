"""Asks the engine to skip the optimizer updates of spikes, and reports the skips."""

from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.records.spikes import MOST_STEPS_APART
from stepmeter.records.types import Ending, Step
from stepmeter.text import step_range

_MOST_ANNOUNCED_BURSTS = 3


class Skipping(Callback):
    """Prints a warning at the start and the end of a launch's first few bursts of spikes.

    A later burst is printed only if it is the longest so far. Every skip is in the event log.
    """

    def on_train_begin(self, run: Run) -> None:
        run.request_skips("SpikeGuard", spikes=self._report)
        self._bursts = self._most_skips = 0
        self._first_step = self._last_step = self._skips = 0
        """These describe the current burst."""

    def on_train_end(self, ending: Ending) -> None:
        self._end_burst()

    def _report(self, step: Step, was_skipped: bool) -> None:
        run = self.run
        if step.spike and was_skipped:
            self._add_skip(step.step)
        elif step.spike:
            run.warn_once(
                "SpikeGuard could not skip all of a spike's update, because an optimizer stepped "
                "before the step's loss or gradient norm was complete"
            )
        if self._skips and (step.new_level or step.step - self._last_step >= MOST_STEPS_APART):
            self._end_burst()
        if step.new_level and not (run.rollback_request and run.rollback_request.due_step):
            count = run.spike_rule.max_in_a_row
            run.console.warn(
                f"{count} steps in a row were spikes (max_skips), so the loss and gradient norm "
                f"after step {step.step} are accepted as the new normal, and updates go on"
            )
            run.event("new_level", step=step.step, spikes=count)
        if step.step == run.first_step + 1 and step.loss is None and step.grad_norm is None:
            run.warn(
                f"SpikeGuard has nothing to check: step {step.step} has no loss and no gradient "
                "norm. In a Loop, call loop.backward(loss)."
            )

    def _add_skip(self, step: int) -> None:
        if not self._skips:
            self._first_step = step
            self._bursts += 1
            if self._bursts <= _MOST_ANNOUNCED_BURSTS:
                is_last = self._bursts == _MOST_ANNOUNCED_BURSTS
                self.run.console.warn(
                    f"skipped the update of step {step}: it is a spike"
                    + ("; further skips go to the event log and the summary" if is_last else "")
                )
        self._last_step = step
        self._skips += 1

    def _end_burst(self) -> None:
        skips, self._skips = self._skips, 0
        if skips > 1 and (self._bursts <= _MOST_ANNOUNCED_BURSTS or skips > self._most_skips):
            steps = step_range(self._first_step, self._last_step)
            self.run.console.warn(f"skipped {skips:,} updates in the spikes of {steps}")
        self._most_skips = max(self._most_skips, skips)
