"""LARS."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fused_optim.constructor import select_arguments
from fused_optim.groups import Settings
from fused_optim.optimizer import FusedOptimizer
from fused_optim.optimizers.sgd import FusedSGD, check_nesterov
from fused_optim.options.registry import AllOptions
from fused_optim.options.spec import OptionSpec
from mta.ops.formulas import add_l2_decay


class FusedLARS(FusedOptimizer):
    """LARS (You et al., arXiv 1708.03888): SGD on a gradient that is rescaled for each tensor.

    The learning rate multiplies the momentum buffer, as in torch's SGD. At a constant rate this is the paper's form.

    Args:
        params: Parameters, or dicts that define groups.
        lr: The learning rate.
        momentum: The decay rate of the buffer. With 0 there is no state.
        dampening: The gradient enters the buffer times 1 - dampening, except at the first step.
        weight_decay: It is added to the gradient.
        nesterov: Whether to use Nesterov momentum.
        trust_coefficient: The norm of the rescaled gradient, as a fraction of the weight's. 0 gives plain SGD, as is
            usual for biases.
        eps: Added to the norm of the gradient.
        maximize: Whether to maximize the objective.
        **options: Those that docs/api.md lists, such as `state_format` and `max_grad_norm`.

    Example:
        >>> weight = torch.tensor([1.0, -2.0])
        >>> optimizer = FusedLARS([weight], trust_coefficient=0.1)
        >>> weight.grad = torch.tensor([0.5, -4.0])
        >>> optimizer.step()
        >>> weight
        tensor([ 0.9723, -1.7781])
    """

    state_kinds = FusedSGD.state_kinds
    decouples_weight_decay = False
    option_specs = (OptionSpec("trust_coefficient", interval="[0, inf)", is_static=True),)

    @staticmethod
    def rule(
        grad: Any, param: Any, state: Any, *, momentum: Any = 0.9, dampening: Any = 0, nesterov: bool = False,
        weight_decay: Any = 0, trust_coefficient: Any = 1e-3, eps: Any = 1e-8,
    ) -> Any:  # fmt: skip
        """Algorithm 1 of the paper."""
        decayed = add_l2_decay(grad, param, weight_decay)
        if trust_coefficient:
            grad_norm, param_norm = grad.norm(), param.norm()
            local_rate = trust_coefficient * param_norm / (grad_norm + weight_decay * param_norm + eps)
            decayed = decayed * torch.where((grad_norm == 0) | (param_norm == 0), 1, local_rate)
        return FusedSGD.rule(decayed, param, state, momentum=momentum, dampening=dampening, nesterov=nesterov)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        momentum: float = 0.9,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        trust_coefficient: float = 1e-3,
        eps: float = 1e-8,
        *,
        maximize: bool = False,
        **options: Unpack[AllOptions],
    ) -> None:
        super().__init__(params, select_arguments(locals()), **options)

    def check_settings(self, settings: Settings, overshoot: float) -> None:
        super().check_settings(settings, overshoot)
        check_nesterov(settings)
