"""Makes FSDP1 gather a FusedOptimizer's checkpoint, and the weights that it has changed outside a step."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fused_optim import patching
from fused_optim.checkpoint import save
from fused_optim.distributed.flat_buffers import belongs_to_fsdp1
from fused_optim.state.store import StateStore
from mta.caching import cache_once


@cache_once
def patch_checkpoints() -> None:
    """Wraps that function, now or when its module is imported."""
    patching.wrap_on_import("torch.distributed.fsdp.fully_sharded_data_parallel", {"_optim_state_dict": _gather_state})


def drop_gathered_weights(_: object, params: list[Tensor]) -> None:
    """After a forward pass, FSDP1 keeps some gathered weights, and would use them for the next."""
    if not any(map(belongs_to_fsdp1, params)):
        return
    from torch.distributed.fsdp._flat_param import FlatParamHandle, HandleTrainingState

    # Neither a parameter nor a registry leads to its handle.
    for handle in [each for each in gc.get_objects() if type(each) is FlatParamHandle]:
        if handle.uses_sharded_strategy and handle._training_state is HandleTrainingState.IDLE:
            is_gathered = hasattr(handle.flat_param, "_full_param_padded") and not handle.needs_unshard()
            if is_gathered:
                handle.reshard(free_unsharded_flat_param=True)


def _gather_state(
    original: Callable[..., Any], model: Any, optim: Any, optim_state_dict: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """FSDP1 shards every tensor of the state like its parameter, and needs one dtype for all: it gets fp32 values."""
    fused = getattr(optim, "optimizer", optim)  # Accelerate wraps it.
    if isinstance(store := getattr(fused, "state_store", None), StateStore):
        state = dict(optim_state_dict["state"])
        for group, saved in zip(fused.param_groups, optim_state_dict["param_groups"], strict=True):
            for param, key in zip(group["params"], saved["params"], strict=True):
                if state.get(key) and belongs_to_fsdp1(param):
                    state[key] = save.decode_saved_state(store, param, state[key])
        optim_state_dict = optim_state_dict | {"state": state}
        # It gathers every moment into one buffer, and relies on the move to the CPU to copy each out of it.
        if kwargs.get("cpu_offload") and _computes_on_cpu(model):
            kwargs["cpu_offload"] = False
    return original(model, optim, optim_state_dict, *args, **kwargs)


def _computes_on_cpu(model: Any) -> bool:
    return any(getattr(module, "compute_device", None) == torch.device("cpu") for module in model.modules())
