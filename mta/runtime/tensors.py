"""The slow paths that the extension calls for a tensor that is not plain and dense."""

import sys
from collections.abc import Callable
from functools import lru_cache, partial
from operator import mul
from typing import Any

import torch
from torch import Tensor

from mta.runtime.tensor_subclasses import get_wrapped_tensor


def is_dtensor(value: object) -> bool:
    """Whether `value` is a DTensor."""
    # Importing DTensor takes a second, and no instance exists before the import.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def unwrap_tensor(value: Any, label: str) -> Tensor:
    """Returns a plain tensor that aliases `value`. `label` names it in errors."""
    if type(value) in (Tensor, torch.nn.Parameter):
        return value
    if not isinstance(value, Tensor):
        raise TypeError(f"{label} is a {type(value).__name__}, not a tensor")
    if is_dtensor(value):
        return unwrap_tensor(value._local_tensor, label)  # type: ignore[attr-defined]
    if type(value).__name__ == "AsyncCollectiveTensor":
        return unwrap_tensor(value.wait(), label)  # type: ignore[attr-defined]
    if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__ or torch.nn.parameter.is_lazy(value):
        if (inner := get_wrapped_tensor(value)) is not None:
            return unwrap_tensor(inner, label)
        raise TypeError(f"{label} is a {type(value).__name__}, a subclass whose storage may not hold its values")
    with torch._C.DisableTorchFunctionSubclass():
        return value.detach().as_subclass(Tensor)


def check_supported(tensor: Tensor, label: str) -> None:
    """Raises if the layout, device, dtype or storage of `tensor` prevents a kernel from accessing it."""
    if tensor.layout != torch.strided or tensor.is_nested:
        layout = "nested" if tensor.is_nested else tensor.layout
        raise UnsupportedLayout(f"{label} has layout {layout}; sparse and other layouts are not supported")
    check_device(tensor.device, label)
    if tensor.is_quantized:
        raise TypeError(f"{label} has dtype {tensor.dtype}, which is not supported")
    if torch._C._has_storage(tensor):
        check_storage_size(tensor, label)


def check_device(device: torch.device, label: str) -> None:
    """Raises unless `device` is the CPU or an NVIDIA GPU. A ROCm build of torch calls AMD GPUs "cuda" too."""
    message = f"{label} is on {device}; only the CPU and NVIDIA GPUs are supported"
    if device.type not in ("cpu", "cuda"):
        raise TypeError(message)
    if device.type == "cuda" and torch.version.hip:
        raise TypeError(f"{message}. This torch is built for ROCm {torch.version.hip}, and AMD GPUs are not supported")


class UnsupportedDtype(TypeError):
    """An operand's dtypes match none of its formats."""


class UnsupportedLayout(TypeError, NotImplementedError):
    """It is also a RuntimeError, which torch's and apex's optimizers raise for a sparse gradient."""


def check_storage_size(tensor: Tensor, label: str) -> None:
    """Raises if the tensor extends past the end of its storage."""
    strides = tensor.stride()
    last_offset = tensor.storage_offset() + sum(map(mul, tensor.shape, strides)) - sum(strides)
    nbytes = tensor.untyped_storage().nbytes()
    if tensor.numel() and (last_offset + 1) * tensor.element_size() > nbytes:
        raise ValueError(f"{label} has shape {tuple(tensor.shape)}, but its storage was freed or cut to {nbytes} bytes")


def check_no_self_overlap(tensor: Tensor, label: str) -> None:
    """Raises if two elements of the tensor have the same address."""
    extent, is_nested = 1, True
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        is_nested &= size == 1 or stride >= extent
        extent += (size - 1) * stride
    if is_nested:
        return
    shape, strides, numel = tuple(tensor.shape), tensor.stride(), tensor.numel()
    if numel > extent or torch.arange(extent).as_strided(shape, strides).unique().numel() < numel:
        raise ValueError(f"{label} is written, but overlaps itself: shape {shape}, strides {strides}")


@lru_cache(maxsize=1024)
def find_overlap(views: tuple[tuple[tuple[int, ...], tuple[int, ...], int, bool], ...]) -> tuple[int, int] | None:
    """Returns the indices of two views that share a byte which at least one of them writes.

    A view is its shape, strides and offset in bytes, and whether it is written. The cache serves later steps.
    """
    size = max(offset + sum(map(mul, shape, strides)) - sum(strides) + 1 for shape, strides, offset, _ in views)
    mask = torch.zeros(size, dtype=torch.bool, device="cpu")
    view_masks = [mask.as_strided(shape, strides, offset) for shape, strides, offset, _ in views]
    written = [index for index, view in enumerate(views) if view[-1]]
    for index in sorted(range(len(views)), key=lambda index: not views[index][-1]):
        if view_masks[index].any():
            mask.zero_()
            view_masks[index].fill_(True)
            return index, next(other for other in written if other != index and view_masks[other].any())
        if views[index][-1]:
            view_masks[index].fill_(True)
    return None


def check_writable(tensor: Tensor, label: str) -> None:
    """Raises if torch would reject a copy into `tensor`."""
    check_no_self_overlap(tensor, label)
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{label} is an inference tensor, which cannot be written outside inference mode")


def make_dense_copy(
    tensor: Tensor, order: Tensor | None, label: str, copy_backs: list[Callable[[], object]] | None
) -> Tensor:
    """Returns a dense copy, strided like `order` or row-major. Appends the write-back to `copy_backs`, if given."""
    check_storage_size(tensor, label)
    tensor = tensor.detach()
    if copy_backs is not None:
        check_writable(tensor, label)
    if order is None:
        dense = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    else:
        dense = torch.empty_strided(order.shape, order.stride(), dtype=tensor.dtype, device=tensor.device)
    if copy_backs is not None:
        copy_backs.append(partial(tensor.copy_, dense))
    return dense.copy_(tensor)


def convert_input(value: Tensor, name: str, size: int, per_tensor: bool, device: torch.device) -> Tensor | float:
    """Returns a scalar input as a float if that needs no synchronization, and otherwise as a copy on `device`."""
    value = unwrap_tensor(value, name).detach()
    check_supported(value, name)
    if value.numel() != size or value.is_complex():
        raise ValueError(f"{name} must hold {size} real number(s), but is {value.dtype} of shape {tuple(value.shape)}")
    if not per_tensor and value.device.type == "cpu":
        return float(value)
    return value.to(device, torch.float32 if per_tensor else torch.float64, copy=True).resolve_neg().contiguous()
