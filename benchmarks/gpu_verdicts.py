"""The idle share and the verdict of 20 jobs on a GPU, against a trace of torch.profiler.

Each job trains with a `Monitor`, and then without one for a trace of a few steps. The truth is the
time in which a kernel or a copy ran, over the first run's step time, since profiling slows the
host. A job is host-bound if its GPU is idle for 25% of the time, and not if for less than 15%;
between the two either verdict agrees.

`--simulated` runs tiny models on a CPU, with the times of a simulated launch queue as the truth.
That checks this script and the verdict's logic, and says nothing about a real GPU.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.jobs import TRAINERS, Job, Stack, in_child  # isort: skip

import torch
import transformers
from torch import nn

from stepmeter.analysis.stored import read_summary

WARM_UP = 10
PROFILED_STEPS = 5
HOST_CAUSES = {"host", "sync", "data", "other"}
Built = tuple[nn.Module, dict[str, torch.Tensor]]


def language_model(config: Any, rows: int, length: int, tiny: bool) -> Built:
    if tiny:
        config.update({"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2})
        config.update({"vocab_size": 64, "intermediate_size": 32, "num_key_value_heads": 2})
        rows, length = 1, 8
    is_masked = config.model_type == "bert"
    kind = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
    ids = torch.randint(config.vocab_size, (rows, length))
    return kind.from_config(config), {"input_ids": ids, "labels": ids}


def gpt2(rows: int, length: int, tiny: bool) -> Built:
    return language_model(transformers.GPT2Config(use_cache=False), rows, length, tiny)


def bert(rows: int, length: int, tiny: bool) -> Built:
    return language_model(transformers.BertConfig(), rows, length, tiny)


def llama(rows: int, length: int, tiny: bool) -> Built:
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 16}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=16, use_cache=False)
    return language_model(config, rows, length, tiny)


def resnet(rows: int, side: int, tiny: bool) -> Built:
    sizes = {"depths": [1], "hidden_sizes": [8], "embedding_size": 8} if tiny else {}
    rows, side = (2, 16) if tiny else (rows, side)
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    return model, {
        "pixel_values": torch.randn(rows, 3, side, side),
        "labels": torch.arange(rows) % 2,
    }


def mlp(rows: int, width: int, tiny: bool) -> Built:
    rows, width = (2, 8) if tiny else (rows, width)
    return Stack(width, 8), {"inputs": torch.randn(rows, width)}


class Case(NamedTuple):
    trainer: str
    build: Callable[[int, int, bool], Built]
    size: tuple[int, int]
    simulated_ms: tuple[float, float]
    """The host's and the GPU's time for both passes, with `--simulated`."""
    fp32: bool = False
    items: int = 0
    """Calls of `.item()` after the forward pass."""
    host_ms: float = 0.0
    """Work on the host after those."""
    data_ms: float = 0.0
    nan_filter: bool = False

    def __str__(self) -> str:
        changed = {k: v for k, v in self._asdict().items() if v != self._field_defaults.get(k, v)}
        extras = "".join(f" {name}={value}" for name, value in changed.items())
        return f"{self.trainer}: {self.build.__name__} {self.size[0]}x{self.size[1]}{extras}"


CASES = [
    Case("Loop", gpt2, (1, 128), (24, 4)),
    Case("Loop", gpt2, (4, 512), (24, 15)),
    Case("Loop", gpt2, (16, 1024), (35, 105)),
    Case("Loop", gpt2, (16, 1024), (35, 105), items=1),
    Case("Loop", gpt2, (16, 1024), (35, 105), items=1, host_ms=60),
    Case("Loop", mlp, (64, 256), (3, 0.4)),
    Case("Loop", mlp, (8192, 4096), (3, 130), fp32=True),
    Case("Lightning", gpt2, (8, 512), (35, 85), fp32=True),
    Case("Lightning", gpt2, (8, 512), (35, 30), items=1024),
    Case("Lightning", resnet, (64, 32), (25, 4)),
    Case("Lightning", resnet, (256, 224), (25, 110)),
    Case("Lightning", resnet, (128, 224), (25, 55), data_ms=100),
    Case("Lightning", llama, (8, 2048), (60, 150)),
    Case("Lightning", mlp, (16384, 4096), (3, 22)),
    Case("Hugging Face", bert, (16, 128), (45, 8), nan_filter=True),
    Case("Hugging Face", bert, (64, 512), (45, 80)),
    Case("Hugging Face", llama, (1, 256), (60, 12), nan_filter=True),
    Case("Hugging Face", llama, (8, 2048), (60, 150), nan_filter=True),
    Case("Hugging Face", gpt2, (16, 1024), (35, 105), nan_filter=True, host_ms=80),
    Case("Hugging Face", gpt2, (16, 1024), (35, 105), data_ms=10),
]


class Planted(nn.Module):
    """A case's model, with its syncs and its work on the host."""

    def __init__(self, case: Case, model: nn.Module, simulated: Any) -> None:
        super().__init__()
        self.case, self.model, self.simulated = case, model, simulated

    def forward(self, **batch: torch.Tensor) -> dict[str, torch.Tensor]:
        loss = self.model(**batch)["loss"]
        if gpu := self.simulated:
            host_ms, gpu_ms = self.case.simulated_ms
            gpu.launch(0.45 * host_ms, gpu_ms / 3)
            loss.register_hook(lambda _: gpu.launch(0.55 * host_ms, gpu_ms * 2 / 3))
            loss = gpu.holding(loss)
        for _ in range(self.case.items):
            loss.item()
        work_on_host(self.case.host_ms, gpu)
        return {"loss": loss}


