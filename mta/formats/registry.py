"""Python descriptions of the formats in kernels/formats."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mta import _C
from mta.caching import cached_property

_PER_TENSOR = -1


@dataclass(frozen=True)
class Format:
    """A storage format for fp32 values: a tensor of codes, and optionally an auxiliary tensor of scales or masters."""

    name: str
    code_dtype: torch.dtype
    auxiliary_dtype: torch.dtype | None
    block_size: int
    """Elements per entry of the auxiliary tensor: 0 if there is none, -1 if it has a single entry."""
    is_packed: bool
    """Whether two codes share a byte. Then the tensor of codes is flat."""

    @cached_property
    def dtype(self) -> torch.dtype:
        """The storage dtype of the codes. FP8 is stored as uint8, which every serializer and collective supports."""
        return torch.uint8 if self.code_dtype.is_floating_point and self.code_dtype.itemsize == 1 else self.code_dtype

    @property
    def is_blockwise(self) -> bool:
        """Whether it has a scale for each block of elements."""
        return self.block_size > 1

    @property
    def is_tensorwise(self) -> bool:
        """Whether it has one scale for the whole tensor."""
        return self.block_size == _PER_TENSOR

    @property
    def has_negative_scales(self) -> bool:
        """A negative scale marks a positive dynamic8 block with an infinity, or a signed int block with an outlier."""
        return self.name in ("dynamic_positive", "dynamic_signed_positive", "int8_signed", "int4_signed")

    def get_code_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape of the codes for values of `shape`."""
        return ((math.prod(shape) + 1) // 2,) if self.is_packed else shape

    def get_scale_count(self, numel: int) -> int:
        """Returns the size of the auxiliary tensor for `numel` elements."""
        return 1 if self.is_tensorwise else -(-numel // self.block_size)

    def make_zero_scales(self, like: Tensor) -> Tensor | None:
        """Returns the auxiliary tensor of an all-zero moment, or None if the format has none."""
        if self.auxiliary_dtype is None:
            return None
        return torch.zeros(self.get_scale_count(like.numel()), dtype=self.auxiliary_dtype, device=like.device)


FORMATS = {
    name: Format(name, getattr(torch, dtype), getattr(torch, auxiliary_dtype, None), block_size, is_packed)
    for name, dtype, auxiliary_dtype, block_size, is_packed in _C.get_formats()
}
PLAIN_FORMATS = {torch.float32: FORMATS["fp32"], torch.float16: FORMATS["fp16"], torch.bfloat16: FORMATS["bf16"]}

# Keyed by the public name. Each has a signed and a positive format, blockwise and, except for int4, tensorwise.
CODECS = {"int8": "int8", "fp8_e4m3": "e4m3", "fp8_e5m2": "e5m2", "fp16": "fp16", "dynamic8": "dynamic", "int4": "int4"}


def get_scaled_format(name: str, sign: str, block_wise: bool = True) -> Format:
    """Returns the format for a `name` in CODECS and a `sign` of "signed" or "positive"."""
    if not block_wise and not has_tensorwise_form(name):
        raise ValueError(f"state_format {name!r} has too few codes for one scale per tensor; use block_wise=True")
    return FORMATS[f"{CODECS[name]}_{sign}{'' if block_wise else '_per_tensor'}"]


def has_tensorwise_form(name: str) -> bool:
    """Whether `name` is in CODECS and supports one scale per tensor."""
    return name in CODECS and f"{CODECS[name]}_signed_per_tensor" in FORMATS
