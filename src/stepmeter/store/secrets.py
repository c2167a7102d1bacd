"""Keeps tokens, passwords, keys, the environment and sample text out of the files."""

import argparse
import dataclasses
import enum
import functools
import numbers
import os
import re
import sys
import traceback
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any

from stepmeter.store.installed import is_installed

HIDDEN = "<hidden>"

_LONGEST_TEXT = 200
_MOST_ITEMS = 64
_MOST_OPTIONS = 500
_DEEPEST = 6
# A shorter value would also be found inside innocent text.
_SHORTEST_REMEMBERED = 8
# This is limited because every text is searched for each remembered secret.
_MOST_REMEMBERED = 500
_LONGEST_NAME = 1000
_VALUE_PREFIX_LENGTH = 64

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ALWAYS_SECRET = re.compile(
    r"pass(word|wd|phrase|code)|secret|credential|authorization|cookie|webhook"
    r"|(^|_)(auth|pwd|pw|creds|bearer|dsn|pat|sas|jwt)(_|$)"
    r"|(api|access|private|auth|hf|hub|wandb|github)_?(key|token)s?(?![a-z])"
    r"|(key|token)_(api|hf|hub|wandb|github)|connection_string"
)
_MAYBE_SECRET = re.compile(r"(^|_)(tokens?|keys?|pass|login)(_|$)|(token|key)$")
# Vocabulary entries, counts, dictionary keys and passes over a model.
_HARMLESS = re.compile(
    r"(?<![a-z])((bos|eos|eot|pad|unk|sep|cls|mask|start|end|stop|per|next|first|last|max|min|num"
    r"|special|image|video|audio|class|split)_tokens?|(new|added|suppress|input|total)_tokens"
    r"|tokens_(per|across|seen)|token_(ids|type|classification|dropout)"
    r"|(label|text|input|output|target|image|sort|metric|monitor|column|loss|query|mask|ignore)s?"
    r"_keys?|keys_to_ignore|key_(value_heads|padding|error)|monkey|turkey"
    r"|(first|second|single|multi|one|two|forward|backward|low|high|band)_pass)(?![a-z])"
)
# Under other names, such as `train_tokens` or `key_dim`, a number is a setting.
_SECRET_EVEN_AS_NUMBER = re.compile(rf"{_ALWAYS_SECRET.pattern}|(token|key)$|(^|_)pass(_|$)")
_PLAIN = re.compile(r"(-?\d[\d,_.]{0,16}(e[+-]?\d+)?[kmbgt%]?|true|false|none)[,;.)}\]]*", re.I)
_ENVIRONMENT = re.compile(r"(^|_)env(iron(ment)?)?(_var(iable)?s)?$", re.IGNORECASE)

_NON_FINITE = ("nan", "inf", "-inf")
_RANDOM = re.compile(r"(?=[^\W_]{0,15}\d)[^\W_]{16}")
_VALIDATION_PREFIX = re.compile(r"e?val[_/]")
_METRIC = re.compile(r"[a-z_/@]*\d{0,3}")
_PLACE_NAME = re.compile(r"(file|path|dir|sock|socket)$")
_FILE_ENDING = re.compile(r"\.[a-z][a-z\d]{1,5}$")
_OPTION = re.compile(r"(?:(?:[._-]++[a-z]*+\d{0,3}+[a-z]*+)++|-[A-Z])(?:=|$)")
_TAKES_A_VALUE = re.compile(
    r"(?!(use|no|with|ask|prompt|require|skip)_)(.*(pass(word|wd|phrase)|secret|key|token))"
)

