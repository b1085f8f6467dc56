"""Lion."""

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fused_optim.optimizer import FusedOptimizer
from fused_optim.options.registry import AllOptions, Betas
from mta.ops.rules import compute_lion_update


class FusedLion(FusedOptimizer):
    """Lion (Chen et al., arXiv 2302.06675), with the paper's defaults. The sign of 0 is 0.

    Args:
        params: Parameters, or dicts that define groups.
        lr: The learning rate.
        betas: The moment's share in the update, and its decay rate.
        weight_decay: It is decoupled.
        maximize: Whether to maximize the objective.
        **options: Those that docs/api.md lists, such as `state_format` and `max_grad_norm`.

    Example:
        >>> weight = torch.tensor([1.0, -2.0])
        >>> optimizer = FusedLion([weight], lr=0.25)
        >>> weight.grad = torch.tensor([0.5, -4.0])
        >>> optimizer.step()
        >>> weight
        tensor([ 0.7500, -1.7500])
    """

    state_kinds = {"exp_avg": "signed"}
    rule = staticmethod(compute_lion_update)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **options: Unpack[AllOptions],
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}, **options
        )
