"""The functions at the top of MS-AMP's package."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import fused_optim
from fused_optim.compat import deepspeed
from fused_optim.compat.msamp.linear import LinearReplacer
from fused_optim.compat.msamp.optim import DSAdam, LBAdam, LBAdamW
from fused_optim.compat.msamp.tensor import ScalingTensor
from fused_optim.groups import Settings
from fused_optim.options.registry import IGNORED_OPTIONS, OPTIMIZER_DEFAULTS

_STATE_DTYPES = {"O1": (torch.float32, torch.float32), "O2": (torch.uint8, torch.float16)}
# The level of optimization decides the layout of the state.
_OMITTED_KEYS = (*IGNORED_OPTIONS, *OPTIMIZER_DEFAULTS, "state_format", "block_wise", "min_quantized_size")
_COPIED_DEFAULTS = ("lr", "bias_correction", "betas", "eps", "weight_decay", "amsgrad", "maximize")


def _select_replacement(optimizer: Any) -> tuple[type[LBAdamW], Settings]:
    """Returns the class that replaces this optimizer, and the keywords that its groups do not hold."""
    if isinstance(optimizer, torch.optim.Adam):
        return LBAdamW if optimizer.defaults["decoupled_weight_decay"] else LBAdam, {}
    if isinstance(optimizer, deepspeed.FusedAdam):
        spanning = {name: getattr(optimizer, name) for name in (*OPTIMIZER_DEFAULTS, "set_grad_none")}
        return DSAdam, spanning | {"adam_w_mode": optimizer.adam_w_mode}
    # Importing DeepSpeed takes seconds, and there can be no instance before someone has.
    if (module := sys.modules.get("deepspeed.ops.adam")) and isinstance(optimizer, module.FusedAdam):
        return DSAdam, {"adam_w_mode": bool(optimizer.adam_w_mode), "set_grad_none": optimizer.set_grad_none}
    raise ValueError(
        f"the optimizer must be a torch.optim.Adam or AdamW, or DeepSpeed's FusedAdam, not {type(optimizer).__name__}"
    )


def initialize(
    model: nn.Module, optimizer: Optimizer | None = None, opt_level: str = "O1", use_te: bool = False
) -> tuple[nn.Module, Optimizer]:
    """Replaces the model's linear layers, and the optimizer by its low-bit form.

    That must be torch's Adam or AdamW, or DeepSpeed's FusedAdam, and must not have stepped yet.
    """
    if opt_level not in _STATE_DTYPES or use_te:
        raise ValueError(f'opt_level must be "O1" or "O2", without use_te; got {opt_level!r}')
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    optimizer_class, keywords = _select_replacement(optimizer)
    if optimizer.state:
        raise ValueError("the optimizer must be one that has not stepped yet")
    names = {param: name for name, param in model.named_parameters()}
    model = LinearReplacer.replace(model)
    params = dict(model.named_parameters())
    replacements: dict[Tensor, Tensor] = {param: params[name] for param, name in names.items()}
    groups = [
        {key: value for key, value in group.items() if key not in _OMITTED_KEYS}
        | {"params": [replacements.get(param, param) for param in group["params"]]}
        for group in optimizer.param_groups
    ]
    keywords |= {key: value for key, value in optimizer.defaults.items() if key in _COPIED_DEFAULTS}
    first, second = _STATE_DTYPES[opt_level]
    low_bit = optimizer_class(groups, exp_avg_dtype=first, exp_avg_sq_dtype=second, **keywords)
    if isinstance(optimizer, deepspeed.FusedAdam):
        for param, settings in optimizer.param_overrides.items():
            low_bit.override(replacements.get(param, param), **settings)
    return model, low_bit


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Also takes scaled gradients, of which it changes only the scale."""
    params: list[Any] = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    scaled = [param.grad for param in params if isinstance(param.grad, ScalingTensor)]
    # A tensor that holds only a gradient's norm counts the same in the total, and shows the factor afterwards.
    norms = [torch.linalg.vector_norm(grad.float(), norm_type) for grad in scaled]
    proxies = [torch.zeros_like(norm) for norm in norms]
    for proxy, norm in zip(proxies, norms, strict=True):
        proxy.grad = norm.clone()
    plain = [param for param in params if not isinstance(param.grad, ScalingTensor)]
    total = fused_optim.clip_grad_norm_(plain + proxies, max_norm, norm_type, error_if_nonfinite)
    for grad, proxy, norm in zip(scaled, proxies, norms, strict=True):
        assert proxy.grad is not None
        grad.mul_(torch.where(norm > 0, proxy.grad / norm, 1.0))
    return total
