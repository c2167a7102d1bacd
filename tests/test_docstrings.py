"""Every public class and function explains its arguments, and has an example that runs."""

import inspect
import re
import textwrap
from importlib import import_module

import msgspec
import pytest

import stepmeter as sm

EXPORTS = {
    "stepmeter": sm.__all__,
    "stepmeter.schedules": sm.schedules.__all__,
    "stepmeter.tensorlog": sm.tensorlog.__all__,
    "stepmeter.config": ["ConfigError"],
    "stepmeter.lightning": ["Monitor"],
    "stepmeter.pytorch_lightning": ["Monitor"],
    "stepmeter.transformers": ["Monitor"],
    "stepmeter.loop": ["Loop"],
}
PUBLIC = {
    f"{module}.{name}": value
    for module, names in EXPORTS.items()
    for name in names
    if callable(value := getattr(import_module(module), name))
}


def is_only_received(public):
    """stepmeter makes the records, the exceptions and the `Run`, so users pass them nothing."""
    return inspect.isclass(public) and issubclass(public, msgspec.Struct | Exception | sm.Run)


def section(public, title):
    # Not `inspect.getdoc`, which would accept a base class's docstring.
    docstring = inspect.cleandoc(public.__doc__ or "")
    found = re.search(rf"(?m)^{title}:\n((?: .*\n|\n)*)", docstring + "\n")
    return textwrap.dedent(found[1]) if found else ""


def examples(public):
    return re.findall(r"(?ms)^```python\n(.*?)^```", section(public, "Example"))


CALLED = [name for name, public in PUBLIC.items() if not is_only_received(public)]


@pytest.mark.parametrize("name", PUBLIC)
def test_it_has_a_docstring_of_its_own(name):
    public = PUBLIC[name]
    assert public.__doc__
    # A dataclass or a named tuple without one is given its signature.
    assert not public.__doc__.startswith(f"{public.__name__}(")


@pytest.mark.parametrize("name", CALLED)
def test_args_lists_exactly_the_arguments(name):
    explained = re.findall(r"(?m)^\**(\w+): \S", section(PUBLIC[name], "Args"))
    assert sorted(explained) == sorted(inspect.signature(PUBLIC[name]).parameters)


@pytest.mark.usefixtures("pristine_logging")
@pytest.mark.parametrize(
    "name", [name for name in PUBLIC if name in CALLED or examples(PUBLIC[name])]
)
def test_it_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = examples(PUBLIC[name])
    assert found
    for code in found:
        exec(code, {"__name__": "example", "sm": sm})
