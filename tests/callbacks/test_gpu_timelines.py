"""Replays ten jobs that were recorded on an H200, through the engine and the default callbacks.

A job has the `parts` of one step, and for twelve steps the host's time from each mark to the next
and the GPU's lag at each mark. `nvml_percent` has a sample for each 0.1 s, `syncs` counts what the
debug mode found in one step, and `busy_share` is from a trace of torch.profiler.
"""

import importlib
import inspect
import json
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from pytest import approx

import stepmeter as sm
from stepmeter.analysis.stored import read_summary
from stepmeter.engine.plan import Plan
from stepmeter.monitor import BaseMonitor
from stepmeter.records.types import Part
from support.launch_queue import SimulatedGpu

TIMELINES = json.loads(Path(__file__).with_name("h200_timelines.json").read_text())
WHOLE_STEPS = 11
GPT2_FLOPS_PER_TOKEN = 6 * 124e6 + 12 * 12 * 768 * 512
CAUSES = {
    "bert-base-16x128-hf": "host",
    "gpt2-16x1024-item-each-step-loop": "compute",
    "gpt2-16x1024-loop": "compute",
    "gpt2-1x128-loop": "host",
    "gpt2-8x1024-item-then-40ms-host-work-loop": "other",
    "gpt2-fp32-8x512-lightning": "precision",
    "gpt2-item-8x512-lightning": "sync",
    "llama-1b-4x2048-hf": "compute",
    "llama-1b-lora-1x512-hf": "host",
    "resnet18-64x32-lightning": "host",
}
# The mark after which each comes, and its line in the installed release.
LIBRARY_SYNCS = {
    "accelerate/utils/operations.py:160": (1, "accelerate.data_loader", "= send_to_device("),
    "transformers/masking_utils.py:755": (3, "transformers.masking_utils", ".all()"),
    "transformers/trainer.py:1847": (5, "transformers.trainer", "args.logging_nan_inf_filter"),
}


class RecordedGpu(SimulatedGpu):
    def __init__(self, percents):
        super().__init__(clock_rate=1)
        self.lead_seconds = 0.0
        self.nvml.properties.name = "NVIDIA H200"
        self.nvml.readings["UtilizationRates"] = lambda: {
            "gpu": percents[int(self.clock.now / 0.1) % len(percents)]
        }
        self.clock.TICK_SECONDS = 0

    def _reached(self):
        return self.clock.now + self.lead_seconds

    def _wait_until(self, moment):
        """The recorded times include every wait."""


def sync_from(gpu, module, file, number):
    code = compile("\n" * (number - 1) + "wait()", file, "exec")
    return lambda: exec(code, {"__name__": module, "wait": gpu.wait})


def syncs_by_mark(gpu, name):
    by_mark = {}
    for line, count in TIMELINES[name]["syncs"].items():
        if line in LIBRARY_SYNCS:
            mark, module, text = LIBRARY_SYNCS[line]
            source = importlib.import_module(module)
            lines = enumerate(inspect.getsource(source).splitlines(), 1)
            place = module, source.__file__, next(n for n, each in lines if text in each)
        else:
            mark, place = 3 if name.endswith("lightning") else 7, ("__main__", "train.py", 12)
        by_mark.setdefault(mark, []).extend([sync_from(gpu, *place)] * count)
    return by_mark


def replay(name, directory, monkeypatch, seconds=4):
    timeline, is_fp32 = TIMELINES[name], "fp32" in name
    gpu = RecordedGpu(timeline["nvml_percent"]).install(monkeypatch)
    syncs, parts = syncs_by_mark(gpu, name), timeline["parts"]
    model, batch = torch.nn.Linear(1, 1), {"input_ids": torch.ones(8, 512, dtype=torch.long)}
    optimizer = torch.optim.SGD(model.parameters())
    plan = Plan(
        trainer=name.rpartition("-")[2].replace("hf", "transformers"),
        model=model,
        optimizers=[optimizer],
        device=torch.device("cpu"),
        run_dir=directory,
        began=time.perf_counter(),
        autocast_dtype=None if is_fp32 else torch.bfloat16,
    )
    trainer = SimpleNamespace(
        wants_to_stop=False,
        stopped_early=False,
        describe=lambda: {"options": {}, "hyperparameters": {}, "loaders": {}},
        connect_loggers=lambda take: False,
        state=None,
    )
    callbacks = [sm.Summary(), sm.GpuMonitor(), *[sm.Mfu(GPT2_FLOPS_PER_TOKEN)] * is_fp32]
    monitor = BaseMonitor(*callbacks, defaults=False)
    gpu.lead_seconds = timeline["lead_us"][0] / 1e6
    monitor.begin_run(monitor.make_engine(plan, trainer))
    recorder, mark = monitor.engine.recorder, 0
    while gpu.clock.now < seconds or recorder.status.step < 2 * WHOLE_STEPS:
        recorder.begin_step()
        for place, part in enumerate(parts):
            if part == "forward":
                recorder.begin_batch(batch)
            elif place:
                recorder.enter(Part[part.upper()])
            for sync in syncs.get(place, ()) if gpu.debug_mode else ():
                sync()
            gpu.clock.advance(timeline["host_us"][mark] / 1e6)
            mark += 1
            gpu.lead_seconds = timeline["lead_us"][mark] / 1e6
        mark %= WHOLE_STEPS * len(parts)
        recorder.after_update(optimizer)
        recorder.end_step()
    monitor.end_run()
    return read_summary(directory)


@pytest.mark.parametrize("name", TIMELINES)
def test_a_real_job_gets_its_idle_share_and_its_one_cause(name, tmp_path, monkeypatch, capsys):
    summary = replay(name, tmp_path, monkeypatch)
    idle, verdict = summary["gpu_idle"], summary["verdict"]
    assert idle["share"] == approx(1 - TIMELINES[name]["busy_share"], abs=0.1)
    assert sum(sync["count"] for sync in idle["syncs"]) == sum(TIMELINES[name]["syncs"].values())
    assert (verdict["cause"], verdict["also"]) == (CAUSES[name], [])
    printed = capsys.readouterr().out
    assert f"idle {idle['share']:.0%} of the steady steps" in printed
    assert "gap" not in printed
    if verdict["cause"] == "compute":
        assert f"GPU busy {1 - idle['share']:.0%}" in verdict["evidence"]
    elif verdict["cause"] != "precision":
        steady_seconds = summary["steady"]["steps"] * summary["steady"]["step_ms"] / 1e3
        truly_idle = (1 - TIMELINES[name]["busy_share"]) * steady_seconds
        assert truly_idle / 2 < verdict["seconds"] < 1.05 * truly_idle
    assert ("train.py:12" in verdict["evidence"]) == (verdict["cause"] in ("sync", "other"))
    assert "masking_utils" not in verdict["evidence"]
