"""FSDP2 on CPU ranks: what each trainer needs for it, and its weights as whole tensors."""

import os

import torch.distributed as dist
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from torch.distributed.fsdp import fully_shard

_INIT_STATE = AcceleratorState.__init__


def trainer_arguments(state_dict_type="SHARDED_STATE_DICT"):
    """For Hugging Face. Call it on a rank: Accelerate would turn FSDP on only for GPUs."""

    def init(state, *args, fsdp_plugin=None, **kwargs):
        _INIT_STATE(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState._reset_state(reset_partial_state=True)
    AcceleratorState.__init__ = init
    # Accelerate reads these in older releases of transformers.
    os.environ.update(FSDP_VERSION="2", FSDP_STATE_DICT_TYPE=state_dict_type)
    config = {"version": 2, "fsdp_version": 2, "state_dict_type": state_dict_type}
    # Those releases turn it on by default, and it needs a GPU.
    config["sync_module_states"] = False
    return {"fsdp": "full_shard", "fsdp_config": config}


def shard(model):
    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))


def whole_weights(model):
    """Call it on all ranks."""
    state = model.state_dict()
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()}
