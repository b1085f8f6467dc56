"""RMSprop."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fused_optim.constructor import select_arguments
from fused_optim.groups import Settings
from fused_optim.optimizer import FusedOptimizer
from fused_optim.options.registry import AllOptions
from fused_optim.options.spec import OptionSpec
from fused_optim.rule import StateKind
from mta.ops.formulas import clamp_eps
from mta.tracing import may_be_nonzero


class FusedRMSprop(FusedOptimizer):
    """RMSprop (Tieleman and Hinton, 2012; centered as in Graves, arXiv 1308.0850), as torch.optim.RMSprop defines it.

    Centered, it divides by the mean square minus the mean squared. Rounding both would destroy their difference, so
    unless `state_format` names fp32 for both, it keeps that difference in place of the mean square.

    Args:
        params: Parameters, or dicts that define groups.
        lr: The learning rate.
        alpha: The decay rate of the averages.
        eps: Added to the root of the mean square.
        weight_decay: It is added to the gradient.
        momentum: The decay rate of the buffer of scaled gradients. With 0 there is no buffer.
        centered: Whether to divide by the gradient's deviation instead.
        maximize: Whether to maximize the objective.
        **options: Those that docs/api.md lists, such as `state_format` and `max_grad_norm`.

    Example:
        >>> weight = torch.tensor([1.0, -2.0])
        >>> optimizer = FusedRMSprop([weight], lr=0.01)
        >>> weight.grad = torch.tensor([0.5, -4.0])
        >>> optimizer.step()
        >>> weight
        tensor([ 0.9000, -1.9000])
    """

    state_kinds = {
        "square_avg": "positive",
        "grad_variance": StateKind("positive", variance_of=("square_avg", "grad_avg")),
        "momentum_buffer": StateKind("signed", switch="momentum"),
        "grad_avg": StateKind("signed", switch="centered"),
    }
    decouples_weight_decay = False
    option_specs = (OptionSpec("alpha", interval="[0, 1]"),)

    @staticmethod
    def rule(
        grad: Any, param: Any, state: Any, *, alpha: Any = 0.99, eps: Any = 1e-8, momentum: Any = 0,
        centered: bool = False, keeps_variance: bool = False,
    ) -> Any:  # fmt: skip
        """Centered, it advances the variance itself. That equals torch's difference, but cannot turn negative."""
        if centered:
            old = state.grad_variance if keeps_variance else (state.square_avg - state.grad_avg**2).clamp(min=0)
            deviation = grad - state.grad_avg
            variance = alpha * old + alpha * (1 - alpha) * deviation * deviation
            state.grad_avg.lerp_(grad, 1 - alpha)
        if keeps_variance:
            state.grad_variance = variance
        else:
            state.square_avg.mul_(alpha).addcmul_(grad, grad, value=1 - alpha)
        scaled = grad / ((variance if centered else state.square_avg).sqrt() + clamp_eps(eps))
        return state.momentum_buffer.mul_(momentum).add_(scaled) if may_be_nonzero(momentum) else scaled

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[AllOptions],
    ) -> None:
        super().__init__(params, select_arguments(locals()), **options)

    def rule_settings(self, settings: Settings) -> Settings:
        formats = settings["state_format"]
        is_exact = formats == "fp32" or (
            isinstance(formats, tuple | list) and {*formats[:1], *formats[-1:]} == {"fp32"}
        )
        return settings | {"keeps_variance": settings["centered"] and not is_exact}
