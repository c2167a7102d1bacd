import html
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import stepmeter as sm
from stepmeter.cli.report.charts import Charts
from stepmeter.cli.report.code_spans import code_spans
from support.kineto import GEMM, LOADER, profiled_run, two_steps
from support.stored_runs import command, write_run
from support.toy import Toy, scripted_validation, sentences
from support.trainers import train

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
needs_browser = pytest.mark.skipif(BROWSER is None, reason="needs Chromium on PATH")
MARKUP = '<b>x<img src=x onerror="document.title=1">'

HIDE_A_CURVE_AND_CHOOSE_EACH_AXIS = """<script type="module">
const select = document.querySelector("select"), loss = document.querySelector(".js-plotly-plot");
const pause = () => new Promise((resume) => setTimeout(resume, 1000));
await pause();
for (const type of ["mousedown", "mouseup"])
  loss.querySelector(".legendtoggle").dispatchEvent(new MouseEvent(type));
await pause();
const seen = {};
for (const { value } of [...select.options].filter((option) => !option.disabled).reverse()) {
  select.value = value;
  select.dispatchEvent(new Event("change"));
  await pause();
  seen[value] = {
    title: loss.querySelector(".xtitle").textContent,
    x: Object.fromEntries(loss.data.map((trace) => [trace.name, trace.x]).reverse()),
    hidden: loss.data.filter((trace) => trace.visible === "legendonly").length,
    note: document.querySelector("nav span").textContent,
  };
}
document.body.dataset.seen = JSON.stringify(seen);
</script></body>"""


def drawn(page, tmp_path):
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom enable-logging=stderr"
    # A page's timers then take no real time.
    flags += " virtual-time-budget=10000"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    words = [BROWSER, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}/user"]
    done = subprocess.run([*words, page.as_uri()], capture_output=True, text=True, timeout=120)
    # The page's policy forbids every request, and a refused one is logged here too.
    assert "CONSOLE" not in done.stderr
    return re.sub(r"(?s)<script.*?</script>", "", done.stdout)


@needs_browser
def test_overlaid_runs_are_drawn_offline_and_names_stay_text(tmp_path):
    real = train("lightning", tmp_path, sm.TensorStats(every_steps=2), val_data=sentences(4))
    events = [
        {"kind": "resume", "step": 3},
        {"kind": "checkpoint", "step": 3},
        {"kind": "phase", "name": MARKUP, "first_step": 1},
        {"kind": "message", "text": f"</script>{MARKUP}"},
        {"kind": "gpu_state", "rank": 0, "power_watts": 400.0},
    ]
    other = write_run(tmp_path / MARKUP, [10.0] * 4, 4, events, mfu=0.4, loss=[4, 3, "nan", 2, 1])
    assert command("report", real.run_dir, other, "-o", tmp_path / "r.html").exit_code == 0
    page = drawn(tmp_path / "r.html", tmp_path)
    titles = re.findall(r"<h2>(.*?)</h2>", page)
    assert f'data-drawn="{len(titles)}"' in page
    for title in (
        "Loss",
        "Learning",
        "Gradient",
        "Through",
        "MFU",
        "Where",
        "Memory",
        "GPU",
        "Larg",
    ):
        assert any(each.startswith(title) for each in titles)
    assert page.index("Verdict") < page.index("<h2>Loss")
    labels = set(map(html.unescape, re.findall(r">([^<>]+)</text>", page)))
    assert {f"{MARKUP} · smoothed", "run · validation", "restart", "save", "phase"} <= labels
    assert "NaN or inf" in labels


@needs_browser
def test_slow_steps_hangs_pauses_and_a_profile_are_shown_as_text(tmp_path):
    slow = {"kind": "slow_step", "usual_ms": 100.0, "part": "data", "where": None}
    events = [
        slow | {"step": 2, "ms": 390.0, "cause": "gc", "where": f"{MARKUP}.py:62"},
        slow | {"step": 5, "ms": 999.0, "cause": "compile"},
        {"kind": "hang", "step": 6, "text": f"rank 1 is at {MARKUP}"},
        {"kind": "resume", "step": 3},
        slow | {"step": 4, "ms": 700.0, "cause": "data", "detail": MARKUP},
        {"kind": "control", "step": 4, "command": "pause", "text": "paused"},
        {"kind": "end", "step": 4, "cause": "paused", "detail": "the time limit"},
        {"kind": "resume", "step": 4},
    ]
    run = profiled_run(tmp_path / "run", two_steps(), events)
    command("report", run)
    page = drawn(run / "stepmeter-report.html", tmp_path)
    assert "<img" not in page
    labels = set(re.findall(r">([^<>]+)</text>", page))
    assert {"gc", "data", "hang", "pause", "control", "profile"} <= labels
    [chart] = (each for each in charts_of([run]) if each["title"].startswith("Slow steps"))
    # The resume threw step 5 away.
    points = [(trace["name"], trace["x"], trace["y"]) for trace in chart["traces"]]
    assert points == [("data", [4], [700]), ("gc", [2], [390])]
    text = html.unescape(re.sub("<[^>]*>", "", page))
    for part in (
        f"{MARKUP}.py:62",
        f"Step 6: hang: rank 1 is at {MARKUP}",
        "paused: the time limit",
    ):
        assert part in text
    for part in ("Top kernels", GEMM, "GPU idle 43%", LOADER, "after aten::item waited"):
        assert part in text


