"""The shape of the source, as docs/architecture.md describes it."""

import ast
import graphlib
import re
from functools import cache
from pathlib import Path

import pytest

import stepmeter
from stepmeter.engine.patches import Patch, names_in
from stepmeter.lightning import _internals as lightning_internals
from stepmeter.transformers import _internals as transformers_internals

ROOT = Path(stepmeter.__file__).parent
LAYERS = [
    {"text", "checks"},
    {"logging", "records", "tensorlog"},
    {"store", "schedules"},
    {"engine"},
    {"analysis", "config", "hardware"},
    {"callbacks", "checkpoint", "mfu", "tensors"},
    {"control"},
    {"monitor"},
    {"launch"},
    {"lightning", "transformers", "loop"},
    {"pytorch_lightning", "cli"},
    {"discovery", "__init__", "__main__"},
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}
TRAINERS = {"lightning", "pytorch_lightning", "transformers", "accelerate"}
CALLBACK_PARTS = ("callbacks", "checkpoint", "control", "mfu", "tensors")
ENGINE_ONLY = {"engine", "recorder", "hooks", "requests", "status", "delivery", "read_back"}


@cache
def trees(root=ROOT):
    """Each file's syntax tree, by its dotted name."""
    found = {}
    for path in root.rglob("*.py"):
        name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        found[name.removesuffix(".__init__")] = ast.parse(path.read_bytes())
    return found


def imported_names(tree):
    """Those in functions and under `TYPE_CHECKING` too. Ruff refuses relative imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def import_graph(root=ROOT):
    files = trees(root)
    return {
        file: {
            name if name in files else name.rpartition(".")[0] for name in imported_names(tree)
        }.intersection(files)
        for file, tree in files.items()
    }


def part_of(file):
    return [*file.split("."), "__init__"][1]


def attributes_in(tree):
    """The text of the owner, and the name, for each `owner.name` and `getattr(owner, "name")`."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr" | "require"),
                [owner, ast.Constant(str(name)), *_],
            ):
                yield ast.unparse(owner), name


def foreign_private_names(tree):
    """Private names of another object, unless the file defines them too."""
    found = {(owner, name) for owner, name in attributes_in(tree) if re.match("_[a-z]", name)}
    own = {name for owner, name in found if owner in ("self", "cls")}
    return {name for _, name in found} - own - {"_replace", "_asdict", "_fields", "_getframe"}


def test_no_files_import_each_other_in_a_circle():
    graph = import_graph()
    assert "stepmeter.engine.recorder" in graph["stepmeter.engine.engine"]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(trees())


@pytest.mark.parametrize("place", ["if TYPE_CHECKING:", "def later():"])
def test_a_circle_that_never_runs_at_import_is_refused_too(place, tmp_path):
    (root := tmp_path / "package").mkdir()
    (root / "a.py").write_text("from package import b")
    (root / "b.py").write_text(f"{place}\n    from package.a import A")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(root)).prepare()


def test_each_part_imports_only_from_the_layers_below_it():
    upward = {
        (file, used)
        for file, imports in import_graph().items()
        for used in imports
        if part_of(used) != part_of(file) and LEVELS[part_of(used)] >= LEVELS[part_of(file)]
    }
    # A config names the public classes, which the package loads only on demand.
    assert upward == {("stepmeter.config.names", "stepmeter")}


def test_only_adapters_import_a_trainer():
    importers = {
        part_of(file)
        for file, tree in trees().items()
        if TRAINERS & {name.partition(".")[0] for name in imported_names(tree)}
    }
    assert importers == TRAINERS - {"accelerate"}


def test_built_in_callbacks_use_only_what_a_users_could():
    documented = set(
        re.findall(r"\w+", " ".join(re.findall("`(.*?)`", page("reference/callbacks"))))
    )
    graph, faults = import_graph(), set()
    for file, tree in trees().items():
        # A resume is the Monitor's work, and no callback's.
        if part_of(file) in CALLBACK_PARTS and file != "stepmeter.checkpoint.resume":
            inner = graph[file] & {f"stepmeter.engine.{name}" for name in ENGINE_ONLY}
            of_run = {name for owner, name in attributes_in(tree) if re.search(r"\b_?run$", owner)}
            faults |= {(file, name) for name in inner | (of_run - documented)}
    assert faults == set()


def test_a_trainers_private_names_and_patches_are_all_in_one_file():
    faults = set()
    for file, tree in trees().items():
        if part_of(file) in TRAINERS and not file.endswith("._internals"):
            faults |= {(file, name) for name in foreign_private_names(tree)}
            faults |= {
                (file, name)
                for owner, name in attributes_in(tree)
                if name in ("wrap", "set") and re.search(r"[pP]atches(\(\))?$", owner)
            }
    assert faults == set()


@pytest.mark.parametrize("internals", [lightning_internals, transformers_internals])
def test_the_architecture_page_lists_every_patch(internals):
    groups = [value for value in vars(internals).values() if isinstance(value, type)]
    patches = {name.path for g in groups for name in names_in(g) if isinstance(name, Patch)}
    assert len(patches) > 20
    assert {path for path in patches if f"`{path}`" not in page("architecture")} == set()


def page(name):
    return (Path(__file__).parents[1] / "docs" / f"{name}.md").read_text()
