"""AdEMAMix."""

import math
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim.checkpoint.foreign import bitsandbytes
from fused_optim.constructor import select_arguments
from fused_optim.optimizer import FusedOptimizer
from fused_optim.options.spec import OptionSpec
from fused_optim.state.spec import State
from mta.ops.formulas import clamp_eps


def _get_state_format(optim_bits: int) -> str:
    if optim_bits not in (8, 32):
        raise ValueError(f"optim_bits must be 8 or 32, not {optim_bits!r}")
    return "int8" if optim_bits == 8 else "fp32"


class FusedAdEMAMix(FusedOptimizer):
    """AdamW with a second, slow average of the gradient (Pagliardini et al., arXiv 2409.03137).

    It has the constructor of bitsandbytes' AdEMAMix, and loads its checkpoints.

    Args:
        params: Parameters, or dicts that define groups.
        lr: The learning rate.
        betas: The decay rates of the fast average, of the second moment and of the slow average.
        alpha: The weight of the slow average in the step.
        t_alpha: The number of steps in which that weight rises from 0.
        t_beta3: The number of steps in which the third beta rises from the first.
        eps: Added to the root of the second moment.
        weight_decay: Each step first multiplies the weight by 1 - lr * weight_decay.
        optim_bits: 8 stands for `state_format="int8"`.
        min_8bit_size: Stands for `min_quantized_size`.
        is_paged: Stands for `paged`.
        maximize: Whether to maximize the objective.
        **options: Those that docs/api.md lists, such as `state_format` and `max_grad_norm`.

    Example:
        >>> weight = torch.tensor([1.0, -2.0])
        >>> optimizer = FusedAdEMAMix([weight], lr=0.1, betas=(0.9, 0.999, 0.99), weight_decay=0)
        >>> weight.grad = torch.tensor([0.5, -4.0])
        >>> optimizer.step()
        >>> weight
        tensor([ 0.8950, -1.8950])
    """

    state_kinds = {"exp_avg": "signed", "exp_avg_sq": "positive", "exp_avg_slow": "signed"}
    option_specs = tuple(OptionSpec(name, interval="[0, inf)") for name in ("alpha", "t_alpha", "t_beta3"))

    @staticmethod
    def rule(
        grad: Any, param: Any, state: Any, *, betas: Any = (0.9, 0.999, 0.9999), alpha: Any = 5.0, t_alpha: Any = None,
        t_beta3: Any = None, eps: Any = 1e-8,
    ) -> Any:  # fmt: skip
        """The warm-up of beta3 is linear in the half-life of the slow average, which goes with 1 / log(beta3)."""
        beta1, beta2, beta3 = betas
        if t_alpha:
            alpha = alpha * min(state.step / t_alpha, 1)
        if t_beta3:
            progress = min(state.step / t_beta3, 1)
            beta3 = min(math.exp(1 / ((1 - progress) / math.log(beta1) + progress / math.log(beta3))), beta3)
        state.exp_avg.lerp_(grad, 1 - beta1)
        state.exp_avg_slow.lerp_(grad, 1 - beta3)
        state.exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        mixture = state.exp_avg / (1 - beta1**state.step) + alpha * state.exp_avg_slow
        return mixture / (state.exp_avg_sq.sqrt() / (1 - beta2**state.step) ** 0.5 + clamp_eps(eps))

    aliases = FusedOptimizer.aliases | {
        "optim_bits": lambda bits, _: {"state_format": _get_state_format(bits)},
        "min_8bit_size": "min_quantized_size",
        "is_paged": "paged",
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        optim_bits: int = 32,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        hyperparameters = select_arguments(locals(), "optim_bits", "min_8bit_size", "is_paged")
        layout = {"state_format": _get_state_format(optim_bits), "min_quantized_size": min_8bit_size, "paged": is_paged}
        super().__init__(params, hyperparameters, **layout | options)

    def import_state(self, saved: State) -> State:
        return bitsandbytes.unstack_moments(saved)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for group in state["param_groups"]:
            for key in ("optim_bits", "min_8bit_size", "is_paged"):  # A checkpoint does not decide how state is kept.
                group.pop(key, None)
        super().__setstate__(state)
