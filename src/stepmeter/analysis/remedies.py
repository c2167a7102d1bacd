"""Chooses the advice against a cost, its numbers, and the time that following it could save."""

import math

from stepmeter.analysis.advice import advice
from stepmeter.analysis.cost import Cost
from stepmeter.records.pace import Times
from stepmeter.records.totals import PauseTimes, Totals

FAIR_PAUSE_SHARE = 0.05
"""Of the steps' time, for validations and for saves."""

# A setting that removes less of a cost than this is not the advice to lead with.
_LEAST_REMOVED_SHARE = 0.5
_MOST_WORKERS = 32
# A checkpoint this much more recent than the last was leaves little to save.
_LEAST_LOST_SHARE = 0.2

_Remedy = tuple[float, str]
"""The seconds that the advice's first choice could save, and the advice."""


class Remedies:
    """`usual` are the steps by which the verdict judges the run."""

    def __init__(self, totals: Totals, trainer: str, usual: Times) -> None:
        self._totals = totals
        self._trainer = trainer
        self._usual = usual
        self._step_seconds = usual.step / usual.steps / 1e3
        self._length = totals.setup.total_steps or totals.last_step

    def apply(self, cost: Cost) -> Cost:
        """`cost.seconds` comes as all that is avoidable. A cost that has advice stays as it is."""
        if cost.advice is not None:
            return cost
        remedy = {
            "data": self._data,
            "generation": self._generation,
            "padding": self._padding,
            "validation": self._validation,
            "checkpoint": self._checkpoint,
            "lost": self._lost,
            "other": self._other,
        }[cost.cause]
        seconds, text = remedy(cost.seconds)
        return cost._replace(seconds=seconds, advice=text)

    def _advice(self, topic: str, pauses: PauseTimes | None = None, **values: object) -> str:
        """It is empty where the adapter has found that it would not work."""
        owner = "stepmeter" if pauses and pauses.by_stepmeter else self._trainer
        return advice(topic, owner, self._totals.advice, **values)

    def _data(self, avoidable: float) -> _Remedy:
        totals, setup = self._totals, self._totals.setup
        workers, enough = totals.loader_workers or 0, _LEAST_REMOVED_SHARE * avoidable
        if not setup.has_data_loader:
            return avoidable, self._advice("data without a loader")
        if workers and setup.restarts_workers and totals.worker_start_seconds >= enough:
            return min(totals.worker_start_seconds, avoidable), self._advice("data at each epoch")
        most = min(setup.cores or max(2 * workers, 4), _MOST_WORKERS + workers)
        # Workers that a stream does not tell apart would each give all of its samples.
        splits = setup.shards or (most if workers > 1 or not setup.is_stream else 1)
        split_first = "data in few shards" if setup.shards else "data in a stream"
        for topic, limit in (("data", min(most, splits)), (split_first, most)):
            count, seconds = self._more_workers(workers, limit)
            keep = self._advice("persistent workers") if setup.restarts_workers else ""
            text = self._advice(topic, workers=count, persistent=keep and f", {keep}")
            if text and count > workers and seconds >= enough:
                return min(seconds, avoidable), text
        return avoidable, self._advice("data beyond workers")

    def _more_workers(self, workers: int, limit: int) -> tuple[int, float]:
        """As many as keep up with training, up to `limit`, and the seconds that they save."""
        totals, step = self._totals, self._step_seconds
        wait = self._usual.data / self._usual.steps / 1e3
        training = max(step - wait, 1e-6)
        # Workers that are waited for are busy all the time.
        loading = workers * step or wait
        count = min(math.ceil(max(workers, 1) * step / training), limit)
        new_step = max(training, loading / count)
        if totals.setup.steps_per_epoch and not workers:
            # Nothing is loaded ahead of an epoch's first batch.
            new_step += loading / (totals.setup.steps_per_epoch * totals.pace.micro_batches)
        return count, (step - new_step) * totals.pace.steady.steps

    def _generation(self, avoidable: float) -> _Remedy:
        totals = self._totals
        whole = totals.pace.steady.generation / 1e3
        scoring = totals.scoring_seconds / totals.seconds["generation"]
        if scoring > 0.5:
            return min(avoidable, scoring * whole), self._advice("scoring")
        # Each choice halves the completions' length or their number.
        return min(avoidable, whole / 2), self._advice("generation")

    def _padding(self, avoidable: float) -> _Remedy:
        topic = "padding in a stream" if self._totals.setup.is_stream else "padding"
        return avoidable, self._advice(topic)

    def _validation(self, avoidable: float) -> _Remedy:
        pauses, per_epoch = self._totals.validations, self._totals.setup.steps_per_epoch
        steps, topic, epochs = self._fair_steps(pauses), "validation", 0
        if self._trainer == "lightning" and per_epoch and steps >= per_epoch:
            # Its interval counts batches, of which an epoch's last step can have fewer.
            epochs = min(math.ceil(steps / per_epoch), self._length // per_epoch)
            steps = epochs * per_epoch
            topic = "validation" if pauses.by_stepmeter else "validation by epochs"
        batches = steps * self._totals.pace.micro_batches
        text = self._advice(topic, pauses, **self._intervals(steps), batches=batches, epochs=epochs)
        if text and (seconds := self._saved_by(pauses, steps)) >= _LEAST_REMOVED_SHARE * avoidable:
            return seconds, text
        whole = pauses.recurring_seconds or pauses.seconds
        percent = max(round(100 * (1 - avoidable / whole)), 1)
        return avoidable, self._advice("validation size", pauses, percent=percent)

    def _checkpoint(self, avoidable: float) -> _Remedy:
        saves = self._totals.saves
        steps = self._fair_steps(saves)
        text = self._advice("checkpoint", saves, **self._intervals(steps))
        return self._saved_by(saves, steps), text

    def _lost(self, avoidable: float) -> _Remedy:
        totals, saves = self._totals, self._totals.saves
        restarts, save_seconds = max(totals.attempts - 1, 1), _each(saves)
        working = totals.last_step * self._step_seconds
        # Young's formula: the interval at which saves and lost work cost least together.
        best = math.sqrt(2 * save_seconds * working / restarts)
        interval = max(best, _LEAST_LOST_SHARE * avoidable / restarts)
        steps = max(round(interval / self._step_seconds), 1)
        still_lost = restarts * steps * self._step_seconds / 2
        more_saves = max(totals.last_step / steps - saves.count, 0) * save_seconds
        if (seconds := avoidable - still_lost - more_saves) < _LEAST_REMOVED_SHARE * avoidable:
            return avoidable, self._advice("lost between slow saves")
        return seconds, self._advice("lost", saves, steps=steps)

    def _other(self, avoidable: float) -> _Remedy:
        return avoidable, self._advice("other")

    def _fair_steps(self, pauses: PauseTimes) -> int:
        """No longer than the run, which would otherwise end without a validation or a save."""
        steps = _each(pauses) / FAIR_PAUSE_SHARE / self._step_seconds
        return min(_round_up(steps), self._length)

    def _intervals(self, steps: int) -> dict[str, int]:
        """`shared_steps` suits both kinds of pause, for a trainer that needs them to match."""
        totals = self._totals
        now = min(totals.last_step // max(totals.saves.count, 1), self._length)
        shared = max(self._fair_steps(totals.validations), self._fair_steps(totals.saves), now)
        return {"steps": steps, "shared_steps": shared}

    def _saved_by(self, pauses: PauseTimes, steps: int) -> float:
        return max(pauses.count - math.ceil(self._totals.last_step / steps), 0) * _each(pauses)


def _each(pauses: PauseTimes) -> float:
    return (pauses.recurring_seconds or pauses.seconds) / max(pauses.count, 1)


def _round_up(count: float) -> int:
    """To 1, 2 or 5 times a power of ten."""
    power = 10 ** math.floor(math.log10(max(count, 1)))
    return int(next(power * digit for digit in (1, 2, 5, 10) if power * digit >= count))
