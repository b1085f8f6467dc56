"""The traces of one function for tensors with different numbers of dimensions.

Most functions have two variants, for vectors and for matrices. One that needs the exact `ndim` has one for each.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

from mta.tracing.context import get_tracer

Variant = TypeVar("Variant")

MAX_EXACT_NDIM = 6


@dataclass(frozen=True)
class TraceFailure:
    """Replaces the variant for an `ndim` that the function does not support. Only a tensor with that `ndim` raises."""

    message: str = field(compare=False)


class ExactNdimRequired(BaseException):
    """Restarts tracing with one variant per `ndim`. An `except Exception` in the function does not catch it."""


def select_variant(variants: Sequence[Variant], ndim: int) -> Variant:
    """Returns the item for a tensor of `ndim` dimensions. kernels/host/variants.h does the same."""
    return variants[ndim >= 2 if len(variants) == 2 else min(ndim, len(variants) - 1)]


def _require_exact_ndim(*_: Any) -> NoReturn:
    raise ExactNdimRequired


class DimProxy:
    """The result of `dim()` in a trace for all vectors or for all matrices. Any finer test restarts it."""

    def __ge__(self, bound: Any) -> bool:
        return get_tracer().is_matrix() if bound == 2 else _require_exact_ndim()

    def __gt__(self, bound: Any) -> bool:
        return get_tracer().is_matrix() if bound == 1 else _require_exact_ndim()

    def __lt__(self, bound: Any) -> bool:
        return not self >= bound

    def __le__(self, bound: Any) -> bool:
        return not self > bound

    __eq__ = __hash__ = __bool__ = __index__ = __float__ = __neg__ = __str__ = __format__ = _require_exact_ndim
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = _require_exact_ndim
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _require_exact_ndim
