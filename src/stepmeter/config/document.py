"""Reads a config into YAML nodes, which know their place in the file and construct nothing."""

import io
import os
import re
from pathlib import Path
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from stepmeter.store.limits import MOST_CONFIG_BYTES, MOST_CONFIG_VALUES, MOST_DEPTH

_PLAIN_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "seq", "map")}
_WHOLE = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")
_NUMBER = re.compile(r"[-+]?([0-9]+(_[0-9]+)*(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()
_MOST_DIGITS = 100
_MOST_SHOWN = 60
_TOO_DEEP = f"this is nested too deeply. A config may have {MOST_DEPTH} levels, with its aliases."

Scalar = str | float | bool | None


class ConfigError(ValueError):
    """A YAML config is not valid. The message starts with the file, line and column.

    Example:
        ```python
        from pathlib import Path

        from stepmeter.config import ConfigError
        from stepmeter.lightning import Monitor

        Path("monitor.yaml").write_text("verbosty: silent")
        try:
            Monitor(config="monitor.yaml")
        except ConfigError as error:
            print(error)
        ```
    """


class _Loader(yaml.BaseLoader):
    """A YAML loader that stops at the depth or size limit, without parsing the rest."""

    _depth = _values = 0

    def compose_node(self, parent: Node | None, index: Any) -> Any:
        self._values += 1
        if parent is not None and self._depth > MOST_DEPTH:
            raise error_at(parent, _TOO_DEEP)
        if parent is not None and self._values > MOST_CONFIG_VALUES:
            raise error_at(parent, f"a config may hold {MOST_CONFIG_VALUES:,} values at most")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


def error_at(node: Node, problem: str) -> ConfigError:
    return ConfigError(f"{_place(node.start_mark)}: {problem}")


def read_document(path: str | os.PathLike[str]) -> Node | None:
    """Return the file's root node, or `None` if it holds nothing but comments."""
    name = os.fspath(path)
    try:
        with Path(name).expanduser().open("rb") as file:
            content = io.BytesIO(file.read(MOST_CONFIG_BYTES + 1))
    except OSError as error:
        raise ConfigError(f"Cannot read the config {name!r}: {error.strerror}") from None
    if len(content.getbuffer()) > MOST_CONFIG_BYTES:
        raise ConfigError(f"{name}: a config may take 1 MB at most. Is this the right file?")
    content.name = name
    try:
        root: Node | None = yaml.compose(content, _Loader)
        if root is not None:
            _expanded(root, {})
    except yaml.MarkedYAMLError as error:
        problem = ", ".join(filter(None, (error.context, error.problem)))
        if "'\\t'" in problem:
            problem += ". Use spaces, not tabs."
        elif _NO_BREAK_SPACE in content.getvalue():
            problem += ". The file has no-break spaces, as pasted text often does. Retype them."
        raise ConfigError(f"{_place(error.problem_mark)}: not valid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"{name}: {error.reason} at position {error.position}. Save the config as UTF-8 text."
        ) from None
    return root


def scalar(node: ScalarNode) -> Scalar:
    """As in YAML 1.2: `1e-3` is a number, `010` is ten, and `no` and `1:30` are text."""
    text: str = node.value
    if node.style or len(text) > _MOST_DIGITS:
        return text
    if _WHOLE.fullmatch(text):
        return int(text)
    return float(text) if _NUMBER.fullmatch(text) else _WORDS.get(text.lower(), text)


def is_null(node: Node) -> bool:
    return isinstance(node, ScalarNode) and scalar(node) is None


def entries(node: MappingNode) -> dict[str, tuple[Node, Node]]:
    """The nodes of each key and its value. A mapping's own keys win over those that `<<` merges."""
    own: dict[str, tuple[Node, Node]] = {}
    for key, value in node.value:
        if not isinstance(key, ScalarNode):
            raise error_at(key, f"a key must be a name; got {shown(key)}")
        if key.value in own:
            first = own[key.value][0].start_mark.line + 1
            raise error_at(key, f"{shown(key)} is repeated from line {first}. Keep one of them.")
        own[key.value] = key, value
    if "<<" not in own:
        return own
    _, merged = own.pop("<<")
    inherited: dict[str, tuple[Node, Node]] = {}
    for source in reversed(merged.value) if isinstance(merged, SequenceNode) else [merged]:
        if not isinstance(source, MappingNode):
            raise error_at(source, f"<< merges mappings; got {shown(source)}")
        inherited |= entries(source)
    return inherited | own


def shown(node: Node) -> str:
    """Describe a node for an error message."""
    if not isinstance(node, ScalarNode):
        return "a list" if isinstance(node, SequenceNode) else "a mapping"
    if not isinstance(value := scalar(node), str):
        return node.value or "nothing"
    text = repr(value if len(value) <= _MOST_SHOWN else f"{value[:_MOST_SHOWN]}...")
    return f"the text {text}" if node.style else text


def _expanded(node: Node, sizes: dict[Node, tuple[int, int] | None]) -> tuple[int, int]:
    """Check a node, and return its size in bytes and its depth with aliases expanded.

    Each node is checked once, however many aliases lead to it.
    """
    if node in sizes:
        if (known := sizes[node]) is None:
            raise error_at(node, "this contains an alias of itself, so it expands without end")
        return known
    if node.tag not in _PLAIN_TAGS:
        raise error_at(node, f"a config holds plain values only. Remove the tag {node.tag!r}.")
    sizes[node] = None
    if isinstance(node, ScalarNode):
        size, depth = 1 + len(node.value.encode(errors="replace")), 0
    else:
        pairs = node.value if isinstance(node, MappingNode) else [node.value]
        children = [_expanded(child, sizes) for pair in pairs for child in pair]
        size = 1 + sum(size for size, _ in children)
        depth = 1 + max((depth for _, depth in children), default=0)
    if depth > MOST_DEPTH:
        raise error_at(node, _TOO_DEEP)
    if size > MOST_CONFIG_BYTES:
        raise error_at(node, "the aliases here expand past 1 MB, the most that a config may take")
    sizes[node] = size, depth
    return size, depth


def _place(mark: yaml.Mark | None) -> str:
    assert mark is not None
    return f"{mark.name}:{mark.line + 1}:{mark.column + 1}"
