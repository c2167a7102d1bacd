import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import stepmeter as sm
from stepmeter.store import commit

STOCK_FILES = ("model.safetensors", "optimizer.pt", "rng_state.pth", "trainer_state.json")


def write_folder(path):
    path.mkdir()
    save_file({"weight": torch.ones(100)}, path / "model.safetensors")
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
        torch.save(torch.ones(100), path / name)
    (path / "trainer_state.json").write_text('{"global_step": 1}')


def cut(path):
    os.truncate(path, path.stat().st_size - 5)


def flip_a_bit(path):
    one = torch.ones(1).numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(one * 2, one + b"\1" + one[1:], 1))


def test_a_first_launch_finds_nothing_and_makes_nothing(tmp_path):
    assert sm.latest_checkpoint(tmp_path / "run") is sm.latest_checkpoint(tmp_path) is None
    assert not any(tmp_path.iterdir())


def test_the_order_is_that_of_the_steps(tmp_path):
    for name in ("checkpoint-10.ckpt", "checkpoint-9.ckpt", "checkpoint-11.ckpt.tmp"):
        torch.save({}, tmp_path / name)
    assert sm.latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-10.ckpt")
    with pytest.raises(ValueError, match="the run's directory"):
        sm.latest_checkpoint(tmp_path / "checkpoint-10.ckpt")


@pytest.mark.parametrize("damage", [cut, flip_a_bit, lambda path: os.truncate(path, 0)])
def test_a_damaged_file_is_passed_over(damage, tmp_path):
    for step in (1, 2):
        torch.save(torch.ones(100), tmp_path / f"checkpoint-{step}.ckpt")
    damage(tmp_path / "checkpoint-2.ckpt")
    with pytest.warns(UserWarning, match="damaged checkpoint .*checkpoint-2"):
        assert sm.latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-1.ckpt")


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize("damage", [cut, Path.unlink])
@pytest.mark.parametrize("name", STOCK_FILES)
def test_a_folder_with_a_cut_or_missing_file_is_passed_over(name, damage, ours, tmp_path):
    for target in (tmp_path / "checkpoint-1", tmp_path / "checkpoint-2"):
        with commit.staging(target) as staged:
            write_folder(staged if ours else target)
            if ours:
                commit.seal(staged)
                commit.publish(staged, target)
    damage(tmp_path / "checkpoint-2" / name)
    with pytest.warns(UserWarning, match="damaged checkpoint"):
        assert sm.latest_checkpoint(tmp_path) == str(tmp_path / "checkpoint-1")


def test_it_needs_no_torch(tmp_path):
    code = (
        "import stepmeter, sys; stepmeter.latest_checkpoint('.'); assert 'torch' not in sys.modules"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(sm.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
