"""MS-AMP's Adam classes: every moment has one scale, whatever its size."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

import fused_optim as core
from fused_optim.compat._common import IntegerStepAdapter, disable_master_weights
from fused_optim.compat.msamp.distributed import all_reduce_grads
from fused_optim.compat.msamp.linear import ScalingParameter
from fused_optim.compat.msamp.tensor import Dtypes, ScalingMeta, ScalingTensor, advance_windows
from fused_optim.constructor import select_arguments
from fused_optim.groups import Group, Settings
from fused_optim.optimizer import Closure
from fused_optim.options.aliases import Alias, make_fixed_aliases
from fused_optim.options.ema import EMA
from fused_optim.options.registry import Betas
from fused_optim.state import masters
from fused_optim.state.param_registry import ParamInfo
from fused_optim.state.spec import State
from mta.runtime.tensors import is_dtensor

_STATE_FORMATS = {torch.uint8: "fp8_e4m3", torch.int8: "fp8_e5m2", torch.float16: "fp16", torch.float32: "fp32"}
_QTYPES = {qtype.number: qtype for qtype in (Dtypes.kfloat8_e4m3, Dtypes.kfloat8_e5m2, Dtypes.kfloat16)}


def _get_state_format(dtype: torch.dtype) -> str:
    if dtype not in _STATE_FORMATS:
        raise TypeError(f"the moments' dtypes must be among {', '.join(map(str, _STATE_FORMATS))}, not {dtype}")
    return _STATE_FORMATS[dtype]


def _make_dtype_alias(is_first: bool) -> Alias:
    def get_settings(dtype: torch.dtype, group: Group) -> Settings:
        old, new = group["state_format"], _get_state_format(dtype)
        first, second = (old, old) if isinstance(old, str) else old[:2]
        formats = (new, second, second) if is_first else (first, new, new)
        return {"state_format": formats[: 3 if group["amsgrad"] else 2]}

    return get_settings


class LBAdamWBase(IntegerStepAdapter, core.FusedAdam):
    """AdamW with low-precision moments (Peng et al., arXiv 2310.18313). It also updates ScalingParameters.

    `exp_avg_dtype` and `exp_avg_sq_dtype` are uint8 for E4M3, int8 for E5M2, float16 or float32. The other arguments
    are those of `fused_optim.FusedAdam`.
    """

    aliases = (
        core.FusedAdam.aliases
        | make_fixed_aliases(tensor_scale=True)
        | {"exp_avg_dtype": _make_dtype_alias(is_first=True), "exp_avg_sq_dtype": _make_dtype_alias(is_first=False)}
    )
    all_reduce_grads = staticmethod(all_reduce_grads)

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-3, bias_correction: bool = True, betas: Betas = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 1e-2, amsgrad: bool = False, *, maximize: bool = False,
        exp_avg_dtype: torch.dtype = torch.uint8, exp_avg_sq_dtype: torch.dtype = torch.float16, **options: Any,
    ) -> None:  # fmt: skip
        arguments = select_arguments(locals(), "exp_avg_dtype", "exp_avg_sq_dtype")
        dtypes = (exp_avg_dtype, exp_avg_sq_dtype, exp_avg_sq_dtype)[: 3 if amsgrad else 2]
        layout = {"state_format": tuple(map(_get_state_format, dtypes)), "block_wise": False, "min_quantized_size": 0}
        options = {"set_grad_none": False, **layout, **disable_master_weights(options)}
        super().__init__(params, **arguments, **options)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        scaled = [param for param in self.roster.get_params() if isinstance(param, ScalingParameter)]
        grads = [param.grad for param in scaled]
        for param in scaled:
            param.grad = None
        super().zero_grad(set_to_none)
        if not (self.set_grad_none if set_to_none is None else set_to_none):
            for param, grad in zip(scaled, grads, strict=True):
                param.grad = None if grad is None else grad.zero_()

    def local_pair(self, param: Any, grad: Any) -> tuple[Tensor, Tensor, torch.Size]:
        if not isinstance(param, ScalingParameter):
            return super().local_pair(param, grad)
        if param not in self._fp32_copies:
            self._fp32_copies[param] = (param.float(), grad.float(), param.shape)
        return self._fp32_copies[param]

    def prepare_state(self, members: list[ParamInfo]) -> None:
        if any(isinstance(each.param, ScalingParameter) and EMA in each.layout.moments for each in members):
            raise ValueError("ema_decay does not work on MS-AMP's scaled weights")

    def take_step(self, closure: Closure, gate: Settings) -> Any:
        """Scaled weights take the step as fp32 copies, and then get a new scale."""
        self._fp32_copies: dict[ScalingParameter, tuple[Tensor, Tensor, torch.Size]] = {}
        try:
            loss = super().take_step(closure, gate)
            for param, (values, _, _) in self._fp32_copies.items():
                param.scaled.copy_(values)
            advance_windows(
                [meta for param in self._fp32_copies for meta in param.scaling_metas.values() if meta.window_size > 1]
            )
        finally:
            del self._fp32_copies
        return loss

    def fp32_weights(self, params: Iterable[Tensor] | None = None) -> list[Tensor]:
        params = [info.param for info in self.roster.find_params(params)]
        plain = iter(super().fp32_weights([param for param in params if not isinstance(param, ScalingParameter)]))
        return [param.float() if isinstance(param, ScalingParameter) else next(plain) for param in params]

    def load_fp32_weights(self, values: Iterable[Tensor], params: Iterable[Tensor] | None = None) -> None:
        infos = self.roster.find_params(params)
        pairs = list(zip(masters.validate_weights(values, infos), (info.param for info in infos), strict=True))
        plain = [(value, param) for value, param in pairs if not isinstance(param, ScalingParameter)]
        super().load_fp32_weights([value for value, _ in plain], [param for _, param in plain])
        for value, param in pairs:
            if isinstance(param, ScalingParameter):
                param.scaled.copy_(value)

    def is_saved_form(self, state: State) -> bool:
        return any(isinstance(value, ScalingTensor) for value in state.values()) or super().is_saved_form(state)

    def export_state(self, param: Tensor, state: State) -> State:
        saved = super().export_state(param, state)
        if is_dtensor(param):
            return saved  # torch.distributed.checkpoint would take a ScalingTensor to be the same on every rank.
        for spec in self.state_store.schema.find_encodings(state):
            if spec.aux_key and spec.format.is_tensorwise and (qtype := _QTYPES.get(spec.format.code_dtype)):
                meta = ScalingMeta(qtype)
                meta.observe(saved.pop(spec.aux_key)[0])
                saved[spec.name] = ScalingTensor(saved.pop(spec.key), meta)
        return saved

    def import_state(self, saved: State) -> State:
        return {key: value.float() if isinstance(value, ScalingTensor) else value for key, value in saved.items()}


class LBAdamW(LBAdamWBase):
    """`LBAdamWBase` with one more argument, `tensor_scale`, which must be True."""

    def __init__(self, *args: Any, tensor_scale: bool = True, **kwargs: Any) -> None:
        if not tensor_scale:
            raise NotImplementedError(
                "tensor_scale=False is not supported: without scales, small moments flush to zero"
            )
        super().__init__(*args, **kwargs)


class LBAdam(LBAdamW):
    """`LBAdamW` with the arguments of torch's Adam. Weight decay is added to the gradient."""

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-3, betas: Betas = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0, amsgrad: bool = False, maximize: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(params, **select_arguments(locals()), adam_w_mode=False, **options)


class DSAdam(LBAdamW):
    """`LBAdamW` with the arguments of DeepSpeed's FusedAdam. Weight decay is decoupled if `adam_w_mode` is on."""

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-3, bias_correction: bool = True, betas: Betas = (0.9, 0.999),
        eps: float = 1e-8, adam_w_mode: bool = True, weight_decay: float = 0.0, amsgrad: bool = False,
        set_grad_none: bool = True, **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(params, **select_arguments(locals()), **options)
