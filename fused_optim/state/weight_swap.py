"""Makes weights that were changed outside a step reach the copies which trainers keep of them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fused_optim import callbacks
from fused_optim.distributed.flat_buffers import OriginalParams
from fused_optim.distributed.sharding import has_dtensors
from fused_optim.groups import Group


def check_model_uses_params(original_params: OriginalParams, groups: list[Group], method_name: str) -> None:
    """Raises if writing the parameters in `groups` would not change the model."""
    if original_params.are_replaced(groups):
        raise ValueError(
            f"a trainer such as DeepSpeed has replaced the parameters with flat buffers, and runs the model on its own "
            f"copies of the weights, which {method_name} cannot reach"
        )


@contextmanager
def publish_weights(optimizer: Any, params: list[Tensor]) -> Iterator[None]:
    """The block writes `params`. Every method that does so outside a step uses this, also if it raises."""
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        callbacks.run_callbacks(callbacks.AFTER_WEIGHT_CHANGE, optimizer, params)
        if has_dtensors(params):
            _drop_gathered_weights()


def _drop_gathered_weights() -> None:
    """After a forward pass, FSDP2 keeps the gathered weights of its root module, and would use them for the next."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return
    from torch.distributed._composable_state import _module_state_mapping

    for module in list(_module_state_mapping):  # A parameter has no reference to its module.
        if isinstance(module, fsdp.FSDPModule):
            module.reshard()
