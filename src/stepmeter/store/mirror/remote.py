"""A mirror's objects and manifests, through fsspec.

No object is ever changed. A manifest is written only if its number is free, so of two writers that
build on the same one, exactly one succeeds.
"""

import contextlib
import copy
import hashlib
import os
import re
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from stepmeter.store import commit, layout
from stepmeter.store.errors import MirrorError
from stepmeter.store.mirror.manifest import FORMAT_VERSION, OBJECT, Manifest, Part
from stepmeter.store.mirror.url import check_path, check_url, shown, without_credentials
from stepmeter.text import duration, printable

T = TypeVar("T")

ANSWER_SECONDS = 60.0
_MANIFESTS, _OBJECTS = "manifests", "objects"
_NUMBERED = re.compile(r"[0-9]{12}\.json")
_SET_ASIDE = re.compile(rf"(.*)/{layout.ABANDONED}/([0-9]{{1,12}})")
_READS = 5


class DamagedError(MirrorError):
    """An object is missing, or is not what its manifest says."""


class Remote:
    """Each method may wait for the network, and raises nothing but `MirrorError`."""

    def __init__(self, url: str) -> None:
        self._url = check_url(url)
        self.name = shown(url)
        self.before_request: Callable[[], None] = lambda: None
        """Also called between the parts of a large file. It may sleep to delay the next one."""
        with self._explained():
            import fsspec
            from fsspec.implementations.local import LocalFileSystem

            # A cached listing would hide what other processes write.
            options = {"use_listings_cache": False, "skip_instance_cache": True}
            self._fs, root = self._within(lambda: fsspec.core.url_to_fs(url, **options))
            check_path(root, url)
        self._is_mounted = isinstance(self._fs, LocalFileSystem)
        self._root: str = root.rstrip("/")
        self.set_aside_number = None
        """Of the manifest in `abandoned/`, if the URL names one."""
        if found := _SET_ASIDE.fullmatch(self._root):
            self._root, self.set_aside_number = found[1], int(found[2])

    def inside(self, folder: str) -> "Remote":
        """Another mirror, over the same connection."""
        other = copy.copy(self)
        other.name, other._root = f"{self.name}/{folder}".rstrip("/"), self._path(folder)
        return other

    def newest(self) -> Manifest:
        """Its number is 0 if there is none. It gives up on a server that does not answer."""
        with self._explained():
            return self._within(self._newest)

    def newest_or_empty(self) -> Manifest:
        """For a launch, which would take checkpoints without a manifest for remains to delete."""
        if (manifest := self.newest()).number:
            return manifest
        with self._explained():
            orphans = [top for top in self._within(self.objects) if "-checkpoint-" in top]
        # A first launch may have begun between the two listings.
        if orphans and not (manifest := self.newest()).number:
            last = max(orphans, key=lambda top: int(top.partition("-")[0]))
            raise DamagedError(
                f"The mirror {self.name} has checkpoints, but its {_MANIFESTS}/ is missing. To "
                f"resume, download {self.url_of(last)} into the run directory as "
                f"{last.split('-', 2)[2]}, and use another mirror. To start over, delete the rest."
            )
        return manifest

    def url_of(self, key: str) -> str:
        return printable(f"{self.name}/{_OBJECTS}/{key}")

    def probe(self) -> None:
        """Write and delete. An empty listing alone may also mean that there is no such bucket."""
        name = f"{_OBJECTS}/0-{os.urandom(4).hex()}-probe"

        def write_and_delete() -> None:
            self._write(name, b"\n")
            with contextlib.suppress(FileNotFoundError):
                self._fs.rm_file(self._path(name))

        with self._explained():
            self._within(write_and_delete)

    def commit(self, manifest: Manifest) -> None:
        """It fails unless `manifest` is now the newest. Then the older ones are deleted."""
        with self._explained():
            name = _numbered(_MANIFESTS, manifest.number)
            self._write(name, msgspec.json.encode(manifest), is_new=True)
            # The number may have been free only because a later writer has deleted its manifest.
            numbers = self._numbers(_MANIFESTS)
            if numbers[-1:] != [manifest.number]:
                raise FileExistsError("another process has written a newer manifest")
            for number in numbers[:-1]:
                with contextlib.suppress(FileNotFoundError):
                    self._fs.rm_file(self._path(_numbered(_MANIFESTS, number)))

    def set_aside(self, manifest: Manifest) -> str:
        """Keep a manifest and its objects permanently. Returns the URL that reads it."""
        with self._explained():
            self._write(_numbered(layout.ABANDONED, manifest.number), msgspec.json.encode(manifest))
        return f"{self.name}/{layout.ABANDONED}/{manifest.number}"

    def objects_set_aside(self) -> set[str]:
        with self._explained():
            numbers = self._numbers(layout.ABANDONED)
            return {top for each in numbers for top in self._read(layout.ABANDONED, each).objects}

    def folders(self) -> list[str]:
        with self._explained():
            entries = self._within(lambda: self._list(""))
        return sorted(name for name, is_folder in entries.items() if is_folder)

    def objects(self) -> dict[str, bool]:
        """Each with whether it is a folder. A file that stepmeter did not name is left out."""
        with self._explained():
            return {
                top: kind for top, kind in self._list(_OBJECTS).items() if OBJECT.fullmatch(top)
            }

    def delete(self, top: str, is_folder: bool) -> None:
        with self._explained(), contextlib.suppress(FileNotFoundError):
            path = self._path(f"{_OBJECTS}/{top}")
            # `rm` alone would take a URL such as `layers=[2,4]` for a pattern, and find nothing.
            for file in self._fs.find(path) if is_folder else [path]:
                self._fs.rm_file(file)
            if is_folder and not self._fs.async_impl:
                self._fs.rm(path, recursive=True)

    def put_bytes(self, key: str, content: bytes) -> Part:
        with self._explained():
            self._write(f"{_OBJECTS}/{key}", content)
        return Part(key, len(content), hashlib.sha256(content).hexdigest())

    def put_file(self, key: str, path: Path, on_bytes: Callable[[int], None]) -> Part:
        """`on_bytes` is called with how much has been sent so far, and may raise to cancel."""
        from fsspec import AbstractFileSystem

        # The driver for a mounted disk copies in one call, which reports no progress.
        in_pieces = partial(AbstractFileSystem.put_file, self._fs)
        put = in_pieces if self._is_mounted else self._fs.put_file
        with self._explained():
            part = Part(key, path.stat().st_size, _sha256(path))
            with self._placing(f"{_OBJECTS}/{key}") as target:
                put(os.fspath(path), target, callback=self._progress(on_bytes))
        return part

    def get_bytes(self, part: Part) -> bytes:
        with self._explained(), self._expecting(part):
            content: bytes = self._fs.cat_file(self._path(f"{_OBJECTS}/{part.key}"))
        self._verify(part, len(content), hashlib.sha256(content).hexdigest())
        return content

    def get_file(self, part: Part, path: Path, on_bytes: Callable[[int], None]) -> None:
        """`on_bytes` is called with how much has arrived so far, if the driver reports that."""
        with self._explained():
            path.parent.mkdir(parents=True, exist_ok=True)
            with self._expecting(part):
                source = self._path(f"{_OBJECTS}/{part.key}")
                self._fs.get_file(source, os.fspath(path), callback=self._progress(on_bytes))
            self._verify(part, path.stat().st_size, _sha256(path))

    def reading(self, manifest: Manifest, read: Callable[[Manifest], T]) -> T:
        """`read(manifest)`, or of a newer one if a live writer deletes its objects meanwhile."""
        for _ in range(_READS):
            try:
                return read(manifest)
            except DamagedError:
                if (newer := self.newest()) == manifest:
                    raise
                manifest = newer
        return read(manifest)

    def _progress(self, on_bytes: Callable[[int], None]) -> object:
        from fsspec import Callback

        def report(size: int, done: int, **_: object) -> None:
            self.before_request()
            on_bytes(done)

        return Callback(hooks={"report": report})

    def _newest(self) -> Manifest:
        if self.set_aside_number is not None:
            return self._read(layout.ABANDONED, self.set_aside_number)
        for _ in range(_READS):
            # A writer may replace the manifest between the listing and the read.
            with contextlib.suppress(FileNotFoundError):
                return self._newest_whole(self._numbers(_MANIFESTS))
        return self._newest_whole(self._numbers(_MANIFESTS))

    def _newest_whole(self, numbers: Collection[int]) -> Manifest:
        """On a plain file system, a kill can leave half a manifest. Then use the one before."""
        last, whole = max(numbers, default=0), Manifest()
        for number in sorted(numbers, reverse=True):
            with contextlib.suppress(DamagedError):
                whole = self._read(_MANIFESTS, number)
                break
        # The first manifest names no checkpoint.
        if last > 1 and not whole.number:
            raise DamagedError(f"The manifest of the mirror {self.name} is damaged.")
        return msgspec.structs.replace(whole, number=last)

    def _read(self, folder: str, number: int) -> Manifest:
        content = self._fs.cat_file(self._path(name := _numbered(folder, number)))
        try:
            fields = msgspec.json.decode(content, type=dict)
        except msgspec.DecodeError:
            raise DamagedError(f"{self.name}/{name} is damaged.") from None
        if fields.get("format_version") != FORMAT_VERSION:
            raise ValueError(f"{name} is not of format version {FORMAT_VERSION}. Upgrade stepmeter")
        return msgspec.convert(fields | {"number": number}, Manifest)

    def _numbers(self, folder: str) -> list[int]:
        return sorted(int(name[:12]) for name in self._list(folder) if _NUMBERED.fullmatch(name))

    def _list(self, folder: str) -> dict[str, bool]:
        try:
            entries = self._fs.ls(path := self._path(folder), detail=True)
        except FileNotFoundError:
            return {}
        kinds = {entry["name"].rstrip("/"): entry["type"] == "directory" for entry in entries}
        return {name.rpartition("/")[2]: kind for name, kind in kinds.items() if name != path}

    def _write(self, name: str, content: bytes, is_new: bool = False) -> None:
        with self._placing(name) as path:
            if is_new and self._is_mounted:
                # There `pipe_file` first looks and then writes, which two can do at once.
                with self._fs.open(path, "xb") as file:
                    file.write(content)
            else:
                self._fs.pipe_file(path, content, **({"mode": "create"} if is_new else {}))

    @contextlib.contextmanager
    def _placing(self, name: str) -> Iterator[str]:
        path = self._path(name)
        # Object stores, whose drivers are asynchronous, have no folders and would make a bucket.
        if not self._fs.async_impl:
            self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        yield path
        if self._is_mounted:
            # Or a machine that loses power could keep a deletion, and not what came before it.
            for each in (Path(name), *Path(name).parents):
                commit.sync(Path(self._root, each))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def _verify(self, part: Part, size: int, sha256: str) -> None:
        if (size, sha256) != (part.size, part.sha256):
            raise self._damaged(part, "does not match its checksum")

    def _damaged(self, part: Part, how: str) -> DamagedError:
        return DamagedError(f"{self.url_of(part.key)} {how}.")

    @contextlib.contextmanager
    def _expecting(self, part: Part) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise self._damaged(part, "is missing") from None

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Each driver has errors of its own, and their tracebacks may show a credential."""
        self.before_request()
        try:
            yield
        except MirrorError:
            raise
        except Exception as error:
            cause = without_credentials(f"{type(error).__name__}: {error}", self._url)
            cause = printable(" ".join(cause.split())[:300]).rstrip(".")
            fix = ""
            if isinstance(error, ImportError):
                fix = " For s3:// install 'stepmeter[s3]', and for others fsspec and its driver."
            raise MirrorError(f"Cannot use the mirror {self.name} ({cause}).{fix}") from None

    @staticmethod
    def _within(action: Callable[[], T]) -> T:
        result: Future[T] = Future()

        def call() -> None:
            try:
                result.set_result(action())
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=call, name="stepmeter-mirror-call", daemon=True).start()
        if not wait([result], ANSWER_SECONDS).done:
            raise TimeoutError(f"no answer within {duration(ANSWER_SECONDS)}")
        return result.result()


def new_key(manifest: Manifest, name: str) -> str:
    """For an object that a successor of `manifest` is to name."""
    return f"{manifest.number}-{os.urandom(4).hex()}-{name}"


def _numbered(folder: str, number: int) -> str:
    return f"{folder}/{number:012}.json"


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
