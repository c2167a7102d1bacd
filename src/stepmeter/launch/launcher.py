"""`stepmeter run`: opts in through the environment, then becomes the script's interpreter.

The process is replaced, so the script has its own arguments, `__main__`, signals and exit status,
and the processes that it starts are opted in too. On Windows the script runs as a child.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from stepmeter.launch import environment

_STARTUP = Path(__file__).with_name("startup")


def launch(
    command: Sequence[str],
    *,
    config: Path | None,
    run_dir: str | None,
    resume: bool | None,
    module: bool,
) -> NoReturn:
    """Run the script, or raise `ValueError` for a mistake that can be seen before it starts."""
    if not module and not Path(command[0]).exists():
        raise ValueError(f"There is no script {command[0]!r}. For a module, pass -m before it.")
    flags = _interpreter_flags()
    if flags and sys.flags.ignore_environment:
        raise ValueError("Python's -E and -I hide the Monitor from the script. Leave them out.")

    # Absolute paths, because the script may change its directory.
    variables = dict(os.environ)
    named = config or environment.chosen_config()
    with _imports_of_script(command, module):
        variables[environment.SWITCH] = _checked_config(Path(named)) if named else "1"
    if run_dir := run_dir or os.environ.get(environment.RUN_DIR):
        from stepmeter.store.directory import local_path

        variables[environment.RUN_DIR] = str(local_path(run_dir).absolute())
    if (resume := environment.resume_choice() if resume is None else resume) is not None:
        variables[environment.RESUME] = str(int(resume))
    search_path = (str(_STARTUP), os.environ.get("PYTHONPATH"))
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    arguments = [sys.executable, *flags, "-m" if module else "--", *command]
    if not hasattr(os, "fork"):
        sys.exit(_run_as_child(arguments, variables))
    os.execve(sys.executable, arguments, variables)


def _run_as_child(arguments: list[str], variables: dict[str, str]) -> int:
    """Windows cannot replace a process: its `execve` exits at once, with status 0."""
    with subprocess.Popen(arguments, env=variables) as script:
        # The console sends Ctrl-C to the script too, which decides what it means.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return script.wait()


@contextlib.contextmanager
def _imports_of_script(command: Sequence[str], is_module: bool) -> Iterator[None]:
    """Use the script's `sys.path` and `sys.argv`, since a config may name a module beside it."""
    argv, path = sys.argv, sys.path
    script = Path(command[0]).resolve()
    home = Path.cwd() if is_module else script if script.is_dir() else script.parent
    sys.argv = list(command)
    sys.path = path if sys.flags.safe_path else [str(home), *path[1:]]
    try:
        yield
    finally:
        sys.argv, sys.path = argv, path


def _checked_config(path: Path) -> str:
    """Check a config now, since the script may load data for minutes before it reads it."""
    from stepmeter.monitor import BaseMonitor

    BaseMonitor(config=path)
    return str(path.expanduser().absolute())


def _interpreter_flags() -> list[str]:
    """Return the flags in `python FLAGS -m stepmeter`, such as the `-u` that torchrun passes."""
    flags = sys.orig_argv[1 : -len(sys.argv)]
    if not flags or not flags[-1].endswith("m"):
        return []
    return [flag for flag in (*flags[:-1], flags[-1].removesuffix("m")) if flag != "-"]
