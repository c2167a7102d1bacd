import ast
from pathlib import Path

import stepmeter

ROOT = Path(stepmeter.__file__).parent
LAYERS = [
    {"text", "checks", "improvement", "logging", "tensorlog"},
    {"store", "schedules"},
    {"core"},
    {"analysis", "config", "hardware", "probes"},
    {"saving"},
    {"callbacks", "export", "report", "watch"},
    {"monitor", "experiment"},
    {"opt_in", "launcher"},
    {"lightning", "transformers", "loop"},
    {"pytorch_lightning", "cli", "startup"},
    {"__init__", "__main__"},
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}
TRAINERS = {"lightning", "pytorch_lightning", "transformers", "accelerate"}


def imports():
    """Pairs of a part of the package and the dotted name of something that it imports."""
    for path in ROOT.rglob("*.py"):
        part = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((part, (prefix + alias.name).split(".")) for alias in node.names)


def test_each_part_imports_only_from_the_layers_below_it():
    ours = {(part, name[1]) for part, name in imports() if name[0] == "stepmeter" and name[1:]}
    # Lightning's entry points, which read the environment and only then load an adapter.
    pairs = {
        (part, used) for part, used in ours if part != used and "discovery" not in (part, used)
    }
    assert {(part, used) for part, used in pairs if LEVELS[used] >= LEVELS[part]} == set()


def test_only_adapters_import_a_trainer():
    importers = {part for part, name in imports() if name[0] in TRAINERS}
    assert importers == TRAINERS - {"accelerate"}
