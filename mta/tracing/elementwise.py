"""torch's elementwise functions on nodes, under torch's names. docs/custom-rules.md lists them for users."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from mta.tracing import graph
from mta.tracing.errors import RuleError
from mta.tracing.graph import ONE, ZERO, Granularity, Node, apply_op, make_constant

FLOAT32_MAX = torch.finfo(torch.float32).max
# For larger integer exponents, the logarithm is more accurate than repeated multiplication.
_MAX_UNROLLED_EXPONENT = 4


def _expand_like(input: Node, value: Node) -> Node:
    """It also expands a global value to one per tensor, since a kernel's result has the shape of its granularity."""
    if (input.granularity, value.granularity) == (Granularity.TENSOR, Granularity.GLOBAL):
        return graph.make_node("expand", Granularity.TENSOR, graph.cast_to_float(value))
    return graph.expand_node(value, input.granularity)


def add(input: Node, other: Node, *, alpha: Node = ONE) -> Node:
    """input + alpha * other."""
    return apply_op("add", input, mul(alpha, other))


def sub(input: Node, other: Node, *, alpha: Node = ONE) -> Node:
    """input - alpha * other."""
    return apply_op("sub", input, mul(alpha, other))


def mul(input: Node, other: Node) -> Node:
    """input * other."""
    return apply_op("mul", input, other)


def div(input: Node, other: Node) -> Node:
    """input / other."""
    return apply_op("div", input, other)


def addcmul(input: Node, tensor1: Node, tensor2: Node, *, value: Node = ONE) -> Node:
    """input + value * tensor1 * tensor2."""
    return add(input, mul(mul(value, tensor1), tensor2))


def addcdiv(input: Node, tensor1: Node, tensor2: Node, *, value: Node = ONE) -> Node:
    """input + value * tensor1 / tensor2."""
    return add(input, div(mul(value, tensor1), tensor2))


def lerp(input: Node, end: Node, weight: Node) -> Node:
    """A scalar `weight` gives the form of a moving average, in which the decay factor can stay exact."""
    if weight.is_scalar:
        return add(mul(sub(ONE, weight), input), mul(weight, end))
    # Starting from the nearer endpoint makes weights of 0 and of 1 exact.
    distance, is_near_input = sub(end, input), apply_op("less", apply_op("abs", weight), make_constant(0.5))
    return add(where(is_near_input, input, end), mul(where(is_near_input, weight, sub(weight, ONE)), distance))


def power(input: Node, exponent: Node) -> Node:
    """Small constant exponents become products and square roots."""
    constant = exponent.constant_value
    if constant is not None and abs(constant) == 0.5:
        return apply_op("sqrt", input) if constant > 0 else rsqrt(input)
    if constant is not None and constant.is_integer() and abs(constant) <= _MAX_UNROLLED_EXPONENT:
        product = _expand_like(input, ONE) if constant == 0 else graph.cast_to_float(input)
        for _ in range(int(abs(constant)) - 1):
            product = mul(product, input)
        return product if constant >= 0 else div(ONE, product)
    return apply_op("whole_power" if exponent.op == "integer" and input.is_scalar else "pow", input, exponent)


def rsqrt(input: Node) -> Node:
    """1 / sqrt(input)."""
    return div(ONE, apply_op("sqrt", input))


def where(condition: Node, input: Node, other: Node) -> Node:
    """Both branches are computed. A NaN in the unselected branch does not propagate."""
    result = apply_op("select", condition, input, other)
    return graph.cast_to_bool(result) if input.is_bool and other.is_bool else result


def isnan(input: Node) -> Node:
    """input != input."""
    return apply_op("not_equal", input, input)


def isfinite(input: Node) -> Node:
    """False for infinities and for NaN."""
    return apply_op("less", apply_op("abs", input), make_constant(math.inf))


def _select_extremum(input: Node, other: Node, compare: Callable[[Node, Node], Node]) -> Node:
    """Selects `other` where `compare(input, other)` is true. As in torch, a NaN in either argument propagates."""
    if input.constant_value is not None:
        input, other = other, input
    is_never_nan = other.constant_value is not None and not math.isnan(other.constant_value)
    condition = compare(input, other)
    return where(condition if is_never_nan else apply_op("or", condition, isnan(other)), other, input)


def maximum(input: Node, other: Node) -> Node:
    """The larger argument, or NaN if either is NaN."""
    return _select_extremum(input, other, partial(apply_op, "less"))


def minimum(input: Node, other: Node) -> Node:
    """The smaller argument, or NaN if either is NaN."""
    return _select_extremum(input, other, lambda input, other: apply_op("less", other, input))


def clamp(input: Node, min: Node | None = None, max: Node | None = None) -> Node:
    """As in torch, the result is `max` where `min` > `max`."""
    if min is None and max is None:
        raise RuleError("clamp needs min or max, but both are None")
    input = input if min is None else maximum(input, min)
    return input if max is None else minimum(input, max)