def work_on_host(milliseconds: float, simulated: Any) -> None:
    if simulated:
        simulated.work_on_host(milliseconds)
    elif milliseconds:
        time.sleep(milliseconds / 1e3)


def simulated_gpu() -> Any:
    import pytest

    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.launch_queue import SimulatedGpu

    return SimulatedGpu().install(pytest.MonkeyPatch())


def busy_seconds(trace: Path) -> float:
    events = json.loads(trace.read_text())["traceEvents"]
    on_gpu = [each for each in events if each.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    busy = reached = 0.0
    for start, end in sorted((each["ts"], each["ts"] + each["dur"]) for each in on_gpu):
        busy += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return busy / 1e6


def measure(case: Case, options: argparse.Namespace, directory: Path) -> tuple[float, Any]:
    """The true idle share, and the summary."""
    gpu = simulated_gpu() if options.simulated else None
    device = "cpu" if gpu else "cuda"

    def train(steps: int, monitor: Any, at_fetch: Callable[[int], None]) -> list[float]:
        with torch.device(device):
            model, batch = case.build(*case.size, bool(gpu))
        optimizer = partial(torch.optim.AdamW, lr=1e-5)
        job = Job(Planted(case, model, gpu), batch, steps, optimizer, device, not case.fp32)
        job.monitor, job.nan_filter, times = monitor, case.nan_filter, []

        def on_batch() -> None:
            times.append(time.perf_counter())
            at_fetch(len(times))
            work_on_host(case.data_ms, gpu)

        job.on_batch = on_batch
        TRAINERS[case.trainer](job, directory / ("bare" if monitor is None else "run"))
        return times[WARM_UP:]

    steps = WARM_UP + max(round(options.seconds * 1e3 / max(case.simulated_ms)), 20)
    times = train(steps, [], lambda fetched: None)
    profile = torch.profiler.profile()

    def profile_some_steps(fetched: int) -> None:
        if fetched in (WARM_UP, WARM_UP + PROFILED_STEPS):
            torch.get_device_module(device).synchronize()
            profile.start() if fetched == WARM_UP else profile.stop()

    train(WARM_UP + PROFILED_STEPS + 2, None, profile_some_steps)
    profile.export_chrome_trace(str(trace := directory / "trace.json"))
    step_seconds = (times[-1] - times[0]) / (len(times) - 1)
    busy = busy_seconds(trace) / PROFILED_STEPS / step_seconds
    if gpu:
        busy = gpu.busy_share(times[0], times[-1])
    return max(1 - busy, 0.0), read_summary(directory / "run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulated", action="store_true")
    parser.add_argument("--seconds", type=float, default=3, help="about how long each job trains")
    parser.add_argument("--jobs", type=int, nargs="+", default=range(len(CASES)), metavar="INDEX")
    options = parser.parse_args()
    print(f"{'job':<62} {'truth':>5} {'ours':>5}  verdict")
    close = agreed = 0
    for case in (CASES[index] for index in options.jobs):
        truth, summary = in_child(partial(measure, case, options))
        share, verdict = (summary["gpu_idle"] or {}).get("share"), summary["verdict"]
        causes = [each["cause"] for each in (verdict, *verdict["also"])]
        is_close = share is not None and abs(share - truth) <= 0.1
        is_host_bound = bool(HOST_CAUSES.intersection(causes))
        agrees = "unknown" not in causes and (truth >= 0.15 if is_host_bound else truth < 0.25)
        close, agreed = close + is_close, agreed + agrees
        ours = "none" if share is None else f"{share:.0%}"
        note = "" if is_close and agrees else f"  MISSED: {verdict['evidence']}"
        print(f"{case!s:<62} {truth:>5.0%} {ours:>5}  {', '.join(causes)}{note}", flush=True)
    count = len(options.jobs)
    print(f"idle share within 10 points: {close} of {count}; target 19 of 20")
    print(f"host-bound or not in agreement: {agreed} of {count}; target 19 of 20")


if __name__ == "__main__":
    main()
