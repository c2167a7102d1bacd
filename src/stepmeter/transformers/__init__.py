"""stepmeter for the Hugging Face `Trainer`."""

from stepmeter.transformers import _internals, opt_in
from stepmeter.transformers.monitor import Monitor, attach_if_monitor

__all__ = ["Monitor"]

_internals.call_when_added(attach_if_monitor)
opt_in.register()
