"""Ops on quantized moments: the codes and block scales from `mta.quantized_zeros`. Their dtypes identify the format."""

from functools import cache
from typing import Any, NamedTuple

import torch

from mta.formats.encoded import CODECS, copy_kernel, get_scaled_format
from mta.kernel import Kernel
from mta.runtime.launch import Arguments, OperandSource
from mta.runtime.operands import Flag, ListSpec, TensorLists, make_source
from mta.runtime.tensors import UnsupportedDtype

_CODECS_WITH_SIGN_IN_DTYPE = ("int8", "int4")


class QuantizedLists(NamedTuple):
    """The indices of the lists that hold a moment's codes and scales."""

    codes: int
    scales: int
    positive: bool | None
    """If it is None, the sign is inferred from the dtypes."""

    def make_source(self) -> OperandSource:
        """Returns a source that accepts every format that the two lists may have."""
        if self.positive is None:
            # Signed and positive float formats have the same codes, and dynamic8's two maps have the same dtypes.
            formats = [get_scaled_format(name, "signed") for name in CODECS if name != "dynamic8"]
            formats += [get_scaled_format(name, "positive") for name in _CODECS_WITH_SIGN_IN_DTYPE]
        else:
            formats = [get_scaled_format(name, "positive" if self.positive else "signed") for name in CODECS]
        return OperandSource(self.codes, self.scales, [format.name for format in formats])

    def check_sign(self, tensor_lists: TensorLists) -> None:
        """Raises if the dtypes belong to a format of the other sign, or if they are ambiguous."""
        for index, (codes, scales) in enumerate(zip(tensor_lists[self.codes], tensor_lists[self.scales], strict=False)):
            dtypes = (getattr(codes, "dtype", None), getattr(scales, "dtype", None))
            label = f"tensor_lists[{self.codes}][{index}]"
            if self.positive is None and dtypes == _get_dtypes("dynamic8", "signed"):
                raise TypeError(
                    f"{label} is dynamic8, whose sign cannot be inferred from its dtypes: "
                    "pass positive=True for a second moment, or positive=False"
                ) from None
            actual, expected = ("signed", "positive") if self.positive else ("positive", "signed")
            for name in _CODECS_WITH_SIGN_IN_DTYPE:
                if self.positive is not None and dtypes == _get_dtypes(name, actual):
                    raise TypeError(
                        f"{label} is a {actual} {name} moment, created with positive={not self.positive}, "
                        f"but this call expects a {expected} one"
                    ) from None


def _get_dtypes(name: str, sign: str) -> tuple[torch.dtype, torch.dtype | None]:
    format = get_scaled_format(name, sign)
    return format.code_dtype, format.auxiliary_dtype


@cache
def _get_list_spec(operands: tuple[int | QuantizedLists, ...]) -> ListSpec:
    sources = tuple(make_source(entry) if isinstance(entry, int) else entry.make_source() for entry in operands)
    return ListSpec(sum(1 if isinstance(entry, int) else 2 for entry in operands), sources)


def launch_quantized(
    kernel: Kernel, operands: tuple[int | QuantizedLists, ...], overflow_buf: Flag, tensor_lists: TensorLists,
    arguments: Arguments, **constants: Any,
) -> None:  # fmt: skip
    """Launches `kernel`. Each entry of `operands` is a QuantizedLists, or the index of a list of floats."""
    try:
        kernel.specialize(_get_list_spec(operands), **constants).launch(overflow_buf, tensor_lists, arguments)
    except UnsupportedDtype:  # A wrong sign appears as a wrong dtype, and that error would not name the cause.
        for entry in operands:
            if isinstance(entry, QuantizedLists):
                entry.check_sign(tensor_lists)
        raise


def multi_tensor_quantize(
    chunk_size: int, overflow_buf: Flag, tensor_lists: TensorLists, positive: bool | None = None
) -> None:
    """[x, codes, scales]: rounds x (if `positive`, its magnitude) to nearest. Sets the buffer if x is not finite.

    `positive` is the value passed to `quantized_zeros`. It is inferred for int8 and int4, and required for dynamic8.
    """
    target = QuantizedLists(1, 2, None if positive is None else bool(positive))
    launch_quantized(copy_kernel, (0, target), overflow_buf, tensor_lists, {})


def multi_tensor_dequantize(
    chunk_size: int, overflow_buf: Flag, tensor_lists: TensorLists, positive: bool | None = None
) -> None:
    """[codes, scales, out]. Sets the buffer if a value is not finite. Only dynamic8 codes need `positive`."""
    source = QuantizedLists(0, 1, None if positive is None else bool(positive))
    launch_quantized(copy_kernel, (source, 2), overflow_buf, tensor_lists, {})