# Every pattern below takes linear time: one that can scan far and then fail either stops where
# its next try would start, or has a last alternative that consumes what it scanned.
_NO_CUTOFF = r"(?!(?:\d++(?:\.\d++)?|[kK]|top\w{0,4})(?![\w.-]))"
"""Matches unless `@` is followed by a metric's cutoff, as in `ndcg@10`."""
_HOST = r"(?=[\w-]++(?:\.[A-Za-z]|(?:\.\d++){3}|:\d{2})|localhost)"
_LOGIN = r"""(?:[^\s'"]*(@){}|[^\s'"]*+)"""
_URL_LOGIN = re.compile(r"(?<=://)[^\s/:]*+:" + _LOGIN.format(_NO_CUTOFF))
_URL_USER = re.compile(r"(?<=://)[^\s/]*(@)")
_BARE_LOGIN, _BARE_LOGIN_AT_HOST = (
    re.compile(r"(?<![\w.%+-])[\w.%+-]++:(?!//|@)" + _LOGIN.format(after))
    for after in (_NO_CUTOFF, _HOST)
)
_URL_PARAMETER = re.compile(
    r"([?&;#](?:[\w-]*sig(?:nature)?|code|session\w*)=)[^&\s'\"]+", re.IGNORECASE
)
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?:(--[\w.-]++) ++(?![=:])|([\w.-]++)\\?["']? *+(?:=|:(?!//)) *+)"""
)
_ARGUMENT_NAME = re.compile(r"[\w.+~-]+(?<!\.py)")
_VALUE = re.compile(r"""(?:(?:Bearer|Basic|Token) +)?(?:\\?"[^"]*"|'[^']*'|[^\s&'"]+)""")
# After `password: `, as in YAML, a value needs no quotes to hold spaces.
_REST_OF_LINE = re.compile(r"""(?<=: )[^\s'"\\].*""")
_MEASUREMENT = re.compile(r"(token|pass) *[=:] *\d{1,4}(\.\d+)?(ms|s)?\b")
_KNOWN_SHAPES = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:hf|gh[pousr])_[A-Za-z0-9]{16,}|github_pat_\w{16,}|glpat-[\w-]{16,}"
    r"|sk-(?![a-z]{1,12}-[a-z]{1,12}[_-])[\w-]{16,}|sk-[\w-]{0,12}?[A-Za-z0-9]{16}[\w-]*"
    r"|xox[a-z]-[\w-]{10,}|A[KS]IA[A-Z0-9]{16}"
    r"|AIza[\w-]{30,}|wandb_v1_\w{16,}|eyJ(?:(?![_-]eyJ)[\w-]){8,}+\.[\w-]{8,}+\.[\w-]+)"
    r"|(?:hf|gh[pousr])_[A-Za-z0-9]{30,}|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|(?<=hooks\.slack\.com/)\S+|(?<=/api/webhooks/)\S+"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*",
    re.ASCII,
)

_run_redactors: "weakref.WeakSet[Redactor]" = weakref.WeakSet()
_renamed: dict[str, str] = {}
_replacement_names: set[str] = set()
_declared: set[str] = set()


def declare_secret(value: str) -> None:
    """Register a secret that neither its name nor its shape reveals. Later redactors hide it."""
    _declared.add(value)


def hide_secrets(text: str) -> str:
    """Hide what the process's environment and command line, and a live run's options, reveal."""
    for redactor in (*_run_redactors, Redactor()):
        text = redactor.text(text)
    return text


@functools.lru_cache(maxsize=2**16)
def safe_name(name: str) -> str:
    """Return a metric, key or unit name with its secrets hidden. Distinct names stay distinct."""
    if prefix := _VALIDATION_PREFIX.match(name):
        # `val_x` and `eval_x` must remain two spellings of one metric.
        return prefix[0] + _safe_stem(name[prefix.end() :])
    return _safe_stem(name)


def _safe_stem(name: str) -> str:
    if name in _renamed or name in _replacement_names:
        return _renamed.get(name, name)
    stem = name
    for redactor in [*_run_redactors] or [Redactor()]:
        stem = redactor.text(stem, is_name=True)
    safe = stem = stem[:_LONGEST_NAME]
    if safe != name:
        if safe in _replacement_names:
            safe = f"{stem} #{len(_replacement_names) + 1}"
        _renamed[name] = safe
        _replacement_names.add(safe)
    return safe


@functools.lru_cache(maxsize=1024)
def is_secret_name(name: str) -> bool:
    """True for `hub_token` or `apiKey`; false for `max_new_tokens`, `eos_token` or `sort_key`."""
    words = _words(name)
    return bool(_ALWAYS_SECRET.search(words) or _MAYBE_SECRET.search(_HARMLESS.sub("", words)))


def describe_error(error: BaseException) -> str:
    """Describe an error for a log file.

    Another library's message may quote a training sample, so the error's location is given instead.
    """
    kind = type(error)
    if kind.__module__.startswith("stepmeter."):
        return quote_error(error)
    text = kind.__name__
    if isinstance(error, OSError) and isinstance(error.errno, int):
        text += f" ({os.strerror(error.errno)})"
    stack = list(traceback.walk_tb(error.__traceback__))
    own = [entry for entry in stack if _is_users(entry[0])]
    # Most errors are raised inside torch, whose line says little without the user's.
    places = dict.fromkeys(
        f"{Path(frame.f_code.co_filename).name}:{line}" for frame, line in stack[-1:] + own[-1:]
    )
    return f"{text} at {', called from '.join(places)}" if places else text


