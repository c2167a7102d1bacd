"""How soon `stepmeter control` takes effect, what listening costs, and what a status check costs.

Usage: python -m benchmarks.control [COMMANDS]
"""

import random
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch

import stepmeter as sm
from stepmeter.analysis.stored import read_status
from stepmeter.cli.control import send
from stepmeter.loop import Loop

STEP_SECONDS = 0.005
IDLE_SECONDS = 10


def main(commands):
    effects, delays = [], []

    def note(record):
        if record["kind"] == "control":
            effects.append(time.perf_counter())

    def steer(run_dir):
        time.sleep(1)
        threads = [t for t in threading.enumerate() if t.name.endswith(("-helper", "-disk"))]
        clocks = [time.pthread_getcpuclockid(thread.ident) for thread in threads]
        before = sum(map(time.clock_gettime, clocks))
        time.sleep(IDLE_SECONDS)
        used = (sum(map(time.clock_gettime, clocks)) - before) / IDLE_SECONDS
        print(f"listening and the heartbeat: {used * 1e3:.2f} ms of CPU a second")
        print(f"status of a live run: {_status_ms(run_dir):.3f} ms")
        for _ in range(commands):
            time.sleep(random.random() / 2)
            began = time.perf_counter()
            send(str(run_dir), "scale-lr", "1", "60", print)
            delays.append(effects[-1] - began)
        send(str(run_dir), "stop", None, "60", print)

    with tempfile.TemporaryDirectory() as folder:
        run_dir, model = Path(folder), torch.nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        callbacks = (sm.RunLog(note), sm.CsvLogger(), sm.Summary(), sm.Control())
        options = {"run_dir": run_dir, "defaults": False, "verbosity": "silent"}
        steering = threading.Thread(target=steer, args=(run_dir,))
        with Loop(model, optimizer, *callbacks, **options) as loop:
            batches = loop.batches(torch.randn(1000, 2, 8), epochs=1000)
            steering.start()
            for batch in batches:
                loop.backward(model(batch).square().mean())
                optimizer.step()
                optimizer.zero_grad()
                time.sleep(STEP_SECONDS)
        steering.join()
        print(f"status of an ended run: {_status_ms(run_dir):.3f} ms")
    median, most = statistics.median(delays), max(delays)
    print(f"from a request to its effect, of {commands}: median {median:.2f} s, most {most:.2f} s")


def _status_ms(run_dir):
    began = time.thread_time()
    for _ in range(1000):
        read_status(run_dir)
    return time.thread_time() - began


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 40)
