"""Finds the plain tensor that stores the values of a wrapper subclass."""

import math
from typing import Any

import torch
from torch import Tensor

# The result is cached on the wrapper. A weak reference to the wrapper would prevent `Module.to` from swapping it.
_CACHE_KEY = "_mta_values_attribute"


def get_wrapped_tensor(wrapper: Any) -> Tensor | None:
    """Returns the inner tensor that equals `wrapper`, if `__tensor_flatten__` lists one."""
    if not hasattr(wrapper, "__tensor_flatten__") or type(wrapper).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return None
    # Flattening may synchronize with the device, so it runs once.
    if (name := vars(wrapper).get(_CACHE_KEY) or _find_values_attribute(wrapper)) is None:
        return None
    vars(wrapper)[_CACHE_KEY] = name
    inner = getattr(wrapper, name)
    return inner if _has_same_metadata(inner, wrapper) else None


def _has_same_metadata(inner: Any, wrapper: Tensor) -> bool:
    expected = (wrapper.shape, wrapper.dtype, wrapper.device)
    return isinstance(inner, Tensor) and (inner.shape, inner.dtype, inner.device) == expected


def _find_values_attribute(wrapper: Any) -> str | None:
    """A wrapper may scale, round or permute its inner tensor. So this wraps a sample, and checks the round trip."""
    names, context = wrapper.__tensor_flatten__()
    inner = {name: getattr(wrapper, name) for name in names}
    candidates = [name for name in names if _has_same_metadata(inner[name], wrapper)]
    if len(candidates) != 1 or not all(tensor.is_floating_point() or tensor.is_complex() for tensor in inner.values()):
        return None
    shape = [2] * wrapper.dim()
    sample = torch.arange(2, 2 + math.prod(shape), device="cpu").sqrt().neg().view(shape).to(wrapper.dtype)
    # The other inner tensors, such as a cached scale, are NaN, because they must not contribute to the values.
    attributes = {
        name: sample if name in candidates else torch.full(tensor.shape, math.nan, dtype=tensor.dtype, device="cpu")
        for name, tensor in inner.items()
    }
    try:
        with torch.no_grad():
            probe = type(wrapper).__tensor_unflatten__(attributes, context, sample.shape, sample.stride())
            return candidates[0] if torch.equal(torch.zeros_like(sample).copy_(probe), sample) else None
    except (AssertionError, RuntimeError, TypeError, ValueError):  # Such a class does more than forward operations.
        return None
