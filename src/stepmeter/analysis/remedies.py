"""Chooses the advice against a cost, its numbers, and the time that following it could save."""

import math

from stepmeter.analysis.advice import advice, stall_advice
from stepmeter.analysis.cost import Cost
from stepmeter.analysis.stalls import StallAnalysis
from stepmeter.records.pace import Times
from stepmeter.records.totals import PauseTimes, SaveInterval, Totals

FAIR_PAUSE_SHARE = 0.05
"""The fraction of the steps' time to allow for validations, and for saves."""

# A setting that removes less of a cost than this is not the advice to lead with.
_LEAST_REMOVED_SHARE = 0.5
# Adding workers is easy for the user, so it is worth advising for a smaller gain.
_LEAST_WORKERS_SHARE = 0.25
_MOST_WORKERS = 32
_MOST_PREFETCH_FACTOR = 16
_MOST_BATCH_FACTOR = 16
# A fraction of the free memory. The allocator reserves more than the tensors take.
_USABLE_MEMORY_SHARE = 0.7
# Saves need not be closer together than this fraction of the time lost in each restart.
_LEAST_LOST_SHARE = 0.2

_Remedy = tuple[float, str]
"""The seconds that the advice's first choice could save, and the advice."""


class Remedies:
    """Chooses the advice for each cost, from the step times with the stalls taken out."""

    def __init__(self, totals: Totals, trainer: str, stalls: StallAnalysis) -> None:
        self._totals = totals
        self._trainer = trainer
        self._stalls = stalls
        self._usual = usual = stalls.usual
        self._step_seconds = usual.step / usual.steps / 1e3
        self._length = totals.setup.total_steps or totals.last_step

    def apply(self, cost: Cost) -> Cost:
        """Add advice to `cost`, unless it already has some.

        `cost.seconds` goes in as all the avoidable time, and comes out as what the advice saves.
        """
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
            "host": self._host,
            "stalls": self._largest_stall,
        }[cost.cause]
        seconds, text = remedy(cost.seconds)
        return cost._replace(seconds=seconds, advice=text)

    def _advice(self, topic: str, pauses: PauseTimes | None = None, **values: object) -> str:
        """Return the advice for `topic`, or "" if the adapter found that it would not work."""
        owner = "stepmeter" if pauses and pauses.by_stepmeter else self._trainer
        return advice(topic, owner, self._totals.advice, **values)

    def _data(self, avoidable: float) -> _Remedy:
        totals, setup = self._totals, self._totals.setup
        workers, enough = totals.loader_workers or 0, _LEAST_WORKERS_SHARE * avoidable
        if not setup.has_data_loader:
            return avoidable, self._advice("data without a loader")
        if remedy := self._worker_starts(avoidable):
            return remedy
        split_first = "data in few shards" if setup.shards else "data in a stream"
        keep = f", {self._advice('persistent workers')}" * setup.restarts_workers
        remedies = []
        for topic, limit in zip(("data", split_first), self._worker_limits(), strict=True):
            count, seconds = self._more_workers(limit, self._usual)
            text = self._advice(topic, workers=count, persistent=keep)
            if text and count > workers and seconds >= enough:
                remedies.append((min(seconds, avoidable), text))
        if remedies:
            # Changing the dataset is worth it only where the setting alone leaves most of the wait.
            is_enough = remedies[0][0] >= _LEAST_REMOVED_SHARE * avoidable
            return remedies[0] if is_enough else max(remedies, key=lambda remedy: remedy[0])
        return avoidable, self._advice("data beyond workers")

    def _largest_stall(self, avoidable: float) -> _Remedy:
        """Advise on the largest cause of stalls, and count only that cause's time as saved."""
        largest = self._stalls.causes[0]
        if largest["cause"] == "data":
            return self._slow_batches(largest["seconds"])
        return largest["seconds"], stall_advice(largest["cause"], largest["where"], largest["part"])

    def _slow_batches(self, avoidable: float) -> _Remedy:
        """Advise on occasional slow batches, which enough prefetching can hide."""
        if remedy := self._worker_starts(avoidable):
            return remedy
        totals, workers = self._totals, self._totals.loader_workers or 0
        limit, _ = self._worker_limits()
        count = max(self._more_workers(limit, totals.pace.steady)[0], workers)
        batch_seconds = self._step_seconds / totals.pace.micro_batches
        longest = self._stalls.longest_seconds("data")
        # Workers already hold two batches each.
        needed = math.ceil((longest / batch_seconds + 2 * workers) / count) + 1
        factor = min(needed, _MOST_PREFETCH_FACTOR)
        takes_workers = totals.setup.has_data_loader and totals.advice.get("data") != ""
        choices = [self._advice("slow batches")]
        if takes_workers and factor >= _LEAST_REMOVED_SHARE * needed:
            choices.insert(0, self._advice("prefetching", workers=count, factor=factor))
            avoidable *= factor / needed
        return avoidable, ", or ".join(choices)

    def _worker_starts(self, avoidable: float) -> _Remedy | None:
        seconds = min(self._totals.worker_start_seconds, avoidable)
        if self._totals.setup.restarts_workers and seconds >= _LEAST_REMOVED_SHARE * avoidable:
            return seconds, self._advice("data at each epoch")
        return None

    def _worker_limits(self) -> tuple[int, int]:
        """Two limits on loader workers: with the dataset as it is, and from the CPU cores alone."""
        setup, workers = self._totals.setup, self._totals.loader_workers or 0
        most = min(setup.cores or max(2 * workers, 4), _MOST_WORKERS + workers)
        # If a stream does not split its samples between workers, each worker repeats all of them.
        splits = setup.shards or (most if workers > 1 or not setup.is_stream else 1)
        return min(most, splits), most

    def _more_workers(self, limit: int, times: Times) -> tuple[int, float]:
        """The number of workers that keeps up with training, at most `limit`, and seconds saved."""
        totals, workers = self._totals, self._totals.loader_workers or 0
        step, wait = times.step / times.steps / 1e3, times.data / times.steps / 1e3
        training = max(step - wait, 1e-6)
        # If training waits for the workers, each of them is busy for the whole step.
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
            # Use whole epochs, since `val_check_interval` counts batches and an epoch's last step
            # can have fewer batches than the others.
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
        choices = [self._advice("lost", saves, steps=steps)]
        auto_interval = max(save_seconds / SaveInterval.BUDGET_SHARE, SaveInterval.LEAST_SECONDS)
        # A restart loses half an interval on average, so this would at least halve the loss.
        if not totals.save_interval and restarts * auto_interval < avoidable:
            choices.append(self._advice("lost between cheap saves"))
        return seconds, ", or ".join(choices)

    def _other(self, avoidable: float) -> _Remedy:
        return avoidable, self._advice("other")

    def _host(self, idle: float) -> _Remedy:
        """Advise on launch overhead, which a larger batch spreads over more samples."""
        stepping = self._step_seconds * self._totals.pace.steady.steps
        needed = stepping / max(stepping - idle, stepping / _MOST_BATCH_FACTOR)
        factor = 2 ** min(math.ceil(math.log2(needed)), int(math.log2(self._batch_room())))
        # CUDA graphs overwrite the gradients of the micro-batch before, and torch raises an error.
        graphs = ["CUDA graphs"] * (self._totals.pace.micro_batches == 1)
        choices = [self._advice(topic) for topic in (*graphs, "compile")]
        if optimizer := self._totals.setup.fusable_optimizer:
            choices.append(self._advice("fused optimizer", optimizer=optimizer))
        if factor > 1:
            choices.insert(0, self._advice("larger batch", factor=factor))
            idle = min(idle, stepping * (1 - 1 / factor))
        return idle, ", or ".join(filter(None, choices))

    def _batch_room(self) -> float:
        """How many times as large a batch fits into the GPU's memory. Twice, if that is unknown."""
        memory = self._totals.memory or {}
        if memory.get("free_bytes") is None:
            return 2.0
        spare = _USABLE_MEMORY_SHARE * max(memory["free_bytes"], 0)
        return float(1 + spare / max(memory["activations_bytes"], 1))

    def _fair_steps(self, pauses: PauseTimes) -> int:
        """The interval in steps at which these pauses take at most `FAIR_PAUSE_SHARE` of the time.

        It is capped at the run's length, or the run would end without a validation or a save.
        """
        steps = _each(pauses) / FAIR_PAUSE_SHARE / self._step_seconds
        return min(_round_up(steps), self._length)

    def _intervals(self, steps: int) -> dict[str, int]:
        """Add `shared_steps`, for a trainer whose validation and save intervals must match."""
        totals = self._totals
        now = min(totals.last_step // max(totals.saves.count, 1), self._length)
        shared = max(self._fair_steps(totals.validations), self._fair_steps(totals.saves), now)
        return {"steps": steps, "shared_steps": shared}

    def _saved_by(self, pauses: PauseTimes, steps: int) -> float:
        return max(pauses.count - math.ceil(self._totals.last_step / steps), 0) * _each(pauses)


def _each(pauses: PauseTimes) -> float:
    return (pauses.recurring_seconds or pauses.seconds) / max(pauses.count, 1)


def _round_up(count: float) -> int:
    """Round to 1, 2 or 5 times a power of ten."""
    power = 10 ** math.floor(math.log10(max(count, 1)))
    return int(next(power * digit for digit in (1, 2, 5, 10) if power * digit >= count))
