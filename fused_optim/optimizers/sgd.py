"""Stochastic gradient descent."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fused_optim.constructor import select_arguments
from fused_optim.groups import Settings
from fused_optim.optimizer import FusedOptimizer
from fused_optim.options.registry import AllOptions
from fused_optim.rule import StateKind
from mta.ops.rules import compute_sgd_update


def check_nesterov(settings: Settings) -> None:
    """Raises for the settings that torch's SGD rejects too."""
    if settings["nesterov"] and (settings["momentum"] == 0 or settings["dampening"]):
        raise ValueError("Nesterov momentum (nesterov=True) requires a momentum and zero dampening")


class FusedSGD(FusedOptimizer):
    """Stochastic gradient descent, with momentum as torch.optim.SGD defines it (after Sutskever et al., ICML 2013).

    Args:
        params: Parameters, or dicts that define groups.
        lr: The learning rate.
        momentum: The decay rate of the buffer. With 0 there is no state.
        dampening: The gradient enters the buffer times 1 - dampening, except at the first step.
        weight_decay: It is added to the gradient, unless `wd_after_momentum` decouples it.
        nesterov: Whether to use Nesterov momentum.
        wd_after_momentum: apex's name for decoupled weight decay.
        maximize: Whether to maximize the objective.
        **options: Those that docs/api.md lists, such as `state_format` and `max_grad_norm`.

    Example:
        >>> weight = torch.tensor([1.0, -2.0])
        >>> optimizer = FusedSGD([weight], lr=0.1, momentum=0.9)
        >>> weight.grad = torch.tensor([0.5, -4.0])
        >>> optimizer.step()
        >>> weight
        tensor([ 0.9500, -1.6000])
    """

    state_kinds = {"momentum_buffer": StateKind("signed", switch="momentum", restarts_count=True)}
    decouples_weight_decay = False
    takes_sparse_gradients = True
    sparse_moment = "momentum_buffer"
    rule = staticmethod(compute_sgd_update)
    aliases = FusedOptimizer.aliases | {"wd_after_momentum": "decoupled_weight_decay"}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[AllOptions],
    ) -> None:
        hyperparameters = select_arguments(locals(), "wd_after_momentum") | {
            "decoupled_weight_decay": wd_after_momentum
        }
        super().__init__(params, hyperparameters, **options)

    def check_settings(self, settings: Settings, overshoot: float) -> None:
        super().check_settings(settings, overshoot)
        check_nesterov(settings)

    def rests_at_zero_gradient(self, settings: Settings) -> bool:
        return self.rule is FusedSGD.rule

    def export_checkpoint(self, packed: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint has only dense tensors, which any file format can hold."""
        dense = {
            key: state | {"momentum_buffer": state["momentum_buffer"].to_dense()}
            for key, state in packed["state"].items()
            if isinstance(state, dict) and getattr(state.get("momentum_buffer"), "is_sparse", False)
        }
        return super().export_checkpoint(packed | {"state": packed["state"] | dense})
