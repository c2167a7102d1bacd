"""The `stepmeter` command. Each command imports what it needs, so that `--help` stays quick."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_RunDir = Annotated[str, typer.Argument(metavar="RUN", help="A run directory, or a mirror's URL.")]
_Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
_EXTRAS = {
    **dict.fromkeys(("jinja2", "plotly"), "report"),
    **dict.fromkeys(("google_crc32c", "pyarrow", "tensorboard"), "export"),
}


class Format(StrEnum):
    """What `stepmeter export --to` can write."""

    TENSORBOARD = "tensorboard"
    PARQUET = "parquet"
    TRACE = "trace"


class Command(StrEnum):
    """What `stepmeter control` can ask for."""

    SAVE = "save"
    PAUSE = "pause"
    STOP = "stop"
    VALIDATE = "validate"
    STACKS = "stacks"
    PROFILE = "profile"
    SCALE_LR = "scale-lr"


class Direction(StrEnum):
    """Whether `stepmeter list` puts the lowest or the highest value first."""

    MIN = "min"
    MAX = "max"


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        typer.echo(f"stepmeter {version('stepmeter')}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    """A true record of every training step."""


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[
        list[str], typer.Argument(help="The training script, followed by its arguments.")
    ],
    config: Annotated[
        Path | None, typer.Option("--config", "-c", help="A YAML file that sets up the Monitor.")
    ] = None,
    run_dir: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="The directory for the run's logs and checkpoints."),
    ] = None,
    resume: Annotated[
        bool | None,
        typer.Option(
            "--resume/--fresh",
            help="Resume from the last checkpoint, or start over. By default, repeating a command "
            "resumes it if its config has a Checkpoint.",
        ),
    ] = None,
    module: Annotated[
        bool, typer.Option("--module", "-m", help="Run the script as a module, like python -m.")
    ] = False,
) -> None:
    """Run an unchanged Lightning or Hugging Face script with a Monitor."""
    from stepmeter.launch.launcher import launch

    try:
        launch(script, config=config, run_dir=run_dir, resume=resume, module=module)
    except ValueError as error:
        _fail(error)


@app.command()
def summary(run_dir: _RunDir, as_json: _Json = False) -> None:
    """Print a run's metrics and verdict, and whether it is live, hung, dead or has ended."""
    from stepmeter.analysis.profile import latest_profile
    from stepmeter.analysis.profile_text import render_profile
    from stepmeter.analysis.stored import read_summary
    from stepmeter.analysis.summary_text import render_summary
    from stepmeter.store.finding import find_run
    from stepmeter.store.mirror.url import is_url

    with _one_line_errors():
        result = read_summary(run_dir)
        if profile := latest_profile(find_run(run_dir)):
            result["profile"] = profile
    # A mirror has no spike batches, so do not suggest `stepmeter spikes` for it.
    local_dir = None if is_url(run_dir) else run_dir
    _print(_json(result) if as_json else render_summary(result, local_dir))
    if profile and not as_json:
        _print(render_profile(profile))


@app.command("list")
def list_runs(
    folders: Annotated[
        list[str],
        typer.Argument(
            metavar="FOLDER...",
            help="Run directories, folders that contain runs, or a mirror's URL.",
        ),
    ],
    sort: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="What to sort by: a validation metric, a hyperparameter, or one of run, status, "
            "steps, throughput and verdict.",
        ),
    ] = None,
    mode: Annotated[
        Direction | None,
        typer.Option(help="Whether the lowest or the highest value of --sort comes first."),
    ] = None,
    as_json: _Json = False,
) -> None:
    """Print a table of runs with the options that differ, best validation result first."""
    from stepmeter.analysis import listing
    from stepmeter.analysis.listing_text import render_listing
    from stepmeter.store.finding import all_runs

    with _one_line_errors():
        found = listing.list_runs(all_runs(*folders), sort, mode.value if mode else None)
    has_width = sys.stdout.isatty() or "COLUMNS" in os.environ
    width = shutil.get_terminal_size().columns if has_width else None
    _print(_json(found.runs) if as_json else render_listing(found, width))


@app.command()
def watch(
    run_dir: _RunDir,
    once: Annotated[bool, typer.Option("--once", help="Show the run once, and exit.")] = False,
    silent_after: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION",
            help="Warn when a live run has logged nothing for this long, such as 90 or 10m. By "
            "default 30 s, or more if its steps or validations are long.",
        ),
    ] = None,
) -> None:
    """Show live progress until the run ends. If it has not started, wait for it.

    It exits with 0 if the run finished or stopped, 1 if it failed, 75 if it paused, and 3 if dead.
    """
    from stepmeter.checks import check_seconds
    from stepmeter.cli.exit_status import exit_status
    from stepmeter.cli.watch.view import follow

    with _one_line_errors():
        seconds = None
        if silent_after is not None:
            seconds = check_seconds("--silent-after", silent_after, zero_allowed=True)
        status = follow(run_dir, once, seconds, _note)
    raise typer.Exit(exit_status(status.state))


