"""Decomposes exp, log, pow and similar functions of fp32 vectors into arithmetic. LLVM would call libm once per lane.

Each reduces its argument to a range in which a Taylor series is accurate to a few ulp. They use three ops that only
this backend has: "power_of_two" of an integer, and the "exponent" and the "mantissa" of a normal float.
"""

import math
from collections.abc import Callable, Sequence

from mta.tracing import elementwise
from mta.tracing.graph import Node, apply_op, make_constant

_LN2_HIGH = 0.693359375  # It has few significant bits, so its product with an exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDING_BIAS = 1.5 * 2**23


def _make_op(op: str, *args: Node | float) -> Node:
    return apply_op(op, *(arg if isinstance(arg, Node) else make_constant(arg) for arg in args))


def _select(condition: Node, if_true: Node | float, if_false: Node | float) -> Node:
    return _make_op("select", condition, if_true, if_false)


def _evaluate_polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    result = make_constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = _make_op("fma", result, x, coefficient)
    return result


def _round(x: Node, bias: float = _ROUNDING_BIAS) -> Node:
    return _make_op("sub", _make_op("add", x, bias), bias)


def _clamp(x: Node, limit: float) -> Node:
    return elementwise.clamp(x, make_constant(-limit), make_constant(limit))


def _ldexp(x: Node, exponent: Node) -> Node:
    """It multiplies twice, so that the result may be subnormal or infinite."""
    half = _round(_make_op("mul", exponent, 0.5))
    x = _make_op("mul", x, _make_op("power_of_two", half))
    return _make_op("mul", x, _make_op("power_of_two", _make_op("sub", exponent, half)))


def _expm1_near_zero(x: Node) -> Node:
    return _make_op("mul", x, _evaluate_polynomial(x, [1 / math.factorial(power) for power in range(1, 8)]))


def _split_exp(x: Node) -> tuple[Node, Node]:
    """Returns n and q such that exp(x) = 2^n * (1 + q)."""
    n = _round(_make_op("mul", x, 1 / math.log(2)))
    return n, _expm1_near_zero(_make_op("fma", n, -_LN2_LOW, _make_op("fma", n, -_LN2_HIGH, x)))


def _exp(x: Node) -> Node:
    n, q = _split_exp(_clamp(x, 110))
    return _ldexp(_make_op("add", q, 1), n)


def _map_to_series_argument(x: Node) -> Node:
    """Returns (x - 1) / (x + 1), the argument reduction of both log and atan."""
    return _make_op("div", _make_op("sub", x, 1), _make_op("add", x, 1))


def _split_log(x: Node) -> tuple[Node, Node]:
    """For a positive, finite x, returns n and a small r such that log(x) = n * log(2) + r."""
    is_subnormal = _make_op("less", x, 2.0**-126)
    normal = _select(is_subnormal, _make_op("mul", x, 2.0**24), x)
    mantissa = _make_op("mantissa", normal)
    is_high = _make_op("less", math.sqrt(2), mantissa)
    n = _make_op("add", _make_op("exponent", normal), _make_op("sub", is_high, _select(is_subnormal, 24, 0)))
    s = _map_to_series_argument(_select(is_high, _make_op("mul", mantissa, 0.5), mantissa))
    return n, _make_op("mul", s, _evaluate_polynomial(_make_op("mul", s, s), [2 / power for power in range(1, 11, 2)]))


def _log(x: Node) -> Node:
    n, r = _split_log(x)
    result = _select(_make_op("less", x, math.inf), _make_op("fma", n, _LN2_HIGH, _make_op("fma", n, _LN2_LOW, r)), x)
    return _select(_make_op("less_equal", x, 0), _select(_make_op("equal", x, 0), -math.inf, math.nan), result)


def _expm1(x: Node) -> Node:
    is_small = _make_op("less", _make_op("abs", x), math.log(2) / 2)
    return _select(is_small, _expm1_near_zero(x), _make_op("sub", _exp(x), 1))


def _log1p(x: Node) -> Node:
    """The factor x / ((1 + x) - 1) cancels the rounding error of 1 + x."""
    shifted = _make_op("add", x, 1)
    result = _make_op("mul", _log(shifted), _make_op("div", x, _make_op("sub", shifted, 1)))
    return _select(_make_op("or", _make_op("equal", shifted, 1), _make_op("equal", x, math.inf)), x, result)


