"""Measures and scales gradients outside a step, for clipping and for the scaler."""

from typing import Any

import torch
from torch import Tensor

from fused_optim.distributed import sharding
from fused_optim.distributed.shard_reduction import ShardReduction
from fused_optim.step.sparse import has_sparse_gradient
from mta.kernel import RESULT_NAMES, Kernel, Specialization
from mta.ops.formulas import compute_clip_factor
from mta.runtime.launch import Arguments, TensorBatch, launch_schedule
from mta.runtime.tensors import UnsupportedLayout, is_dtensor
from mta.tracing import Proxy, get_current_tracer, sum_over_all


@Kernel
def _clip(grad: Proxy, *, max_norm: Proxy, needs_finite_norm: bool) -> Proxy:
    norm = sum_over_all(grad * grad).sqrt()
    factor = compute_clip_factor(norm, max_norm)
    get_current_tracer().skip_if(factor == 1)
    if needs_finite_norm:
        get_current_tracer().skip_if(~(norm <= torch.finfo(torch.float32).max))
    grad.mul_(factor)
    return norm


@Kernel
def _unscale(grad: Proxy, *, inverse_scale: Proxy) -> Proxy:
    squares = sum_over_all(grad * grad)
    grad.mul_(inverse_scale)
    return ~squares.isfinite()


def _get_grad_values(param: Any) -> Tensor:
    """Returns its gradient's values. A sparse one has the right norm only once each of its rows is listed once."""
    if not has_sparse_gradient(param):
        return param.grad
    param.grad = param.grad.coalesce()
    return param.grad._values()


class Gradients:
    """The gradients of some parameters. It raises TypeError for any that the kernels do not take, such as fp64."""

    def __init__(self, params: list[Tensor]) -> None:
        if sharding.is_distributed():
            for param in params:
                if (
                    is_dtensor(param.grad)
                    and (placed := sharding.redistribute_grad(param.grad, param)) is not param.grad
                ):
                    param.grad = placed
        grads = [grad for param in params if (grad := param.grad) is not None]
        signature = _unscale.specialize().signature
        try:
            self._batches = signature.get_batches([grads], True)
        except UnsupportedLayout:  # Looking for sparse gradients first would slow every other call.
            self._batches = signature.get_batches(
                [[_get_grad_values(param) for param in params if param.grad is not None]], True
            )
        self._params = params

    def clip(self, max_norm: float, needs_finite_norm: bool, sharded_over: Any) -> Tensor:
        """Returns their norm from before. With `needs_finite_norm`, they stay as they are unless it is finite."""
        return self._launch(_clip.specialize(needs_finite_norm=needs_finite_norm), {"max_norm": max_norm}, sharded_over)

    def unscale(self, inverse_scale: Tensor, sharded_over: Any) -> Tensor:
        """Multiplies them in place. Returns 1 if any of them, on any rank, was not finite, and otherwise 0."""
        return self._launch(_unscale.specialize(), {"inverse_scale": inverse_scale}, sharded_over)

    def _launch(self, variant: Specialization, arguments: Arguments, sharded_over: Any) -> Tensor:
        # A rank without gradients still takes part in the collectives.
        batches = self._batches or [
            TensorBatch(torch.empty(0, device=self._params[0].device if self._params else None), {}, {})
        ]
        all_reduce = None
        if sharding.is_distributed():
            all_reduce = ShardReduction(
                self._params, sharded_over, owners=[param.grad for param in self._params]
            ).get_hook()
        result = torch.empty((), dtype=torch.float32, device=batches[0].device)
        launch_schedule(batches, variant.schedule, arguments, {RESULT_NAMES[0]: result}, all_reduce)
        return result
