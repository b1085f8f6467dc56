"""Options that clip one tensor's gradient or update. They need no other tensor, so they also work in backward."""

import math

import torch

from fused_optim.options.context import StepContext
from fused_optim.options.spec import OptionSpec
from fused_optim.state.spec import KINDS, StateSpec
from mta.runtime.launch import WINDOW_SIZE
from mta.tracing import Proxy

AVERAGE_NORM = StateSpec("usual_grad_norm", KINDS["tensor"])
NORM_HISTORY = StateSpec("grad_squares_history", KINDS["tensor"], fixed_shape=(WINDOW_SIZE,))

_AVERAGED_STEPS = 100
"""The number of steps in the average norm. Nothing is clipped before that many steps."""


def _clip_adaptively(context: StepContext) -> None:
    """Limits the norm to a multiple of the average of its clipped past values, after AdaGC (arXiv 2502.11034)."""
    average, step = context.load_state(AVERAGE_NORM.name), context.step
    norm, limit = context.grad.norm() * context.grad_factor.abs(), context.get_setting("adaptive_clipping") * average
    is_clipped = (step > _AVERAGED_STEPS) & (average > 0) & (norm > limit)
    clipped = limit.where(is_clipped, norm)
    new_average = (average + (clipped - average) / step.clamp(max=_AVERAGED_STEPS)).where(average > 0, clipped)
    # Repeated zero gradients would take the limit to zero, and one NaN would stay in the average.
    is_valid = (norm > 0) & (norm <= torch.finfo(torch.float32).max)
    context.store_state(AVERAGE_NORM.name, new_average.where(is_valid, average))
    context.grad_factor = context.grad_factor * (limit / norm).where(is_clipped, 1)
    context.needs_whole_layers = True


def _clip_to_percentile(context: StepContext) -> None:
    squares = (context.grad * context.grad_factor).square().sum()
    window, rank = context.get_state_index(NORM_HISTORY.name), context.get_setting("percentile_clipping")
    limit = context.tracer.select_from_window(window, context.step, squares, rank)
    context.grad_factor = context.grad_factor * (limit / squares).sqrt().where(squares > limit, 1)


def limit_update_norm(context: StepContext) -> Proxy:
    """Applies `max_unorm`, and returns the squared norm of the update before that."""
    update, max_unorm = context.update, context.get_setting("max_unorm")
    if context.includes_lr:
        update, context.includes_lr = update * (1 / context.lr).where(context.lr != 0, 0), False
    update = context.apply_mask(update, 0)
    squares, limit = update.square().sum(), max_unorm * context.param.norm()
    # A limit of 0 would keep an all-zero weight at zero forever, so such a weight has none.
    context.update = update * (limit / squares.sqrt()).where((limit > 0) & (squares.sqrt() > limit), 1)
    context.needs_whole_layers |= bool(max_unorm != math.inf)
    return squares


ADAPTIVE_CLIPPING = OptionSpec(
    "adaptive_clipping",
    interval="(1, inf)",  # With 1 or less, the limit could only decrease.
    is_optional=True,
    supports_sparse=True,
    defers_to_rule=True,
    state=(AVERAGE_NORM,),
    before_rule=_clip_adaptively,
)
PERCENTILE_CLIPPING = OptionSpec(
    "percentile_clipping",
    100,
    int,
    "[0, 100]",
    supports_sparse=True,
    defers_to_rule=True,
    state=(NORM_HISTORY,),
    before_rule=_clip_to_percentile,
)
MAX_UNORM = OptionSpec(
    "max_unorm", 0.0, float, "[0, inf)", is_static=True, defers_to_rule=True, after_rule=limit_update_norm
)
