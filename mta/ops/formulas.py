"""Formulas that several rules and options share."""

from typing import Any

import torch

from mta.tracing import Proxy, may_be_nonzero

__tracebackhide__ = True  # A RuleError shows the user's line instead.

CLIP_EPS = 1e-6
"""torch adds this to the norm before it divides by it."""
COUPLED_DECAY_ERROR = (
    "cautious_weight_decay needs decoupled weight decay, but this group adds its decay to the gradient"
)
_MIN_UNMASKED_FRACTION = 1e-3
"""As in timm, this lower bound limits the rescaling of the unmasked elements."""


def clamp_eps(eps: Any) -> Any:
    """Clamps `eps` to the smallest normal fp32 value, so that an element with only zero gradients is not 0 / 0."""
    smallest = torch.finfo(torch.float32).tiny
    return max(eps, smallest) if isinstance(eps, int | float) else eps.clamp(min=smallest)


def select_value(condition: Any, if_true: Any, if_false: Any) -> Any:
    """`torch.where` for a condition on hyperparameters or on the step, which is a Python bool in eager mode."""
    if isinstance(condition, bool):
        return if_true if condition else if_false
    return torch.where(condition, if_true, if_false)


def add_l2_decay(grad: Any, param: Any, weight_decay: Any) -> Any:
    """Returns `grad + weight_decay * param`."""
    return grad + weight_decay * param if may_be_nonzero(weight_decay) else grad


def apply_update(param: Any, direction: Any, lr: Any, decoupled_decay: Any = None) -> Any:
    """Returns `(1 - lr * decoupled_decay) * param - lr * direction`."""
    return (param if decoupled_decay is None else (1 - lr * decoupled_decay) * param) - lr * direction


def compute_clip_factor(norm: Proxy, limit: Any, eps: float = CLIP_EPS) -> Proxy:
    """Returns the factor, at most 1, that scales `norm` to `limit`."""
    return (limit / (norm + eps)).clamp(max=1)


def _have_same_sign(x: Any, y: Any) -> Any:
    """The product would underflow for small values."""
    return ((x > 0) & (y > 0)) | ((x < 0) & (y < 0))


def mask_cautious_update(update: Any, grad: Any) -> Any:
    """Zeroes `update` where it lacks the sign of `grad`, and divides it by the fraction of unmasked elements."""
    mask = _have_same_sign(update, grad).float()
    return update * mask / mask.mean().clamp(min=_MIN_UNMASKED_FRACTION)


def mask_cautious_decay(param: Any, update: Any) -> Any:
    """Returns the values to decay: `param`, but 0 where `update` moves it away from zero."""
    return param.where(~_have_same_sign(param, -update), 0)
