"""What a worker can tell of the torchrun that started it."""

import os
import zlib
from pathlib import Path


def torchrun_id() -> int | None:
    """Return an id of this torchrun that stays the same when it restarts its workers.

    `TORCHELASTIC_RUN_ID` cannot be used, because it is often `none`.
    """
    # The path is <a new temporary folder>/attempt_N/<rank>/error.json.
    folders = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parents
    return zlib.crc32(os.fsencode(folders[2])) if len(folders) > 2 else None
