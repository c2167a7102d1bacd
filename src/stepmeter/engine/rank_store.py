"""The store that torch.distributed already has, which answers while the collectives are stuck.

It does not while its host is stopped, and then blocks beyond its own timeout. So each call to it
needs a thread that can be left behind, such as that of `call_within`.
"""

from typing import Any

import torch.distributed as dist


def connect_to_store() -> Any:
    """A connection of the caller's own, since training may be stuck on the shared one."""
    shared: Any = dist.distributed_c10d._get_default_store()
    # Older releases have no other.
    return shared.clone() if hasattr(shared, "clone") else shared
