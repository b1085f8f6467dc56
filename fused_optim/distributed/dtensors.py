"""Converts between a DTensor parameter's global tensor and this rank's shard of it."""

from typing import Any

import torch
from torch import Tensor

from fused_optim.distributed.collectives import redistribute
from mta.runtime.tensors import is_dtensor


def wrap_as_dtensor(local: Tensor, param: Any, shape: tuple[int, ...] | None = None, placements: Any = None) -> Tensor:
    """Wraps a local shard in a DTensor on the mesh of `param`. Returns it unchanged if `param` is a plain tensor."""
    if not is_dtensor(param):
        return local
    global_tensor = torch.empty(param.shape if shape is None else shape, device="meta")
    # Not from_local, which would move paged state to the GPU.
    meta = type(param._spec.tensor_meta)(global_tensor.shape, global_tensor.stride(), local.dtype)
    spec = type(param._spec)(param.device_mesh, placements or param.placements, meta)
    return type(param)(local, spec, requires_grad=False)


def get_reduced_placements(placements: Any, dim: int) -> tuple[Any, ...]:
    """The placements of a tensor after a reduction has removed dimension `dim`."""
    from torch.distributed.tensor import Replicate

    def shift_placement(placement: Any) -> Any:
        if getattr(placement, "dim", -1) < dim:
            return placement
        if placement.dim == dim:
            return Replicate()
        strided = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
        return type(placement)(placement.dim - 1, **strided)

    return tuple(map(shift_placement, placements))


def get_local_shard(value: Any, param: Any) -> Any:
    """Inverts `wrap_as_dtensor`. A plain tensor with the global shape of a sharded `param` is sliced like it."""
    if is_dtensor(value):
        if not is_dtensor(param):
            from torch.distributed.tensor import Replicate

            return redistribute(value, value.device_mesh, [Replicate()] * value.device_mesh.ndim).to_local()
        return (redistribute(value, param.device_mesh, param.placements) if value.dim() else value).to_local()
    if is_dtensor(param) and isinstance(value, Tensor) and value.dim() and value.shape == param.shape:
        return slice_local_shard(value, param)
    return value


def slice_local_shard(global_tensor: Tensor, param: Any) -> Tensor:
    """Slices this rank's shard out of a replicated plain tensor, with the placements of the DTensor `param`."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(global_tensor.detach(), param.device_mesh, param.placements, src_data_rank=None).to_local()