def _is_users(frame: FrameType) -> bool:
    file, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0]
    return not (package == "stepmeter" or file.startswith("<") or is_installed(file))


def quote_error(error: BaseException) -> str:
    """Describe an error for the console, with the first line of its message."""
    first_line = str(error).partition("\n")[0][:300]
    # Our own exits are no errors, and say why they came.
    if isinstance(error, SystemExit) and type(error).__module__.startswith("stepmeter."):
        return str(getattr(error, "reason", first_line))
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")


class Redactor:
    """Hides secrets by their name or shape, and from then on wherever their value turns up.

    It starts out knowing those of the process's command line and environment.
    """

    def __init__(self) -> None:
        self._known: dict[str, bool] = {}
        """The known secrets, longest first, each with whether it is certainly a secret."""
        for value in tuple(_declared):
            self._hide("secret", value)
        for name, value in os.environ.items():
            if _is_secret(name, value) and not _is_path(name, value):
                self._hide(name, value)
        self.command(sys.argv)

    def share(self) -> None:
        """While this redactor lives, `hide_secrets` and `safe_name` know what it knows."""
        _run_redactors.add(self)

    def text(self, text: str, is_name: bool = False) -> str:
        """Hide the secrets in `text`.

        In a name, such as `acc:test@best` or `loss/key=noun`, only definite secrets are hidden.
        """
        for known, is_sure in self._known.items():
            if is_sure or not is_name:
                text = text.replace(known, HIDDEN)
        text = _KNOWN_SHAPES.sub(HIDDEN, text)
        if "@" in text:
            for login in (_URL_LOGIN, _URL_USER, _BARE_LOGIN_AT_HOST if is_name else _BARE_LOGIN):
                text = login.sub(lambda found: f"{HIDDEN}@" if found[1] else found[0], text)
        text = _URL_PARAMETER.sub(rf"\1{HIDDEN}", text)
        kept, done = [], 0
        for name in _ASSIGNMENT.finditer(text):
            is_secret = name.end() > done and _assigns_secret(name, is_name)
            if is_secret and (value := _VALUE.match(text, name.end())):
                kept += [text[done : name.end()], HIDDEN]
                rest = _REST_OF_LINE.match(text, name.end()) if "pass" in name[0].lower() else None
                done = (rest or value).end()
        return "".join([*kept, text[done:]])

    def texts(self, value: Any, name: str = "") -> Any:
        """A JSON value with the secrets in all its text and keys hidden."""
        if isinstance(value, str):
            is_secret = value not in _NON_FINITE and _is_secret(name, value)
            return self._hide(name, value) if is_secret else self.text(value)
        if isinstance(value, dict):
            return {safe_name(key): self.texts(item, key) for key, item in value.items()}
        return [self.texts(item, name) for item in value] if isinstance(value, list) else value

    def command(self, arguments: Sequence[str]) -> list[str]:
        safe, owner = [], ""
        for argument in map(str, arguments):
            name, equals, value = argument.partition("=")
            is_name = _ARGUMENT_NAME.fullmatch(name)
            is_dashed = argument.startswith("--")
            if _is_secret(owner, argument) and (not is_dashed or _is_value(owner, argument)):
                safe.append(self._hide(owner, argument))
                # A plural, as in `--keys A B`, owns every value up to the next option.
                if not owner.endswith("s") or owner.endswith("ss"):
                    owner = name if is_dashed and not equals else ""
                continue
            if equals and is_name and _is_secret(name, value):
                safe.append(f"{name}={self._hide(name, value)}")
            else:
                safe.append(self.text(argument))
            owner = name if is_name and not equals else ""
        return safe

    def options(self, value: Any, name: str = "", depth: int = 0) -> Any:
        """Return settings as JSON values.

        Any other object becomes short text, even if it raises.
        """
        try:
            return self._options(value, name, depth)
        except Exception:
            return _kind_of(value)

    def _options(self, value: Any, name: str, depth: int) -> Any:
        if value is None or isinstance(value, bool):
            return value
        if _is_secret(name, value):
            return self._hide(name, value)
        if isinstance(value, enum.Enum):
            return self.options(value.value, name, depth)
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        if (text := _as_text(value)) is not None:
            # Cut last: half a URL would no longer be recognised.
            return self.text(text)[:_LONGEST_TEXT]
        if getattr(value, "shape", None) == ():
            return self.options(value.item(), name, depth)
        if isinstance(value, argparse.Namespace | SimpleNamespace):
            value = vars(value)
        elif dataclasses.is_dataclass(value):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if depth < _DEEPEST and isinstance(value, Mapping) and len(value) <= _MOST_OPTIONS:
            if _ENVIRONMENT.search(name) or "PATH" in value:
                return HIDDEN
            return {
                self.text(str(key)): self.options(item, str(key), depth + 1)
                for key, item in value.items()
            }
        if depth < _DEEPEST and _lists_settings(value):
            if all(isinstance(item, str) for item in value):
                return [item[:_LONGEST_TEXT] for item in self.command(list(value))]
            if len(value) == 2 and isinstance(first := next(iter(value)), str):
                return [self.text(first), self.options(list(value)[1], first, depth + 1)]
            return [self.options(item, name, depth + 1) for item in value]
        return _kind_of(value)

    def _hide(self, name: str, value: object) -> str:
        is_long = isinstance(value, str) and len(value) >= _SHORTEST_REMEMBERED
        if is_long and not self._known.get(str(value)) and len(self._known) < _MOST_REMEMBERED:
            known = self._known | {str(value): _is_sure(name, str(value))}
            self._known = dict(sorted(known.items(), key=lambda pair: -len(pair[0])))
        return HIDDEN


