"""Finds the devices on which one process runs a model."""

import torch
from torch import nn


def devices_used(model: nn.Module, main: torch.device) -> tuple[torch.device, ...]:
    """The accelerators with the model's weights or `nn.DataParallel` replicas, or else `main`."""
    devices = {parameter.device for parameter in model.parameters()}
    for module in model.modules():
        if isinstance(module, nn.DataParallel):
            devices |= {torch.device(module.src_device_obj.type, i) for i in module.device_ids}
    accelerators = (device for device in devices if device.type not in ("cpu", "meta"))
    return tuple(sorted(accelerators, key=lambda device: device.index or 0)) or (main,)
