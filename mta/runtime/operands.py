"""Maps an op's tensor lists to the operands of its kernel, and validates the overflow buffer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mta.formats.registry import CODECS, PLAIN_FORMATS, get_scaled_format
from mta.runtime.launch import OperandSource
from mta.runtime.tensors import check_supported

Number = float | Tensor
TensorLists = Sequence[Sequence[Tensor]]
Flag = Tensor | None

_FLOAT_FORMATS = [format.name for format in PLAIN_FORMATS.values()]


class ListSpec(NamedTuple):
    """The number of tensor lists that an op takes, and the source of each operand."""

    list_count: int
    operands: tuple[OperandSource, ...]


def make_source(list_index: int, sign: str | None = None) -> OperandSource:
    """Describes a list of fp32, fp16 or bf16 tensors. With a `sign`, it may also hold pairs of codes and scales."""
    quantized_formats = [get_scaled_format(name, sign).name for name in CODECS] if sign else []
    return OperandSource(list_index, -1, _FLOAT_FORMATS + quantized_formats)


def make_master_source(master_index: int, copy_index: int) -> OperandSource:
    """Describes a list of fp32 master weights, and a write-only list of floats that receives their new values."""
    return OperandSource(master_index, copy_index, [f"fp32_copy_{name}" for name in _FLOAT_FORMATS])


def get_overflow_flag(overflow_buf: Flag) -> Flag:
    """Returns a view of element 0 of `overflow_buf`, or None."""
    if overflow_buf is None:
        return None
    if not isinstance(overflow_buf, Tensor) or overflow_buf.dtype != torch.int32 or overflow_buf.numel() == 0:
        is_tensor = torch.is_tensor(overflow_buf)
        actual = f"{overflow_buf.dtype} of shape {tuple(overflow_buf.shape)}" if is_tensor else repr(overflow_buf)
        raise TypeError(f"the overflow buffer must be a non-empty int32 tensor or None, not {actual}")
    if overflow_buf.numel() == 1:
        return overflow_buf
    check_supported(overflow_buf, "the overflow buffer")
    return overflow_buf[(0,) * overflow_buf.dim()]
