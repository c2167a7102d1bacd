"""A manifest's checkpoints as retention sees them."""

import msgspec

from stepmeter.checkpoint.retention import Retention, Saved, held
from stepmeter.store import layout
from stepmeter.store.errors import MirrorError
from stepmeter.store.mirror.manifest import Manifest, MirroredCheckpoint


def record_of(checkpoint: MirroredCheckpoint) -> Saved:
    name = layout.ANY_CHECKPOINT.fullmatch(checkpoint.name)
    assert name is not None
    return Saved(
        checkpoint.step,
        checkpoint.score,
        best_only=bool(name[2]),
        for_trainer=checkpoint.for_trainer,
        trainers_best=checkpoint.trainers_best,
        renamed=bool(name[3]),
        holds_from=checkpoint.holds_from,
        holds_to=checkpoint.holds_to,
    )


def with_record(checkpoint: MirroredCheckpoint, record: Saved) -> MirroredCheckpoint:
    names = ("score", "for_trainer", "trainers_best", "holds_from", "holds_to")
    fields = {name: getattr(record, name) for name in names}
    return msgspec.structs.replace(checkpoint, **fields)


def retention_of(manifest: Manifest) -> Retention:
    try:
        return msgspec.convert({"last": None, **manifest.retention}, Retention)
    except msgspec.ValidationError as error:
        raise MirrorError(f"The mirror's manifest has no valid retention: {error}") from None


def best_among(saved: list[Saved], rule: Retention) -> list[Saved]:
    """Those that a run which resumes from the last of `saved` may restore or roll back to."""
    best = {*rule.best_of(saved), *[each for each in saved if each.trainers_best][-1:]}
    return [each for each in saved if each in best or each in held(saved)]
