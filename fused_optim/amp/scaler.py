"""Dynamic loss scaling that costs our optimizers no pass of its own."""

from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_pre_hooks

from fused_optim.distributed import ddp, sharding
from fused_optim.groups import iter_params
from fused_optim.optimizer import FusedOptimizer
from fused_optim.step.gradients import Gradients
from fused_optim.step.hooks import is_own_step
from fused_optim.step.unscaling import widen_gradients
from mta.ops import update_scale_hysteresis


class GradScaler(torch.amp.GradScaler):
    """torch's scaler, with the same calls and checkpoint.

    With one of our optimizers, the step itself finds overflow and unscales, and the host never waits. The scale backs
    off after `hysteresis` overflows in a row. All ranks agree on overflow, or those of `process_group` if it is given.
    The step leaves the gradients unscaled, unless `leave_grads_scaled` lets it save the time of writing them.
    The other arguments are torch's.
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        *,
        hysteresis: int = 1,
        process_group: Any = None,
        leave_grads_scaled: bool = False,
    ) -> None:
        if not isinstance(hysteresis, int) or hysteresis < 1:
            raise ValueError(f"hysteresis must be an integer from 1, not {hysteresis!r}")
        super().__init__(device, init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        ddp.track_wrappers()
        self._hysteresis = hysteresis
        self._overflows_left: Tensor | int = hysteresis
        self._process_group = process_group
        self._leave_grads_scaled = leave_grads_scaled

    def _lazy_init_scale_growth_tracker(self, dev: torch.device) -> None:
        super()._lazy_init_scale_growth_tracker(dev)
        self._overflows_left = torch.full((), int(self._overflows_left), dtype=torch.int32, device=dev)

    @torch._disable_dynamo
    def _unscale_grads_(
        self, optimizer: Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        params = [param for group in optimizer.param_groups for param in group["params"]]
        process_group = sharding.resolve_overflow_group(
            params, getattr(optimizer, "sharded_over", None) or self._process_group
        )
        try:
            gradients = Gradients(params)
        except TypeError:  # Gradients of fp64, of a stock optimizer.
            if any(param.is_cpu for param in params):
                # torch would copy these two from the GPU without waiting, and then use them on the CPU at once.
                inv_scale, found_inf = inv_scale.cpu(), found_inf.cpu()
            flags = super()._unscale_grads_(optimizer, inv_scale, found_inf, True).values()
            squares = sharding.reduce_global_sum(
                [torch.where(flag > 0, torch.inf, 0.0) for flag in flags], found_inf.device, process_group
            )
            overflowed = squares.isfinite().logical_not().float()
        else:
            overflowed = gradients.unscale(inv_scale, process_group)
        return {overflowed.device: overflowed}

    @torch._disable_dynamo
    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not self._enabled or "closure" in kwargs:
            return super().step(optimizer, *args, **kwargs)
        if not _has_unwrapped_step(optimizer):
            return self._step_unfused(optimizer, *args, **kwargs)
        scale, _ = self._check_scale_growth_tracker("step")
        record = self._per_optimizer_states[id(optimizer)]
        if record["stage"] is OptState.STEPPED:
            raise RuntimeError("step() has already been called since the last update().")
        scaling = optimizer.step_executor.loss_scaling
        scaling.process_group = self._process_group
        if record["stage"] is OptState.UNSCALED:
            (found_inf,) = record["found_inf_per_device"].values()
            scaling.gate = {"found_inf": found_inf}
        else:
            scaling.gate = {"loss_scale": scale, "leave_grads_scaled": self._leave_grads_scaled}
        try:
            result = optimizer.step(*args, **kwargs)
        finally:
            scaling.gate = None
        assert optimizer.step_skipped is not None
        record["found_inf_per_device"] = {optimizer.step_skipped.device: optimizer.step_skipped.float()}
        record["stage"] = OptState.STEPPED
        return result

    def _step_unfused(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """torch's step would pass scaled gradients to the code around ours, if the optimizer can unscale them."""
        is_scaled = self._per_optimizer_states[id(optimizer)]["stage"] is OptState.READY
        if not (is_scaled and hasattr(optimizer, "step_executor")):
            return super().step(optimizer, *args, **kwargs)
        with widen_gradients(iter_params(optimizer.param_groups)):
            self.unscale_(optimizer)
            return super().step(optimizer, *args, **kwargs)

    @torch._disable_dynamo
    def update(self, new_scale: float | Tensor | None = None) -> None:
        if not self._enabled or new_scale is not None or self._hysteresis == 1:
            return super().update(new_scale)
        scale, growth_tracker = self._check_scale_growth_tracker("update")
        flags = [
            flag.to(scale.device)
            for record in self._per_optimizer_states.values()
            for flag in record["found_inf_per_device"].values()
        ]
        if not flags:
            raise RuntimeError("No inf checks were recorded prior to update.")
        assert isinstance(self._overflows_left, Tensor)
        update_scale_hysteresis(
            scale, growth_tracker, self._overflows_left, sum(flags[1:], flags[0]),
            self._growth_factor, self._backoff_factor, self._growth_interval, self._hysteresis,
        )  # fmt: skip
        self._per_optimizer_states.clear()
        return None

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if self._enabled and self._hysteresis > 1:
            state |= {"hysteresis": self._hysteresis, "_overflows_left": int(self._overflows_left)}
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._hysteresis = state_dict.get("hysteresis", self._hysteresis)
        left = state_dict.get("_overflows_left", self._hysteresis)
        self._overflows_left = self._overflows_left.fill_(left) if isinstance(self._overflows_left, Tensor) else left


def _has_unwrapped_step(optimizer: Optimizer) -> TypeGuard[FusedOptimizer]:
    """Other code before the step, in a wrapper, a subclass or a hook, expects what torch's scaler would give it."""
    return (
        isinstance(optimizer, FusedOptimizer)
        and is_own_step(optimizer.step)
        and not optimizer._optimizer_step_pre_hooks
        and not _global_optimizer_pre_hooks
    )