def test_a_burst_of_spikes_is_marked_once_unless_a_resume_threw_it_away(tmp_path):
    spike = {"kind": "spike", "name": "loss", "value": 8.5, "usual": 3.0, "repeat": False}
    events = [
        spike | {"step": 2},
        spike | {"step": 3, "repeat": True},
        spike | {"step": 6},
        {"kind": "resume", "step": 4},
    ]
    run = sm.read_run(write_run(tmp_path / "run", [10.0] * 8, 4, events))
    [shown] = Charts({"run": run}).data()["runs"]
    [mark] = (each for each in shown["marks"] if each["name"] == "spike")
    assert (mark["x"], mark["text"]) == ([2], ["loss spiked to 8.5000"])


def charts_of(runs):
    return Charts({run.name: sm.read_run(run) for run in runs}).data()["charts"]


def on_each_axis(tmp_path, *runs):
    page = tmp_path / "r.html"
    assert command("report", *runs, "-o", page).exit_code == 0
    start = page.read_bytes().rpartition(b"</body>")[0]
    page.write_bytes(start + HIDE_A_CURVE_AND_CHOOSE_EACH_AXIS.encode())
    return json.loads(html.unescape(re.search(r'data-seen="(.*?)"', drawn(page, tmp_path))[1]))


@needs_browser
def test_each_run_is_plotted_against_its_own_work_and_time(tmp_path):
    small = write_run(tmp_path / "small", [100.0] * 3, 4, [{"kind": "resume", "step": 2}])
    large = write_run(tmp_path / "large", [500.0] * 2, np.array([16, 16, 2]))
    (large / "metrics.csv").write_text("step,name,value\n2,val_loss,0.5\n")
    late = write_run(tmp_path / MARKUP, [100.0], step=[8, 9])
    seen = on_each_axis(tmp_path, small, large, late)
    names = "small · raw", "large · raw", "large · validation", "restart", f"{MARKUP} · raw"
    for axis, title, places in [
        ("step", "step", [[1, 2, 3, 4], [1, 2, 3], [2], [2], [8, 9]]),
        ("work", "tokens", [[32, 64, 96, 128], [128, 256, 272], [256], [64], []]),
        ("time", "seconds", [[0.9, 1, 1.1, 1.2], [0.9, 1.4, 1.9], [1.4], [1], []]),
    ]:
        found = [seen[axis]["x"][html.escape(name, quote=False)] for name in names]
        assert found == list(map(pytest.approx, places))
        assert (seen[axis]["title"], seen[axis]["hidden"]) == (title, 1)
        assert seen[axis]["note"].endswith(MARKUP) == (axis != "step")


@needs_browser
def test_a_long_run_without_counts_is_plotted_against_hours_and_not_work(tmp_path):
    seen = on_each_axis(tmp_path, write_run(tmp_path / "run", [3600.0] * 4999, np.nan))
    assert (seen.keys(), seen["time"]["title"]) == ({"step", "time"}, "hours")
    expected = [(0.9 + 3.6 * (step - 1)) / 3600 for step in seen["step"]["x"]["raw"]]
    assert seen["time"]["x"]["raw"] == pytest.approx(expected, rel=1e-5)


def test_many_gpus_and_runs_share_a_budget_of_points_and_charts(tmp_path):
    states = [
        {"kind": "gpu_state", "step": n // 8, "rank": n % 8, "power_watts": n % 13}
        for n in range(8000)
    ]
    runs = [write_run(tmp_path / name, [10.0], 4, states) for name in "ab"]
    for run in runs:
        rows = (f"1,{run.name}{number},1\n" for number in range(12))
        (run / "metrics.csv").write_text("".join(["step,name,value\n", *rows]))
    [power] = (chart for chart in charts_of(runs[:1]) if chart["title"] == "GPU power (W)")
    assert len(power["traces"]) == 8
    assert sum(len(trace["x"]) for trace in power["traces"]) <= 2016
    assert sum(chart["title"].startswith("Metric") for chart in charts_of(runs)) == 16


def test_thinning_keeps_the_spikes(tmp_path):
    loss = np.ones(30_000)
    loss[[12_344, 12_345, 12_346, 29_998]] = np.nan, 99, np.inf, 0.01
    run = write_run(tmp_path / "run", np.full(29_999, 10.0), loss=loss)
    (run / "report.html").write_text("the user's own")
    command("report", run)
    assert (run / "report.html").read_text() == "the user's own"
    page = (run / "stepmeter-report.html").read_text("utf-8")
    data = re.search(r'json">(.*?)</script>', page)[1]
    raw = json.loads(data)["charts"][0]["traces"][0]
    assert len(raw["x"]) <= 2002
    assert {(12_346, 99), (29_999, 0.01)} <= set(zip(raw["x"], raw["y"], strict=True))


def test_without_the_extra_one_line_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "stepmeter.cli.report.page", raising=False)
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert "pip install 'stepmeter[report]'" in command("report", tmp_path).stderr


