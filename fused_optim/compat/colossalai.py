"""ColossalAI's kernel module, applier and optimizers."""

from types import ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

import fused_optim as core
from fused_optim.compat._common import (
    GroupStepAdapter,
    IntegerStepAdapter,
    disable_master_weights,
    make_divisor_gate,
    make_group_property,
    reject_removed_arguments,
)
from fused_optim.optimizer import Closure
from fused_optim.options.aliases import make_fixed_aliases
from fused_optim.options.registry import AllOptions, Betas
from mta import MultiTensorApply, multi_tensor_applier
from mta import ops as fused_optim
from mta.ops import multi_tensor_adam

__all__ = [
    "CPUAdam",
    "CPUAdamLoader",
    "FusedAdam",
    "FusedOptimizerLoader",
    "HybridAdam",
    "MultiTensorApply",
    "fused_optim",
    "multi_tensor_applier",
]

_ALIASES = core.FusedAdam.aliases | {"adamw_mode": "decoupled_weight_decay"}


class FusedOptimizerLoader:
    """Replaces ColossalAI's kernel loader. Nothing is built."""

    def load(self, ext_name: str | None = None) -> ModuleType:
        """Returns the module of multi-tensor ops, whatever `ext_name` is."""
        return fused_optim


class CPUAdamOptimizer:
    """ColossalAI's Adam kernel for one tensor. It stores only `adamw_mode`, since `step` takes the other settings."""

    def __init__(
        self, lr: float, beta1: float, beta2: float, eps: float, weight_decay: float, adamw_mode: bool
    ) -> None:
        self._mode = int(adamw_mode)

    def step(
        self, step: int, lr: float, beta1: float, beta2: float, eps: float, weight_decay: float, bias_correction: bool,
        param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, loss_scale: float,
    ) -> None:  # fmt: skip
        """Takes step number `step` in place. It divides the gradient by `loss_scale` if that is positive."""
        lists = [[grad], [param], [exp_avg], [exp_avg_sq]]
        multi_tensor_adam(
            0, None, lists, lr, beta1, beta2, eps, step, self._mode, bias_correction, weight_decay, loss_scale
        )


class CPUAdamLoader:
    """Replaces ColossalAI's CPU kernel loader. Nothing is built."""

    def load(self, ext_name: str | None = None) -> SimpleNamespace:
        """Returns a namespace with `CPUAdamOptimizer`, whatever `ext_name` is."""
        return SimpleNamespace(CPUAdamOptimizer=CPUAdamOptimizer)


class FusedAdam(GroupStepAdapter, core.FusedAdam):
    """ColossalAI's Adam (Kingma and Ba, arXiv 1412.6980).

    It takes the arguments of `fused_optim.FusedAdam`, whose `adam_w_mode` is `adamw_mode` here. `step` divides the
    gradients by its `div_scale` if that is positive.
    """

    aliases = _ALIASES
    adamw_mode = make_group_property("decoupled_weight_decay")

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-3, bias_correction: bool = True, betas: Betas = (0.9, 0.999),
        eps: float = 1e-8, adamw_mode: bool = True, weight_decay: float = 0.0, amsgrad: bool = False,
        set_grad_none: bool = True, **options: Any,
    ) -> None:  # fmt: skip
        options = disable_master_weights(options)
        super().__init__(
            params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad, set_grad_none, **options
        )

    def step(  # type: ignore[override]
        self, closure: Closure = None, grads: None = None, output_params: None = None, scale: None = None,
        grad_norms: None = None, div_scale: float = -1,
    ) -> Any:  # fmt: skip
        reject_removed_arguments(grads=grads, output_params=output_params, scale=scale, grad_norms=grad_norms)
        return self.take_step(closure, make_divisor_gate(div_scale))


class CPUAdam(IntegerStepAdapter, core.FusedAdam):
    """ColossalAI's Adam for parameters on the CPU. It takes those on CUDA too.

    Its settings and `div_scale` are as for `FusedAdam`, and `nvme_offload_fraction` must be 0.
    """

    aliases = _ALIASES | make_fixed_aliases(nvme_offload_fraction=0)
    adamw_mode = make_group_property("decoupled_weight_decay")

    def __init__(
        self, model_params: ParamsT, lr: float | Tensor = 1e-3, bias_correction: bool = True,
        betas: Betas = (0.9, 0.999), eps: float = 1e-8, weight_decay: float = 0, adamw_mode: bool = True,
        nvme_offload_fraction: float = 0.0, nvme_offload_dir: str | None = None, **options: Any,
    ) -> None:  # fmt: skip
        if nvme_offload_fraction:
            raise NotImplementedError(
                f"nvme_offload_fraction must be 0, not {nvme_offload_fraction!r}; use state_format or paged instead"
            )
        super().__init__(
            model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, **disable_master_weights(options)
        )

    def step(self, closure: Closure = None, div_scale: float = -1) -> Any:  # type: ignore[override]
        return self.take_step(closure, make_divisor_gate(div_scale))


class HybridAdam(CPUAdam):
    """`CPUAdam`, except that it ignores unknown keywords, as ColossalAI's class does."""

    def __init__(
        self, model_params: ParamsT, lr: float | Tensor = 1e-3, bias_correction: bool = True,
        betas: Betas = (0.9, 0.999), eps: float = 1e-8, weight_decay: float = 0, adamw_mode: bool = True,
        nvme_offload_fraction: float = 0.0, nvme_offload_dir: str | None = None, **defaults: Any,
    ) -> None:  # fmt: skip
        known_keys = (*AllOptions.__annotations__, "amsgrad", "maximize")
        options = {key: value for key, value in defaults.items() if key in known_keys}
        super().__init__(
            model_params, lr, bias_correction, betas, eps, weight_decay, adamw_mode, nvme_offload_fraction, **options
        )
