"""SparseAdam."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fused_optim.constructor import select_arguments
from fused_optim.groups import Settings
from fused_optim.optimizer import FusedOptimizer
from fused_optim.options.registry import AllOptions, Betas
from fused_optim.options.spec import OptionSpec
from fused_optim.step.sparse import UPDATES_EXPLICIT_ZEROS
from mta.ops.formulas import clamp_eps


class FusedSparseAdam(FusedOptimizer):
    """Adam on only the elements that a sparse gradient lists, with the constructor and checkpoints of torch's.

    It also takes dense gradients, such as those of FSDP2, which count as listing their nonzero elements.

    Args:
        params: Parameters, or dicts that define groups.
        lr: The learning rate.
        betas: The decay rates of the first and the second moment.
        eps: Added to the root of the second moment, before the bias correction.
        maximize: Whether to maximize the objective.
        weight_decay: Each step multiplies the listed elements by 1 - lr * weight_decay.
        **options: Those that docs/api.md lists, such as `state_format`. `skip_zeros` is on by default.

    Example:
        >>> weight = torch.tensor([1.0, -2.0])
        >>> optimizer = FusedSparseAdam([weight], lr=0.1)
        >>> weight.grad = torch.tensor([0.5, 0.0]).to_sparse()
        >>> optimizer.step()
        >>> weight
        tensor([ 0.9000, -2.0000])
    """

    state_kinds = {"exp_avg": "signed", "exp_avg_sq": "positive"}
    option_specs = (OptionSpec("eps", interval="(0, inf)"),)
    takes_sparse_gradients = True

    @staticmethod
    def rule(grad: Any, param: Any, state: Any, *, betas: Any = (0.9, 0.999), eps: Any = 1e-8) -> Any:
        """The bias correction counts the steps of the parameter, and not those of an element."""
        beta1, beta2 = betas
        state.exp_avg.lerp_(grad, 1 - beta1)
        state.exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        correction = (1 - beta2**state.step) ** 0.5 / (1 - beta1**state.step)
        return correction * (state.exp_avg / (state.exp_avg_sq.sqrt() + clamp_eps(eps)))

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        weight_decay: float = 0.0,
        **options: Unpack[AllOptions],
    ) -> None:
        super().__init__(params, select_arguments(locals()), **{"skip_zeros": True} | options)

    def rule_settings(self, settings: Settings) -> Settings:
        return settings | {UPDATES_EXPLICIT_ZEROS: True}

    def rests_at_zero_gradient(self, settings: Settings) -> bool:
        return bool(settings["skip_zeros"])
