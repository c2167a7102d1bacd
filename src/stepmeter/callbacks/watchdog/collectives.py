"""This rank's last collectives, from the flight recorder that torch keeps for gloo and NCCL."""

from collections import defaultdict

import msgspec
import torch
import torch.distributed as dist
from msgspec import Struct

_FINISHED_KEPT = 8
_UNFINISHED_KEPT = 24
_CONTEXT = 3


class Collective(Struct, array_like=True, frozen=True):
    """One call. Ranks that are in step have the same call under each `number` of a group."""

    number: int
    name: str
    shapes: str
    is_finished: bool
    repeats: int = 0
    """How often it has followed the same few calls before."""

    def __str__(self) -> str:
        return f"{self.name} {self.number}"


Groups = dict[str, list[Collective]]
"""For each process group of the rank, its last collectives, the oldest first."""


class _Entry(Struct):
    process_group: tuple[str, str]
    collective_seq_id: int
    profiling_name: str
    retired: bool
    state: str = ""
    is_p2p: bool = False
    input_sizes: list[list[int]] = []


class _GroupStatus(Struct):
    last_enqueued_collective: int
    last_completed_collective: int


class _Trace(Struct):
    entries: list[_Entry] = []
    pg_status: dict[str, _GroupStatus] = {}


def last_collectives() -> Groups:
    """Return each process group's last collectives, or nothing without a flight recorder.

    With NCCL this calls CUDA, which may block if the GPU is stuck.
    """
    groups = parse_traces(_dumps(may_call_cuda=True))
    names = list(dist.distributed_c10d._world.pg_names.values()) if groups else []
    return {name: groups.get(name, []) for name in names}


def count_collectives() -> tuple[int, bool]:
    """Count the collectives entered, and say if one is unfinished. This makes no CUDA call."""
    entered, is_waiting = 0, False
    for trace in map(_decode, _dumps(may_call_cuda=False)):
        groups = trace.pg_status.values()
        entered += sum(each.last_enqueued_collective for each in groups)
        # Gloo finishes collectives in any order, so its status does not tell which is unfinished.
        is_waiting |= (
            not all(each.retired for each in trace.entries)
            if trace.entries
            else any(g.last_enqueued_collective > g.last_completed_collective for g in groups)
        )
    return entered, is_waiting


def parse_traces(traces: list[bytes]) -> Groups:
    entries: defaultdict[str, list[_Entry]] = defaultdict(list)
    for trace in traces:
        for entry in _decode(trace).entries:
            # Sends and receives have numbers of their own, which differ from rank to rank.
            if not entry.is_p2p and not entry.profiling_name.endswith(("send", "recv")):
                entries[entry.process_group[0]].append(entry)
    return {group: _last_of(found) for group, found in entries.items()}


def collectives_text(groups: Groups) -> list[str]:
    lines = [
        f"  group {group}: {each} {each.shapes}, {'finished' if each.is_finished else 'waiting'}"
        for group, collectives in groups.items()
        for each in collectives
    ]
    return ["", "Last collectives:", *(lines or ["  none recorded"])]


def _dumps(may_call_cuda: bool) -> list[bytes]:
    if not (dist.is_available() and dist.is_initialized()):
        return []
    c10d = torch._C._distributed_c10d
    with_entries = {"_dump_nccl_trace_json": may_call_cuda, "_dump_fr_trace_json": True}
    # Which of them exist depends on the release and the build.
    return [getattr(c10d, name)(each) for name, each in with_entries.items() if hasattr(c10d, name)]


def _decode(trace: bytes) -> _Trace:
    # The status has its numbers as text.
    return msgspec.json.decode(trace, type=_Trace, strict=False)


def _last_of(entries: list[_Entry]) -> list[Collective]:
    calls = [(each.profiling_name.partition(":")[2], str(each.input_sizes)) for each in entries]
    finished = [each.retired or each.state == "completed" for each in entries]
    waiting = [*finished, False].index(False)
    runs = [tuple(calls[max(end - _CONTEXT, 0) : end + 1]) for end in range(len(calls))]
    return [
        Collective(entries[i].collective_seq_id, *calls[i], finished[i], runs[:i].count(runs[i]))
        for i in range(max(waiting - _FINISHED_KEPT, 0), len(calls))[
            : _FINISHED_KEPT + _UNFINISHED_KEPT
        ]
    ]
