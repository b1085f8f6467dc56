"""Encoded tensors, and conversion between any two formats."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from mta.formats.registry import CODECS, FORMATS, PLAIN_FORMATS, Format, get_scaled_format, has_tensorwise_form
from mta.kernel import Kernel
from mta.runtime.launch import OperandSource
from mta.runtime.operands import ListSpec
from mta.tracing import Proxy, report_nonfinite

__all__ = ["CODECS", "FORMATS", "PLAIN_FORMATS", "Format", "get_scaled_format", "has_tensorwise_form"]  # Re-exports.


@Kernel
def copy_kernel(source: Proxy, target: Proxy) -> None:
    """Between two formats, this quantizes or dequantizes. It rounds to nearest."""
    report_nonfinite(source)
    target.copy_(source)


@Kernel
def _compute_norm(values: Proxy) -> Proxy:
    return values.norm()


@cache
def _get_list_spec(*formats: Format) -> ListSpec:
    """Describes the concatenated tensors of one Encoded per format."""
    count, operands = 0, []
    for format in formats:
        operands.append(OperandSource(count, -1 if format.auxiliary_dtype is None else count + 1, [format.name]))
        count += 1 if format.auxiliary_dtype is None else 2
    return ListSpec(count, tuple(operands))


class Encoded(NamedTuple):
    """A tensor's values in a storage format."""

    format: Format
    data: Tensor
    auxiliary_tensor: Tensor | None = None
    meta_tensor: Tensor | None = None
    """Only for packed codes, which are flat: a meta tensor with the shape and the memory order of the values."""

    @property
    def template(self) -> Tensor:
        """A tensor with the shape and the strides of the values."""
        return self.data if self.meta_tensor is None else self.meta_tensor

    def get_tensors(self) -> list[Tensor]:
        """Returns the codes, and the auxiliary tensor if there is one."""
        return [self.data] if self.auxiliary_tensor is None else [self.data, self.auxiliary_tensor]

    def to(self, device: torch.device) -> "Encoded":
        """Moves the codes and the auxiliary tensor to `device`."""
        return self.replace_tensors([tensor.to(device) for tensor in self.get_tensors()])

    def replace_tensors(self, replacements: list[Tensor]) -> "Encoded":
        """Returns a copy with `replacements` as its codes and its auxiliary tensor."""
        return self._replace(**dict(zip(self._fields[1:3], replacements, strict=False)))  # type: ignore[arg-type]

    def decode(self) -> Tensor:
        """Returns the values in a new tensor, in fp32 or complex64."""
        dtype = torch.complex64 if self.data.is_complex() else torch.float32
        values = torch.empty_like(self.template, dtype=dtype, device=self.data.device, requires_grad=False)
        convert_format(self, Encoded(FORMATS["fp32"], values))
        return values

    def has_nan(self) -> bool:
        """Whether any value is NaN. On a GPU this synchronizes."""
        if self.auxiliary_tensor is None:
            values = torch.view_as_real(self.data.resolve_conj()) if self.data.is_complex() else self.data
            return values.numel() > 0 and math.isnan(values.amax())
        # The norm reads the codes directly, without an fp32 copy.
        specialization = _compute_norm.specialize(_get_list_spec(self.format))
        return math.isnan(specialization.launch(None, [[self.data], [self.auxiliary_tensor]], {}))


def convert_format(source: Encoded, target: Encoded) -> None:
    """Copies `source` into `target`, rounding to nearest. A tensorwise `target` must already have its scale."""
    meta_tensor = source.meta_tensor if target.meta_tensor is None else target.meta_tensor
    if meta_tensor is not None and not meta_tensor.is_contiguous():  # Packed codes are read in row-major order.
        order = sorted(range(meta_tensor.dim()), key=meta_tensor.stride().__getitem__, reverse=True)
        source, target = (
            item if item.format.is_packed else item._replace(data=item.data.permute(order)) for item in (source, target)
        )
    lists = [[tensor] for tensor in (*source.get_tensors(), *target.get_tensors())]
    copy_kernel.specialize(_get_list_spec(source.format, target.format)).launch(None, lists, {})


def make_meta_tensor(values: Tensor) -> Tensor:
    """Returns a meta tensor with the shape and the strides of the dense tensor `values`."""
    return torch.empty_strided(values.shape, values.stride(), device="meta")


def compute_finite_absmax(values: Tensor) -> Tensor:
    """Returns the scale of a tensorwise format. Like the kernels, it treats magnitudes from 2^127 as infinite."""
    magnitudes = values.detach().abs().float()
    return magnitudes.where(magnitudes < 2.0**127, 0).amax().reshape(1) if values.numel() else magnitudes.new_zeros(1)


def quantized_zeros(like: Tensor, format: str = "int8", *, positive: bool = False) -> tuple[Tensor, Tensor]:
    """Returns the codes and scales of an all-zero moment, for the quantized ops. Pass `positive` for a second moment.

    int4 codes are flat, two per byte, and follow the elements of `like` in row-major order.
    """
    if format not in CODECS:
        raise ValueError(f"format must be one of {', '.join(CODECS)}, not {format!r}")
    resolved = get_scaled_format(format, "positive" if positive else "signed")
    scales = resolved.make_zero_scales(like)
    assert scales is not None
    if resolved.is_packed:
        return torch.zeros(resolved.get_code_shape(like.shape), dtype=resolved.dtype, device=like.device), scales
    return torch.zeros_like(like, dtype=resolved.code_dtype, requires_grad=False), scales
