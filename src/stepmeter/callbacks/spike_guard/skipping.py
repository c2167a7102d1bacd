"""Has the engine leave out the updates of spikes, and says what came of it."""

from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.records.types import LAG, Ending, Step


class Skipping(Callback):
    """A burst gets one line at its start and one at its end. Each skip is in the event log."""

    def on_train_begin(self, run: Run) -> None:
        run.request_skips("SpikeGuard", spikes=self._report)
        self._burst = range(0)

    def on_train_end(self, ending: Ending) -> None:
        self._end_burst()

    def _report(self, step: Step, was_skipped: bool) -> None:
        run = self.run
        if step.spike and was_skipped:
            if not self._burst:
                run.console.warn(f"skipped the update of step {step.step}: it is a spike")
            self._burst = range(step.step - len(self._burst), step.step + 1)
        elif self._burst:
            self._end_burst()
        if step.spike and not was_skipped:
            run.warn_once(
                "SpikeGuard could not skip all of a spike's update, because an optimizer stepped "
                "before the step's loss or gradient norm was complete"
            )
        if step.new_level:
            self._end_burst()
            count = max(run.spike_rule.max_in_a_row, LAG + 1)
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

    def _end_burst(self) -> None:
        burst, self._burst = self._burst, range(0)
        if len(burst) > 1:
            self.run.console.warn(
                f"skipped the updates of steps {burst[0]} to {burst[-1]}: all are spikes"
            )
