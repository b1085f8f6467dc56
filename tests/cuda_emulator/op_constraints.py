"""The device checks and host synchronizations of torch's CUDA kernels, which its CPU kernels do not perform."""

from functools import cache

import torch
from torch import Tensor

aten = torch.ops.aten

INDEXING_OPS = {aten.index, aten._index_put_impl_}
# The host needs values from the device, for the result itself or for its shape.
DATA_DEPENDENT_OPS = {
    aten._unique, aten._unique2, aten.bincount, aten.equal, aten.masked_select, aten.nonzero, aten.unique_consecutive,
    aten.unique_dim,
}  # fmt: skip


@cache
def _accepts_cpu_scalars(op):
    """Pointwise ops and a few others accept a zero-dimensional CPU tensor as a scalar."""
    name = op.overloadpacket.__name__
    functional = getattr(aten, name.removesuffix("_"), op.overloadpacket)
    is_pointwise = any(torch.Tag.pointwise in getattr(functional, overload).tags for overload in functional.overloads())
    other_prefixes = ("_fused_", "fill_", "floor_divide", "index_fill", "masked_fill")
    return is_pointwise or name.startswith(other_prefixes)


def uses_foreach_slow_path(op, tensors):
    """With tensors on several devices, a foreach op calls the per-tensor op, which does its own device check."""
    return op.overloadpacket.__name__.startswith("_foreach_") and len({tensor.device for tensor in tensors}) > 1


def check_devices(op, args, tensors, device):
    if op is aten.copy_.default:
        return
    if op.overloadpacket in INDEXING_OPS:
        # torch copies CPU indices to the device, and also a zero-dimensional value.
        mismatched = [tensor for tensor in tensors if tensor.device != device and (tensor.is_cuda or tensor is args[0])]
        mismatched += [tensor for tensor in args[2:3] if tensor.is_cpu and tensor.dim()]
    else:
        mutated = args[0] if op._schema.is_mutable and args and op._schema.arguments[0].is_write else None
        mismatched = [
            tensor
            for tensor in tensors
            if tensor.device != device
            and (tensor.is_cuda or tensor.dim() or tensor is mutated or not _accepts_cpu_scalars(op))
        ]
    if mismatched:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {op} found {device} and {mismatched[0].device}"
        )


def requires_host_sync(op, args):
    if op is aten.copy_.default:
        is_blocking = not any(args[2:])
        return is_blocking and isinstance(args[1], Tensor) and args[0].is_cuda != args[1].is_cuda and args[0].numel()
    if op.overloadpacket in INDEXING_OPS:
        return any(
            tensor.is_cpu or tensor.dtype in (torch.bool, torch.uint8) for tensor in args[1] if tensor is not None
        )
    return op.overloadpacket in DATA_DEPENDENT_OPS


def check_capturable(op, tensors):
    if op is aten.copy_.default and any(tensor.is_cpu and not tensor.is_pinned() for tensor in tensors):
        raise RuntimeError("Cannot copy between CPU and CUDA tensors during capture unless the CPU tensor is pinned")


@cache
def has_generator_argument(op):
    return any(argument.name == "generator" and argument.kwarg_only for argument in op._schema.arguments)
