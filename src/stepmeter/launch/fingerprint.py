"""Tells whether two launches are of the same command, and of the same experiment.

A command is a script's path and arguments. An experiment adds the content of its files.
"""

import functools
import glob
import hashlib
import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from stepmeter.launch import environment

_SALT_BYTES = 16
_HASH_LENGTH = 8
_SETTINGS_SUFFIXES = (".yaml", ".yml", ".toml", ".gin", ".py")


def command_name() -> str:
    """Return a name that is the same at each launch of a command, and depends on its arguments."""
    script = Path(sys.argv[0])
    words = [os.path.relpath(script.absolute()), *sys.argv[1:]]
    return f"{script.stem}-{hashlib.sha256(ascii(words).encode()).hexdigest()[:_HASH_LENGTH]}"


def same_script_pattern(command_name: str) -> str:
    """A glob for the names of that script's commands."""
    return glob.escape(command_name[:-_HASH_LENGTH]) + "[0-9a-f]" * _HASH_LENGTH


def portable(command: Sequence[str]) -> list[str]:
    """Drop the script's directory, since a requeued job may find it under another path."""
    return [Path(command[0]).name, *command[1:]]


def experiment() -> bytes:
    """This process's raw arguments, with the content of its script and configs."""
    script, *arguments = sys.argv
    if not Path(script).is_file():
        # The script has changed its directory.
        script = getattr(sys.modules["__main__"], "__file__", "")
    configs = [
        argument.rpartition("=")[2]
        for before, argument in itertools.pairwise(sys.argv)
        if argument.endswith(_SETTINGS_SUFFIXES)
        # Other JSON files are likelier to be data or results.
        or (argument.endswith(".json") and (len(arguments) == 1 or "config" in before + argument))
    ]
    chosen = Path(environment.chosen_config() or "").expanduser()
    paths: list[str | Path] = [script, chosen, *configs]
    contents = [_first_seen(Path(path).absolute()) for path in paths]
    return ascii([portable(sys.argv), contents]).encode()


def fingerprint(experiment: bytes, like: str = "") -> str:
    """Hash `experiment` with a new salt, or with the salt of the fingerprint `like`.

    The hash is salted and slow because an argument may be a password.
    """
    salt = bytes.fromhex(like)[:_SALT_BYTES] or os.urandom(_SALT_BYTES)
    return (salt + hashlib.scrypt(experiment, salt=salt, n=2**14, r=8, p=1, dklen=16)).hex()


@functools.cache
def _first_seen(path: Path) -> bytes | None:
    """Hash a file once, so that editing it while the script runs does not affect later folds."""
    try:
        return hashlib.sha256(path.read_bytes()).digest()
    except OSError:
        return None
