"""Connects to torch.distributed's key-value store, which works while collectives are stuck.

If the process that hosts the store is stopped, a call blocks beyond the store's own timeout. So
each call needs a thread that can be abandoned, such as that of `call_within`.
"""

from typing import Any

import torch.distributed as dist


def connect_to_store() -> Any:
    """Open a separate connection to the store, since training may be stuck on the shared one."""
    shared: Any = dist.distributed_c10d._get_default_store()
    # Older releases of torch cannot clone a store.
    return shared.clone() if hasattr(shared, "clone") else shared
