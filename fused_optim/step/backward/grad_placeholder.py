"""The value of `param.grad` between a parameter's update in backward and `step()`.

With None there, clipping, unscaling and all-reducing would silently do nothing.
"""

from typing import Any

import torch
from torch import Tensor

from fused_optim.distributed.dtensors import wrap_as_dtensor
from mta.runtime.tensors import is_dtensor

SECOND_GRADIENT_ERROR = (
    "a parameter got another gradient after step_in_backward had updated it. Call optimizer.step() after each "
    "backward, and put those that only add to the gradients inside `with optimizer.accumulate():`. If this is one "
    "backward, it adds to that parameter in pieces, as with a weight that is used inside and outside a reentrant "
    "checkpoint, or an FSDP2 module that runs twice: pass use_reentrant=False, or name the parameter in "
    "step_in_backward(defer=...)"
)
FREED_GRADIENT_ERROR = (
    "step_in_backward has applied this gradient and freed it, so it cannot be clipped, unscaled, reduced or read. "
    "Use the options adaptive_clipping, skip_nonfinite_tensors and track_norms, or call step_in_backward(False)"
)


class FreedGradient(Tensor):
    """Has a gradient's shape, dtype and device, but no memory. Every operation on it raises, except a move."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tensor:  # type: ignore[override]
        if func is torch.ops.aten._to_copy.default and (kwargs or {}).get("device", args[0].device) != args[0].device:
            # `Module.to` moves the gradients with the weights.
            return _create_placeholder(args[0].shape, kwargs.get("dtype") or args[0].dtype, kwargs["device"])
        is_in_backward = torch._C._current_graph_task_id() >= 0
        is_addition = func.overloadpacket in (torch.ops.aten.add_, torch.ops.aten.add)
        raise RuntimeError(SECOND_GRADIENT_ERROR if is_in_backward and is_addition else FREED_GRADIENT_ERROR)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FreedGradient(shape={tuple(self.shape)})"


@torch.inference_mode(False)  # It is kept for later steps.
def make_placeholder(grad: Any) -> Tensor:
    """For a DTensor it is a DTensor too, because FSDP2 accepts nothing else."""
    local = grad._local_tensor if is_dtensor(grad) else grad
    return wrap_as_dtensor(_create_placeholder(local.shape, local.dtype, local.device), grad)


def _create_placeholder(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return Tensor._make_wrapper_subclass(FreedGradient, shape, dtype=dtype, device=device)


def is_placeholder(grad: Any) -> bool:
    """Whether `make_placeholder` has made this."""
    local = getattr(grad, "_local_tensor", grad)
    # Assigning to its `data` keeps the class, but gives it memory.
    return type(local) is FreedGradient and not local.data_ptr()
