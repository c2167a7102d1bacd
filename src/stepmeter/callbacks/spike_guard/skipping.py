"""Has the engine leave out the updates of spikes, and says what came of it."""

from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.records.types import Step


class Skipping(Callback):
    """A burst gets one line at its start and one at its end. Each skip is in the event log."""

    def on_train_begin(self, run: Run) -> None:
        run.request_skips("SpikeGuard", spikes=self._report)
        self._in_a_row = 0

    def _report(self, step: Step, was_skipped: bool) -> None:
        run = self.run
        if step.spike and was_skipped:
            self._in_a_row += 1
            if self._in_a_row == 1:
                run.console.warn(f"skipped the update of step {step.step}: it is a spike")
        else:
            if self._in_a_row > 1:
                first, last = step.step - self._in_a_row, step.step - 1
                run.console.warn(f"skipped the updates of steps {first} to {last}: all are spikes")
            self._in_a_row = 0
        if step.spike and not was_skipped:
            run.warn_once(
                "SpikeGuard could not skip all of a spike's update, because an optimizer stepped "
                "before the step's loss or gradient norm was complete"
            )
        if step.new_level:
            count = run.spike_rule.max_in_a_row
            run.console.warn(
                f"accepting the level of step {step.step} as the new one, after {count} spikes in "
                "a row"
            )
            run.event("new_level", step=step.step, spikes=count)
        if step.step == run.first_step + 1 and step.loss is None and step.grad_norm is None:
            run.warn(
                f"SpikeGuard has nothing to check: step {step.step} has no loss and no gradient "
                "norm. In a Loop, call loop.backward(loss)."
            )
