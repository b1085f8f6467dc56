"""Tensors that are stored as low-precision numbers times one scale."""

from __future__ import annotations

import builtins
import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fused_optim.distributed import collectives
from fused_optim.distributed.sharding import is_distributed

AMAX_WINDOW_SIZE = 16
_FP32_EXPONENT_MASK = 0x7F800000


@dataclass(frozen=True)
class QType:
    """A type of scaled numbers: MS-AMP's name for it, and torch's dtype."""

    name: str
    number: torch.dtype

    @property
    def storage(self) -> torch.dtype:
        """The dtype of the tensor that holds such numbers. It is uint8 for FP8."""
        return torch.uint8 if self.number.itemsize == 1 else self.number

    @property
    def max_value(self) -> float:
        """The largest finite number."""
        return torch.finfo(self.number).max

    @property
    def is_scaled(self) -> bool:
        """False for bf16 and fp32, which have fp32's exponent range."""
        return self.max_value < 1e38


class Dtypes:
    """All the types, under MS-AMP's names."""

    kfloat8_e4m3 = QType("kFloat8E4M3", torch.float8_e4m3fn)
    kfloat8_e5m2 = QType("kFloat8E5M2", torch.float8_e5m2)
    kfloat16 = QType("kFloat16", torch.float16)
    kbfloat16 = QType("kBFloat16", torch.bfloat16)
    kfloat32 = QType("kFloat32", torch.float32)


class ScalingMeta:
    """A scale for numbers of `qtype`, and the history of absolute maxima from which it is computed.

    `amax` holds the last `window_size` maxima, the current step's first. `group` is the process group whose ranks
    share the scale.
    """

    def __init__(
        self, qtype: QType, scale: Tensor | None = None, scale_inv: Tensor | None = None, amax: Tensor | None = None,
        window_size: int = 1, group: Any = None,
    ) -> None:  # fmt: skip
        self.qtype, self.window_size, self.group, self.locked = qtype, window_size, group, False
        self.scale = torch.ones((), dtype=torch.float32) if scale is None else scale
        self.scale_inv = torch.ones_like(self.scale) if scale_inv is None else scale_inv
        self.amax = self.scale.new_zeros(window_size) if amax is None else amax
        self.amax_counter = self.scale.new_zeros((), dtype=torch.int32)

    def __deepcopy__(self, memo: dict[int, Any]) -> ScalingMeta:
        return self.clone()

    def clone(self) -> ScalingMeta:
        """Returns a copy that shares no tensor with this one."""
        clone = copy.copy(self)
        vars(clone).update({name: value.clone() for name, value in vars(self).items() if isinstance(value, Tensor)})
        return clone

    def move_to(self, device: torch.device) -> None:
        """Moves its tensors to `device`."""
        vars(self).update({name: value.to(device) for name, value in vars(self).items() if isinstance(value, Tensor)})

    def observe(self, amax: Tensor) -> None:
        """Records a tensor's absolute maximum. Until the window is full, this also updates the scale."""
        self.move_to(amax.device)
        if not self.locked:
            self.amax[0] = amax
        if self.qtype.is_scaled and not self.locked:
            fitted_scale = torch.exp2((self.qtype.max_value / amax.double()).log2().floor().clamp(max=126)).float()
            is_immediate = (self.amax_counter < self.window_size) | (self.window_size == 1)
            self.scale.copy_(fitted_scale.where((amax > 0) & amax.isfinite() & is_immediate, self.scale))
        self.scale_inv.copy_(self.scale.reciprocal())


@lru_cache(maxsize=64)
def _get_max_values(qtypes: tuple[QType, ...], device: torch.device) -> Tensor:
    """Cached, because the copy to a GPU synchronizes the host."""
    return torch.tensor([qtype.max_value for qtype in qtypes], dtype=torch.float32, device=device)


def advance_windows(metas: Sequence[ScalingMeta]) -> None:
    """Sets each scale from its window, and shifts the window by one step, without synchronizing the host."""
    batches = defaultdict(list)
    for meta in metas:
        if not meta.locked:
            batches[meta.scale.device, len(meta.amax)].append(meta)
    for batch in batches.values():
        _advance_batch(batch)


def _advance_batch(metas: list[ScalingMeta]) -> None:
    """`metas` have the same device and window size, so each op processes all of them."""
    fields = [meta.amax for meta in metas], [meta.scale for meta in metas], [meta.amax_counter for meta in metas]
    windows = torch.stack(fields[0])
    scales, counters = (torch.stack([each.view(()) for each in tensors]) for tensors in fields[1:])
    # A step that overflowed records a maximum of 0, and resets the window's counter.
    is_finite = windows[:, 0].isfinite()
    windows[:, 0] = windows[:, 0].where(is_finite, 0)
    counters = (counters + 1).clamp(max=windows.shape[1]).where(is_finite, 0)
    ratio = (_get_max_values(tuple(meta.qtype for meta in metas), windows.device).double() / windows.amax(1)).float()
    power_of_two = (ratio.view(torch.int32) & _FP32_EXPONENT_MASK).view(torch.float32)
    scales = power_of_two.where(ratio.isfinite(), scales)
    windows = torch.nn.functional.pad(windows[:, :-1], (1, 0))
    for targets, stacked in zip(fields, (windows, scales, counters), strict=True):
        torch._foreach_copy_(targets, list(map(Tensor.view_as, stacked.unbind(), targets)))


