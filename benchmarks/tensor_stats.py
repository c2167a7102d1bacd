"""What `TensorStats` and `LanguageModelStats` add to a step of GPT-2, at their default intervals.

Sampled and plain steps take turns in one run. A sampled step's extra time, which includes writing
its record, is spread over the interval. The target is 1%.
"""

import argparse
import statistics
import tempfile
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import stepmeter as sm
from stepmeter.loop import Loop

# Layers, rows, positions and timed pairs of steps. The width and vocabulary are GPT-2 small's.
SHAPES = {"cuda": (12, 16, 1024, 20), "cpu": (2, 1, 256, 4)}
WARM_UP_STEPS = 2


def step_times_ms(model, batch, callback, steps):
    """Each step's time, with the device idle before and after it."""
    device = model.device.type
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    callbacks, times_ms = (sm.RunLog(), sm.CsvLogger(), callback), []
    with (
        tempfile.TemporaryDirectory() as run_dir,
        Loop(model, optimizer, *callbacks, run_dir=run_dir, defaults=False) as loop,
    ):
        began = time.perf_counter()
        for _ in loop.batches([batch] * steps):
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = model(**batch).loss
            loop.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            loop.engine.recorder.drain()
            times_ms.append((time.perf_counter() - began) * 1e3)
            began = time.perf_counter()
    return times_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SHAPES, default="cpu")
    device = parser.parse_args().device
    layers, rows, positions, pairs = SHAPES[device]
    with torch.device(device):
        model = GPT2LMHeadModel(GPT2Config(n_layer=layers, use_cache=False))
        ids = torch.randint(model.config.vocab_size, (rows, positions))
    batch = {"input_ids": ids, "labels": ids}
    print(f"GPT-2 with {layers} layers, {rows}×{positions} tokens, on {device}")
    for kind in (sm.TensorStats, sm.LanguageModelStats):
        times_ms = step_times_ms(model, batch, kind(every_steps=2), WARM_UP_STEPS + 2 * pairs)
        plain, sampled = times_ms[WARM_UP_STEPS::2], times_ms[WARM_UP_STEPS + 1 :: 2]
        plain_ms = statistics.median(plain)
        extra_ms = statistics.median(b - a for a, b in zip(plain, sampled, strict=True))
        share, interval = extra_ms / plain_ms, kind().every_steps
        print(
            f"{kind.__name__:19}plain step {plain_ms:.1f} ms, sampled {extra_ms:+.1f} ms "
            f"({share:.1%}); every {interval} steps {share / interval:.3%}"
        )


if __name__ == "__main__":
    main()
