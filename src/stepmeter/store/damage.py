"""Tells whether a checkpoint is whole, without torch.

Only the files that a resume reads are judged. Users keep files of their own beside them.
"""

import json
import re
import zipfile
from pathlib import Path

from stepmeter.store import commit

_CHUNK_BYTES = 1 << 22
# A user's own writer may give a bare pickle or gzip, which have no index to check.
_OTHER_FORMATS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"\x1f\x8b")
_WEIGHTS = r"(adapter_|pytorch_)?model(_fsdp|-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
_READ_BY_A_RESUME = re.compile(
    rf"({_WEIGHTS}|[^/]+/adapter_model\.safetensors)|(adapter_)?config\.json|trainer_state\.json|meta\.pt|stepmeter_\w+\.pt"
    r"|(rank\d+-of-\d+-)?optimizer\.(pt|bin)|(scheduler|scaler)\.pt|rng_state(_\d+)?\.pth"
    r"|(global_step\d+|checkpoint)/.*_states\.pt|([^/]+/)?(\.metadata|.*\.distcp)"
)


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is a checkpoint, and not a script's own folder with a checkpoint's name."""
    return not path.is_dir() or (path / commit.MANIFEST).exists() or bool(_parts(path))


def find_damage(checkpoint: Path) -> str | None:
    """Return what is wrong with a checkpoint, or `None`.

    An `OSError` other than a missing file, such as a permission error, is raised.
    """
    part = checkpoint
    try:
        parts = _checked_listing(checkpoint) if checkpoint.is_dir() else [checkpoint]
        for part in parts:
            _check_file(part)
    except (OSError, EOFError, ValueError, LookupError, RuntimeError, zipfile.error) as error:
        if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
            raise
        return str(error) if part == checkpoint else f"{part.name}: {error}"
    return None


def _parts(folder: Path) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return list(filter(_READ_BY_A_RESUME.fullmatch, names))


def _checked_listing(folder: Path) -> list[Path]:
    if (manifest := folder / commit.MANIFEST).exists():
        sizes = json.loads(manifest.read_bytes())
        names = list(filter(_READ_BY_A_RESUME.fullmatch, sizes))
        for name in names:
            found = (folder / name).stat().st_size
            # The others are checked by their content, which a user or the trainer may rewrite.
            if found != sizes[name] and name.endswith((".distcp", ".metadata")):
                raise ValueError(f"{name} has {found:,} bytes of {sizes[name]:,}")
        return [folder / name for name in names]
    # Hugging Face wrote it: the weights, the optimizer, the RNG state and, last, this file.
    if "trainer_state.json" not in (names := _parts(folder)):
        raise ValueError("it has no trainer_state.json")
    has_optimizer = any("optimizer" in name or name.startswith("global_step") for name in names)
    if has_optimizer != any(name.startswith("rng_state") for name in names):
        raise ValueError(f"it has no {'rng_state.pth' if has_optimizer else 'optimizer.pt'}")
    if not has_optimizer and "scheduler.pt" in names:
        raise ValueError("it has no optimizer.pt")
    if not any(folder.rglob("*model*")):
        raise ValueError("it has no weights")
    return [folder / name for name in names]


def _check_file(path: Path) -> None:
    if path.suffix == ".json":
        json.loads(path.read_bytes())
    elif path.suffix == ".safetensors":
        _check_safetensors(path)
    elif path.suffix in (".ckpt", ".pt", ".pth", ".bin"):
        _check_archive(path)


def _check_archive(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(2) in _OTHER_FORMATS:
            return
        with zipfile.ZipFile(file) as archive:
            # Reading a member checks its checksum, which torch can be told not to write.
            for member in filter(lambda member: member.CRC, archive.infolist()):
                with archive.open(member) as content:
                    while content.read(_CHUNK_BYTES):
                        pass


def _check_safetensors(path: Path) -> None:
    size = path.stat().st_size
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(header_bytes, size, 100_000_000)))
    ends = (entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__")
    if size != (expected := 8 + header_bytes + max(ends, default=0)):
        raise ValueError(f"it has {size:,} bytes of {expected:,}")
