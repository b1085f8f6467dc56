"""Splits a function's scalar arguments into what a trace specializes on, and the numbers that stay variables."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from torch import Tensor

NUMBER_KINDS = (float, int, Tensor)
"""The kinds of the values that stay variables."""
COUNT = object()
"""The kind of a number that is known to be a non-negative integer, such as the step."""


def get_value_kind(value: Any) -> Hashable:
    """Returns what a trace specializes on: one of NUMBER_KINDS for a number, or else `value` itself."""
    value_type = type(value)
    if value_type is float or value_type is int:
        return value_type  # type: ignore[return-value]
    if value_type is bool:
        return value
    if isinstance(value, (Tensor, Real)):
        return Tensor if isinstance(value, Tensor) else int if isinstance(value, Integral) else float
    if hasattr(value, "tolist"):  # numpy's booleans and arrays.
        return get_value_kind(value.tolist())
    return tuple(map(get_value_kind, value)) if isinstance(value, Sequence) and not isinstance(value, str) else value


def flatten_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy that also has a key for each item of a sequence, such as `betas[0]`."""
    flat = dict(settings)
    for name, value in settings.items():
        if type(value) is not float and isinstance(get_value_kind(value), tuple):
            flat |= flatten_settings({f"{name}[{index}]": item for index, item in enumerate(value)})
    return flat
