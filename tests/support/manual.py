"""The manual's code blocks, and a reader who types in those of a recipe."""

import atexit
import itertools
import os
import re
import runpy
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

from support.hangs import end_all
from support.processes import Child

ROOT = Path(__file__).parents[2]
RECIPES = ROOT / "docs/recipes"
_PROGRAMS = ("export", "pip", "python", "sbatch", "stepmeter", "torchrun")


def blocks(page, *languages):
    pattern = rf"(?ms)^```(?:{'|'.join(languages)})\n(.*?)^```"
    return re.findall(pattern, page.read_text("utf-8"))


class Recipe:
    """Saves each script of a page in the working directory, under the name in its first comment.

    `swaps` has every difference between the page's code and what runs. `commands` are those of its
    `sh` blocks that `run` has not reached. Python is forked, which saves the imports.
    """

    def __init__(self, name, swaps=()):
        self.page = RECIPES / f"{name}.md"
        self._swaps = dict(swaps)
        assert all(old in self.page.read_text("utf-8") for old in self._swaps)
        for script in blocks(self.page, "python", "bash"):
            Path(re.match(r"(?:#!.*\n)?# (\S+)\n", script)[1]).write_text(self._swap(script))
        self.commands = _commands(self._swap("".join(blocks(self.page, "sh"))))

    def run(self, **options):
        """Run the page up to its next command, and return that one's output."""
        while (words := self.commands.pop(0))[0] in ("export", "pip"):
            if words[0] == "export":
                os.environ.update(word.split("=", 1) for word in words[1:])
        self._last = words
        return self.again(**options)

    def again(self, status=0, prepare=lambda: None):
        """Run the last command again. Each of its processes calls `prepare` first."""
        program, *arguments = self._last
        with tempfile.TemporaryFile("a+") as log:
            if program == "sbatch":
                actual = subprocess.call(self._last, stdout=log, stderr=log)
            elif program == "torchrun":
                actual = _torchrun(arguments, log, prepare)
            else:
                argv = arguments if program == "python" else self._last
                actual = _wait([Child(_main, argv, log, prepare)])
            log.seek(0)
            output = log.read()
        print(f"$ {shlex.join(self._last)}\n{output}")
        assert actual == status
        return output

    def shows(self, output, *patterns):
        """Each pattern is both in the real output and in the output that the page prints."""
        for text in (output, "".join(blocks(self.page, "text"))):
            for pattern in patterns:
                assert re.search(pattern, " ".join(text.split())), f"no {pattern!r} in\n{text}"

    def _swap(self, code):
        for old, new in self._swaps.items():
            code = code.replace(old, str(new))
        return code


def in_step(step, action):
    """A `prepare` with which a process calls `action` during that step of its launch."""
    steps = itertools.count(1)
    return lambda: register_optimizer_step_post_hook(
        lambda *_: action() if next(steps) == step else None
    )


def signal_in_step(step, number):
    return in_step(step, lambda: os.kill(os.getpid(), number))


def _commands(script):
    """bash expands the loops and the variables, and each program only prints its arguments."""
    echoes = "".join(f'{name}() {{ printf "%q " {name} "$@"; echo; }}\n' for name in _PROGRAMS)
    lines = subprocess.check_output(["bash", "-ec", f"PATH=\n{echoes}{script}"], text=True)
    return [shlex.split(line) for line in lines.splitlines()]


def _main(argv, log, prepare, environment=()):
    os.environ.update(environment, COLUMNS="100")
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    sys.stdout = sys.stderr = os.fdopen(1, "w", buffering=1, encoding="utf-8")
    sys.argv = argv
    # A forked process runs no exit handlers by itself, and trackers write their files in them.
    atexit._clear()
    prepare()
    try:
        if argv[0] == "stepmeter":
            runpy.run_module("stepmeter", run_name="__main__")
        else:
            runpy.run_path(str(Path(argv[0]).absolute()), run_name="__main__")
    finally:
        atexit._run_exitfuncs()


def _torchrun(arguments, log, prepare):
    options = {"--max-restarts": "0"}
    while arguments[0].startswith("--"):
        options.update([arguments.pop(0).split("=")])
    count, restarts = options.pop("--nproc-per-node"), int(options.pop("--max-restarts"))
    assert not options, "only those two options are imitated"
    for _ in range(1 + restarts):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
        job |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        ranks = [job | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(int(count))]
        if not _wait([Child(_main, arguments, log, prepare, rank) for rank in ranks]):
            return 0
    return 1


def _wait(children):
    try:
        return next(filter(None, [child.wait(280) for child in children]), 0)
    finally:
        end_all(children)
