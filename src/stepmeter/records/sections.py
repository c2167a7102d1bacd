"""The time of the blocks that the user has named, in memory that does not grow with the names."""

from msgspec import Struct

MOST_SECTIONS = 100
OTHER_SECTIONS = "(other sections)"


class Section(Struct):
    """All calls of one section, on the host's clock."""

    calls: int = 0
    seconds: float = 0.0
    parts: dict[str, float] = {}
    """The seconds of calls that lay within one part of the time breakdown, after the first step."""


def section_named(sections: dict[str, Section], name: str) -> Section:
    """Get or add a section. A full table first merges its shorter half into one entry."""
    if name not in sections and len(sections) >= MOST_SECTIONS:
        others = sections.pop(OTHER_SECTIONS, Section())
        for short in by_time(sections)[MOST_SECTIONS // 2 :]:
            merged = sections.pop(short, Section())
            others.calls += merged.calls
            others.seconds += merged.seconds
        sections[OTHER_SECTIONS] = others
    return sections.setdefault(name, Section())


def by_time(sections: dict[str, Section]) -> list[str]:
    """The names, the longest section first."""
    return [name for name, _ in sorted(sections.items(), key=lambda item: -item[1].seconds)]
