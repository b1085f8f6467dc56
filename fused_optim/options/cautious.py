"""Cautious updates (Liang et al., arXiv 2411.16085) and cautious weight decay (Chen et al., arXiv 2510.12402)."""

from fused_optim.options.context import StepContext
from fused_optim.options.spec import OptionSpec
from mta.ops.formulas import COUPLED_DECAY_ERROR, mask_cautious_decay, mask_cautious_update
from mta.tracing import may_be_nonzero


def _mask_update(context: StepContext) -> None:
    if context.includes_lr and any(spec.kind.starts_from_weight for spec in context.rule_state):
        raise ValueError('cautious=True would mask this rule\'s update of the weights, but not of its "weight" state')
    context.update, context.needs_whole_layers = mask_cautious_update(context.update, context.scaled_grad), True


def _mask_decay(context: StepContext) -> None:
    if context.decay_mode != "decoupled" and may_be_nonzero(context.get_setting("weight_decay")):
        applied_by_rule = "cautious_weight_decay=True cannot mask the decay of a rule that applies weight_decay itself"
        raise ValueError(applied_by_rule if context.decay_mode == "rule" else COUPLED_DECAY_ERROR)
    context.decay_target = mask_cautious_decay(context.param, context.update)


CAUTIOUS = OptionSpec("cautious", False, bool, defers_to_rule=True, after_rule=_mask_update)
CAUTIOUS_WEIGHT_DECAY = OptionSpec("cautious_weight_decay", False, bool, defers_to_rule=True, after_rule=_mask_decay)
