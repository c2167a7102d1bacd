"""What a FLOP count says about itself."""

from typing import Literal

import msgspec

TOLERANCE = 0.02
"""The share by which a figure may differ from what ran."""


class FlopDescription(msgspec.Struct, frozen=True):
    """Training FLOPs by part, `per` token or sample, and how they were got."""

    method: Literal["formula", "operator count", "given"]
    per: Literal["token", "sample"]
    parts: dict[str, float]
