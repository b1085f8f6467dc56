"""Linear layers with scaled 16-bit weights, and FP8 inputs and gradients. The matrix products are torch's."""

from __future__ import annotations

import copy
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from fused_optim.compat.msamp.distributed import TensorDist
from fused_optim.compat.msamp.tensor import AMAX_WINDOW_SIZE, Dtypes, QType, ScalingMeta, ScalingTensor, cast

# The attributes and methods of a ScalingParameter that do not read its values.
_METADATA_ATTRIBUTES = {
    *(name for name in dir(Tensor) if name.startswith(("is_", "register_", "__set"))),
    *("shape", "size", "dim", "ndim", "numel", "nelement", "__len__", "stride", "storage_offset", "data_ptr"),
    *("dtype", "itemsize", "element_size", "nbytes", "device", "get_device", "layout", "names", "__hash__", "__set__"),
    *("requires_grad", "requires_grad_", "retains_grad", "grad_fn", "_version"),
} - {"__setitem__", "is_nonzero"}


class ScalingParameter(nn.Parameter):
    """A parameter whose storage holds scaled numbers. Read it through `float()`; its `grad` is a ScalingTensor."""

    meta: ScalingMeta
    scaling_metas: dict[str, ScalingMeta]
    _scaled_grad: ScalingTensor | None

    def __new__(cls, scaled: ScalingTensor, requires_grad: bool = True) -> ScalingParameter:
        if not scaled.value.is_floating_point():
            raise TypeError(f"scaled.qtype must have 16 bits or more, not {scaled.qtype.name}")
        param = Tensor._make_subclass(cls, scaled.value, requires_grad)
        param.meta, param.scaling_metas, param._scaled_grad = scaled.meta, {}, None
        return param

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Rejects ops that would read the scaled numbers as weights, such as torch's fast Transformer path."""
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        if name not in _METADATA_ATTRIBUTES:
            raise TypeError(
                f"{name} would read a ScalingParameter's scaled numbers as weights; read the weights with float(), and "
                "write them with scaled.copy_()"
            )
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ScalingParameter({self.float()}, qtype={self.qtype.name})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        attributes = {name: value for name, value in vars(self).items() if name not in ("meta", "_scaled_grad")}
        return type(self), (self.scaled, self.requires_grad), attributes

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> ScalingParameter:
        clone = memo[id(self)] = type(self)(self.scaled.clone(), self.requires_grad)
        clone.scaling_metas = copy.deepcopy(self.scaling_metas, memo)
        return clone

    @property
    def value(self) -> Tensor:
        """The scaled numbers, as a plain tensor that shares this parameter's memory."""
        with torch._C.DisableTorchFunctionSubclass():
            return self.detach()

    @property
    def qtype(self) -> QType:
        """The type of the scaled numbers."""
        return self.meta.qtype

    @property
    def scaled(self) -> ScalingTensor:
        """A ScalingTensor that shares this parameter's memory and scale. Write the weight with its `copy_`."""
        return ScalingTensor(self.value, self.meta)

    def float(self) -> Tensor:
        return self.scaled.float()

    @property
    def grad(self) -> Any:
        return self._scaled_grad

    @grad.setter
    def grad(self, value: Any) -> None:
        self._scaled_grad = cast(value, Dtypes.kfloat8_e4m3) if isinstance(value, Tensor) else value


