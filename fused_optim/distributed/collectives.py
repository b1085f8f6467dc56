"""Collectives for tensors on any device. NCCL rejects CPU tensors, so they are copied to a GPU and back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_MAX_KEY = 2**63 - 1


def _get_backends(group: Any) -> dict[str, str]:
    """Maps each device type to the name of the group's backend for it."""
    try:
        return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    except ValueError:  # torch did not create this group, or this rank is not in it.
        return {}


def _get_cuda_device(group: Any, device: torch.device) -> torch.device:
    bound_device = (group or dist.group.WORLD).bound_device_id  # type: ignore[union-attr]
    return bound_device or (device if device.type == "cuda" else torch.device("cuda", torch.cuda.current_device()))


def get_supported_device(group: Any, device: torch.device) -> torch.device:
    """`device` if the backend of `group` supports it, and otherwise a device that it supports."""
    backends = _get_backends(group)
    if device.type == "cpu" and "cpu" in backends:
        return device
    if "cuda" in backends:
        return _get_cuda_device(group, device)
    return torch.device("cpu") if "cpu" in backends else device


def get_common_device(group: Any, device: torch.device) -> torch.device:
    """As `get_supported_device`, but selects the same backend on all ranks even if their device types differ."""
    backends = _get_backends(group)
    if "cuda" in backends and backends["cuda"] != backends.get("cpu") and torch.cuda.is_initialized():
        return _get_cuda_device(group, device)
    return get_supported_device(group, device)


@contextmanager
def on_supported_device(tensor: Tensor, group: Any) -> Iterator[Tensor]:
    """Yields the operand of an in-place collective: `tensor`, or a copy that is written back on exit."""
    operand = tensor.to(get_supported_device(group, tensor.device))
    yield operand
    if operand is not tensor:
        tensor.copy_(operand)


def all_reduce(tensor: Tensor, op: Any, group: Any) -> None:
    """`torch.distributed.all_reduce` for a tensor on any device. A maximum propagates NaN, as `torch.amax` does."""
    with on_supported_device(tensor, group) as operand:
        if op != dist.ReduceOp.MAX or not operand.is_floating_point():
            dist.all_reduce(operand, op, group)
            return
        # gloo and NCCL drop NaN from a maximum of floats, so they get integer keys, of which NaN's is the largest.
        keys = _flip_negative_bits(operand.double().view(torch.int64)).masked_fill_(operand.isnan(), _MAX_KEY)
        dist.all_reduce(keys, op, group)
        operand.copy_(_flip_negative_bits(keys).view(torch.float64))


def _flip_negative_bits(bits: Tensor) -> Tensor:
    """Maps the bits of fp64 values to integers in the same order. It is its own inverse."""
    return torch.where(bits < 0, bits ^ _MAX_KEY, bits)


def redistribute(dtensor: Any, mesh: Any, placements: Any) -> Any:
    """`DTensor.redistribute` that also accepts offloaded or paged shards. The result stays on their device."""
    if dtensor.device_mesh == mesh and dtensor.placements == tuple(placements):
        return dtensor
    if dtensor.device_mesh.get_coordinate() is None:  # This rank is outside the mesh, and has no group.
        return dtensor.redistribute(mesh, placements)
    device = get_supported_device(dtensor.device_mesh.get_group(0), dtensor.device)
    return dtensor.to(device).redistribute(mesh, placements).to(dtensor.device)