def _words(name: str) -> str:
    return "_".join(_WORD.findall(name)).lower()


def _is_secret(name: str, value: object) -> bool:
    if not is_secret_name(name):
        return False
    is_plain = isinstance(value, numbers.Real) or (
        isinstance(value, str) and _PLAIN.fullmatch(value)
    )
    return not is_plain or bool(_SECRET_EVEN_AS_NUMBER.search(_words(name)))


def _is_sure(name: str, value: str) -> bool:
    """Whether `value` is certainly a secret.

    It is false for `score_key="val_loss"`, whose value must stay in the names of metrics.
    """
    words = _words(name)
    is_token = words.endswith("token") and len(value) >= _SHORTEST_REMEMBERED
    return bool(is_token or _ALWAYS_SECRET.search(words) or _RANDOM.search(value))


def _is_path(name: str, value: str) -> bool:
    """A path, as in PWD or SSH_AUTH_SOCK, only says where a secret might be."""
    if not value.startswith("/"):
        return False
    top = "/" + value.lstrip("/").partition("/")[0]
    is_named = _PLACE_NAME.search(_words(name)) or _FILE_ENDING.search(value)
    return bool(is_named) or os.path.lexists(top)


def _is_value(option: str, dashed: str) -> bool:
    """Whether what follows a secret's option is its value, and not the next option."""
    words = _words(option)
    needs_value = _TAKES_A_VALUE.fullmatch(words) and (
        words == "token" or _ALWAYS_SECRET.search(words)
    )
    return bool(needs_value) or not _OPTION.match(dashed)


def _assigns_secret(assignment: re.Match[str], is_name: bool) -> bool:
    """Whether an assignment's value is a secret.

    Only the start of the value is checked, since it may run on through many more assignments.
    """
    text, (start, end) = assignment.string, assignment.span()
    name = assignment[1] or assignment[2]
    if not is_secret_name(name) or _MEASUREMENT.match(text, start):
        return False
    prefix = found[0] if (found := _VALUE.match(text, end, end + _VALUE_PREFIX_LENGTH)) else ""
    if assignment[1] and prefix.startswith("-") and not _is_value(name, prefix):
        return False
    if is_name and text[start - 1 : start] not in ("?", "&"):
        is_label = assignment[0].endswith(":") and _METRIC.fullmatch(prefix)
        if is_label or not _is_sure(name, prefix):
            return False
    return _is_secret(name, prefix)


def _as_text(value: Any) -> str | None:
    """Return `value` as text if it cannot hold samples.

    Most objects' `repr` shows their content.
    """
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    kind = type(value)
    if kind.__name__ in ("dtype", "device") or kind.__module__ in ("datetime", "decimal", "uuid"):
        return str(value)
    return value.__qualname__ if callable(value) and hasattr(value, "__qualname__") else None


def _lists_settings(value: Any) -> bool:
    """Whether `value` is a list of settings. A long one, or one with prose, is probably data."""
    is_list = isinstance(value, list | tuple | set | frozenset)
    if not (is_list or type(value).__name__ == "ListConfig") or len(value) > _MOST_ITEMS:
        return False
    return not any(map(_holds_prose, value))


def _holds_prose(item: Any) -> bool:
    texts = item.values() if isinstance(item, Mapping) else [item]
    return any(isinstance(text, str) and len(text.split(maxsplit=1)) > 1 for text in texts)


def _kind_of(value: Any) -> str:
    name = type(value).__name__
    return f"<{name} of {len(value)}>" if type(value) in (list, tuple, set, dict) else f"<{name}>"
