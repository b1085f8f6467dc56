"""Prodigy."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fused_optim.constructor import select_arguments
from fused_optim.groups import WORLD, Group, Settings
from fused_optim.optimizer import FusedOptimizer
from fused_optim.options.registry import Betas
from fused_optim.options.spec import OptionSpec
from fused_optim.rule import AtRate, StateKind
from fused_optim.state.spec import State
from mta import sum_over_all
from mta.ops.formulas import clamp_eps, select_value
from mta.tracing import may_be_nonzero

# There is one estimate for all groups, so they must agree on these.
_ESTIMATE_SETTINGS = ("beta3", "d0", "d_coef", "growth_rate")


class FusedProdigy(FusedOptimizer):
    """Adam that estimates its own learning rate, `d` (Mishchenko and Defazio, arXiv 2306.06101).

    It has the constructor of prodigyopt's Prodigy, and loads its checkpoints. Every group shows the estimate as
    `group["d"]`, a tensor on the device that each step changes in place.

    Args:
        params: Parameters, or dicts that define groups.
        lr: Multiplies the estimate. Leave it at 1, except for a schedule. A group with 0 is frozen.
        betas: The decay rates of the first and the second moment.
        beta3: The decay rate of the estimate's sums. By default it is the root of the second beta.
        eps: Added, times `d`, to the root of the second moment.
        weight_decay: The decay coefficient.
        decouple: Whether the decay shrinks the weight, as in AdamW. Otherwise it is added to the gradient.
        use_bias_correction: Whether to correct the moments' bias toward zero.
        safeguard_warmup: Whether to leave lr out of the estimate's denominator, which a warm-up would make small.
        d0: The first estimate.
        d_coef: Multiplies each new estimate.
        growth_rate: The largest factor by which `d` may grow in one step, after its first rise.
        fsdp_in_use: Stands for `sharded_over="world"`. DTensors need neither.
        slice_p: Must be 1.
        maximize: Whether to maximize the objective.
        **options: Those that docs/api.md lists, such as `state_format` and `max_grad_norm`.

    Example:
        >>> weight = torch.tensor([1.0, -2.0])
        >>> optimizer = FusedProdigy([weight], d0=0.01)
        >>> weight.grad = torch.tensor([0.5, -4.0])
        >>> for _ in range(3):
        ...     optimizer.step()
        >>> print(f"{optimizer.param_groups[0]['d']:.4f}")
        0.0482
    """

    state_kinds = {
        "exp_avg": "signed",
        "exp_avg_sq": "positive",
        "s": "signed",
        "p0": "weight",
        **dict.fromkeys(("d", "d_max", "d_hat"), StateKind("optimizer", initial="d0")),
        **dict.fromkeys(("d_numerator", "d_denom", "k"), "optimizer"),
    }
    option_specs = (
        OptionSpec("beta3", interval="[0, 1]"),
        OptionSpec("d0", interval="(0, inf)"),
        OptionSpec("d_coef", interval="(0, inf)"),
        OptionSpec("growth_rate", interval="[1, inf]"),
    )

    @staticmethod
    def rule(
        grad: Any, param: Any, state: Any, *, lr: Any = 1.0, betas: Any = (0.9, 0.999), beta3: Any = None,
        eps: Any = 1e-8, use_bias_correction: bool = False, safeguard_warmup: bool = False, d0: Any = 1e-6,
        d_coef: Any = 1.0, growth_rate: Any = math.inf,
    ) -> AtRate:  # fmt: skip
        """The paper's Adam form. The sums are kept divided by d0, so that they stay in the range of fp32."""
        beta1, beta2 = betas
        beta3 = beta2**0.5 if beta3 is None else beta3
        d, step, is_active = state.d.item(), state.k + 1, lr > 0
        rate = lr * d * ((1 - beta2**step) ** 0.5 / (1 - beta1**step) if use_bias_correction else 1)

        def accumulate(average: Any, beta: Any, weight: Any, value: Any) -> Any:
            return average.mul_(select_value(is_active, beta, 1)).add_(value, alpha=weight * is_active)

        accumulate(state.exp_avg_sq, beta2, (1 - beta2) * d * d, grad * grad)
        accumulate(state.s, beta3, d / d0 * (d if safeguard_warmup else rate), grad)
        progress = sum_over_all(d / d0 * rate * is_active * grad * (state.p0 - param))
        numerator, denominator = beta3 * state.d_numerator + progress, sum_over_all(is_active * state.s.abs())

        d_hat = d_coef * numerator / denominator
        d_max = torch.maximum(state.d_max, d_hat)
        new_d = torch.minimum(d_max, torch.where(state.d == d0, torch.maximum(state.d, d_hat), d) * growth_rate)
        # Until some gradient is not zero, there is no estimate, and nothing moves.
        has_estimate = denominator != 0
        new = {"d": new_d, "d_max": d_max, "d_hat": d_hat, "d_numerator": numerator, "d_denom": denominator, "k": step}
        for name, value in new.items():
            setattr(state, name, torch.where(has_estimate, value, getattr(state, name)))

        # Without momentum, prodigyopt takes the new d at once.
        first = accumulate(state.exp_avg, beta1, (1 - beta1) * d, grad) if may_be_nonzero(beta1) else state.d * grad
        return AtRate(first / (state.exp_avg_sq.sqrt() + clamp_eps(state.d * eps)), rate * has_estimate)

    aliases = FusedOptimizer.aliases | {"decoupled_weight_decay": "decouple"}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: Betas = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        hyperparameters = select_arguments(locals(), "fsdp_in_use")
        if fsdp_in_use and options.get("sharded_over") is None:
            options["sharded_over"] = WORLD
        super().__init__(params, hyperparameters, **options)

    def rule_settings(self, settings: Settings) -> Settings:
        if (slice_p := settings["slice_p"]) != 1:
            raise ValueError(f'slice_p must be 1, not {slice_p!r}. To keep less state, pass state_format="int8"')
        return settings | {"decoupled_weight_decay": settings["decouple"]}

    def check_settings(self, settings: Settings, overshoot: float) -> None:
        super().check_settings(settings, overshoot)
        first = next(iter(getattr(self, "param_groups", ())), settings)
        for name in _ESTIMATE_SETTINGS:
            if settings[name] != first[name]:
                raise ValueError(
                    f"all groups share one estimate of d, but one has {name}={settings[name]!r} and another "
                    f"{first[name]!r}. Pass {name} to the constructor"
                )

    def complete_saved_state(self, saved: State, group: Group, param: Tensor) -> State:
        """prodigyopt keeps `s` and `p0` flat, and a single 0 for a `p0` of zeros."""
        if "format_version" in group:
            return saved
        shaped = {}
        for key in ("s", "p0"):
            if isinstance(flat := saved.get(key), Tensor) and flat.shape in ((), (param.numel(),)):
                shaped[key] = flat.expand(param.numel()).reshape(param.shape).contiguous()
        return saved | shaped

    def import_group(self, group: Group, params: list[Tensor], loaded: dict[Tensor, State]) -> None:
        super().import_group(group, params, loaded)
        group.pop("fsdp_in_use", None)