# A negative factor must be rejected as a bad factor, and not as an unknown option.
@app.command("control", context_settings={"ignore_unknown_options": True})
def steer(
    run_dir: _RunDir,
    command: Annotated[
        Command,
        typer.Argument(
            metavar="COMMAND", help="save, pause, stop, validate, stacks, profile or scale-lr."
        ),
    ],
    value: Annotated[
        str | None,
        typer.Argument(
            metavar="[NUMBER]", help="The factor for scale-lr, or the number of steps for profile."
        ),
    ] = None,
    timeout: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION",
            help="Give up after this long, such as 90 or 10m. By default it waits for as long as "
            "the run is live.",
        ),
    ] = None,
) -> None:
    """Send a command to a live run, and print its answer."""
    from stepmeter.cli.control import NoAnswerError, send

    with _one_line_errors():
        try:
            answer = send(run_dir, command.value, value, timeout, _note)
        except NoAnswerError as error:
            _fail(error, error.exit_status)
    if answer.outcome != "done" and command is not Command.STACKS:
        _fail(answer.text, 1)
    _print(answer.text)
    raise typer.Exit(int(answer.outcome != "done"))


@app.command()
def report(
    run_dirs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="Run directories, or folders of them.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="The file to write. The default is stepmeter-report.html in RUN, or in the "
            "current directory for several runs.",
        ),
    ] = None,
) -> None:
    """Write an HTML report that opens offline. Several runs share the same charts."""
    with _one_line_errors():
        from stepmeter.cli.report.page import write_report

        written = write_report(run_dirs, output, _note)
        # If the output is a stream such as /dev/stdout, this line would end up in the page.
        if written.is_file() and not written.is_symlink():
            _print(f"Wrote {written}")


@app.command()
def spikes(
    run_dir: Annotated[str, typer.Argument(metavar="RUN", help="A run directory.")],
    step: Annotated[
        int | None, typer.Option(metavar="N", help="Show all of this step's samples, in full.")
    ] = None,
    as_json: _Json = False,
) -> None:
    """Show the samples behind the loss spikes that SpikeGuard saved, worst first."""
    from stepmeter.cli.spikes import read_spikes, render_spikes

    with _one_line_errors():
        found = read_spikes(run_dir, step, _note)
        _print(_json(found) if as_json else render_spikes(found, run_dir, step is not None))


@app.command()
def compare(
    run_dirs: Annotated[
        list[str],
        typer.Argument(
            metavar="A B", help="Two runs, two folders of runs, or groups: A1 A2 vs B1 B2."
        ),
    ],
    fail_if_slower: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT",
            min=0,
            max=100,
            help="Exit with status 1 if B is slower by more than this percentage, and the "
            "difference is statistically significant.",
        ),
    ] = None,
    as_json: _Json = False,
) -> None:
    """Compare the throughput of run B with run A, and show what else changed."""
    from stepmeter.analysis import comparison
    from stepmeter.analysis.comparison_text import render_comparison

    with _one_line_errors():
        result = comparison.compare(*comparison.split_sides(run_dirs))
        _print(_json(result) if as_json else render_comparison(result))
        failed = fail_if_slower is not None and comparison.is_slower(result, fail_if_slower)
    if failed:
        typer.echo(f"stepmeter: B is slower by more than {fail_if_slower:g}%", err=True)
        raise typer.Exit(1)
    if fail_if_slower is not None and -result["change_percent"] > fail_if_slower:
        _note(
            "B looks slower, but that is within the noise, so the check passes. Compare more "
            "runs to be sure."
        )


@app.command()
def export(
    run_dir: _RunDir,
    formats: Annotated[
        list[Format] | None,
        typer.Option("--to", help="The format to write. The default is tensorboard and parquet."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The output folder. The default is RUN/export."),
    ] = None,
) -> None:
    """Write a run as TensorBoard events, Parquet tables or a timeline for Perfetto."""
    from stepmeter.analysis.reading import read_run
    from stepmeter.store.files import own_folder
    from stepmeter.store.mirror.url import is_url

    with _one_line_errors():
        stored = read_run(run_dir)
        folder = output or own_folder((Path() if is_url(run_dir) else stored.path) / "export")
        for each in formats or (Format.TENSORBOARD, Format.PARQUET):
            if each is Format.TRACE:
                # Imported separately, since a trace does not need the `export` extra.
                from stepmeter.cli.timeline import to_trace

                written = to_trace(stored, folder)
            else:
                from stepmeter.cli.export import to_parquet, to_tensorboard

                written = (to_parquet if each is Format.PARQUET else to_tensorboard)(stored, folder)
            _print(f"Wrote {each} to {written}")


def _json(result: Any) -> str:
    import json

    from stepmeter.store.encoding import json_safe

    return json.dumps(json_safe(result), indent=2)


def _print(text: str) -> None:
    from stepmeter.engine.console import Console

    Console("default").print(text)


@contextlib.contextmanager
def _one_line_errors() -> Iterator[None]:
    from stepmeter.text import printable

    try:
        yield
    except (OSError, ValueError) as error:
        _fail(printable(str(error)))
    except MemoryError:
        _fail("the run does not fit in memory. Read it on a machine with more.")
    except ModuleNotFoundError as error:
        if (package := str(error.name).partition(".")[0]) not in _EXTRAS:
            raise
        _fail(f"this needs {package}. Install it with: pip install 'stepmeter[{_EXTRAS[package]}]'")


def _note(text: Exception | str) -> None:
    typer.echo(f"stepmeter: {text}", err=True)


def _fail(error: Exception | str, status: int = 2) -> NoReturn:
    _note(error)
    raise typer.Exit(status)
