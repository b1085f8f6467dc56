"""NAdam."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fused_optim.constructor import select_arguments
from fused_optim.optimizer import FusedOptimizer
from fused_optim.options.registry import AllOptions, Betas
from fused_optim.options.spec import OptionSpec
from fused_optim.rule import StateKind
from mta.ops.formulas import clamp_eps


class FusedNAdam(FusedOptimizer):
    """Adam with Nesterov momentum (Dozat, ICLR 2016 workshop), as torch.optim.NAdam defines it.

    Args:
        params: Parameters, or dicts that define groups.
        lr: The learning rate.
        betas: The decay rates of the first and the second moment.
        eps: Added to the root of the second moment.
        weight_decay: The decay coefficient.
        momentum_decay: How quickly the momentum rises from half of the first beta to all of it.
        decoupled_weight_decay: Whether the decay is decoupled, as in AdamW, or added to the gradient.
        maximize: Whether to maximize the objective.
        **options: Those that docs/api.md lists, such as `state_format` and `max_grad_norm`.

    Example:
        >>> weight = torch.tensor([1.0, -2.0])
        >>> optimizer = FusedNAdam([weight], lr=0.1)
        >>> weight.grad = torch.tensor([0.5, -4.0])
        >>> optimizer.step()
        >>> weight
        tensor([ 0.8944, -1.8944])
    """

    state_kinds = {"exp_avg": "signed", "exp_avg_sq": "positive", "mu_product": StateKind("tensor", initial=1)}
    decouples_weight_decay = False
    option_specs = (OptionSpec("momentum_decay", interval="[0, inf)"),)

    @staticmethod
    def rule(
        grad: Any, param: Any, state: Any, *, betas: Any = (0.9, 0.999), eps: Any = 1e-8, momentum_decay: Any = 4e-3
    ) -> Any:
        """The step mixes the gradient with the moment that the next step would use."""
        beta1, beta2 = betas
        mu, next_mu = (beta1 * (1 - 0.5 * 0.96 ** (step * momentum_decay)) for step in (state.step, state.step + 1))
        state.mu_product *= mu
        state.exp_avg.lerp_(grad, 1 - beta1)
        state.exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        lookahead = (1 - mu) / (1 - state.mu_product) * grad + next_mu / (
            1 - state.mu_product * next_mu
        ) * state.exp_avg
        return lookahead / (state.exp_avg_sq.sqrt() / (1 - beta2**state.step) ** 0.5 + clamp_eps(eps))

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[AllOptions],
    ) -> None:
        super().__init__(params, select_arguments(locals()), **options)
