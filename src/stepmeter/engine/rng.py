"""A process's global RNG state, in a form that `weights_only` loading accepts."""

import contextlib
import random
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

_PYTHON_WORDS = "<625I"


def torch_rng_state(device: torch.device) -> dict[str, Any]:
    state = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def rng_state(device: torch.device) -> dict[str, Any]:
    kind, keys, *rest = np.random.get_state()
    numpy = (kind, np.asarray(keys).tobytes(), *rest)
    version, words, gauss = random.getstate()
    python = (version, struct.pack(_PYTHON_WORDS, *words), gauss)
    return {"python": python, "numpy": numpy, **torch_rng_state(device)}


def other_gpus_state(main: torch.device, devices: Iterable[torch.device]) -> dict[str, Any]:
    """The other GPUs' RNG state, to add to `rng_state(main)` if one process uses several."""
    others = (each for each in devices if each.type == "cuda" and each != main)
    return {"other_gpus": {each.index: torch.cuda.get_rng_state(each) for each in others}}


def set_rng_state(state: dict[str, Any], device: torch.device) -> None:
    if "python" in state:
        version, words, gauss = state["python"]
        random.setstate((version, struct.unpack(_PYTHON_WORDS, words), gauss))
        kind, keys, place, has_gauss, gauss = state["numpy"]
        np.random.set_state((kind, np.frombuffer(keys, np.uint32), place, has_gauss, gauss))
    torch.set_rng_state(state["cpu"].cpu())
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type].cpu(), device)
    for index, saved in state.get("other_gpus", {}).items():
        if index < torch.cuda.device_count():
            torch.cuda.set_rng_state(saved.cpu(), index)


@contextlib.contextmanager
def rng_preserved(device: torch.device) -> Iterator[None]:
    state = rng_state(device)
    try:
        yield
    finally:
        set_rng_state(state, device)
