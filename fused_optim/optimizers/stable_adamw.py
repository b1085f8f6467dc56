"""StableAdamW."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim.constructor import select_arguments
from fused_optim.groups import Group, Settings
from fused_optim.optimizer import FusedOptimizer
from fused_optim.options.aliases import make_beta_aliases, make_fixed_aliases, resolve_aliases
from fused_optim.options.registry import Betas
from fused_optim.options.spec import OptionSpec
from fused_optim.rule import AtRate
from fused_optim.state.spec import State
from mta.ops.formulas import clamp_eps

_MAX_LR = OptionSpec("max_lr", interval="(0, inf)")
# optimi saves these for its own kernels.
_OPTIMI_STATE = ("eps_sq", "kahan_comp", "mean_square", "group")
_OPTIMI_SETTINGS = ("kahan_sum", "triton", "gradient_release", "setup")


class FusedStableAdamW(FusedOptimizer):
    """AdamW with Adafactor's clipping of each tensor's step (Wortsman et al., arXiv 2304.13013).

    It has the constructor of optimi's StableAdamW, and loads its checkpoints. As there, the moments in `state` have
    their bias corrected already.

    Args:
        params: Parameters, or dicts that define groups.
        lr: The learning rate. A tensor's own is lower while its second moment lags behind its gradients.
        betas: The decay rates of the first and the second moment.
        weight_decay: Each step multiplies the weight by 1 - weight_decay times the tensor's learning rate.
        eps: Added to the root of the second moment.
        decouple_lr: Whether the decay takes the learning rate as a share of `max_lr`.
        max_lr: The top of the schedule. By default it is `lr`.
        kahan_sum: Stands for `master_weights`, which serve the same end.
        foreach: Has no effect.
        triton: Has no effect.
        gradient_release: Must be False.
        maximize: Whether to maximize the objective.
        **options: Those that docs/api.md lists, such as `state_format` and `max_grad_norm`.

    Example:
        >>> weight = torch.tensor([1.0, -2.0])
        >>> optimizer = FusedStableAdamW([weight], lr=0.1, weight_decay=0.5)
        >>> weight.grad = torch.tensor([0.5, -4.0])
        >>> optimizer.step()
        >>> weight
        tensor([ 0.8500, -1.8000])
    """

    state_kinds = {"exp_avg": "signed", "exp_avg_sq": "positive"}
    option_specs = (OptionSpec("decouple_lr", value_type=bool),)

    @staticmethod
    def rule(grad: Any, param: Any, state: Any, *, lr: Any, betas: Any = (0.9, 0.99), eps: Any = 1e-6) -> AtRate:
        """Algorithm 2 of the paper, which corrects the betas instead of the moments."""
        beta1, beta2 = ((beta - beta**state.step) / (1 - beta**state.step) for beta in betas)
        state.exp_avg.lerp_(grad, 1 - beta1)
        state.exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        rms = (grad * grad / state.exp_avg_sq.clamp(min=clamp_eps(eps**2))).mean().sqrt()
        return AtRate(state.exp_avg / (state.exp_avg_sq.sqrt() + clamp_eps(eps)), lr / rms.clamp(min=1))

    aliases = (
        FusedOptimizer.aliases
        | make_beta_aliases("beta1", "beta2")
        | make_fixed_aliases(gradient_release=False)
        | {"kahan_sum": "master_weights"}
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 1e-2,
        eps: float = 1e-6,
        decouple_lr: bool = False,
        max_lr: float | None = None,
        kahan_sum: bool | None = None,
        foreach: bool | None = None,
        triton: bool | None = None,
        gradient_release: bool = False,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        if gradient_release:
            raise ValueError("gradient_release=True is not supported: a fused step takes all gradients at once")
        hyperparameters = select_arguments(locals(), "kahan_sum", "foreach", "triton", "gradient_release") | {
            "max_lr": float(lr) if decouple_lr and max_lr is None else max_lr
        }
        super().__init__(params, hyperparameters, **{"master_weights": kahan_sum} | options)

    def rule_settings(self, settings: Settings) -> Settings:
        if not settings["decouple_lr"]:
            return settings
        _MAX_LR.check(settings["max_lr"])
        return settings | {"weight_decay": float(settings["weight_decay"]) / float(settings["max_lr"])}

    def import_state(self, saved: State) -> State:
        return {key: value for key, value in saved.items() if key not in _OPTIMI_STATE}

    def import_group(self, group: Group, params: list[Tensor], loaded: dict[Tensor, State]) -> None:
        super().import_group(group, params, loaded)
        for key in _OPTIMI_SETTINGS:
            group.pop(key, None)
        resolve_aliases(group, self.aliases)
