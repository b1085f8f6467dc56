"""Moves a Hugging Face Trainer's gradient clipping into the step, if the results are the same."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fused_optim.distributed.sharding import is_distributed, is_sharding_known
from fused_optim.groups import REPLICATED, iter_params
from fused_optim.optimizer import FusedOptimizer

_CLIPPING_METHODS = ("_clip_grad_norm", "_get_grad_norm")
# At these events a callback expects clipped gradients, but our step does not modify them.
_EVENTS_AROUND_STEP = ("on_pre_optimizer_step", "on_optimizer_step")


class ClippingInStep:
    """Replaces the two methods with which Trainer clips the gradients and computes their norm.

    Only they set the optimizer's `max_grad_norm`, and for one step. So a Trainer that does not call them clips by
    itself, and nothing is clipped twice.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._pending: tuple[FusedOptimizer, Tensor] | None = None
        trainer._clip_grad_norm, trainer._get_grad_norm = self._clip_grad_norm, self._get_grad_norm

    def finish_step(self) -> None:
        """Copies the step's gradient norm into the tensor that Trainer logs, without synchronizing."""
        if self._pending:
            (optimizer, logged_norm), self._pending = self._pending, None
            optimizer.max_grad_norm = None
            if optimizer.grad_norm is not None:
                logged_norm.copy_(optimizer.grad_norm)

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        if self._can_clip_in_step(model):
            return self._defer_to_step(self._trainer.args.max_grad_norm)
        return type(self._trainer)._clip_grad_norm(self._trainer, model)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        if getattr(getattr(self._trainer.optimizer, "optimizer", None), "steps_in_backward", False):
            return None  # The gradients have been freed.
        if grad_norm is None and self._can_clip_in_step(model):
            return self._defer_to_step(math.inf)
        return type(self._trainer)._get_grad_norm(self._trainer, model, grad_norm=grad_norm)

    def _defer_to_step(self, max_norm: float) -> Tensor:
        optimizer = self._trainer.optimizer.optimizer
        optimizer.max_grad_norm, optimizer.grad_norm = max_norm, None
        # It stays NaN if a loss scaler detects an overflow and does not call the step.
        logged_norm = torch.full((), math.nan, dtype=torch.float32, device=self._trainer.args.device)
        self._pending = optimizer, logged_norm
        return logged_norm

    def _can_clip_in_step(self, model: nn.Module) -> bool:
        """Checked at each step, because callbacks and `requires_grad` can change. The result is equal on all ranks."""
        from accelerate.optimizer import AcceleratedOptimizer
        from transformers import Trainer, TrainerCallback

        trainer = self._trainer
        if type(trainer.optimizer) is not AcceleratedOptimizer:  # DeepSpeed's wrapper has stepped already.
            return False
        optimizer = trainer.optimizer.optimizer
        if not isinstance(optimizer, FusedOptimizer) or optimizer.max_grad_norm is not None:
            return False
        if optimizer.steps_in_backward or optimizer._optimizer_step_pre_hooks:
            return False
        if _overrides_any(trainer, Trainer, _CLIPPING_METHODS):
            return False
        callbacks = (item for item in trainer.callback_handler.callbacks if isinstance(item, TrainerCallback))
        if any(_overrides_any(callback, TrainerCallback, _EVENTS_AROUND_STEP) for callback in callbacks):
            return False
        trainable_params = [param for param in iter_params(optimizer.param_groups) if param.requires_grad]
        if set(map(id, trainable_params)) != {id(param) for param in model.parameters() if param.requires_grad}:
            return False
        return not is_distributed() or optimizer.sharded_over == REPLICATED or is_sharding_known(trainable_params)


def _overrides_any(instance: object, base: type, methods: tuple[str, ...]) -> bool:
    return any(getattr(type(instance), name) is not getattr(base, name) for name in methods)
