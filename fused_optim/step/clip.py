"""Gradient clipping for optimizers that cannot do it inside their step."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fused_optim.distributed import flat_buffers, sharding
from fused_optim.distributed.replicas import ReplicaCheck
from fused_optim.step.gradients import Gradients
from fused_optim.step.reduction_scope import check_sharded_over

_REPLICAS = ReplicaCheck()


@torch._disable_dynamo
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    sharded_over: Any = None,
) -> Tensor:
    """As torch's: scales the gradients in place, and returns their norm from before, here always a plain fp32 tensor.

    The norm of DTensors is global. If other ranks hold other parts of the model, name them in `sharded_over`.
    Other norms, and gradients that the kernels do not take, are left to torch.
    """
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    max_norm = float(max_norm)
    check_sharded_over(sharded_over)
    group = sharding.get_process_group(sharded_over)
    if sharding.is_distributed() and flat_buffers.has_fsdp1_shards(params):
        flat_buffers.check_fsdp1_group(group)
    try:
        gradients = Gradients(params) if float(norm_type) == 2 else None
    except TypeError:
        gradients = None
    if gradients is None:
        if group is not None:
            raise ValueError("sharded_over needs norm_type=2 and fp32, fp16 or bf16 gradients")
        return torch.nn.utils.clip_grad_norm_(params, max_norm, norm_type, error_if_nonfinite, foreach)

    if group is not None and sharding.is_distributed():
        _REPLICAS.count_replicas(params, group, must_be_shards=True)
    norm = gradients.clip(max_norm, bool(error_if_nonfinite), sharded_over)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"the total norm of the gradients is non-finite ({norm.item()}), so they cannot be clipped")
    return norm
