"""Adds and removes checkpoints atomically, so that a kill never leaves half of one visible.

The order is: write in a hidden folder, fsync, rename, fsync the directory. Only then may an older
checkpoint be deleted.
"""

import contextlib
import errno
import json
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from stepmeter.store.files import replace_file

MANIFEST = "stepmeter_files.json"
"""In a checkpoint that is a folder: the size of each of its files."""
_UNSUPPORTED = (errno.EACCES, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


def staging_path(target: Path) -> Path:
    """Hidden, because Hugging Face takes anything named `checkpoint-*` for a checkpoint."""
    return target.with_name(f".{target.name}.tmp") / target.name


@contextlib.contextmanager
def staging(target: Path) -> Iterator[Path]:
    """The place to write `target`. Whatever is still there afterwards is removed."""
    path = staging_path(target)
    if path.parent.is_symlink():
        path.parent.unlink()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield path
    finally:
        shutil.rmtree(path.parent, ignore_errors=True)


def seal(staged: Path) -> int:
    """List a folder's files, and make all of `staged` durable. Returns its size in bytes."""
    size_bytes = list_files(staged)
    for entry in (*staged.rglob("*"), staged):
        sync(entry)
    return size_bytes


def list_files(checkpoint: Path) -> int:
    """Write a folder's manifest. Returns the checkpoint's size in bytes."""
    if not checkpoint.is_dir():
        return checkpoint.stat().st_size
    files = (path for path in checkpoint.rglob("*") if not path.is_dir() and path.name != MANIFEST)
    sizes = {path.relative_to(checkpoint).as_posix(): path.stat().st_size for path in files}
    with replace_file(checkpoint / MANIFEST) as file:
        file.write(f"{json.dumps(sizes, indent=2, sort_keys=True)}\n".encode())
    return sum(sizes.values())


def link_or_copy(source: str | Path, copy: str | Path) -> None:
    """A hard link where the disk allows, which takes no room."""
    try:
        os.link(source, copy)
    except OSError:
        shutil.copy2(source, copy)


def duplicate(folder: Path, target: Path) -> None:
    with staging(target) as staged:
        shutil.copytree(folder, staged, copy_function=link_or_copy)
        seal(staged)
        publish(staged, target)


def publish(staged: Path, target: Path) -> None:
    """Give `staged` the name `target`. A folder of that name keeps its other files."""
    if target.is_dir() and staged.is_dir():
        _add_missing(target, staged)
    replaced = target.with_name(f".{target.name}.old")
    try:
        if target.is_dir():
            # A rename cannot replace a folder. After a kill between the two renames, `recover` puts
            # the old one back.
            target.rename(replaced)
        staged.replace(target)
        sync(target.parent)
    finally:
        _resolve(replaced)


def move(path: Path, target: Path, own_files: Collection[str] | None = None) -> None:
    """In a folder, any file that is not among `own_files` stays behind."""
    entries = path.rglob("*") if own_files else ()
    names = [entry.relative_to(path) for entry in entries if not entry.is_dir()]
    if not own_files or all(name.as_posix() in own_files for name in names):
        path.rename(target)
        return
    # The manifest goes last, so that a kill part-way leaves a folder that is known to be damaged.
    for name in sorted(names, key=lambda name: name.name == MANIFEST):
        if name.as_posix() in own_files:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).rename(target / name)


def move_contents(source: Path, folder: Path) -> None:
    if any(source.iterdir()):
        shutil.copytree(source, folder, dirs_exist_ok=True, copy_function=shutil.move)


def discard(path: Path, own_files: Collection[str] | None = None) -> None:
    with staging(path) as hidden, contextlib.suppress(FileNotFoundError):
        move(path, hidden, own_files)


def probe(run_dir: Path, as_folder: bool) -> None:
    """Go through a commit with an empty checkpoint, under a name that no one looks for."""
    with staging(run_dir / "checkpoint-probe") as staged:
        (staged.mkdir if as_folder else staged.touch)()
        seal(staged)
        publish(staged, staged.with_name("published"))


def half_replaced(run_dir: Path) -> list[Path]:
    return list(run_dir.glob(".checkpoint-*.old"))


def recover(run_dir: Path) -> None:
    """Clear up after a killed write. Call it only while holding the directory's lock."""
    for replaced in half_replaced(run_dir):
        _resolve(replaced)
    for leftover in run_dir.glob(".checkpoint-*.tmp"):
        shutil.rmtree(leftover, ignore_errors=True)
    for leftover in run_dir.glob(".stepmeter-*.tmp"):
        leftover.unlink(missing_ok=True)


def _add_missing(source: Path, folder: Path) -> None:
    for entry in source.iterdir():
        copy = folder / entry.name
        if entry.is_dir() and not entry.is_symlink():
            copy.mkdir(exist_ok=True)
            _add_missing(entry, copy)
        elif not copy.exists():
            shutil.copy2(entry, copy, follow_symlinks=False)


def _resolve(replaced: Path) -> None:
    target = replaced.with_name(replaced.stem.removeprefix("."))
    if target.exists():
        shutil.rmtree(replaced, ignore_errors=True)
    elif replaced.exists():
        replaced.rename(target)


def sync(path: Path) -> None:
    is_folder = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDONLY if is_folder or os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows and many network mounts cannot sync a folder.
        if not is_folder or error.errno not in _UNSUPPORTED:
            raise