CLICK_EACH_HEADING_TWICE = """<script>
const names = () => [...document.querySelectorAll("#runs a")].map((a) => a.textContent).join("");
const seen = { first: names() };
for (const button of document.querySelectorAll("#runs button"))
  seen[button.textContent] = [0, 1].map(() => (button.click(), names()));
document.body.dataset.seen = JSON.stringify(seen);
</script></body>"""


def validated(path, step_ms, lr, **metrics):
    events = [{"kind": "options", "options": {"lr": lr}}]
    events.append({"kind": "validation", "step": 2, "metrics": metrics})
    return write_run(path, [step_ms] * 9, 4, events)


@pytest.mark.slow
@needs_browser
def test_several_runs_open_with_a_table_that_sorts(tmp_path):
    validated(tmp_path / "a", 10.0, 1e-2, val_loss=10.5)
    validated(tmp_path / "b", 30.0, 5e-5, eval_loss=9.5)
    validated(tmp_path / "c", 20.0, MARKUP, val_acc=0.5)
    validated(tmp_path / "d", 40.0, None)
    command("report", tmp_path, "-o", page := tmp_path / "r.html")
    start = page.read_bytes().rpartition(b"</body>")[0]
    page.write_bytes(start + CLICK_EACH_HEADING_TWICE.encode())
    shown = drawn(page, tmp_path)
    seen = json.loads(html.unescape(re.search(r'data-seen="(.*?)"', shown)[1]))
    assert shown.index('id="runs"') < shown.index("<h2>Loss") < shown.index('id="run-0"')
    assert "<img" not in re.sub('title="[^"]*"', "", shown)
    assert (seen["first"], seen["Best val_loss"]) == ("bacd", ["bacd", "abcd"])
    assert (seen["Throughput"], seen["lr"]) == (["acbd", "dbca"], ["bacd", "cabd"])


def test_a_card_has_the_best_validation_result_and_says_its_verdict_once(tmp_path):
    model = Toy(scripted_validation([4, 1.25, 3, 2, 5]))
    job = train("loop", tmp_path, model=model, val_data=sentences(4), val_every_steps=1)
    command("report", job.run_dir)
    page = (job.run_dir / "stepmeter-report.html").read_text("utf-8")
    assert "<dt>best val_loss, at step 2</dt><dd>1.2500</dd>" in page
    assert "last training loss" not in page
    verdict = job.summary["verdict"]
    cause = f"<b>{verdict['cause']}</b> · " if verdict["advice"] else ""
    assert f"Verdict: {cause}{verdict['evidence']}</p>" in html.unescape(page)


@pytest.mark.parametrize(
    "text",
    [
        "`DataLoader(num_workers=4, persistent_workers=True)`, or less work for each sample",
        '`eval_strategy="steps"` with `eval_steps=500`, or a smaller `eval_dataset`',
        "fewer threads (`OMP_NUM_THREADS`) and loader workers, a higher CPU quota",
        "keeping values on the GPU (`self.log(name, tensor)` needs no `.item()`), and copying",
        '`accelerator_config={"non_blocking": True}` with `dataloader_pin_memory=True`',
        "better cooling; see `nvidia-smi -q -d TEMPERATURE,PERFORMANCE`",
        "doing the work at `src/train.py:62` less often",
    ],
)
def test_only_the_code_in_advice_is_set_as_code(text):
    assert code_spans(text.replace("`", "")) == text.split("`")


def test_the_time_breakdown_shares_no_colour_with_a_run(tmp_path):
    parts = dict.fromkeys(("data_ms", "forward_ms", "backward_ms", "optimizer_ms"), 2.0)
    charts = charts_of([write_run(tmp_path / name, [10.0] * 4, **parts) for name in "abcdefghi"])
    [time_breakdown] = (chart for chart in charts if chart["title"].startswith("Where"))
    of_parts = {trace["marker"]["color"] for trace in time_breakdown["traces"]}
    assert len(of_parts) == 5
    assert not of_parts & {trace["line"]["color"] for trace in charts[0]["traces"]}


@pytest.mark.parametrize("name", ["a-bad", "z-bad"])
def test_a_damaged_run_is_named_and_hides_no_other(name, tmp_path):
    for each in ("first", "second", name):
        write_run(tmp_path / "runs" / each, [10.0] * 20)
    (tmp_path / "runs" / name / "steps.csv").write_bytes(b"epoch;step;sequence_unit\n")
    result = command("report", tmp_path / "runs", "-o", page := tmp_path / "page.html")
    assert result.exit_code == 0
    assert f"leaving out {name}: " in result.stderr
    assert ("second" in page.read_text(), name in page.read_text()) == (True, False)
    assert command("report", tmp_path / "runs" / name).exit_code == 2
