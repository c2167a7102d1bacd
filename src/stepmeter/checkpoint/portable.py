"""Keeps what stepmeter saves loadable by `torch.load`'s safe default, `weights_only=True`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

_ARRAY = "numpy_dtype"


def save_loadable(value: Any, path: Path) -> None:
    """Save `value`, and raise now, not at the resume, if `torch.load` would refuse it."""
    torch.save(value, path)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        raise TypeError(
            f"torch.load would refuse {', '.join(sorted(unsafe))}. Return only tensors and "
            "plain values from state_dict, or call torch.serialization.add_safe_globals"
        )


def without_numpy(state: Any) -> Any:
    def encoded(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray | np.generic) or leaf.dtype.kind in "OV":
            return leaf
        shape = leaf.shape if isinstance(leaf, np.ndarray) else None
        content = torch.from_numpy(np.frombuffer(leaf.tobytes(), np.uint8).copy())
        return {_ARRAY: leaf.dtype.str, "shape": shape, "content": content}

    return tree_map(encoded, state)


def with_numpy(state: Any) -> Any:
    def is_array(node: Any) -> bool:
        return isinstance(node, dict) and _ARRAY in node

    def decoded(leaf: Any) -> Any:
        if not is_array(leaf):
            return leaf
        flat = np.frombuffer(leaf["content"].cpu().numpy().tobytes(), leaf[_ARRAY]).copy()
        return flat[0] if leaf["shape"] is None else flat.reshape(leaf["shape"])

    return tree_map(decoded, state, is_leaf=is_array)
