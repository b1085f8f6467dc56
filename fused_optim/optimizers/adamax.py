"""Adamax."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim.optimizer import FusedOptimizer
from fused_optim.options.registry import Betas
from mta.ops.formulas import clamp_eps


class FusedAdamax(FusedOptimizer):
    """Adam with the infinity norm (Kingma and Ba, arXiv 1412.6980), as torch.optim.Adamax defines it.

    Args:
        params: Parameters, or dicts that define groups.
        lr: The learning rate.
        betas: The decay rates of the moment, and of the largest gradient so far.
        eps: Added to the gradient's magnitude.
        weight_decay: It is added to the gradient.
        foreach: Has no effect.
        maximize: Whether to maximize the objective.
        **options: Those that docs/api.md lists, such as `state_format` and `max_grad_norm`.

    Example:
        >>> weight = torch.tensor([1.0, -2.0])
        >>> optimizer = FusedAdamax([weight], lr=0.1)
        >>> weight.grad = torch.tensor([0.5, -4.0])
        >>> optimizer.step()
        >>> weight
        tensor([ 0.9000, -1.9000])
    """

    state_kinds = {"exp_avg": "signed", "exp_inf": "positive"}
    decouples_weight_decay = False

    @staticmethod
    def rule(grad: Any, param: Any, state: Any, *, betas: Any = (0.9, 0.999), eps: Any = 1e-8) -> Any:
        """Algorithm 2 of the paper, with torch's eps."""
        beta1, beta2 = betas
        state.exp_avg.lerp_(grad, 1 - beta1)
        state.exp_inf = torch.maximum(beta2 * state.exp_inf, grad.abs() + clamp_eps(eps))
        return state.exp_avg / state.exp_inf / (1 - beta1**state.step)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        hyperparameters = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, hyperparameters, **options)
