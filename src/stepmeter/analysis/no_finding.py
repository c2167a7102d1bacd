"""What the verdict says when no cost stands out: `compute` with its evidence, or `unknown`."""

from stepmeter.analysis.cost import Cost
from stepmeter.records.pace import Times
from stepmeter.records.totals import Totals

LEAST_ONE_OFF_SECONDS = 1.0
_LEAST_BUSY_SHARE = 0.8
_LEAST_HUNG_SHARE = 0.15
_BOUND = "compute-bound: "


def no_finding(totals: Totals, usual: Times) -> Cost:
    on_gpu = totals.steps.gpu_rate is not None
    cause, evidence = _on_gpu(totals) if on_gpu else ("compute", _on_host(usual))
    beside = {name: totals.seconds[name] for name in ("validation", "checkpoint")}
    beside["lost"] = totals.restart_seconds
    opening = {"startup": totals.seconds["startup"], "warm-up": totals.pace.warmup.step / 1e3}
    known_seconds = sum((beside | opening).values()) + totals.pace.steady.step / 1e3
    hung = totals.seconds.get("hung", 0.0)
    known_seconds += hung + totals.seconds.get("profiler", 0.0) + totals.pace.excluded.step / 1e3
    beside["other"] = totals.wall_seconds - known_seconds
    one_off = max(beside, key=beside.__getitem__)
    largest = max(opening, key=opening.__getitem__)
    if hung > _LEAST_HUNG_SHARE * totals.wall_seconds:
        share = hung / totals.wall_seconds
        evidence = f"the run hung for {share:.0%} of its time; {evidence.removeprefix(_BOUND)}"
    elif beside[one_off] >= max(LEAST_ONE_OFF_SECONDS, totals.pace.steady.step / 1e3):
        name = {"other": "work between the steps", "lost": "restarting"}.get(one_off, one_off)
        evidence = f"{name} took longer than the steps; {evidence.removeprefix(_BOUND)}"
    elif opening[largest] > totals.wall_seconds / 2:
        evidence += f"; {largest} took most of this short run"
    return Cost(cause, 0.0, evidence, None)


def _on_gpu(totals: Totals) -> tuple[str, str]:
    idle, mfu = totals.gpu_idle, totals.pace.mfu
    mfu_text = "" if mfu is None else f", MFU {mfu:.0%}"
    if idle is None or idle.share is None:
        why = "it was not measured" if idle is None else idle.unknown
        checked = "no cost stands out, but the GPU's idle time is unknown"
        return "unknown", f"not enough evidence: {checked} ({why})"
    figures = f"GPU busy {1 - idle.share:.0%}{mfu_text}"
    if 1 - idle.share < _LEAST_BUSY_SHARE:
        return "unknown", f"not enough evidence: {figures}, but no single cause stands out"
    waits = "; waits for other ranks count as busy" * (idle.ranks > 1)
    return "compute", f"{_BOUND}{figures}{waits}"


def _on_host(usual: Times) -> str:
    """The evidence without a GPU. Timings show which part is slow, but not if it is efficient."""
    if not usual.backward:
        share = usual.data / (usual.step or 1)
        return f"waiting for data takes {share:.0%} of a step; the rest could not be timed by part"
    share = usual.compute / (usual.step or 1)
    evidence = f"forward, backward and optimizer take {share:.0%} of a step"
    if share < _LEAST_BUSY_SHARE:
        return f"{evidence}, and no other part stands out"
    return f"{_BOUND}{evidence}; what runs inside them was not examined"
