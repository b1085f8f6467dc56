"""Interprets `sharded_over`, and gives access to this rank's shard of a parameter."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fused_optim.distributed import collectives, ddp
from fused_optim.groups import REPLICATED, WORLD
from mta.runtime.tensor_subclasses import get_wrapped_tensor
from mta.runtime.tensors import is_dtensor

# Replaces `sharded_over` if no norm is needed and the ranks only agree on overflow. It suits replicas and shards.
OVERFLOW_ONLY = "overflow only"


def is_distributed() -> bool:
    """Whether torch.distributed is running with more than one process."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def redistribute_grad(grad: Any, param: Any) -> Any:
    """Returns a DTensor gradient with the placements of its parameter. A `Partial` placement is reduced."""
    # The public accessors take twice as long as `_spec`, for every parameter at every step.
    if grad._spec.placements == param._spec.placements:
        return grad
    return collectives.redistribute(grad, param.device_mesh, param.placements)


def get_local_param_and_grad(param: Any, grad: Any) -> tuple[Tensor, Tensor, torch.Size]:
    """For a tensor subclass: returns the local shards of `param` and `grad`, and the global shape."""
    if not is_dtensor(param):
        return _unwrap_subclass(param), grad, param.shape
    if type(grad) is not type(param) and not is_dtensor(grad):
        raise TypeError(f"grad of a DTensor parameter of shape {tuple(param.shape)} is a {type(grad).__name__}")
    if type(local := param._local_tensor) is not Tensor:
        local = _unwrap_subclass(local)
    return local, redistribute_grad(grad, param)._local_tensor, param._spec.tensor_meta.shape


def _unwrap_subclass(weight: Tensor) -> Tensor:
    """The extension would unwrap it too, but caches launches only for plain tensors."""
    return weight if (inner := get_wrapped_tensor(weight)) is None else inner


def has_dtensors(params: Sequence[Tensor]) -> bool:
    """Whether any of `params` is a DTensor, with a fast path for plain tensors."""
    return not set(map(type, params)) <= {Tensor, torch.nn.Parameter} and any(map(is_dtensor, params))


def get_process_group(sharded_over: Any) -> Any:
    """The process group whose ranks hold different parts of the model, or None if `sharded_over` names none."""
    if sharded_over in (None, REPLICATED, OVERFLOW_ONLY):
        return None
    return dist.group.WORLD if sharded_over == WORLD else sharded_over


def is_sharding_known(params: Iterable[Any]) -> bool:
    """Whether all `params` are DTensors and one of their meshes spans all ranks, so that no rank holds other ones."""
    meshes = {param.device_mesh if is_dtensor(param) else None for param in params}
    sizes = {0 if mesh is None or mesh.get_coordinate() is None else mesh.size() for mesh in meshes}
    return 0 not in sizes and dist.get_world_size() in sizes


def resolve_overflow_group(params: Iterable[Tensor], sharded_over: Any) -> Any:
    """Returns the `sharded_over` value for the overflow check: the user's, or else one that covers all ranks.

    Returns None if all ranks agree already: through the reductions over a mesh, or because DDP has averaged the
    gradients. Another collective would not be shadowed by `DistributedDataParallel.join`.
    """
    if sharded_over is not None or not is_distributed():
        return sharded_over
    params = list(params)
    return None if is_sharding_known(params) or ddp.are_reduced_on_all_ranks(params) else OVERFLOW_ONLY


def check_sharding_is_declared(params: Iterable[Tensor], sharded_over: Any) -> None:
    """Raises if `sharded_over` is None although the sharding of `params` cannot be inferred.

    Neither a plain tensor nor a submesh shows whether the other ranks hold replicas or other parts. A rank without
    tensors needs `sharded_over` too.
    """
    if sharded_over is None and is_distributed() and not is_sharding_known(params):
        raise ValueError(
            "sharded_over is None, but max_grad_norm, skip_nonfinite and global sums need it for plain tensors, and "
            'for meshes that leave out some ranks. Pass sharded_over="replicated" if this rank or its mesh has all the '
            "gradients (DDP). If the ranks hold different parts (FSDP1, ZeroRedundancyOptimizer, pipeline stages), "
            'pass sharded_over="world" or their process group'
        )


def reduce_over_mesh(tensor: Any, mesh: Any, operation: str = "sum") -> None:
    """Reduces a tensor in place over all ranks of a device mesh. `operation` is "sum" or "max"."""
    op = getattr(dist.ReduceOp, operation.upper())
    for group in [None] if mesh.size() == dist.get_world_size() else mesh.get_all_groups():
        collectives.all_reduce(tensor, op, group)


def reduce_global_sum(partials: list[Tensor], device: torch.device | None, sharded_over: Any) -> Tensor:
    """Sums `partials` across devices and, if `sharded_over` names a process group, across its ranks."""
    total = partials[0] if partials else torch.zeros((), dtype=torch.float64, device=device)
    for partial in partials[1:]:
        total = total + partial.to(total.device)
    if sharded_over in (None, REPLICATED) or not is_distributed():
        return total
    group = get_process_group(sharded_over)
    # Every rank must send the same dtype through the same backend, regardless of its local gradients.
    preferred_device = next((partial.device for partial in partials if partial.is_cuda), total.device)
    global_sum = total.to(collectives.get_common_device(group, preferred_device), torch.float64, copy=True)
    dist.all_reduce(global_sum, group=group)
    global_sum = global_sum.to(total.device)
    if sharded_over == OVERFLOW_ONLY:
        return total + 0 * global_sum  # NaN if any rank overflowed, and otherwise this rank's total.
    return global_sum
