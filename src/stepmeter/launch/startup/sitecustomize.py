"""Loads the Hugging Face adapter as soon as a script has loaded the Trainer.

`stepmeter run` puts this folder on `PYTHONPATH`. Nothing heavy is imported here, because a script
may set variables that torch reads only once.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any


class _TrainerFinder:
    """An import hook that loads the adapter right after `transformers.trainer`."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        # The script's children inherit this folder, and may run in another environment.
        if name != "transformers.trainer" or find_spec("stepmeter") is None:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_opt_in(module: ModuleType) -> None:
                execute(module)
                import_module("stepmeter.transformers")

            vars(spec.loader)["exec_module"] = execute_and_opt_in
        return spec


def _run_shadowed_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    if PathFinder.find_spec("sitecustomize") is not None:
        del sys.modules["sitecustomize"]
        import_module("sitecustomize")


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _TrainerFinder())
    _run_shadowed_sitecustomize()
