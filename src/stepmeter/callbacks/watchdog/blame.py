"""Names the ranks that hold up the others, from what each says about itself.

Stacks alone would mislead: under NCCL a waiting rank blocks at its next GPU sync, on any line.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from stepmeter.callbacks.watchdog.collectives import Collective, Groups

_MOST_NAMED = 8


class RankState(Struct):
    """One rank's answer to the others."""

    rank: int
    step: int
    """The steps that it has completed."""
    where: str
    """Such as `is at data.py:62`."""
    has_run_out: bool = False
    """Whether it has run out of batches in this epoch."""
    is_waiting: bool = False
    """Whether it waits for a collective."""
    needs_time: bool = False
    """Whether it is working, and within its own time limit."""
    place: tuple[float, int] = (0.0, 0)
    """Changes with any progress: when it last checked in, and the collectives it has entered."""
    groups: Groups = {}
    question: int = 0


class Blame(NamedTuple):
    suspects: list[int]
    text: str


def blame(states: Sequence[RankState], silent: Mapping[int, str]) -> Blame:
    """Name the ranks that cause a hang. `silent` describes each rank that did not answer."""
    if silent:
        first, *others = sorted(silent)
        also = f", and no answer came from {ranks_text(others)}" if others else ""
        return Blame([first, *others], silent[first] + also)
    found = (*_uneven_batches(states), *_missing(states), *_mismatched(states))
    return found[0] if found else _by_stacks(states)


def ranks_text(ranks: Sequence[int]) -> str:
    names = [str(rank) for rank in ranks[:_MOST_NAMED]]
    if len(ranks) > _MOST_NAMED:
        names.append(f"{len(ranks) - _MOST_NAMED} more")
    return f"ranks {', '.join(names[:-1])} and {names[-1]}" if names[1:] else f"rank {names[0]}"


def _uneven_batches(states: Sequence[RankState]) -> Iterator[Blame]:
    out = [state for state in states if state.has_run_out]
    # A rank that is only late has not gone beyond the others' last step.
    more = [s for s in states if out and not s.has_run_out and s.step >= out[0].step]
    if out and more and all(state.is_waiting for state in states):
        fewer, others = _numbers(out), _numbers(more)
        yield Blame(
            others if len(others) < len(fewer) else fewer,
            f"the ranks have uneven batches: {ranks_text(fewer)} ran out after step "
            f"{out[0].step} while {ranks_text(others)} had more",
        )


def _missing(states: Sequence[RankState]) -> Iterator[Blame]:
    """Blame the ranks that never entered a collective that others wait for.

    A rank that is itself waiting comes last, since it is held up in another process group.
    """
    found = []
    for group, awaited in _awaited(states).items():
        behind = [
            state
            for state in states
            if (calls := state.groups.get(group)) is not None
            and (not calls or calls[-1].number < awaited.number)
        ]
        if behind:
            suspects = [state for state in behind if not state.is_waiting] or behind
            found.append((suspects[0].is_waiting, _about(suspects, f"never entered {awaited}")))
    yield from (each for _, each in sorted(found))


def _mismatched(states: Sequence[RankState]) -> Iterator[Blame]:
    """Blame the ranks that entered a different collective than the others.

    The suspects are the minority, or in a tie the ranks whose collective is less usual there.
    """
    for group, awaited in _awaited(states).items():
        sides: defaultdict[tuple[str, str], list[tuple[RankState, Collective]]] = defaultdict(list)
        for state in states:
            for call in state.groups.get(group, ()):
                if call.number == awaited.number:
                    # The ranks' shapes may differ in an `all_to_all` or a `scatter`.
                    has_one_shape = call.name in ("all_reduce", "broadcast")
                    sides[call.name, call.shapes if has_one_shape else ""].append((state, call))
        if len(sides) > 1:
            odd, *_, usual = sorted(sides.values(), key=lambda s: (len(s), s[0][1].repeats))
            (_, theirs), (other, expected) = odd[0], usual[0]
            calls = [
                f"{call} of shape {call.shapes}" if theirs.name == expected.name else str(call)
                for call in (theirs, expected)
            ]
            others = ranks_text(_numbers([state for state, _ in usual]))
            found = _about(
                [s for s, _ in odd], f"entered {calls[0]} where {others} entered {calls[1]}"
            )
            if (len(odd), theirs.repeats) == (len(usual), expected.repeats):
                found = Blame(
                    sorted(state.rank for state, _ in (*odd, *usual)),
                    f"{found.text}, and rank {other.rank} {other.where}",
                )
            yield found


def _by_stacks(states: Sequence[RankState]) -> Blame:
    busy = [state for state in states if not state.is_waiting]
    if len(states) == 1:
        return Blame(_numbers(states), f"rank {states[0].rank} {states[0].where}")
    if not busy:
        awaited = next(iter(_awaited(states).values()), "a collective")
        return Blame(
            _numbers(states),
            f"all ranks wait in {awaited}, so suspect the network or a device; "
            f"rank {states[0].rank} {states[0].where}",
        )
    return _about(busy, "made no progress")


def _awaited(states: Sequence[RankState]) -> dict[str, Collective]:
    """Each group's oldest collective that some rank waits for."""
    awaited: dict[str, Collective] = {}
    for state in states:
        for group, calls in state.groups.items():
            for call in calls:
                if not call.is_finished and call.number <= awaited.get(group, call).number:
                    awaited[group] = call
    return awaited


def _about(suspects: Sequence[RankState], deed: str) -> Blame:
    ranks = _numbers(suspects)
    subject = f"rank {ranks[0]}" if ranks[1:] else "it"
    return Blame(ranks, f"{ranks_text(ranks)} {deed}; {subject} {suspects[0].where}")


def _numbers(states: Sequence[RankState]) -> list[int]:
    return [state.rank for state in states]
