"""The breakdown of a FLOP count that the summary and the `speed_of_light` event show."""

from typing import Literal

import msgspec

TOLERANCE = 0.02
"""The relative error allowed between a reported FLOP count and what ran."""


class FlopDescription(msgspec.Struct, frozen=True):
    """Training FLOPs by part, `per` token or sample, and the `method` that gave them."""

    method: Literal["formula", "operator count", "given"]
    per: Literal["token", "sample"]
    parts: dict[str, float]
