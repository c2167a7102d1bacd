"""A script that knows nothing of stepmeter hangs under torchrun, and still finishes."""

import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import stepmeter
from stepmeter.analysis.stored import read_summary
from support.endpoint import Endpoint
from support.hangs import events_in, needs_flight_recorder
from support.processes import on_ranks
from support.toy import same_weights
from support.trainers import read_csv

pytestmark = pytest.mark.slow

SCRIPT = """
import os
import time

import lightning as L
import torch


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))

    def training_step(self, batch):
        if (self.global_rank, self.global_step) == (1, 7) and os.path.exists("hang-once"):
            os.remove("hang-once")
            time.sleep(3600)
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.05)


torch.manual_seed(0)
module, loader = Module(), torch.utils.data.DataLoader(torch.randn(48, 8), 4, shuffle=True)
trainer = L.Trainer(max_epochs=2, accelerator="cpu", devices=2, strategy="ddp", logger=False)
trainer.fit(module, loader)
if trainer.is_global_zero:
    torch.save(module.state_dict(), "weights.pt")
"""
CONFIG = """
callbacks:
  - Checkpoint: {every_steps: 5}
  - Watchdog: {seconds: 5s, action: exit}
  - Notify
"""


@needs_flight_recorder
def test_a_hang_is_diagnosed_restarted_and_finished_as_if_unbroken(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(SCRIPT)
    Path("monitor.yaml").write_text(CONFIG)
    on_ranks(lambda rank: runpy.run_path("train.py") and None)
    unbroken = torch.load(Path("weights.pt").rename("unbroken.pt"))

    Path("hang-once").touch()
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--max-restarts=3", "--master-addr=127.0.0.1", f"--master-port={port}"]
    if not hasattr(torch.distributed.Store, "list_keys"):
        monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
        command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
        command += ["--local-addr=127.0.0.1"]
    with Endpoint() as endpoint:
        environment = os.environ | {
            "PYTHONPATH": str(Path(stepmeter.__file__).parents[1]),
            "GLOO_SOCKET_IFNAME": "lo",
            "STEPMETER": "monitor.yaml",
            "STEPMETER_RUN_DIR": "run",
            "STEPMETER_NOTIFY_URL": endpoint.url,
        }
        options = {"env": environment, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([*command, "train.py"], **options) as torchrun:
            try:
                _, errors = torchrun.communicate()
            finally:
                # Only then does it end its workers.
                torchrun.terminate()
    assert torchrun.returncode == 0, errors

    assert same_weights(torch.load("weights.pt"), unbroken)
    run_dir, line = Path("run"), SCRIPT.split("\n").index("            time.sleep(3600)") + 1
    assert [row["step"] for row in read_csv(run_dir / "steps.csv")] == list(range(1, 13))
    (hang,) = (event for event in events_in(run_dir, "hang") if event["step"] == 8)
    assert hang["suspects"] == [1]
    assert hang["text"].endswith(f"it is at train.py:{line}")
    assert hang["text"] in errors
    assert any(hang["text"] in message["message"] for message in endpoint.messages)
    assert endpoint.titles[-1].endswith("finished after 12 steps")
    summary = read_summary(run_dir)
    assert summary["attempts"] >= 2
    assert summary["seconds"]["hung"] >= 4
