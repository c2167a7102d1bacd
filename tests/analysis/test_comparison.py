import json

import numpy as np
import pytest
from pytest import approx

from stepmeter.analysis.intervals import measure_rate, ratio_interval, t_quantile
from support.stored_runs import command, write_run


def correlated_ms(random, runs, steps, correlation):
    noise = random.normal(size=(steps, runs))
    for step in range(1, steps):
        noise[step] = correlation * noise[step - 1] + (1 - correlation**2) ** 0.5 * noise[step]
    return 10 * np.exp(0.1 * noise.T)


def share_called_different(step_ms, a_runs, b_runs):
    rates = [measure_rate(np.ones(len(each)), each) for each in step_ms]
    starts = range(0, len(rates), size := a_runs + b_runs)
    found = [ratio_interval(rates[n : n + a_runs], rates[n + a_runs : n + size]) for n in starts]
    return np.mean([not low <= 1 <= high for low, high in found])


@pytest.mark.parametrize(
    ("steps", "correlation"), [(10, 0), (30, 0.8), (200, 0), (200, 0.95), (1000, 0.99)]
)
def test_identical_set_ups_are_seldom_called_different(steps, correlation):
    step_ms = correlated_ms(np.random.default_rng(0), 1000, steps, correlation)
    assert share_called_different(step_ms, 1, 1) <= 0.05


@pytest.mark.parametrize("runs", [(2, 2), (3, 3), (1, 3), (2, 6)])
def test_drift_between_runs_is_covered_by_several_runs(runs):
    random, count = np.random.default_rng(0), 500 * sum(runs)
    step_ms = correlated_ms(random, count, 100, 0.8) * random.lognormal(0, 0.05, (count, 1))
    assert share_called_different(step_ms, *runs) <= 0.05


def test_a_real_change_is_found():
    step_ms = correlated_ms(np.random.default_rng(0), 400, 500, 0.5)
    step_ms[1::2] *= 1.07
    assert share_called_different(step_ms, 1, 1) >= 0.9


def test_the_t_quantile_matches_the_tables():
    assert [t_quantile(n) for n in (1, 2, 7, 30)] == approx([12.706, 4.303, 2.365, 2.042], 1e-3)


def test_a_doubled_batch_is_faster_although_its_steps_are_longer(tmp_path):
    def run(name, step_ms, batch):
        events = [{"kind": "options", "options": {"batch": batch, "output_dir": name}}]
        loss = 1e4 - 8.0 * batch * (np.arange(100) + 0.5)
        columns = {"forward_ms": batch * 1.0, "optimizer_ms": step_ms - batch, "loss": loss}
        return write_run(tmp_path / name, [step_ms] * 99, batch, events, **columns)

    a, b = run("a", 10.0, 4), run("b", 20 / 1.24, 8)
    result = command("compare", a, b, "--fail-if-slower", 0)
    assert (result.exit_code, result.stdout[:32]) == (0, "B is faster by 24.0% in tokens/s")
    assert "cannot show the run-to-run variation" in result.stdout
    figures = json.loads(command("compare", a, b, "--json").stdout)
    assert (figures["moved"], figures["options"]) == ("optimizer", {"batch": ["4", "8"]})
    assert figures["loss"]["training"] == {"work": 3200, "values": [approx(6960)] * 2}
    assert [command("compare", b, a, "--fail-if-slower", n).exit_code for n in (19, 20)] == [1, 0]


def test_groups_leave_out_the_warm_up_of_every_attempt(tmp_path):
    for name in ("a/1", "a/2", "b/1", "b/2"):
        resumes = [{"kind": "resume", "step": 20}] * (name < "b")
        write_run(tmp_path / name, [10.0] * 19 + [800.0] * len(resumes) + [10.0] * 20, 4, resumes)
    result = command("compare", tmp_path / "a", "vs", tmp_path / "b/1", tmp_path / "b/2", "--json")
    figures = json.loads(result.stdout)
    assert (figures["per_second"], figures["steady_steps"]) == (approx([3200] * 2), [78, 78])
    assert figures["verdict"] == "no clear difference"


def test_too_few_steps_do_not_pass_a_check(tmp_path):
    run = write_run(tmp_path / "a", [10.0] * 3)
    assert command("compare", run, run, "--fail-if-slower", 5).exit_code == 2


@pytest.mark.parametrize(
    ("slower", "on_gpu", "status"),
    [(0.18, False, 0), (0.3, False, 1), (0.04, True, 0), (0.1, True, 1)],
)
def test_one_run_a_side_fails_a_check_only_beyond_the_usual_drift(tmp_path, slower, on_gpu, status):
    noise = np.random.default_rng(0).lognormal(0, 0.02, (2, 300))
    columns = {"gpu_ms": 9.0} if on_gpu else {}
    a = write_run(tmp_path / "a", 10 * noise[0], **columns)
    b = write_run(tmp_path / "b", 10 * noise[1] / (1 - slower), **columns)
    result = command("compare", a, b, "--fail-if-slower", 3)
    assert result.exit_code == status
    assert result.stdout.startswith("B is slower" if status else "No clear difference")
    assert ("within the noise" in result.stderr) == (not status)


def test_padding_is_named_where_a_run_has_any(tmp_path):
    a = write_run(tmp_path / "a", [40.0] * 20, padded_units=128)
    b = write_run(tmp_path / "b", [10.0] * 20, padded_units=32)
    printed = command("compare", a, b).stdout
    assert "75% → 0% of the positions computed" in printed
    assert "A spends more of each step on padding" in printed
    assert json.loads(command("compare", a, b, "--json").stdout)["padding"] == [0.75, 0]
    assert "positions" not in command("compare", b, b).stdout