class _Fp8Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: ScalingParameter, dtype: torch.dtype) -> Tensor:
        ctx.weight, ctx.dtype = weight, dtype
        ctx.x = cast(x, Dtypes.kfloat8_e4m3, weight.scaling_metas["input"])
        ctx.fp8_weight = weight.scaled.cast(Dtypes.kfloat8_e4m3)
        return nn.functional.linear(ctx.x.to(dtype), ctx.fp8_weight.to(dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        weight = ctx.weight
        fp8_grad = cast(grad, Dtypes.kfloat8_e5m2, weight.scaling_metas["ograd"]).to(ctx.dtype)
        if ctx.needs_input_grad[1]:
            x = ctx.x.to(ctx.dtype).reshape(-1, weight.shape[1])
            weight_grad = (fp8_grad.reshape(-1, weight.shape[0]).T @ x).float()
            weight_grad = weight_grad if weight.grad is None else weight_grad + weight.grad.float()
            weight.grad = cast(weight_grad, Dtypes.kfloat8_e4m3, weight.scaling_metas["wgrad"], sync=True)
        return fp8_grad @ ctx.fp8_weight.to(ctx.dtype) if ctx.needs_input_grad[0] else None, None, None


def _copy_attributes(old: object, new: object) -> None:
    """Trainers set custom attributes on layers and weights."""
    existing_names = set(dir(type(new))) | vars(new).keys()
    vars(new).update({name: value for name, value in vars(old).items() if name not in existing_names})


class FP8Linear(nn.Module):
    """Replaces `linear`, with a weight of `weight_qtype`. The ranks of `group` share the scale of its gradient.

    Its state dict is that of an nn.Linear, with the weight in fp32. The layer and its weight keep their attributes.
    """

    bias: nn.Parameter | None

    def __init__(self, linear: nn.Linear, weight_qtype: QType = Dtypes.kfloat16, group: Any = None) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.weight = ScalingParameter(cast(linear.weight.clone(), weight_qtype), linear.weight.requires_grad)
        self.register_parameter("bias", linear.bias)
        self.weight.scaling_metas = {
            "input": ScalingMeta(Dtypes.kfloat8_e4m3, window_size=AMAX_WINDOW_SIZE, group=group),
            "ograd": ScalingMeta(Dtypes.kfloat8_e5m2, window_size=AMAX_WINDOW_SIZE, group=group),
            "wgrad": ScalingMeta(Dtypes.kfloat8_e4m3, group=group),
        }
        self.train(linear.training)
        _copy_attributes(linear, self)
        _copy_attributes(linear.weight, self.weight)
        for name, buffer in linear._buffers.items():
            self.register_buffer(name, buffer, persistent=name not in linear._non_persistent_buffers_set)
        for name, member in (linear._parameters | linear._modules).items():
            if name not in self._parameters:
                setattr(self, name, member)

    @property
    def scaling_metas(self) -> dict[str, ScalingMeta]:
        """The scales of the input, of the output's gradient and of the weight's: "input", "ograd" and "wgrad"."""
        return self.weight.scaling_metas

    def forward(self, x: Tensor) -> Tensor:
        device_type = x.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else x.dtype
        product: Tensor = _Fp8Matmul.apply(x, self.weight, dtype)
        return product if self.bias is None else product + self.bias.to(dtype)

    def _apply(self, fn: Any, recurse: bool = True) -> FP8Linear:
        """Moves the weight to the new device, but keeps its dtype."""
        weight, self._parameters["weight"] = self.weight, None
        super()._apply(fn, recurse)
        device = fn(weight.value[:0]).device
        weight.data, self._parameters["weight"] = weight.value.to(device), weight
        weight.meta.move_to(device)
        weight.grad = None if weight.grad is None else weight.grad.float().to(device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = self.weight.float()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        key, weight = f"{prefix}weight", self.weight
        if key in state_dict and state_dict[key].shape == weight.shape:
            state_dict = {**state_dict, key: weight.scaled.copy_(state_dict[key]).value}
        with torch._C.DisableTorchFunctionSubclass():
            super()._load_from_state_dict(state_dict, prefix, *args)
        self.weight = weight  # With assign=True, torch has replaced it with a plain parameter.


class LinearReplacer:
    """Converts a model's linear layers to FP8."""

    @classmethod
    def replace(
        cls, model: nn.Module, weight_qtype: QType = Dtypes.kfloat16, src_rank: int = 0, group: Any = None
    ) -> nn.Module:
        """Replaces each nn.Linear, including `model` itself, with an FP8Linear on the same device.

        It skips subclasses, layers with `use_fp32_linear`, and layers whose weight another module shares.
        """
        owner_counts = Counter(id(param) for module in model.modules() for param in module.parameters(recurse=False))
        new = {
            module: FP8Linear(module, weight_qtype, group)
            for module in model.modules()
            if type(module) is nn.Linear
            and not getattr(module, "use_fp32_linear", False)
            and owner_counts[id(module.weight)] == 1
        }
        for module in list(model.modules()):
            module._modules.update({name: new[child] for name, child in module._modules.items() if child in new})
        model = new.get(model, model)  # type: ignore[call-overload]
        TensorDist.broadcast([layer.weight.scaled for layer in new.values()], src_rank, group=group)
        ignored_names = [name for name, param in model.named_parameters() if isinstance(param, ScalingParameter)]
        # In some of its checks, DDP names a parameter of the root module with a leading dot.
        ignored_names += [f".{name}" for name in ignored_names if "." not in name]
        already_ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
        vars(model)["_ddp_params_and_buffers_to_ignore"] = [*already_ignored, *ignored_names]
        return model
