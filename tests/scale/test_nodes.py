"""Two `torchrun` nodes on loopback, with one disk or two, replicated or sharded."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx

from support.trainers import ADAPTERS

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
REPLICATED = [f"{adapter}:ddp:shared" for adapter in ADAPTERS]
ON_CPU = [
    *REPLICATED,
    *(f"{adapter}:ddp:apart" for adapter in ADAPTERS),
    "loop:fsdp2:shared",
    "lightning:fsdp2:shared",
]
ON_GPU = [
    *REPLICATED,
    *(f"{adapter}:fsdp2:shared" for adapter in ADAPTERS),
    "lightning:fsdp:shared",
    "transformers:fsdp:shared",
]


def launch(directory, device, scenarios):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    paths = os.pathsep.join([str(HERE.parent), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    nodes = [
        subprocess.Popen(
            [*command, f"--node-rank={node}", HERE / "node.py", directory, device, *scenarios],
            # As two hosts, NCCL lets the nodes use one and the same GPU.
            env=environment | {"NCCL_HOSTID": f"node-{node}"},
            cwd=directory,
        )
        for node in (0, 1)
    ]
    try:
        assert [node.wait(200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    return [json.loads((directory / f"results-{rank}.json").read_text()) for rank in (0, 1)]


def check(name, ranks):
    first, second = (rank[name] for rank in ranks)
    assert "error" not in first | second, (first | second)["error"]
    rows = first["whole"]["rows"]
    pairs = list(zip(first["whole"]["seen"], second["whole"]["seen"], strict=True))
    assert [row["loss"] for row in rows] == approx([(a[0] + b[0]) / 2 for a, b in pairs])
    assert [row["units"] for row in rows] == [a[1] + b[1] for a, b in pairs]
    assert [row["batch_size"] for row in rows] == [4] * 6

    norms = [row["grad_norm"] for row in rows]
    replicated = ranks[0][f"{name.split(':')[0]}:ddp:shared"]["whole"]["rows"]
    if name == "lightning:fsdp:shared":
        assert norms == [None] * 6
    else:
        assert norms == approx([row["grad_norm"] for row in replicated], rel=1e-3)

    for rank in (first, second):
        assert rank["resumed"]["seen"] == rank["whole"]["seen"][2:]
    assert [row["loss"] for row in first["resumed"]["rows"]] == [row["loss"] for row in rows]
    if name.endswith("apart"):
        assert "steps.csv" not in second["whole"]["files"]


@pytest.mark.parametrize(
    ("device", "scenarios"),
    [
        pytest.param("cpu", ON_CPU, id="cpu"),
        pytest.param("cuda", ON_GPU, id="cuda", marks=pytest.mark.gpu),
    ],
)
def test_rows_are_true_and_a_resume_is_exact(device, scenarios, tmp_path, subtests):
    ranks = launch(tmp_path, device, scenarios)
    for name in scenarios:
        with subtests.test(name):
            check(name, ranks)
