"""DeepSpeed's CPU and fused optimizers. All four run on either device."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

import fused_optim as core
from fused_optim.compat._common import (
    IntegerStepAdapter,
    disable_master_weights,
    make_group_property,
    reject_removed_arguments,
)
from fused_optim.compat._subgroups import SubgroupAdam
from fused_optim.constructor import select_arguments
from fused_optim.groups import Group
from fused_optim.optimizer import Closure
from fused_optim.options.registry import Betas
from fused_optim.state.spec import State

__all__ = ["DeepSpeedCPUAdam", "DeepSpeedCPULion", "FusedAdam", "FusedLion"]


class _CpuOptimizerMixin(IntegerStepAdapter):
    spanning_options = (*IntegerStepAdapter.spanning_options, "fp32_optimizer_states")

    @staticmethod
    def _resolve_options(fp32_optimizer_states: bool, options: Any) -> Any:
        format_options = {} if fp32_optimizer_states else {"state_format": "param", "min_quantized_size": 0}
        return disable_master_weights(format_options | options)

    @property
    def fp32_optimizer_states(self) -> bool:
        return bool(self.defaults["state_format"] == "fp32")


class DeepSpeedCPUAdam(_CpuOptimizerMixin, SubgroupAdam):
    """DeepSpeed's Adam for offloaded state (Kingma and Ba, arXiv 1412.6980).

    It takes the settings of `fused_optim.FusedAdam`, whose `adam_w_mode` is `adamw_mode` here. Without
    `fp32_optimizer_states`, the moments have their parameter's dtype. `step` multiplies the gradients by its
    `grad_scale`.
    """

    aliases = core.FusedAdam.aliases | {"adamw_mode": "decoupled_weight_decay"}
    adam_w_mode = make_group_property("decoupled_weight_decay")

    def __init__(
        self, model_params: ParamsT, lr: float | Tensor = 1e-3, bias_correction: bool = True,
        betas: Betas = (0.9, 0.999), eps: float = 1e-8, weight_decay: float = 0, amsgrad: bool = False,
        adamw_mode: bool = True, fp32_optimizer_states: bool = True, **options: Any,
    ) -> None:  # fmt: skip
        options = self._resolve_options(fp32_optimizer_states, options)
        super().__init__(model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad, **options)

    def grad_scale_supported(self) -> bool:
        """Tells DeepSpeed that `step` takes `grad_scale`."""
        return True

    def copy_supported(self) -> bool:
        """Tells DeepSpeed that `step` does not take `bf16_copy`."""
        return False

    def step(self, closure: Closure = None, grad_scale: float = 1.0, bf16_copy: None = None) -> Any:  # type: ignore[override]
        if bf16_copy is not None:
            raise NotImplementedError("bf16_copy is not supported, as copy_supported() says")
        return self.take_step(closure, {"grad_scale": grad_scale})


class DeepSpeedCPULion(_CpuOptimizerMixin, core.FusedLion):
    """DeepSpeed's Lion for offloaded state (Chen et al., arXiv 2302.06675).

    It takes the settings of `fused_optim.FusedLion`. Without `fp32_optimizer_states`, the moment has its parameter's
    dtype.
    """

    def __init__(
        self, model_params: ParamsT, lr: float | Tensor = 1e-3, betas: Betas = (0.9, 0.999), weight_decay: float = 0,
        fp32_optimizer_states: bool = True, **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(model_params, lr, betas, weight_decay, **self._resolve_options(fp32_optimizer_states, options))

    def import_state(self, saved: State) -> State:
        """DeepSpeed allocates a second moment that Lion never uses."""
        return {key: value for key, value in saved.items() if key != "exp_avg_sq" or value.any()}


class _FusedOptimizerMixin(IntegerStepAdapter):
    def step(  # type: ignore[override]
        self, closure: Closure = None, grads: None = None, output_params: None = None, scale: None = None,
        grad_norms: None = None, **scaler: Any,
    ) -> Any:  # fmt: skip
        reject_removed_arguments(grads=grads, output_params=output_params, scale=scale, grad_norms=grad_norms, **scaler)
        return self.take_step(closure, {})

    def import_group(self, group: Group, params: list[Tensor], loaded: dict[Tensor, State]) -> None:
        """DeepSpeed increments only the step count of a group's last parameter, and uses it for all of them."""
        states = [loaded[param] for param in params if param in loaded]
        for state in states:
            if state["step"] == group.get("step", 0) and "exp_avg" in state and state["exp_avg"].any():
                state["step"].copy_(states[-1]["step"])
        super().import_group(group, params, loaded)


class FusedAdam(_FusedOptimizerMixin, core.FusedAdam):
    """DeepSpeed's fused Adam (Kingma and Ba, arXiv 1412.6980), with the arguments of `fused_optim.FusedAdam`."""

    adam_w_mode = make_group_property("decoupled_weight_decay")

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-3, bias_correction: bool = True, betas: Betas = (0.9, 0.999),
        eps: float = 1e-8, adam_w_mode: bool = True, weight_decay: float = 0.0, amsgrad: bool = False,
        set_grad_none: bool = True, **options: Any,
    ) -> None:  # fmt: skip
        options = disable_master_weights(options)
        super().__init__(params, **select_arguments(locals()), **options)


class FusedLion(_FusedOptimizerMixin, core.FusedLion):
    """DeepSpeed's fused Lion (Chen et al., arXiv 2302.06675).

    It takes the settings of `fused_optim.FusedLion`. `set_grad_none` is the default of `zero_grad`.
    """

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-3, betas: Betas = (0.9, 0.999), weight_decay: float = 0.0,
        set_grad_none: bool = True, **options: Any,
    ) -> None:  # fmt: skip
        self.set_grad_none = set_grad_none
        super().__init__(params, lr, betas, weight_decay, **disable_master_weights(options))
