"""Running figures of a whole run, over all its attempts, in memory that does not grow."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec
from msgspec import Struct, field

from stepmeter.records.distribution import Distribution
from stepmeter.records.gpu_idle import GpuIdle
from stepmeter.records.hang import Hang
from stepmeter.records.improvement import improves, plain_mode
from stepmeter.records.pace import Pace
from stepmeter.records.reward import Reward, reward_name
from stepmeter.records.rollback import Rollback
from stepmeter.records.sections import Section
from stepmeter.records.setup import Setup
from stepmeter.records.spike_bursts import Bursts
from stepmeter.records.spikes import Spike
from stepmeter.records.stalls import Stalls
from stepmeter.records.types import PARTS, Evaluation, Step

TIME_PARTS = (
    "startup",
    "data",
    "forward",
    "backward",
    "optimizer",
    "validation",
    "checkpoint",
    "lost",
)
"""The parts of every run. One that generates also has `generation`, and one that hung `hung`."""


class Mean(Struct):
    """A running mean."""

    total: float = 0.0
    count: int = 0

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None


class Work(Struct):
    """An amount of work, with the time of just those steps in which it was counted."""

    amount: float = 0.0
    wall_ms: float = 0.0
    gpu_amount: float = 0.0
    gpu_ms: float = 0.0

    def add(self, amount: float, step: Step) -> None:
        self.amount += amount
        self.wall_ms += step.step_ms
        if step.gpu_ms is not None:
            self.gpu_amount += amount
            self.gpu_ms += step.gpu_ms

    @property
    def total(self) -> float | None:
        return self.amount if self.wall_ms else None

    @property
    def wall_rate(self) -> float | None:
        return self.amount / self.wall_ms * 1e3 if self.wall_ms else None

    @property
    def gpu_rate(self) -> float | None:
        return self.gpu_amount / self.gpu_ms * 1e3 if self.gpu_ms else None


class Reading(Struct):
    """A metric's value, and the step at which it was taken."""

    value: float
    step: int


class PauseTimes(Struct):
    """The validations or the saves of a run."""

    count: int = 0
    seconds: float = 0.0
    longest_seconds: float = 0.0
    by_stepmeter: bool = False
    """Whether one of our callbacks, rather than the trainer, made the last one."""

    def add(self, seconds: float) -> None:
        self.count += 1
        self.seconds += seconds
        self.longest_seconds = max(self.longest_seconds, seconds)

    @property
    def recurring_seconds(self) -> float:
        """Their seconds if the longest, which may hold compilation, had been like the others."""
        if self.count < 2:
            return 0.0
        return (self.seconds - self.longest_seconds) * self.count / (self.count - 1)


class SaveInterval(Struct):
    """What `every_seconds="auto"` chose, and a usual save's times, once one is measured."""

    BUDGET_SHARE: ClassVar[float] = 0.01
    LEAST_SECONDS: ClassVar[float] = 5.0

    seconds: float
    blocked_seconds: float | None = None
    slowdown_seconds: float | None = None
    write_seconds: float | None = None


class SlowRank(Struct):
    """The rank that the others wait for, by `late_ms` in each step."""

    rank: int
    phase: str
    late_ms: float


class Throttling(Struct):
    """The GPU that its driver held back most. `slowdown` is the share of its clock lost."""

    rank: int
    reason: str
    slowdown: float


class Resume(Struct):
    """What the check of a resume found. A `result` of `differs` has a step and a `column`."""

    from_step: int
    result: str
    text: str
    matched_steps: int = 0
    at_step: int | None = None
    column: str | None = None


