"""The update rules that both the ops and optimizer classes run. Each returns the direction of its step."""

from typing import Any

import torch

from mta.ops.formulas import (
    COUPLED_DECAY_ERROR,
    add_l2_decay,
    clamp_eps,
    mask_cautious_decay,
    mask_cautious_update,
    select_value,
)
from mta.tracing import may_be_nonzero


def compute_adam_update(
    grad: Any, param: Any, state: Any, *, betas: Any = (0.9, 0.999), eps: Any = 1e-8, bias_correction: bool = True,
    amsgrad: bool = False, grad_averaging: bool = True,
) -> Any:  # fmt: skip
    """The form at the end of section 2 of the paper, which bias-corrects two scalars instead of every element."""
    beta1, beta2 = betas
    state.exp_avg.mul_(beta1).add_(grad, alpha=1 - beta1 if grad_averaging else 1)
    second_moment = state.exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    if amsgrad:
        second_moment = state.max_exp_avg_sq = torch.maximum(state.max_exp_avg_sq, second_moment)
    first_correction = 1 - beta1**state.step if bias_correction else 1
    second_correction = (1 - beta2**state.step) ** 0.5 if bias_correction else 1
    denominator = second_moment.sqrt() + clamp_eps(eps * second_correction)
    return second_correction / first_correction * (state.exp_avg / denominator)


def compute_lion_update(grad: Any, param: Any, state: Any, *, betas: Any = (0.9, 0.99)) -> Any:
    """Algorithm 2 of the Lion paper."""
    beta1, beta2 = betas
    interpolated = state.exp_avg.lerp(grad, 1 - beta1)
    state.exp_avg.lerp_(grad, 1 - beta2)
    return torch.sign(interpolated)


def compute_sgd_update(
    grad: Any, param: Any, state: Any, *, momentum: Any = 0, dampening: Any = 0, nesterov: bool = False
) -> Any:
    """The first gradient initializes the momentum buffer."""
    if not may_be_nonzero(momentum):
        return grad
    accumulated = momentum * state.momentum_buffer + (1 - dampening) * grad
    state.momentum_buffer = select_value(state.step == 1, grad.clone(), accumulated)
    return grad + momentum * state.momentum_buffer if nesterov else state.momentum_buffer


def compute_adagrad_update(grad: Any, param: Any, state: Any, *, lr_decay: Any = 0, eps: Any = 1e-10) -> Any:
    """Diagonal Adagrad."""
    state.sum.addcmul_(grad, grad)
    update = grad / (state.sum.sqrt() + clamp_eps(eps))
    # Without lr_decay the step count is not read, so apex's checkpoints, which have none, can be loaded.
    return update / (1 + (state.step - 1) * lr_decay) if may_be_nonzero(lr_decay) else update


def compute_novograd_update(
    grad: Any, param: Any, state: Any, *, betas: Any = (0.95, 0.98), eps: Any = 1e-8, weight_decay: Any = 0,
    bias_correction: bool = False, reg_inside_moment: bool = True, grad_averaging: bool = False,
    norm_type: int = 2, init_zero: bool = False,
) -> Any:  # fmt: skip
    """Algorithm 1 of the NovoGrad paper, whose second moment is the square of `grad_norm_avg`."""
    beta1, beta2 = betas
    norm = grad.abs().amax() if norm_type == 0 else grad.norm()
    old_norm = state.grad_norm_avg if init_zero else torch.where(state.grad_norm_avg == 0, norm, state.grad_norm_avg)
    if norm_type == 0:
        state.grad_norm_avg = beta2 * old_norm + (1 - beta2) * norm
    else:
        state.grad_norm_avg = (beta2 * old_norm**2 + (1 - beta2) * norm**2) ** 0.5
    divisor = state.grad_norm_avg / ((1 - beta2**state.step) ** 0.5 if bias_correction else 1) + eps
    inverse_norm = torch.where(divisor == 0, 0, 1 / divisor)
    if reg_inside_moment:
        grad = add_l2_decay(grad * inverse_norm, param, weight_decay)
    state.exp_avg.mul_(beta1).add_(grad, alpha=1 - beta1 if grad_averaging else 1)
    scale = (1 if reg_inside_moment else inverse_norm) / (1 - beta1**state.step if bias_correction else 1)
    return scale * state.exp_avg


def compute_trust_ratio(param_norm: Any, update_norm: Any) -> Any:
    """Returns `param_norm / update_norm`, or 1 if either is zero."""
    return torch.where((param_norm > 0) & (update_norm > 0), param_norm / update_norm, 1)


def compute_lamb_update(
    grad: Any,
    param: Any,
    state: Any,
    weight_decay: Any,
    is_decoupled: bool,
    cautious: bool = False,
    cautious_weight_decay: bool = False,
    **settings: Any,
) -> Any:
    """Adam's update, including the weight decay term. `settings` go to `compute_adam_update`."""
    if not is_decoupled:
        if cautious_weight_decay and may_be_nonzero(weight_decay):
            raise ValueError(COUPLED_DECAY_ERROR)
        grad = add_l2_decay(grad, param, weight_decay)
    update = compute_adam_update(grad, param, state, **settings)
    decayed = mask_cautious_decay(param, update) if cautious_weight_decay else param
    update = mask_cautious_update(update, grad) if cautious else update
    return update + weight_decay * decayed if is_decoupled else update
