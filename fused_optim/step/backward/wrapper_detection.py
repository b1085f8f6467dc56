"""Detects DistributedDataParallel and GradScaler during backward. Neither calls the optimizer before `step()`."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fused_optim import patching
from fused_optim.step.backward import validation
from mta.caching import cache_once

OWNERS: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""What steps each parameter in backward, by the parameter's id."""


class _ScaledBackward:
    """Only autograd holds it, so it also goes away with a backward that fails."""

    def __call__(self) -> None:
        _SCALED.discard(self)


_SCALED: WeakSet[_ScaledBackward] = WeakSet()


def queue_backward_callback(callback: Callable[[], None]) -> None:
    """With reentrant checkpoints, that is the end of the innermost backward."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_backward_scaled() -> bool:
    """Whether the running backward has come through a GradScaler's `scale`."""
    return bool(_SCALED)


@cache_once
def install_patches() -> None:
    """Wraps a method of each, once. They do nothing new while no optimizer steps in backward."""
    _patch_scalers(torch.amp.GradScaler)
    torch.amp.GradScaler.__init_subclass__ = classmethod(_patch_scalers)  # type: ignore[assignment]
    patching.wrap_on_import("torch.nn.parallel.distributed", {"DistributedDataParallel._pre_forward": _pre_forward})


def _patch_scalers(cls: Any) -> None:
    """Wraps `scale` in `cls` and its subclasses, because an override may not call the inherited method."""
    if original := vars(cls).get("scale"):

        @wraps(original)
        def scale(self: Any, *args: Any, **kwargs: Any) -> Any:
            scaled = original(self, *args, **kwargs)
            if OWNERS and self.is_enabled():
                _add_scale_hooks(scaled)
            return scaled

        cls.scale = scale
    for subclass in cls.__subclasses__():
        _patch_scalers(subclass)


@torch._disable_dynamo
def _add_scale_hooks(scaled: Any) -> None:
    for each in tree_leaves(scaled):
        if isinstance(each, Tensor) and each.requires_grad:
            each.register_hook(_record_scaled_backward)


@torch._disable_dynamo
def _record_scaled_backward(_: Tensor) -> None:
    _SCALED.add(token := _ScaledBackward())
    # Queued twice, so that it outlasts the final callback in which FSDP2 reduces the root module's gradients.
    queue_backward_callback(partial(queue_backward_callback, token))


def _pre_forward(original: Callable[..., Any], self: Any, *inputs: Any, **kwargs: Any) -> Any:
    if OWNERS and torch.is_grad_enabled():
        _check_not_stepped_in_backward(self)
    return original(self, *inputs, **kwargs)


@torch._disable_dynamo
def _check_not_stepped_in_backward(ddp: Any) -> None:
    if any(id(param) in OWNERS for param in ddp._module_parameters if param.requires_grad):
        raise RuntimeError(validation.DDP_ERROR)
