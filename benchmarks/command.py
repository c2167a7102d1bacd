"""The commands that read runs, against a plain read of the same files.

Each is a whole process, start-up included. The plain read is `pandas.read_csv` of each table and
`json.loads` of each event. Arguments: the inputs to try, such as `steps=1000` or `names=30`.
"""

import json
import shutil
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from benchmarks.launch import python
from stepmeter.analysis.rows import catch_up
from stepmeter.analysis.stored import starting_state, summary_file, written_state
from stepmeter.records.totals import Totals
from stepmeter.store import layout
from stepmeter.store.encoding import to_json
from stepmeter.store.events import TENSOR_KINDS

_INPUTS = (
    *("steps=1000", "steps=100000", "steps=1000000"),
    *("names=30", "names=300"),
    *("event_megabytes=5", "event_megabytes=50"),
    *("ten_runs=100000", "ten_runs=1000000"),
    *("sweep=1000", "sweep=10000"),
)
_ROUNDS = 2
_SHORT_RUN_STEPS = 10_000
_UNSUMMED_STEPS = 500
"""Ten seconds of steps, which is how old a live or killed run's summary can be."""
_READ = """import json, sys, pandas
for path in sys.argv[1:]:
    pandas.read_csv(path) if path.endswith(".csv") else list(map(json.loads, open(path)))"""
_READ_RUN = "import sys, stepmeter; getattr(stepmeter.read_run(sys.argv[1]), sys.argv[2])"
_CSV = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")


def write_runs(folder: Path, steps: int) -> None:
    """One GPU run as `finished`, as `killed` (which is how a live one looks), and `bare`."""
    random, step = np.random.default_rng(0), np.arange(1, steps + 1)
    step_ms = random.lognormal(3, 0.05, steps)
    columns = {name: random.normal(5e4, 10, steps).round(6) for name in layout.STEP_COLUMNS}
    shares = {"step": 1, "gpu": 0.9, "data": 0.1, "forward": 0.3, "backward": 0.5, "optimizer": 0.1}
    columns |= {f"{name}_ms": (share * step_ms).round(6) for name, share in shares.items()}
    columns |= {name: random.lognormal(0, 0.1, steps) for name in ("loss", "grad_norm")}
    columns |= {"lr": 1e-3 / step**0.5, "mfu": 8 / step_ms, "time": 1.8e9 + step_ms.cumsum() / 1e3}
    fixed = {"epoch": 1, "batch_size": 8, "sequence_length": 128, "sequence_unit": "token"}
    fixed |= {"source_unit": "byte", "units": 1024, "padded_units": 1024, "step": step}
    rows = pd.DataFrame(columns | fixed)
    head, tail = rows[:-_UNSUMMED_STEPS], rows[-_UNSUMMED_STEPS:]

    (bare := folder / "bare").mkdir()
    with (bare / layout.STEPS).open("wb") as file:
        file.write(f"{','.join(layout.STEP_COLUMNS)}\n".encode())
        state = starting_state(bare)
        for name, part in (("killed", head), ("finished", tail)):
            pyarrow.csv.write_csv(pa.Table.from_pandas(part, preserve_index=False), file, _CSV)
            catch_up(state, part)
            state.steps_bytes = file.tell()
            state.cause = state.cause if name == "killed" else name
            (folder / name).mkdir()
            (folder / name / layout.SUMMARY).write_bytes(summary_file(state))
    for name in ("killed", "finished"):
        shutil.copy(bare / layout.STEPS, folder / name)


def write_names(folder: Path, count: int) -> None:
    """Short runs that recorded `count` names at every step."""
    write_runs(folder, _SHORT_RUN_STEPS)
    names = ["val_loss", *(f"blocks.{index}.attention/entropy" for index in range(count - 1))]
    steps = np.arange(1, _SHORT_RUN_STEPS + 1).repeat(count)
    values = np.random.default_rng(0).lognormal(0, 0.1, len(steps))
    rows = pa.table([steps, names * _SHORT_RUN_STEPS, values], layout.METRIC_COLUMNS)
    with (folder / "killed" / layout.METRICS).open("wb") as file:
        file.write(f"{','.join(layout.METRIC_COLUMNS)}\n".encode())
        pyarrow.csv.write_csv(rows, file, _CSV)
    shutil.copy(folder / "killed" / layout.METRICS, folder / "finished")


def write_events(folder: Path, megabytes: int) -> None:
    """Short runs whose log is half the states of 8 GPUs, and half the maxima of 150 modules."""
    write_runs(folder, _SHORT_RUN_STEPS)
    random = np.random.default_rng(0)
    gauges = ["sm_clock_mhz", "max_sm_clock_mhz", "power_watts", "power_limit_watts"]
    gauges += ["energy_joules", "temperature_celsius", "slowdown_temperature_celsius"]
    gauges += ["gpu_utilization_percent", "memory_utilization_percent", "free_memory_bytes"]
    figures = [f"{kind}_{figure}" for kind in TENSOR_KINDS for figure in ("max", "rms")]
    with (folder / "killed" / layout.EVENTS).open("w") as file:

        def write(kind: str, **fields: object) -> None:
            step = int(_SHORT_RUN_STEPS * file.tell() / megabytes / 1e6)
            record = {"kind": kind, "time": 1.8e9 + step / 50, "step": step, **fields}
            print(json.dumps(record, separators=(",", ":")), file=file)

        def drawn(names: list[str]) -> dict[str, float]:
            return dict(zip(names, random.lognormal(4, 0.1, len(names)).round(4), strict=True))

        write("start", format_version=layout.FORMAT_VERSION)
        while file.tell() < megabytes * 1e6:
            write("abs_max", modules={f"model.layers.{n}.mlp": drawn(figures) for n in range(150)})
            for sample in range(96):
                write("gpu_state", rank=sample % 8, throttle="none", **drawn(gauges))
    shutil.copy(folder / "killed" / layout.EVENTS, folder / "finished")


