"""What `Checkpoint` carries from one launch to the next, inside each checkpoint."""

from dataclasses import astuple, dataclass, field, replace
from functools import partial
from typing import Any

from stepmeter.checkpoint.data_order import say_inexact
from stepmeter.checkpoint.finding import was_looked_up
from stepmeter.checkpoint.retention import Retention, Saved, including
from stepmeter.checkpoint.scores import Ranking
from stepmeter.checkpoint.torchrun import torchrun_id
from stepmeter.checkpoint.trainer_state import SaveSettings
from stepmeter.engine.pause import Paused
from stepmeter.engine.run import Run
from stepmeter.store import layout
from stepmeter.store.index import checkpoints_in, step_of


@dataclass
class SaveHistory:
    """The names of its fields are keys in stored checkpoints."""

    saved: list[Saved] = field(default_factory=list)
    scored_by: list[str] | None = None
    """The name and the mode of the metric that gave the scores in `saved`."""
    retention: Retention = field(default_factory=lambda: Retention(None))
    place: list[Any] = field(default_factory=lambda: [0])
    """The last save's step, and then what can change between two boundaries of one step."""
    stop: list[Any] | None = None
    """Why the run stopped, as `StoredStop.to_store` returns it."""
    pause: list[Any] | None = None
    """The reason for the pause that made the checkpoint, and the torchrun that ran it."""
    doubt: str | None = None
    """Why a resume from the checkpoint may not be exact."""
    costs: list[list[float]] = field(default_factory=list)
    """The costs of the recent saves, for `every_seconds="auto"`."""

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "SaveHistory":
        return cls(
            [Saved(*record) for record in state["saved"]],
            state["scored_by"],
            Retention(*state["retention"]),
            state["place"],
            state["stop"],
            state.get("pause"),
            state.get("doubt"),
            state.get("costs", []),
        )

    def state_dict(self) -> dict[str, Any]:
        saved = [list(record) for record in self.saved]
        return vars(self) | {"saved": saved, "retention": list(astuple(self.retention))}

    def note_pause(self, run: Run, reason: str | None) -> None:
        """Call it on all ranks, before each save."""
        self.pause = [reason, run.ranks.on_first(torchrun_id)] if reason else None

    def stay_paused(self, run: Run) -> None:
        """Pause again if the same torchrun restarted the run, as it does after any nonzero exit."""
        reason, torchrun = self.pause or (None, None)
        if torchrun is not None and torchrun == run.ranks.on_first(torchrun_id):
            raise Paused(str(reason))

    def warn_if_inexact(self, run: Run) -> None:
        resumed = run.plan.checkpoint and layout.ANY_CHECKPOINT.fullmatch(run.plan.checkpoint.name)
        if resumed and resumed[2]:
            say_inexact(run, "the checkpoint has the best weights, but not a step's full state")
        elif self.doubt and run.plan.checkpoint:
            say_inexact(run, self.doubt)
        self.doubt = None

    def begin_retention(
        self, run: Run, settings: SaveSettings, rule: Retention, ranking: Ranking | None
    ) -> None:
        """Switch to `rule`, sparing what was kept so far so that new settings delete none of it."""
        earlier, rescored = self.retention, False
        if ranking is not None:
            if self.scored_by is not None:
                rescored = not ranking.is_like(self.scored_by)
            elif settings.earlier_best and ranking.is_like(settings.earlier_best[1]):
                best = settings.earlier_best[0]
                self.saved = including(self.saved, best)
                earlier = replace(earlier, spared=[*earlier.spared, best.step])
            self.scored_by = list(ranking)
        rule = replace(rule, mode=(ranking or earlier).mode, trainers_limit=settings.limit)
        rule = rule.after(earlier, self.saved, rescored)
        self.retention = run.ranks.on_first(partial(_keeping_named, run, rule))
        if rescored:
            self.saved = [record._replace(score=None) for record in self.saved]


def _keeping_named(run: Run, rule: Retention) -> Retention:
    """Keep a checkpoint that the user resumed from by name, since the next launch needs it too."""
    checkpoint = run.plan.checkpoint
    if checkpoint is None or was_looked_up(checkpoint):
        return rule
    if any(step_of(each) > run.step for each in checkpoints_in(checkpoint.parent)):
        return replace(rule, spared=sorted({*rule.spared, run.step}))
    # A script may look for the newest by itself, and so name another at each launch.
    return replace(rule, named=run.step)