def sign(input: Node) -> Node:
    """A NaN propagates, so that it is not mistaken for a zero gradient."""
    non_positive_sign = where(apply_op("less", input, ZERO), make_constant(-1), input)
    return where(apply_op("less", ZERO, input), ONE, non_positive_sign)


def nan_to_num(input: Node, nan: Node | None = None, posinf: Node | None = None, neginf: Node | None = None) -> Node:
    """By default NaN becomes 0, and an infinity becomes the largest finite fp32 value of its sign."""
    result = where(isnan(input), nan or ZERO, input)
    result = where(apply_op("equal", input, make_constant(math.inf)), posinf or make_constant(FLOAT32_MAX), result)
    return where(apply_op("equal", input, make_constant(-math.inf)), neginf or make_constant(-FLOAT32_MAX), result)


def _has_opposite_sign(modulus: Node, divisor: Node) -> Node:
    is_negative, is_positive = apply_op("less", modulus, ZERO), apply_op("less", ZERO, modulus)
    return where(apply_op("less", divisor, ZERO), is_positive, is_negative)


def remainder(input: Node, other: Node) -> Node:
    """input % other, which has the sign of `other`."""
    modulus = apply_op("fmod", input, other)
    return where(_has_opposite_sign(modulus, other), add(modulus, other), modulus)


def floor_divide(input: Node, other: Node) -> Node:
    """input // other. Rounding `input / other` down would be wrong where that quotient rounds up to an integer."""
    modulus = apply_op("fmod", input, other)
    quotient = sub(apply_op("rint", div(sub(input, modulus), other)), _has_opposite_sign(modulus, other))
    return where(apply_op("equal", other, ZERO), div(input, other), quotient)


def _fill(input: Node, value: Node) -> Node:
    if not value.is_scalar:
        raise RuleError(f"wrong shape: the fill value must be a scalar, but it has {value.granularity.description}")
    return _expand_like(input, value)


def _copy(input: Node, src: Node) -> Node:
    """A `src` that does not broadcast is returned unchanged, so that the in-place operation reports it."""
    return _expand_like(input, src) if src.granularity | input.granularity == input.granularity else src


def _make_unary(op: str) -> Callable[[Node], Node]:
    return lambda input: apply_op(op, input)


def _make_binary(op: str) -> Callable[[Node, Node], Node]:
    return lambda input, other: apply_op(op, input, other)


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: _make_unary(name) for name in ("neg", "abs", "sqrt", "exp", "expm1", "log", "log1p")},
    **{name: _make_unary(name) for name in ("sin", "cos", "tanh", "floor")},
    **{name: _make_binary(name) for name in ("atan2", "copysign", "fmod")},
    **{function.__name__: function for function in (add, sub, mul, div, addcmul, addcdiv, lerp, rsqrt, sign)},
    **{function.__name__: function for function in (maximum, minimum, clamp, nan_to_num, isnan, isfinite)},
    **{function.__name__: function for function in (remainder, floor_divide)},
    "pow": power,
    "round": _make_unary("rint"),
    "ceil": lambda input: apply_op("neg", apply_op("floor", apply_op("neg", input))),
    "trunc": lambda input: apply_op("copysign", apply_op("floor", apply_op("abs", input)), input),
    "isinf": lambda input: apply_op("equal", apply_op("abs", input), make_constant(math.inf)),
    "square": lambda input: mul(input, input),
    "reciprocal": lambda input: div(ONE, input),
    "sigmoid": lambda input: div(ONE, add(ONE, apply_op("exp", apply_op("neg", input)))),
    "clamp_min": lambda input, min: maximum(input, min),
    "clamp_max": lambda input, max: minimum(input, max),
    "masked_fill": lambda input, mask, value: where(mask, value, input),
    "lt": _make_binary("less"),
    "le": _make_binary("less_equal"),
    "gt": lambda input, other: apply_op("less", other, input),
    "ge": lambda input, other: apply_op("less_equal", other, input),
    "eq": _make_binary("equal"),
    "ne": _make_binary("not_equal"),
    "logical_and": _make_binary("and"),
    "logical_or": _make_binary("or"),
    "logical_xor": lambda input, other: apply_op("not_equal", graph.cast_to_bool(input), graph.cast_to_bool(other)),
    "logical_not": _make_unary("not"),
    "copy": _copy,
    "fill": _fill,
    "zero": lambda input: _expand_like(input, ZERO),
    "zeros_like": lambda input: _expand_like(input, ZERO),
    "ones_like": lambda input: _expand_like(input, ONE),
    "full_like": lambda input, fill_value: _fill(input, fill_value),
    "clone": lambda input: input,
}
_ALIASES = {
    "subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "negative": "neg", "absolute": "abs",
    "clip": "clamp", "sgn": "sign", "arctan2": "atan2",
}  # fmt: skip
ELEMENTWISE |= {alias: ELEMENTWISE[name] for alias, name in _ALIASES.items()}
