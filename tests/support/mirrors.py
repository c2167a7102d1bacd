"""A mirror in a local folder, behind a link that a test can slow down, cut or listen to."""

import json
import shutil
import threading

import fsspec
from fsspec.implementations.local import LocalFileSystem

import stepmeter as sm
from support.resuming import job


class Link(LocalFileSystem):
    """`Link.before(action, path)` is called ahead of each request."""

    protocol = "link"
    before = staticmethod(lambda action, path: None)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("link://"))


def _heard(action):
    def method(self, *args, **kwargs):
        is_upload = action == "open" and args[1] == "wb"
        Link.before("put_file" if is_upload else action, str(args[0]))
        return getattr(LocalFileSystem(), action)(*args, **kwargs)

    return method


for _action in ("ls", "open", "pipe_file", "cat_file", "get_file", "rm", "rm_file"):
    setattr(Link, _action, _heard(_action))
fsspec.register_implementation("link", Link, clobber=True)


class Bucket:
    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self.url = f"link://{folder}"
        self.requests = []
        self.is_down = False
        self.open = threading.Event()
        """Checkpoints are uploaded only while it is set."""
        self.open.set()
        self.is_held = threading.Event()
        monkeypatch.setattr(Link, "before", self._before)

    @property
    def manifest(self):
        while True:
            try:
                newest = max(self.folder.glob("manifests/*"), default=None)
                return json.loads(newest.read_bytes()) if newest else {"checkpoints": []}
            except (FileNotFoundError, ValueError):
                continue

    @property
    def steps(self):
        return [_step(each["name"]) for each in self.manifest["checkpoints"]]

    @property
    def stored_steps(self):
        """By the objects, whatever the manifest says."""
        return sorted(_step(path.name) for path in self.folder.glob("objects/*checkpoint-*"))

    def contents(self):
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}

    def _before(self, action, path):
        self.requests.append((action, path))
        if action == "put_file" and not self.open.is_set():
            self.is_held.set()
            assert self.open.wait(60)
        if self.is_down:
            raise ConnectionError("the link is down")


def mirrored(kind, directory, url, *callbacks, saving=None, **settings):
    """The command that a user runs first, and again on every new machine."""
    resume = sm.latest_checkpoint(directory / "run", mirror=url)
    saving = sm.Checkpoint(**{"every_steps": 2, "mirror": url, **(saving or {})})
    return job(kind, directory, saving, *callbacks, resume=resume, **settings).run()


def wipe(directory):
    shutil.rmtree(directory / "run")


def _step(name):
    return int(name.rpartition("checkpoint-")[2].split(".")[0].split("-")[0])
