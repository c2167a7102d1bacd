"""Durations, wherever one is taken."""

import contextlib
import math
from datetime import timedelta
from importlib import import_module
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import stepmeter as sm
from stepmeter.checks import check_seconds
from stepmeter.cli import app
from stepmeter.config import ConfigError
from stepmeter.monitor import BaseMonitor

SIXTIETHS = st.integers(0, 59)


@given(st.integers(0, 400), st.integers(0, 23), SIXTIETHS, SIXTIETHS)
def test_every_form_gives_what_timedelta_does(days, hours, minutes, seconds):
    whole = timedelta(days, seconds, minutes=minutes, hours=hours)
    forms = {
        whole: whole,
        f"{days}d{hours}h{minutes}m{seconds}s": whole,
        f" {days} d {hours}H {minutes} m {seconds}s ": whole,
        f"{days}-{hours:02}:{minutes:02}:{seconds:02}": whole,
        f"{days}-{hours}:{minutes:02}": whole - timedelta(seconds=seconds),
        f"{days}-{hours}": timedelta(days, hours=hours),
        f"{days}:{minutes:02}:{seconds:02}": timedelta(0, seconds, minutes=minutes, hours=days),
        f"{days}:{seconds:02}": timedelta(minutes=days, seconds=seconds),
        f"{days}.5h": timedelta(hours=days, minutes=30),
        f"{days}": timedelta(seconds=days),
    }
    for form, expected in forms.items():
        assert check_seconds("limit", form, zero_allowed=True) == expected.total_seconds(), form


@given(st.integers(1, 999), st.lists(SIXTIETHS, min_size=1, max_size=2))
def test_yaml_1_1_reads_a_clock_time_as_the_same_number(first, others):
    """LightningCLI and Hydra hand over the number."""
    text = ":".join([str(first), *(f"{each:02}" for each in others)])
    assert check_seconds("limit", text) == yaml.safe_load(text)


@given(st.text("0123456789dhms:-. ", max_size=12) | st.text(max_size=6))
def test_any_text_is_a_duration_or_a_value_error(text):
    with contextlib.suppress(ValueError):
        assert 0 < check_seconds("limit", text) < math.inf


BAD_TEXTS = ["", " ", "m", "0m", "-5m", "5ms", "1h30", "30m1h", "1,5h", "4:60", "4:0:0", "1-24"]


@pytest.mark.parametrize("value", [*BAD_TEXTS, "9" * 400, "nan", math.inf, -1, True, None, [30]])
def test_a_bad_duration_is_named_with_the_forms_that_work(value):
    with pytest.raises(ValueError, match=r"^limit must be .* such as 30m, 1h30m or 4:00:00; got"):
        check_seconds("limit", value)


def test_each_option_in_seconds_takes_a_duration_from_a_config(tmp_path):
    (config := tmp_path / "monitor.yaml").write_text(
        "callbacks:\n"
        "  - Checkpoint: {every_seconds: 30:00}\n"
        "  - TimeLimit: {seconds: 1-12:00:00, margin_seconds: 5m}\n"
        "  - ProgressBar: {line_seconds: 4:00:00}\n"
        "  - GpuMonitor: {every_seconds: 1.5m}\n"
        "  - RunLog: {breakdown_seconds: '1h'}\n"
    )
    found = {type(each): each for each in BaseMonitor(config=config).callbacks}
    assert found[sm.Checkpoint].policy.every_seconds == 1800
    assert (found[sm.TimeLimit].seconds, found[sm.TimeLimit].margin_seconds) == (129_600, 300)
    assert found[sm.ProgressBar].line_seconds == 14_400
    assert (found[sm.GpuMonitor].every_seconds, found[sm.RunLog].breakdown_seconds) == (90, 3600)

    config.write_text("callbacks:\n  - TimeLimit: {margin_seconds: }")
    with pytest.raises(ConfigError, match="must be a number or a duration such as 30m; got noth"):
        BaseMonitor(config=config)
    config.write_text("callbacks:\n  - TimeLimit: {seconds: 4 hours}")
    with pytest.raises(ConfigError, match=r"yaml:2:5: TimeLimit: seconds must be .*'4 hours'"):
        BaseMonitor(config=config)


def test_the_command_takes_a_duration(monkeypatch):
    limits = []
    monkeypatch.setattr(
        import_module("stepmeter.cli.watch.view"), "View", lambda run, limit: limits.append(limit)
    )
    run = str(Path(__file__).parent / "stored/version-1/loop/run")
    CliRunner().invoke(app, ["watch", run, "--once", "--silent-after", "1h30m"])
    refused = CliRunner().invoke(app, ["watch", run, "--once", "--silent-after", "soon"])
    assert (limits, refused.exit_code, "'soon'" in refused.stderr) == ([5400], 2, True)