def cast(tensor: Tensor, qtype: QType, meta: ScalingMeta | None = None, sync: bool = False) -> ScalingTensor:
    """Converts a tensor to scaled numbers of `qtype`, with the scale of `meta` or else with one that fits it.

    With `sync`, all ranks use the scale of the absolute maximum across ranks.
    """
    values = tensor.detach().float()
    meta = ScalingMeta(qtype, values.new_ones(())) if meta is None else meta
    if meta.qtype != qtype:
        raise TypeError(f"cannot cast to {qtype.name} with a ScalingMeta of {meta.qtype.name}")
    amax = values.abs().amax().nan_to_num(torch.inf, torch.inf) if values.numel() else values.new_zeros(())
    if sync and is_distributed():
        collectives.all_reduce(amax, dist.ReduceOp.MAX, meta.group)
    meta.observe(amax)
    # A delayed scale may be too large, so finite values saturate. Non-finite values must remain for a loss scaler.
    scaled = (values * meta.scale).clamp(-qtype.max_value, qtype.max_value).where(values.isfinite(), torch.nan)
    return ScalingTensor(scaled.to(qtype.number).view(qtype.storage), meta.clone())


class ScalingTensor:
    """Represents `value * meta.scale_inv`. It is not a torch.Tensor."""

    grad_fn = None

    def __init__(self, value: Tensor, meta: ScalingMeta) -> None:
        if value.dtype != meta.qtype.storage:
            raise TypeError(f"{meta.qtype.name} is stored as {meta.qtype.storage}, not as {value.dtype}")
        self.value, self.meta = value, meta
        self.grad: Any = None

    def __repr__(self) -> str:
        return f"ScalingTensor({self.float()}, qtype={self.qtype.name})"

    @property
    def qtype(self) -> QType:
        """The type of the scaled numbers."""
        return self.meta.qtype

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of `value`."""
        return self.value.dtype

    @property
    def shape(self) -> torch.Size:
        """The shape of `value`."""
        return self.value.shape

    @property
    def device(self) -> torch.device:
        """The device of `value`."""
        return self.value.device

    def size(self, dim: int | None = None) -> Any:
        """The shape, or its length along `dim`."""
        return self.shape if dim is None else self.value.size(dim)

    def numel(self) -> int:
        """The number of elements."""
        return self.value.numel()

    def to(self, dtype: torch.dtype) -> Tensor:
        """The dequantized values, as a plain tensor of `dtype`."""
        return (self.value.view(self.qtype.number).float() * self.meta.scale_inv).to(dtype)

    def float(self) -> Tensor:
        """The values in fp32."""
        return self.to(torch.float32)

    def half(self) -> Tensor:
        """The values in fp16."""
        return self.to(torch.float16)

    def bfloat16(self) -> Tensor:
        """The values in bf16."""
        return self.to(torch.bfloat16)

    def cast(self, qtype: QType) -> ScalingTensor:
        """The values as numbers of `qtype` with a new scale, or this object if it has that type already."""
        return self if qtype == self.qtype else cast(self.float(), qtype)

    def cast_(self, qtype: QType) -> ScalingTensor:
        """As `cast`, in place."""
        other = self.cast(qtype)
        self.value, self.meta = other.value, other.meta
        return self

    def copy_(self, source: Any) -> ScalingTensor:
        """Copies the values of a plain or scaled tensor, with a scale that fits them."""
        has_same_qtype = isinstance(source, ScalingTensor) and source.qtype == self.qtype
        source = source if has_same_qtype else cast(source.float().to(self.device), self.qtype)
        self.value.copy_(source.value)
        self.meta.scale.copy_(source.meta.scale)
        self.meta.scale_inv.copy_(source.meta.scale_inv)
        self.meta.amax[0] = source.meta.amax[0]
        return self

    def clone(self) -> ScalingTensor:
        """A copy with its own memory and scale."""
        return ScalingTensor(self.value.clone(), self.meta.clone())

    def requires_grad_(self, requires_grad: bool = True) -> ScalingTensor:
        """torch's `zero_grad` calls it."""
        self.value.requires_grad_(requires_grad)
        return self

    def zero_(self) -> ScalingTensor:
        """Sets all values to 0."""
        self.value.zero_()
        return self

    def abs(self) -> ScalingTensor:
        """The magnitudes, with a copy of the scale."""
        return ScalingTensor(self.value & 0x7F if self.dtype == torch.uint8 else self.value.abs(), self.meta.clone())

    def has_inf_or_nan(self) -> bool:
        """Whether any value is not finite. This synchronizes the host with the device."""
        return not bool(self.float().isfinite().all())

    def mul_(self, factor: builtins.float | Tensor) -> ScalingTensor:
        """Multiplies the values by changing only the scale."""
        self.meta.scale_inv.mul_(factor)
        return self

    def div_(self, divisor: builtins.float | Tensor) -> ScalingTensor:
        """Divides the values by changing only the scale."""
        self.meta.scale_inv.div_(divisor)
        return self


Tensor.cast = cast  # type: ignore[attr-defined]  # MS-AMP's users call it as a method.
torch.serialization.add_safe_globals([QType, ScalingMeta, ScalingTensor])