def _is_integer(abs_x: Node) -> Node:
    return _make_op("or", _make_op("equal", _round(abs_x, 2.0**23), abs_x), _make_op("less_equal", 2.0**23, abs_x))


def _pow(x: Node, y: Node) -> Node:
    abs_x, abs_y = _make_op("abs", x), _make_op("abs", y)
    n, r = _split_log(abs_x)
    # The integer part of y * log2(x) is subtracted before any rounding, which would cost a large result its precision.
    finite_y, fraction = _clamp(y, 1e30), _make_op("mul", r, 1 / math.log(2))
    exponent = _round(_clamp(_make_op("mul", finite_y, _make_op("add", n, fraction)), 200))
    remainder = _clamp(_make_op("fma", finite_y, fraction, _make_op("fma", finite_y, n, _make_op("neg", exponent))), 1)
    result = _ldexp(_make_op("add", _expm1_near_zero(_make_op("mul", remainder, math.log(2))), 1), exponent)

    is_zero_or_inf = _make_op("or", _make_op("equal", abs_x, 0), _make_op("equal", abs_x, math.inf))
    result = _select(is_zero_or_inf, _select(_make_op("less", y, 0), _make_op("div", 1, abs_x), abs_x), result)
    is_odd = _make_op("and", _is_integer(abs_y), _make_op("not", _is_integer(_make_op("mul", abs_y, 0.5))))
    result = _select(is_odd, _make_op("copysign", result, x), result)
    is_negative = _make_op("and", _make_op("less", x, 0), _make_op("not", is_zero_or_inf))
    is_complex = _make_op("and", is_negative, _make_op("not", _is_integer(abs_y)))
    is_nan = _make_op("or", is_complex, _make_op("or", elementwise.isnan(x), elementwise.isnan(y)))
    is_one = _make_op("or", _make_op("equal", y, 0), _make_op("equal", x, 1))
    return _select(is_one, 1, _select(is_nan, math.nan, result))


def _tanh(x: Node) -> Node:
    n, q = _split_exp(_make_op("mul", elementwise.minimum(_make_op("abs", x), make_constant(10)), 2))
    scale = _make_op("power_of_two", n)
    expm1 = _make_op("fma", scale, q, _make_op("sub", scale, 1))
    return _make_op("copysign", _make_op("div", expm1, _make_op("add", expm1, 2)), x)


def _atan2(y: Node, x: Node) -> Node:
    abs_y, abs_x = _make_op("abs", y), _make_op("abs", x)
    is_swapped = _make_op("less", abs_x, abs_y)
    ratio = _make_op("div", _select(is_swapped, abs_x, abs_y), _select(is_swapped, abs_y, abs_x))
    ratio = _select(_make_op("equal", abs_x, abs_y), _make_op("not_equal", abs_x, 0), ratio)  # 0 / 0 and inf / inf.
    is_reduced = _make_op("less", math.tan(math.pi / 8), ratio)
    t = _select(is_reduced, _map_to_series_argument(ratio), ratio)
    series = _evaluate_polynomial(_make_op("mul", t, t), [(-1) ** term / (2 * term + 1) for term in range(9)])
    angle = _make_op("fma", t, series, _select(is_reduced, math.pi / 4, 0))
    angle = _select(is_swapped, _make_op("sub", math.pi / 2, angle), angle)
    angle = _select(_make_op("less", _make_op("copysign", 1, x), 0), _make_op("sub", math.pi, angle), angle)
    return _make_op("copysign", angle, y)


_DECOMPOSITIONS: dict[str, Callable] = {
    "exp": _exp, "expm1": _expm1, "log": _log, "log1p": _log1p, "pow": _pow, "tanh": _tanh, "atan2": _atan2,
}  # fmt: skip


def decompose_node(node: Node) -> Node:
    """Returns the decomposition of `node` if its op has one, and otherwise `node`."""
    return _DECOMPOSITIONS[node.op](*node.args) if node.op in _DECOMPOSITIONS else node