def write_ten_runs(folder: Path, steps: int) -> None:
    write_runs(folder, steps)
    for index in range(10):
        (run := folder / "ab"[index % 2] / str(index)).mkdir(parents=True)
        for file in (folder / "finished").iterdir():
            (run / file.name).hardlink_to(file)


def write_sweep(folder: Path, count: int) -> None:
    """Runs of 10,000 steps with 150 options and 200 KB of events. Every tenth was killed."""
    write_runs(folder, _SHORT_RUN_STEPS)
    random = np.random.default_rng(0)
    for index in range(count):
        source = folder / ("finished" if index % 10 else "killed")
        (run := folder / "sweep" / f"run-{index}").mkdir(parents=True)
        (run / layout.STEPS).hardlink_to(source / layout.STEPS)
        lr, state = random.lognormal(-8), written_state(source)
        options = {f"option_{n}": (n, "text", False, 0.5)[n % 4] for n in range(150)}
        events = [
            ("start", 0, {"format_version": 1, "command": ["train.py", "--lr", str(lr)]}),
            ("options", 0, {"options": options | {"learning_rate": lr, "seed": index % 5}}),
        ]
        totals = Totals.from_state(state.totals)
        for step in range(500, _SHORT_RUN_STEPS, 500):
            metrics = {"eval_loss": random.lognormal(), "eval_accuracy": random.random()}
            totals.add_validation(step, metrics)
            events.append(("validation", step, {"metrics": metrics}))
            events += [("message", step, {"text": "x" * 250})] * 35
        lines = (to_json({"kind": k, "time": 1.8e9, "step": n, **rest}) for k, n, rest in events)
        (run / layout.EVENTS).write_bytes(b"\n".join([*lines, b""]))
        state.totals = totals.state_dict()
        (run / layout.SUMMARY).write_bytes(summary_file(state))


def measure_sweep(folder: Path) -> None:
    for flags in ([], ["--json"]):
        listing = python(*map(str, _command("list", folder / "sweep", *flags)))
        seconds = min(timeit.repeat(listing, number=1, repeat=_ROUNDS))
        print(f"  {' '.join(['list', *flags]):<25} {seconds:6.2f} s (target 2 for 1,000 runs)")


def measure_one_run(folder: Path) -> None:
    finished, killed, bare = (folder / name for name in ("finished", "killed", "bare"))
    cases = {
        "summary, finished": _command("summary", finished),
        "summary, live or killed": _command("summary", killed),
        "report": _command("report", killed, "-o", folder / "report.html"),
        "watch --once": _command("watch", killed, "--once"),
        "export to Parquet": _command("export", killed, "--to", "parquet"),
        "export to TensorBoard": _command("export", killed, "--to", "tensorboard"),
        "export to a timeline": _command("export", killed, "--to", "trace"),
    }
    table = "metrics" if (killed / layout.METRICS).exists() else "steps"
    table = "events" if (killed / layout.EVENTS).exists() else table
    cases[f"read_run().{table}"] = ["-c", _READ_RUN, killed, table]
    if table == "steps":
        cases["summary, no summary.json"] = _command("summary", bare)
        cases["report, no summary.json"] = _command("report", bare)
    _print_ratios([killed], cases)
    _print_ratios([finished, killed], {"compare": _command("compare", finished, killed)})


def measure_ten_runs(folder: Path) -> None:
    sides = folder / "a", folder / "b"
    cases = {"report": _command("report", *sides, "-o", folder / "report.html")}
    _print_ratios(list(folder.glob("[ab]/*")), cases | {"compare": _command("compare", *sides)})


def _command(*words: object) -> list[object]:
    return ["-m", "stepmeter", *words]


def _print_ratios(runs: list[Path], cases: dict[str, list[object]]) -> None:
    """The best of rounds that are interleaved, so that drift falls on all alike."""
    logs = [run / name for run in runs for name in (layout.STEPS, layout.METRICS, layout.EVENTS)]
    cases = {"plain read": ["-c", _READ, *filter(Path.exists, logs)]} | cases
    rounds = [
        [timeit.timeit(python(*map(str, words)), number=1) for words in cases.values()]
        for _ in range(_ROUNDS)
    ]
    best = np.min(rounds, axis=0)
    for name, seconds in zip(cases, best, strict=True):
        print(f"  {name:<25} {seconds:6.2f} s, {seconds / best[0]:.2f} times", flush=True)


SUBJECTS = {
    "steps": (write_runs, measure_one_run),
    "names": (write_names, measure_one_run),
    "event_megabytes": (write_events, measure_one_run),
    "ten_runs": (write_ten_runs, measure_ten_runs),
    "sweep": (write_sweep, measure_sweep),
}

if __name__ == "__main__":
    print("Target: summary, compare and report within 2 times, at a million steps")
    for argument in sys.argv[1:] or _INPUTS:
        subject, _, size = argument.partition("=")
        write, measure = SUBJECTS[subject]
        with tempfile.TemporaryDirectory() as temporary:
            print(argument)
            write(Path(temporary), int(size))
            measure(Path(temporary))
            if (report := Path(temporary, "report.html")).exists():
                print(f"  the report has {report.stat().st_size / 1e6:.2f} MB (target 8)")
