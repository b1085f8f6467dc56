"""apex's optimizer classes. Each also takes our options as keywords."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

import fused_optim as core
from fused_optim.checkpoint.foreign import apex
from fused_optim.checkpoint.foreign.apex import RUNNING_NORM
from fused_optim.compat._common import (
    GroupStepAdapter,
    disable_master_weights,
    make_group_property,
    reject_removed_arguments,
)
from fused_optim.constructor import select_arguments
from fused_optim.groups import REPLICATED, Settings
from fused_optim.optimizer import Closure
from fused_optim.options.aliases import make_fixed_aliases
from fused_optim.options.registry import OPTIMIZER_DEFAULTS, Betas
from fused_optim.options.spec import convert_to_builtin

__all__ = ["FusedAdagrad", "FusedAdam", "FusedLAMB", "FusedMixedPrecisionLamb", "FusedNovoGrad", "FusedSGD"]


class _Apex(GroupStepAdapter):
    lr_dtype = torch.float32

    def _get_scaler_gate(self, *, grad_scaler: Any = None) -> Settings:
        """For a scaler that is passed by hand. `step` does not name this argument, or torch's scaler would pass itself
        on a deprecated path that unscales twice after `unscale_`."""
        if grad_scaler is None or not grad_scaler.is_enabled():
            return {}
        record = grad_scaler._per_optimizer_states[id(self)]
        is_unscaled = record["stage"].name == "UNSCALED"
        flags = (record["found_inf_per_device"] if is_unscaled else grad_scaler._check_inf_per_device(self)).values()
        scale = grad_scaler._get_scale_async()
        return {"found_inf": sum(flag.to(scale.device) for flag in flags), "loss_scale": None if is_unscaled else scale}


class FusedAdam(_Apex, core.FusedAdam):
    """apex's Adam (Kingma and Ba, arXiv 1412.6980).

    It takes the arguments of `fused_optim.FusedAdam`, but `master_weights` is off by default. `step` also takes a
    `grad_scaler`, whose scale it removes and whose overflow skips it.
    """

    adam_w_mode = make_group_property("decoupled_weight_decay")

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-3, bias_correction: bool = True, betas: Betas = (0.9, 0.999),
        eps: float = 1e-8, adam_w_mode: bool = True, weight_decay: float = 0.0, amsgrad: bool = False,
        set_grad_none: bool = True, capturable: bool = False, master_weights: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(params, **select_arguments(locals()), **options)

    @property
    def master_weights(self) -> bool:
        """Whether 16-bit parameters have master weights by default."""
        return bool(self.defaults["master_weights"])

    def step(  # type: ignore[override]
        self, closure: Closure = None, grads: None = None, output_params: None = None, scale: None = None,
        grad_norms: None = None, **scaler: Any,
    ) -> Any:  # fmt: skip
        reject_removed_arguments(grads=grads, output_params=output_params, scale=scale, grad_norms=grad_norms)
        return self.take_step(closure, self._get_scaler_gate(**scaler))


class FusedSGD(_Apex, core.FusedSGD):
    """apex's SGD with momentum.

    It takes the arguments of `fused_optim.FusedSGD`. `materialize_master_grads` and `set_grad_none` have no effect. A
    step divides the gradients by the attribute `most_recent_scale`, and then resets that to 1.
    """

    spanning_options = tuple(OPTIMIZER_DEFAULTS)  # `set_grad_none` has no effect here, wherever it is set.
    wd_after_momentum = make_group_property("decoupled_weight_decay")

    def __init__(
        self, params: ParamsT, lr: Any = None, momentum: float = 0, dampening: float = 0, weight_decay: float = 0,
        nesterov: bool = False, wd_after_momentum: bool = False, materialize_master_grads: bool = True,
        set_grad_none: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        arguments = select_arguments(locals(), "materialize_master_grads", "set_grad_none")
        super().__init__(params, **arguments, **disable_master_weights(options))
        # `set_grad_none` is unused: with its default, False, apex leaves it to torch, which drops the gradients too.
        self.materialize_master_grads = materialize_master_grads  # Only apex.amp reads it.
        self.most_recent_scale = 1.0

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("materialize_master_grads", "most_recent_scale")}
        return super().__getstate__() | own

    def step(self, closure: Closure = None) -> Any:  # type: ignore[override]
        loss = self.take_step(closure, {"grad_scale": 1 / self.most_recent_scale})
        self.most_recent_scale = 1.0
        return loss


class FusedAdagrad(_Apex, core.FusedAdagrad):
    """apex's Adagrad (Duchi et al., JMLR 2011).

    `lr`, `eps`, `weight_decay` and `adagrad_w_mode` are as for `fused_optim.FusedAdagrad`. `set_grad_none` is the
    default of `zero_grad`.
    """

    adagrad_w_mode = make_group_property("decoupled_weight_decay")

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-2, eps: float = 1e-10, weight_decay: float = 0.0,
        set_grad_none: bool = True, adagrad_w_mode: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        self.set_grad_none = set_grad_none
        super().__init__(params, **select_arguments(locals(), "set_grad_none"), **disable_master_weights(options))


class FusedLAMB(_Apex, core.FusedLAMB):
    """apex's LAMB (You et al., arXiv 1904.00962).

    It takes the arguments of `fused_optim.FusedLAMB`, with apex's defaults: the gradients are clipped to
    `max_grad_norm` (0 turns that off), and without `use_nvlamb` only groups with weight decay get the trust ratio.
    """

    adam_w_mode = make_group_property("decoupled_weight_decay")
    use_nvlamb = make_group_property("use_nvlamb")

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-3, bias_correction: bool = True, betas: Betas = (0.9, 0.999),
        eps: float = 1e-6, weight_decay: float = 0.01, amsgrad: bool = False, adam_w_mode: bool = True,
        grad_averaging: bool = True, set_grad_none: bool = True, max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        if "sharded_over" not in options:
            options["sharded_over"] = REPLICATED  # apex clips by the norm of what this rank holds.
        options = {"max_grad_norm": max_grad_norm or None, **disable_master_weights(options)}
        self.set_grad_none = set_grad_none
        super().__init__(params, **select_arguments(locals(), "set_grad_none", "max_grad_norm"), **options)
        self.max_grad_norm = max_grad_norm

    @property
    def max_grad_norm(self) -> Any:
        """apex reads it from `defaults` at each step, so programs change it there."""
        return self.defaults.get("max_grad_norm", vars(self)["max_grad_norm"]) or None

    @max_grad_norm.setter
    def max_grad_norm(self, value: Any) -> None:
        for settings in (self.defaults, *self.param_groups):
            settings["max_grad_norm"] = value
        # Once the groups are known to repeat this value, a later change to `defaults` alone does not contradict them.
        self.take_stray_options({"max_grad_norm": value})

    def export_checkpoint(self, packed: dict[str, Any]) -> dict[str, Any]:
        saved = super().export_checkpoint(packed)
        for group in saved["param_groups"]:
            group["max_grad_norm"] = convert_to_builtin(self.defaults["max_grad_norm"])
        return saved


class FusedMixedPrecisionLamb(FusedLAMB):
    """`FusedLAMB` with its lr and step count on the device, and a `step` that takes a `grad_scaler`.

    `step` in the constructor is the count to start from. Any `reduced_precision_dtype` turns master weights on.
    """

    aliases = FusedLAMB.aliases | {"reduced_precision_dtype": lambda dtype, _: {"master_weights": dtype is not None}}

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-3, step: int = 0, bias_correction: bool = True,
        betas: Betas = (0.9, 0.999), eps: float = 1e-6, weight_decay: float = 0.01, amsgrad: bool = False,
        adam_w_mode: bool = True, grad_averaging: bool = True, max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False, reduced_precision_dtype: torch.dtype | None = None, **options: Any,
    ) -> None:  # fmt: skip
        options = {"capturable": True, "master_weights": reduced_precision_dtype is not None, **options}
        super().__init__(params, **select_arguments(locals(), "step", "reduced_precision_dtype"), **options)
        for settings in (self.defaults, *self.param_groups):
            settings["step"] = step

    def step(self, closure: Closure = None, **scaler: Any) -> Any:
        return self.take_step(closure, self._get_scaler_gate(**scaler))


class FusedNovoGrad(_Apex, core.FusedNovoGrad):
    """apex's NovoGrad (Ginsburg et al., arXiv 1905.11286).

    It takes the arguments of `fused_optim.FusedNovoGrad`, with apex's defaults. `amsgrad` must be False. A checkpoint
    has the running norms in each group's "exp_avg_sq", as apex's has.
    """

    aliases = core.FusedNovoGrad.aliases | make_fixed_aliases(amsgrad=False)

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-3, bias_correction: bool = True, betas: Betas = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 0.0, amsgrad: bool = False, reg_inside_moment: bool = False,
        grad_averaging: bool = True, norm_type: int = 2, init_zero: bool = False, set_grad_none: bool = True,
        **options: Any,
    ) -> None:  # fmt: skip
        if amsgrad:
            raise RuntimeError("FusedNovoGrad has no AMSGrad variant")
        arguments = select_arguments(locals(), "amsgrad", "set_grad_none")
        self.set_grad_none = set_grad_none
        super().__init__(params, **arguments, **disable_master_weights(options))

    def export_checkpoint(self, packed: dict[str, Any]) -> dict[str, Any]:
        saved, counters = super().export_checkpoint(packed), self.step_counters
        for group, live_group in zip(saved["param_groups"], self.param_groups, strict=True):
            if stepped := [param for param in live_group["params"] if self.state.get(param)]:
                group["exp_avg_sq"] = [
                    torch.tensor(
                        [float(counters[param].get(RUNNING_NORM, 0)) for param in owners],
                        device=stepped[0].device,
                    )
                    for owners in apex.split_by_width(stepped)
                ]
        return saved
