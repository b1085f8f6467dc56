"""Adadelta."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim.groups import Settings
from fused_optim.optimizer import FusedOptimizer
from fused_optim.options.spec import OptionSpec
from mta.ops.formulas import clamp_eps

# The step size is the ratio of the two moments, and it feeds back into `acc_delta`. So their rounding errors compound
# and never decay. With these formats, steps grew 10 to 100,000 times where a block's gradients differed in size.
_COARSE_FORMATS = ("int4", "fp8_e5m2", "dynamic8")


class FusedAdadelta(FusedOptimizer):
    """Adadelta (Zeiler, arXiv 1212.5701), as torch.optim.Adadelta defines it.

    Args:
        params: Parameters, or dicts that define groups.
        lr: Multiplies the step.
        rho: The decay rates of the mean squares of the gradient and of the step.
        eps: Added to both mean squares. It also sets the size of the first steps.
        weight_decay: It is added to the gradient.
        foreach: Has no effect.
        maximize: Whether to maximize the objective.
        **options: Those that docs/api.md lists, such as `state_format` and `max_grad_norm`. The formats "int4",
            "fp8_e5m2" and "dynamic8" are too coarse for this rule, which stores "int8" in their place.

    Example:
        >>> weight = torch.tensor([1.0, -2.0])
        >>> optimizer = FusedAdadelta([weight])
        >>> weight.grad = torch.tensor([0.5, -4.0])
        >>> optimizer.step()
        >>> weight
        tensor([ 0.9968, -1.9968])
    """

    state_kinds = {"square_avg": "positive", "acc_delta": "positive"}
    decouples_weight_decay = False
    option_specs = (OptionSpec("rho", interval="[0, 1]"),)

    @staticmethod
    def rule(grad: Any, param: Any, state: Any, *, rho: Any = 0.9, eps: Any = 1e-6) -> Any:
        """Algorithm 1 of the paper, with one root for both of its RMS values."""
        state.square_avg.mul_(rho).addcmul_(grad, grad, value=1 - rho)
        delta = ((state.acc_delta + clamp_eps(eps)) / (state.square_avg + clamp_eps(eps))).sqrt() * grad
        state.acc_delta.mul_(rho).addcmul_(delta, delta, value=1 - rho)
        return delta

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        hyperparameters = {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, hyperparameters, **options)

    def rule_settings(self, settings: Settings) -> Settings:
        def select_format(name: str) -> str:
            return "int8" if name in _COARSE_FORMATS else name

        formats = settings["state_format"]
        formats = select_format(formats) if isinstance(formats, str) else tuple(map(select_format, formats))
        return settings | {"state_format": formats}
