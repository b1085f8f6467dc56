"""The option that reports the norms of each parameter's gradient, update and weight."""

import math
from typing import NamedTuple

from torch import Tensor

from fused_optim.options.context import StepContext
from fused_optim.options.spec import OptionSpec

_OUTPUTS = ("gradient norms", "update norms", "weight norms")


class ParamNorms(NamedTuple):
    """What `FusedOptimizer.param_norms` returns. Each tensor is an fp32 vector with one norm for each of `params`."""

    params: list[Tensor]
    grad: Tensor
    """Unscaled, and before clipping."""
    update: Tensor
    """Of the whole change of the weight or its master, including decay."""
    weight: Tensor
    """After the step."""


def _store_norms(context: StepContext) -> None:
    """A skipped step reads no weights, and reads the gradients only if it computes their total norm."""
    grad_norm, is_applied = context.input_grad.norm() * context.unscale_factor.abs(), ~context.is_skipped
    norms = (
        grad_norm if context.measures_norm else grad_norm.where(is_applied, math.nan),
        (context.new_weight - context.param).norm().where(is_applied, 0),
        context.new_weight.norm().where(is_applied, math.nan),
    )
    for name, norm in zip(_OUTPUTS, norms, strict=True):
        context.tracer.store_argument(name, norm, per_tensor=True, always=True)
    context.needs_whole_layers = True


TRACK_NORMS = OptionSpec("track_norms", False, bool, is_restored=False, outputs=_OUTPUTS, after_update=_store_norms)
