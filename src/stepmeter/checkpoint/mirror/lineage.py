"""Tells how far two copies of one run agree, after launches on machines that share no disk."""

_ONGOING = 2**62

Lineage = dict[str, int]
"""The launches that led to a copy, each with the last of its steps that the copy builds on."""


def up_to(lineage: Lineage, step: int) -> Lineage:
    return {launch: min(last, step) for launch, last in lineage.items()}


def continued(lineage: Lineage, step: int, launch: str) -> Lineage:
    """Once `launch` has resumed from `step`."""
    return up_to(lineage, step) | {launch: _ONGOING}


def last_shared_step(ours: Lineage, theirs: Lineage) -> int:
    return max((min(ours[launch], theirs[launch]) for launch in ours.keys() & theirs), default=0)
