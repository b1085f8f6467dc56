"""The wrapper that torch puts around `step`, for its hooks and its profiler."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from fused_optim.groups import iter_params
from fused_optim.step.gradients import Gradients
from fused_optim.step.unscaling import widen_gradients


def wrap_step(func: Callable[..., Any]) -> Callable[..., Any]:
    """torch's own wrapper takes longer than a small step, so it is skipped without hooks and without a profiler."""
    with_hooks = Optimizer.profile_hook_step(func)
    is_overridden = not is_own_step(func)

    @wraps(func)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        has_pre_hooks = self._optimizer_step_pre_hooks or _global_optimizer_pre_hooks
        needs_torch_wrapper = (
            torch.compiler.is_compiling()
            or has_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_post_hooks
            or torch.autograd._profiler_enabled()
        )
        step = with_hooks if needs_torch_wrapper else func
        if (is_overridden or has_pre_hooks) and self.step_executor.loss_scaling.has_supported_amp_scaling:
            return _run_with_unscaled_gradients(self, partial(step, self, *args, **kwargs))
        return step(self, *args, **kwargs)

    return wrapper


def is_own_step(step: Callable[..., Any]) -> bool:
    """False for the `step` of a user's subclass or wrapper, which may read the gradients."""
    return (getattr(step, "__module__", None) or "").startswith("fused_optim.")


@torch._disable_dynamo
def _run_with_unscaled_gradients(optimizer: Any, step: Callable[[], Any]) -> Any:
    """If torch's GradScaler has left unscaling to the step, it happens before the user's code instead."""
    scaled = optimizer.step_executor.loss_scaling.find_scaler_argument(optimizer)
    if (scale := getattr(scaled, "grad_scale", None)) is None:
        return step()
    params = list(iter_params(optimizer.param_groups))
    with widen_gradients(params):
        Gradients(params).unscale(scale.double().reciprocal().float(), None)
        scaled.grad_scale = None
        return step()
