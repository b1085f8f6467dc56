"""Options that leave single tensors or single elements unchanged."""

import torch

from fused_optim.options.context import StepContext
from fused_optim.options.spec import OptionSpec

_IS_SKIPPED = "skipped tensors"


def _skip_nonfinite_tensor(context: StepContext) -> None:
    is_nonfinite = ~(context.input_grad.norm() * context.unscale_factor.abs() <= torch.finfo(torch.float32).max)
    # A step that is skipped as a whole may not have read the gradients.
    context.tracer.store_argument(_IS_SKIPPED, is_nonfinite & ~context.is_skipped, per_tensor=True, always=True)
    context.tracer.skip_if(is_nonfinite)
    context.is_skipped, context.needs_whole_layers = context.is_skipped | is_nonfinite, True


def _check_independent_tensors(context: StepContext) -> None:
    if any(spec.shape is not None for spec in context.rule_state):
        raise ValueError(
            "skip_nonfinite_tensors=True cannot keep one tensor's state of its own shape unchanged. "
            "Use skip_nonfinite=True, which skips the whole step"
        )
    if context.couples_tensors:
        raise ValueError(
            "skip_nonfinite_tensors=True cannot exclude one tensor from this rule's sums or state for all tensors. "
            "Use skip_nonfinite=True, which skips the whole step"
        )


def _mask_zero_gradients(context: StepContext) -> None:
    context.mask = context.input_grad != 0


SKIP_NONFINITE_TENSORS = OptionSpec(
    "skip_nonfinite_tensors",
    False,
    bool,
    is_restored=False,
    supports_sparse=True,
    outputs=(_IS_SKIPPED,),
    before_rule=_skip_nonfinite_tensor,
    after_rule=_check_independent_tensors,
)
SKIP_ZEROS = OptionSpec("skip_zeros", False, bool, supports_sparse=True, before_rule=_mask_zero_gradients)
