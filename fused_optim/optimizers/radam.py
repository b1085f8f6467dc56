"""RAdam."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fused_optim.constructor import select_arguments
from fused_optim.optimizer import FusedOptimizer
from fused_optim.options.registry import AllOptions, Betas
from mta.ops.formulas import clamp_eps


class FusedRAdam(FusedOptimizer):
    """Rectified Adam (Liu et al., arXiv 1908.03265), as torch.optim.RAdam defines it.

    Args:
        params: Parameters, or dicts that define groups.
        lr: The learning rate.
        betas: The decay rates of the first and the second moment.
        eps: Added to the root of the second moment, before its bias is corrected.
        weight_decay: The decay coefficient.
        decoupled_weight_decay: Whether the decay is decoupled, as in AdamW, or added to the gradient.
        maximize: Whether to maximize the objective.
        **options: Those that docs/api.md lists, such as `state_format` and `max_grad_norm`.

    Example:
        >>> weight = torch.tensor([1.0, -2.0])
        >>> optimizer = FusedRAdam([weight], lr=0.1)
        >>> weight.grad = torch.tensor([0.5, -4.0])
        >>> optimizer.step()
        >>> weight
        tensor([ 0.9500, -1.6000])
    """

    state_kinds = {"exp_avg": "signed", "exp_avg_sq": "positive"}
    decouples_weight_decay = False

    @staticmethod
    def rule(grad: Any, param: Any, state: Any, *, betas: Any = (0.9, 0.999), eps: Any = 1e-8) -> Any:
        """Algorithm 2 of the paper. While the second moment has too few samples, the step is plain momentum."""
        beta1, beta2 = betas
        state.exp_avg.lerp_(grad, 1 - beta1)
        state.exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        first_correction, second_correction = 1 - beta1**state.step, 1 - beta2**state.step
        rho_max = 2 / (1 - beta2) - 1
        rho = rho_max - 2 * state.step * beta2**state.step / second_correction
        rectifier = ((rho - 4) * (rho - 2) * rho_max / ((rho_max - 4) * (rho_max - 2) * rho)) ** 0.5
        rate = torch.where(rho > 5, rectifier * second_correction**0.5, 1) / first_correction
        return rate * (state.exp_avg / torch.where(rho > 5, state.exp_avg_sq.sqrt() + clamp_eps(eps), 1))

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[AllOptions],
    ) -> None:
        super().__init__(params, select_arguments(locals()), **options)
