"""Lightning's entry points.

Every Lightning `Trainer` imports this module, so it loads nothing until the user opts in.
"""

from stepmeter.launch.environment import opted_in


def lightning_callbacks() -> list[object]:
    if not opted_in():
        return []
    from stepmeter.lightning.unified import OptIn

    return [OptIn()]


def pytorch_lightning_callbacks() -> list[object]:
    if not opted_in():
        return []
    from stepmeter.pytorch_lightning import OptIn

    return [OptIn()]
