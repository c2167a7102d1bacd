"""A profile as it is printed."""

from collections.abc import Mapping
from typing import Any

from stepmeter.analysis.summary_text import row
from stepmeter.text import join, milliseconds, printable, step_range

_PRINTED_KERNELS = 3
_MOST_NAME_CHARACTERS = 60


def render_profile(profile: Mapping[str, Any]) -> str:
    if profile["error"]:
        return row("profile", f"cannot be read: {printable(profile['error'])}")
    rows = [("profile", headline(profile))]
    if kernels := profile["kernels"][:_PRINTED_KERNELS]:
        shares = (f"{_short(each['name'])} {each['share']:.0%}" for each in kernels)
        rows.append(("kernels" if profile["on_gpu"] else "operators", join(shares)))
    for gap in profile["gaps"][:1]:
        place = f"{milliseconds(gap['ms'])} ms in {gap['part']} at step {gap['step']}"
        rows.append(("longest gap", f"{place}: {printable(gap['host'])}"))
    return "\n".join(row(label, text) for label, text in rows)


def headline(profile: Mapping[str, Any]) -> str:
    step_ms = profile["busy_ms"] + profile["idle_ms"]
    share = f"{profile['idle_ms'] / step_ms:.0%}"
    return join(
        [
            step_range(profile["first_step"], profile["last_step"]),
            f"{milliseconds(step_ms)} ms/step under the profiler",
            f"GPU idle {share}" if profile["on_gpu"] else f"CPU only, {share} outside operators",
            f"{profile['calls']:,.0f} kernels/step" if profile["on_gpu"] else None,
        ]
    )


def kernel_name(name: str) -> str:
    return printable(name.removeprefix("void ").replace("at::native::", ""))


def _short(name: str) -> str:
    """A kernel's C++ signature can fill a screen."""
    name = kernel_name(name)
    return name if len(name) <= _MOST_NAME_CHARACTERS else f"{name[:_MOST_NAME_CHARACTERS]}..."