class Totals(Struct):
    """The sums behind the summary. Checkpoints store its fields by name."""

    last_step: int = 0
    steps: Work = field(default_factory=Work)
    samples: Work = field(default_factory=Work)
    units: Work = field(default_factory=Work)
    source_units: Work = field(default_factory=Work)
    padded_units: int = 0
    sequences: int = 0
    """Samples of the steps whose positions were counted."""
    step_ms: Distribution = field(default_factory=Distribution)
    gpu_ms: Distribution = field(default_factory=Distribution)

    first_loss: float | None = None
    last_loss: float | None = None
    finite_loss: Mean = field(default_factory=Mean)
    epoch_loss: Mean = field(default_factory=Mean)
    loss_since_validation: Mean = field(default_factory=Mean)
    first_non_finite_step: int | None = None
    non_finite_steps: int = 0
    first_spike_step: int | None = None
    spikes: int = 0
    """A burst counts once."""
    bursts: Bursts = field(default_factory=Bursts)
    hangs: int = 0
    last_hang: Hang | None = None
    rollbacks: list[Rollback] = []
    reward: Reward | None = None

    validations: PauseTimes = field(default_factory=PauseTimes)
    saves: PauseTimes = field(default_factory=PauseTimes)
    save_interval: SaveInterval | None = None
    last_validation: dict[str, Reading] = {}
    best_validation: dict[str, Reading] = {}

    wall_seconds: float = 0.0
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(TIME_PARTS, 0.0))
    scoring_seconds: float = 0.0
    """The part of `generation` that is known to have gone to reward functions."""
    attempts: int = 1
    resume: Resume | None = None
    earlier_resume: Resume | None = None
    """The first before this launch that was not exact, or may not have been."""
    pace: Pace = field(default_factory=Pace)

    saved_spike_steps: int = 0
    """The steps whose batches `SpikeGuard` has on disk."""
    skipped_steps: int = 0
    """The steps in which a guard left an update out."""
    loader_workers: int | None = None
    worker_start_seconds: float = 0.0
    """The waits for an epoch's first batches, from workers that were started anew."""
    setup: Setup = field(default_factory=Setup)
    sections: dict[str, Section] = {}
    advice: dict[str, str] = {}
    """By the verdict's topics, where the usual advice would not work in this launch's trainer."""
    speed_of_light: dict[str, Any] | None = None
    memory: dict[str, Any] | None = None
    stalls: Stalls | None = None
    """`None` if nothing has looked for slow steps."""
    slow_rank: SlowRank | None = None
    throttling: Throttling | None = None
    gpu_idle: GpuIdle | None = None
    energy_joules: float | None = None
    energy_units: float = 0.0
    """The units that were trained on while the energy was measured."""

    @property
    def paused_seconds(self) -> float:
        return sum(self.seconds.get(part, 0.0) for part in ("validation", "checkpoint", "profiler"))

    @property
    def restart_seconds(self) -> float:
        """The part of `lost` that restarts threw away, in steps that the totals do not count."""
        return max(self.seconds["lost"] - sum(each.seconds for each in self.rollbacks), 0.0)

    def add_step(self, step: Step) -> None:
        """`analysis/bulk.py` does the same for stored rows, a column at a time."""
        self.last_step = step.step
        self.steps.add(1, step)
        if step.samples is not None:
            self.samples.add(step.samples, step)
        if step.units is not None:
            self.units.add(step.units, step)
        if step.source_units is not None:
            self.source_units.add(step.source_units, step)
        if step.padded_units is not None:
            self.padded_units += step.padded_units
            self.sequences += step.samples or 0
        self.step_ms.add(step.step_ms)
        if step.gpu_ms is not None:
            self.gpu_ms.add(step.gpu_ms)
        seconds = self.seconds
        seconds["data"] += (step.data_ms or 0.0) / 1e3
        seconds["forward"] += (step.forward_ms or 0.0) / 1e3
        seconds["backward"] += (step.backward_ms or 0.0) / 1e3
        seconds["optimizer"] += (step.optimizer_ms or 0.0) / 1e3
        if step.generation_ms:
            seconds["generation"] = seconds.get("generation", 0.0) + step.generation_ms / 1e3
        self.pace.add(step)
        if seconds["checkpoint"] != self.saves.seconds:
            self.count_save()
        if step.loss is not None:
            self._add_loss(step.loss, step.step)

    def count_save(self) -> None:
        """Whatever was spent on saving since the last step was one save, whoever made it."""
        if (seconds := self.seconds["checkpoint"] - self.saves.seconds) > 0:
            self.saves.add(seconds)
        self.saves.seconds = self.seconds["checkpoint"]

    def add_spike(self, spike: Spike) -> bool:
        """Return whether it begins a burst."""
        begins_burst = self.bursts.add(spike)
        self.spikes += begins_burst
        self.first_spike_step = self.first_spike_step or spike.step
        return begins_burst

    def add_hang(self, hang: Hang, part: str | None = None) -> None:
        """`part` is where the time breakdown has had this time so far, unless in `other`."""
        self.hangs, self.last_hang = self.hangs + 1, hang
        self.seconds["hung"] = self.seconds.get("hung", 0.0) + hang.seconds
        if part is not None:
            self.seconds[part] -= hang.seconds

    def add_rollback(self, then: "Totals") -> Rollback:
        """Move the time of the steps since `then` from their parts of the breakdown to `lost`."""

        def since(part: str) -> float:
            return max(self.seconds.get(part, 0.0) - then.seconds.get(part, 0.0), 0.0)

        parts = {part: since(part) for part in (*PARTS, "generation") if part in self.seconds}
        # A step's time includes its share of `other`, and any hang.
        stepping = (self.steps.wall_ms - then.steps.wall_ms) / 1e3 - since("hung")
        rollback = Rollback(self.last_step, then.last_step, max(stepping, sum(parts.values())))
        for part, seconds in parts.items():
            self.seconds[part] -= seconds
        self.seconds["lost"] += rollback.seconds
        self.rollbacks = [*self.rollbacks, rollback]
        return rollback

    def add_reward(self, step: int, values: Mapping[str, float]) -> None:
        """Take the reward among a step's scalars, if there is one."""
        if self.reward is None and (name := reward_name(values)):
            self.reward = Reward(name, values[name], values[name], step)
        if self.reward is not None and self.reward.name in values:
            self.reward.add(values[self.reward.name], step)

    def add_evaluation(self, evaluation: Evaluation) -> None:
        self.validations.add(evaluation.seconds)
        self.validations.by_stepmeter = evaluation.source != "trainer"
        self.loss_since_validation = Mean()
        self.add_validation(evaluation.step, evaluation.metrics)

    def add_validation(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            reading = self.last_validation[name] = Reading(value, step)
            best = self.best_validation.get(name)
            if (mode := plain_mode(name)) and improves(value, best.value if best else None, mode):
                self.best_validation[name] = reading

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = msgspec.to_builtins(self, enc_hook=Distribution.state_dict)
        return state

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Totals":
        """Also takes non-finite numbers spelt as text, which is how our JSON files hold them."""
        return msgspec.convert(
            state, cls, strict=False, dec_hook=lambda _, value: Distribution.from_state(value)
        )

    def _add_loss(self, loss: float, step: int) -> None:
        if self.first_loss is None:
            self.first_loss = loss
        self.last_loss = loss
        means = [self.epoch_loss, self.loss_since_validation]
        if math.isfinite(loss):
            means.append(self.finite_loss)
        else:
            self.non_finite_steps += 1
            self.first_non_finite_step = self.first_non_finite_step or step
        for mean in means:
            mean.total += loss
            mean.count += 1
