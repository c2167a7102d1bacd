"""A log in a mirror is a sequence of parts, so that only new data is uploaded or downloaded."""

import hashlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import BinaryIO

from stepmeter.store import layout
from stepmeter.store.files import replace_file
from stepmeter.store.mirror.manifest import Manifest, Part, is_mirrored
from stepmeter.store.mirror.remote import Remote, new_key

PART_BYTES = 16 * 1024 * 1024
MOST_SMALL_PARTS = 16


def upload_logs(
    remote: Remote, manifest: Manifest, run_dir: Path, present: Collection[str], check_all: bool
) -> dict[str, list[Part]]:
    """The parts of each log as it is now. `present` are the objects that the mirror has.

    A log only grows while a launch lasts, so after a first `check_all` its last part is proof.
    """
    names = filter(is_mirrored, {layout.usual(path.name) for path in run_dir.iterdir()})
    logs = {}
    # The summary goes first, since it points into the rows.
    for name in sorted(names, key=lambda name: (name != layout.SUMMARY, name)):
        path = layout.locate(run_dir, name)
        is_weights = layout.FINAL_WEIGHTS.fullmatch(name)
        if path.is_symlink() or not path.is_file() or (layout.is_foreign(path) and not is_weights):
            continue
        with path.open("rb") as file:
            parts = manifest.logs.get(name, [])
            parts = parts[: next((i for i, p in enumerate(parts) if p.top not in present), None)]
            parts = _matching(file, parts, check_all or bool(is_weights))
            end = file.seek(0, 2)
            if end > _size(parts):
                parts = [] if name == layout.SUMMARY else _without_small_parts(parts, end)
            file.seek(_size(parts))
            while content := file.read(min(PART_BYTES, end - file.tell())):
                parts.append(remote.put_bytes(new_key(manifest, name), content))
        logs[name] = parts
    return logs


def download_log(remote: Remote, parts: Sequence[Part], path: Path, has: Sequence[Part]) -> None:
    """Make `path`, which holds the parts `has`, hold `parts`. After an error it is as it was."""
    if has and parts[: len(has)] == has:
        with path.open("ab") as file:
            try:
                file.writelines(map(remote.get_bytes, parts[len(has) :]))
            except BaseException:
                file.truncate(_size(has))
                raise
    else:
        with replace_file(path) as file:
            file.writelines(map(remote.get_bytes, parts))


def starts_with(path: Path, parts: Sequence[Part]) -> bool:
    with path.open("rb") as file:
        return len(_matching(file, parts, check_all=True)) == len(parts)


def _matching(file: BinaryIO, parts: Sequence[Part], check_all: bool) -> list[Part]:
    """The first of `parts`, for as long as they are what the file holds."""

    def is_next(part: Part) -> bool:
        return hashlib.sha256(file.read(min(part.size, PART_BYTES))).hexdigest() == part.sha256

    if parts and not check_all:
        file.seek(_size(parts[:-1]))
        if is_next(parts[-1]):
            return list(parts)
    file.seek(0)
    return list(parts[: next((i for i, part in enumerate(parts) if not is_next(part)), None)])


def _without_small_parts(parts: list[Part], end: int) -> list[Part]:
    """Now and then the last parts are sent again as one, or the manifest would grow with time."""
    if sum(part.size < PART_BYTES for part in parts) >= MOST_SMALL_PARTS:
        while parts and parts[-1].size < min(PART_BYTES, 2 * (end - _size(parts))):
            parts = parts[:-1]
    return parts


def _size(parts: Sequence[Part]) -> int:
    return sum(part.size for part in parts)
