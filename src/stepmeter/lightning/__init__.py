"""stepmeter for `lightning.pytorch`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepmeter.lightning.unified import Monitor as Monitor
else:
    # Imported lazily: `stepmeter.pytorch_lightning` shares this package and must not need
    # `lightning`.
    def __getattr__(name: str) -> Any:
        if name != "Monitor":
            raise AttributeError(f"stepmeter.lightning has no {name!r}")
        from stepmeter.lightning.unified import Monitor

        return Monitor
