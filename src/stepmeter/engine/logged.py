"""Has the ranks agree on the training metrics that callbacks monitor."""

from stepmeter.engine.ranks import Ranks
from stepmeter.engine.recorder import Recorder
from stepmeter.records.types import Boundary, Logged


class LoggedMetrics:
    """Waits for the monitored metrics, which are needed before the next weight update."""

    def __init__(self, recorder: Recorder, ranks: Ranks) -> None:
        self._recorder = recorder
        self._ranks = ranks
        self._names: frozenset[str] = frozenset()

    def take(self, wanted: list[str], boundary: Boundary | None) -> Logged:
        """Average the newly logged values of `wanted` over the ranks.

        Every rank must call it, because a rank cannot know whether another has logged a value.
        """
        recorder, status, wanted = self._recorder, self._recorder.status, sorted(set(wanted))
        if self._ranks.world_size > 1 or not recorder.read_back.on_device or self._awaits(wanted):
            recorder.deliver_all()
        own, status.unchecked_metrics = status.unchecked_metrics, {}
        has_new_names, has_logged, *sums = self._ranks.sum(
            [
                float(not self._names.issuperset(status.metrics)),
                float(bool(status.trainer_has_logged)),
                *(float(name in own) for name in wanted),
                *(own.get(name, 0.0) for name in wanted),
            ]
        )
        if has_new_names:
            self._names = self._names.union(*self._ranks.gather(list(status.metrics)))
        counted = zip(wanted, sums, sums[len(wanted) :], strict=False)
        return Logged(
            boundary,
            {name: total / count for name, count, total in counted if count},
            self._names,
            None if status.trainer_has_logged is None else bool(has_logged),
        )

    def _awaits(self, wanted: list[str]) -> bool:
        """Whether one of the `wanted` metrics has been recorded but not yet delivered."""
        recorder = self._recorder
        steps = [*recorder.delivery.arrived, *(each.step for each in recorder.read_back.in_flight)]
        by_steps = [recorder.scalars.by_step, *(step.scalars or {} for step in steps)]
        return any(name in means for each in by_steps for means in each.values() for name in wanted)
