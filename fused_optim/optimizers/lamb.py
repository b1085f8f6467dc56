"""LAMB."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fused_optim.constructor import select_arguments
from fused_optim.optimizer import FusedOptimizer
from fused_optim.optimizers.adam import FusedAdam, resolve_decay_mode
from fused_optim.options.registry import AllOptions, Betas
from mta.ops.formulas import select_value
from mta.ops.rules import compute_lamb_update, compute_trust_ratio
from mta.tracing import may_be_nonzero


class FusedLAMB(FusedOptimizer):
    """LAMB (You et al., arXiv 1904.00962), in apex's argument order. As in the paper, nothing is clipped by default.

    Args:
        params: Parameters, or dicts that define groups.
        lr: The learning rate.
        bias_correction, betas, eps, amsgrad, adam_w_mode, decoupled_weight_decay: As for FusedAdam.
        weight_decay: It counts as a part of the update, which the trust ratio then scales.
        grad_averaging: If false, the gradient enters the first moment whole, and not times 1 - beta1.
        use_nvlamb: If false, groups without weight decay take plain Adam steps.
        maximize: Whether to maximize the objective.
        **options: Those that docs/api.md lists, such as `state_format` and `max_grad_norm`.

    Example:
        >>> weight = torch.tensor([1.0, -2.0])
        >>> optimizer = FusedLAMB([weight], lr=0.1, weight_decay=0)
        >>> weight.grad = torch.tensor([0.5, -4.0])
        >>> optimizer.step()
        >>> weight
        tensor([ 0.8419, -1.8419])
    """

    state_kinds = FusedAdam.state_kinds

    @staticmethod
    def rule(
        grad: Any, param: Any, state: Any, *, betas: Any = (0.9, 0.999), eps: Any = 1e-6, bias_correction: bool = True,
        amsgrad: bool = False, grad_averaging: bool = True, weight_decay: Any = 0.01,
        decoupled_weight_decay: bool = True, use_nvlamb: bool = True, skip_zeros: bool = False, cautious: bool = False,
        cautious_weight_decay: bool = False,
    ) -> Any:  # fmt: skip
        """Algorithm 2 of the paper."""
        update = compute_lamb_update(
            grad, param, state, weight_decay, decoupled_weight_decay, cautious, cautious_weight_decay,
            betas=betas, eps=eps, bias_correction=bias_correction, amsgrad=amsgrad, grad_averaging=grad_averaging,
        )  # fmt: skip
        if not (use_nvlamb or may_be_nonzero(weight_decay)):
            return update
        if skip_zeros:  # Skipped elements do not count in the norm.
            update = torch.where(grad == 0, 0, update)
        ratio = compute_trust_ratio(param.norm(), update.norm())
        return update * (ratio if use_nvlamb else select_value(weight_decay != 0, ratio, 1))

    aliases = FusedOptimizer.aliases | {"adam_w_mode": "decoupled_weight_decay"}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        *,
        use_nvlamb: bool = True,
        decoupled_weight_decay: bool | None = None,
        maximize: bool = False,
        **options: Unpack[AllOptions],
    ) -> None:
        hyperparameters = select_arguments(locals(), "adam_w_mode")
        hyperparameters["decoupled_weight_decay"] = resolve_decay_mode(adam_w_mode, decoupled_weight_decay)
        super().__init__(params, hyperparameters, **options)
