"""This rank's last collectives, from the flight recorder that torch keeps for gloo and NCCL."""

from collections import defaultdict

import msgspec
import torch
import torch.distributed as dist
from msgspec import Struct

_DUMPS = ("_dump_nccl_trace_json", "_dump_fr_trace_json")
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


class _Trace(Struct):
    entries: list[_Entry] = []


def last_collectives() -> Groups:
    """Empty without a flight recorder. With NCCL this asks CUDA, which a stuck GPU may block."""
    if not (dist.is_available() and dist.is_initialized()):
        return {}
    # Which of them exist depends on the release and the build.
    dumps = (getattr(torch._C._distributed_c10d, name, None) for name in _DUMPS)
    groups = parse_traces([dump() for dump in dumps if dump is not None])
    names = list(dist.distributed_c10d._world.pg_names.values())
    return {name: groups.get(name, []) for name in names} if groups else {}


def parse_traces(traces: list[bytes]) -> Groups:
    entries: defaultdict[str, list[_Entry]] = defaultdict(list)
    for trace in traces:
        for entry in msgspec.json.decode(trace, type=_Trace).entries:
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
