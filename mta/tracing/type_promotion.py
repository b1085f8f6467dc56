"""torch's type promotion, for the element types bool, int and float. Integers are computed as floats."""

from collections.abc import Callable, Mapping, Sequence

import torch

from mta.tracing import graph
from mta.tracing.elementwise import ELEMENTWISE, where
from mta.tracing.graph import Node

DTYPES: dict[type, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float32}
"""In the order of promotion."""


def _get_functions(names: str) -> frozenset[Callable[..., Node]]:
    return frozenset(ELEMENTWISE[name] for name in names.split())


# The result of any other function has the promoted type of its operands.
_RETURNS_BOOL = _get_functions("lt le gt ge eq ne isnan isinf isfinite logical_and logical_or logical_xor logical_not")
_RETURNS_FLOAT = _get_functions(
    "div addcdiv lerp reciprocal sqrt rsqrt exp expm1 log log1p sin cos tanh sigmoid atan2 copysign"
)
_RETURNS_NUMBER = _get_functions("sub neg square")
_KEEPS_INPUT_TYPE = _get_functions("copy fill zero full_like masked_fill nan_to_num")


def promote_types(*types: type) -> type:
    """Returns the last of `types` in the order bool, int, float."""
    return max(types, key=list(DTYPES).index)


def infer_result_type(function: Callable[..., Node], args: Sequence[type], kwargs: Mapping[str, type]) -> type:
    """Returns the element type of an elementwise function's result, given those of its arguments."""
    if function in _RETURNS_BOOL or function in _RETURNS_FLOAT:
        return bool if function in _RETURNS_BOOL else float
    if function in _KEEPS_INPUT_TYPE:
        return args[0] if args else kwargs["input"]
    operands = [*args[function is where :], *(each for name, each in kwargs.items() if name != "condition")]
    return promote_types(*operands, int if function in _RETURNS_NUMBER else bool)


def infer_reduction_type(name: str, input_type: type) -> type:
    """Returns the element type of the result of the reduction `name`."""
    if name in ("amax", "amin", "max", "min", "sum"):
        return promote_types(input_type, int if name == "sum" else bool)
    return {"any": bool, "all": bool, "count_nonzero": int}.get(name, float)


def cast_node(node: Node, element_type: type, may_have_fraction: bool) -> Node:
    """Converts `node` to `element_type`, as `Tensor.to` does."""
    if element_type is bool:
        return graph.cast_to_bool(node)
    return ELEMENTWISE["trunc"](node) if element_type is int and may_have_fraction else graph.cast_to_float(node)
