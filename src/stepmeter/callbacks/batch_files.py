"""Writes the files that hold a user's training data. `transformers/hub.py` keeps them private."""

from pathlib import Path
from typing import Any

import torch

from stepmeter.store.files import replace_file
from stepmeter.store.secrets import describe_error


def write_batch_file(path: Path, content: Any) -> str | None:
    """Write `content` atomically, with `torch.save` unless it is bytes. Return any error text."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_file(path) as file:
            if isinstance(content, bytes):
                file.write(content)
            else:
                torch.save(content, file)
    except Exception as error:
        return describe_error(error)
    return None
