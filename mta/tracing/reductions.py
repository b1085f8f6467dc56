"""torch's reductions on nodes: over a tensor, its rows, its columns, or all dimensions but the first."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from mta.tracing import graph
from mta.tracing.context import get_tracer
from mta.tracing.elementwise import div, maximum, mul, sub
from mta.tracing.errors import RuleError
from mta.tracing.graph import ONE, ZERO, Granularity, Node, TensorScalar, apply_op, cast_to_float, make_node
from mta.tracing.shapes import count_from_end, get_size, has_dim

Dims = int | Sequence[int] | None

_MATRIX_AXES = ([-1], [-2], [-1, -2])


def reduce_tensor(op: str, node: Node) -> Node:
    """`op` is "sum" or "amax". A sum of squares becomes a separate op, whose squares do not overflow."""
    node = cast_to_float(node)
    if node.is_scalar:
        return node
    if op == "sum" and node.op == "mul" and node.args[0] is node.args[1]:
        base = node.args[0]
        return make_node("sum_squares", Granularity.TENSOR, base.args[0] if base.op == "abs" else base)
    return make_node(op, Granularity.TENSOR, node)


def _split_scalar_factor(node: Node) -> tuple[Node, Node]:
    factor = ONE
    while node.op == "mul" and any(arg.is_scalar for arg in node.args):
        scalar, node = node.args if node.args[0].is_scalar else node.args[::-1]
        factor = mul(factor, scalar)
    return factor, node


def _hoist_scalar_factor(reduction: Node) -> Node:
    """The norm of a clipped gradient then reuses the sum that clipping computed, and needs no further pass."""
    if reduction.op == "sum_squares":
        factor, array = _split_scalar_factor(reduction.args[0])
        return mul(mul(factor, factor), make_node("sum_squares", Granularity.TENSOR, array))
    if reduction.op == "amax" and reduction.args[0].op == "abs":
        factor, array = _split_scalar_factor(reduction.args[0].args[0])
        absmax = maximum(make_node("amax", Granularity.TENSOR, apply_op("abs", array)), ZERO)  # -inf if it is empty.
        return absmax if factor is ONE else mul(apply_op("abs", factor), absmax)
    return reduction


def _parse_dims(dim: Dims, keepdim: bool) -> list[int]:
    """Returns negative indices in descending order, or an empty list for all dimensions."""
    dims = [] if dim is None else list(map(operator.index, dim if isinstance(dim, Sequence) else [dim]))
    if not dims:
        return dims
    tracer, axes = get_tracer(), sorted(dims, reverse=True)
    if tracer.has_exact_ndim or axes not in _MATRIX_AXES:
        ndim = tracer.get_ndim()
        axes = sorted((count_from_end(each, ndim) for each in dims), reverse=True)
        all_axes = list(range(-1, -ndim - 1, -1))
        if axes == all_axes:
            return []
        if axes not in (*_MATRIX_AXES, all_axes[:-1]):
            raise RuleError(
                f"dim must be -1 (along each row), -2 (along each column), both, or all dimensions but the first, "
                f"not {dim!r} for a tensor with ndim={ndim}"
            )
    if keepdim is not True:
        raise RuleError(f"a reduction over dim={dim!r} needs keepdim=True to broadcast, not keepdim={keepdim!r}")
    return axes


def _reduce_dims(op: str, node: Node, dim: Dims, keepdim: bool) -> Node:
    axes = _parse_dims(dim, keepdim)
    if not axes:
        return node if node.is_scalar else _hoist_scalar_factor(reduce_tensor(op, node))
    if node.is_scalar:
        raise RuleError(f"the input has {node.granularity.description}, and so no dimension {dim}")
    if axes not in _MATRIX_AXES:
        return node if node.granularity.is_per_slice else make_node(op, Granularity.SLICE, cast_to_float(node))
    for axis in axes:
        if has_dim(node.granularity, axis):
            remaining_bits = node.granularity & (Granularity.ROW if axis == -1 else Granularity.COLUMN)
            node = make_node(op, Granularity(remaining_bits), cast_to_float(node))
    return node


def numel(input: Node) -> Node:
    """It is a sum of ones, so for a sharded tensor it counts the elements of all shards."""
    return reduce_tensor("sum", graph.expand_node(ONE, input.granularity))


def reduce_sum(input: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    """torch's `sum`."""
    return _reduce_dims("sum", input, dim, keepdim)


def amax(input: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    """The maximum. It propagates NaN, and is -inf for an empty tensor."""
    return _reduce_dims("amax", input, dim, keepdim)


def amin(input: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    """The minimum. It propagates NaN, and is inf for an empty tensor."""
    return apply_op("neg", amax(apply_op("neg", input), dim, keepdim))


def _count_terms(input: Node, dim: Dims, keepdim: bool) -> Node:
    """Returns the number of elements that a reduction combines into each result."""
    axes = _parse_dims(dim, keepdim)
    count = ONE if axes else numel(input)
    for axis in axes:
        if axis < -2:
            count = mul(count, get_size(input, axis))
        elif has_dim(input.granularity, axis):
            length = graph.make_leaf("scalar", TensorScalar("columns" if axis == -1 else "rows"), Granularity.TENSOR)
            count = mul(count, length)
    return count


def mean(input: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    """The mean. It is 0 for an empty tensor, so that no NaN enters a global sum."""
    return div(reduce_sum(input, dim, keepdim), maximum(_count_terms(input, dim, keepdim), ONE))


def norm(input: Node, p: Any = 2, dim: Dims = None, keepdim: bool = False) -> Node:
    """The vector norm of order 1, 2 or infinity."""
    if p in (2, "fro", None):
        return apply_op("sqrt", reduce_sum(mul(input, input), dim, keepdim))
    if p not in (1, float("inf")):
        raise RuleError(f"a norm takes p=1, 2 or inf, not {p!r}")
    return (reduce_sum if p == 1 else amax)(apply_op("abs", input), dim, keepdim)


def var(
    input: Node, dim: Dims | bool = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Node:
    """It subtracts the mean in a pass of its own, because the difference of two sums would cancel."""
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    deviation = sub(input, mean(input, dim, keepdim))
    count = sub(_count_terms(input, dim, keepdim), graph.make_constant(unbiased if correction is None else correction))
    return div(reduce_sum(mul(deviation, deviation), dim, keepdim), maximum(count, ZERO))


def reduce_any(input: Node, dim: Dims = None, keepdim: bool = False) -> Node:
    """torch's `any`."""
    return apply_op("less", ZERO, reduce_sum(graph.cast_to_bool(input), dim, keepdim))


REDUCTION_FUNCTIONS: dict[str, Callable[..., Node]] = {
    "sum": reduce_sum,
    "mean": mean,
    "amax": amax,
    "amin": amin,
    "max": lambda input: amax(input),
    "min": lambda input: amin(input),
    "norm": norm,
    "var": var,
    "std": lambda *args, **kwargs: apply_op("sqrt", var(*args, **kwargs)),
    "any": reduce_any,
    "all": lambda input, dim=None, keepdim=False: apply_op("not", reduce_any(apply_op("not", input), dim, keepdim)),
    "count_nonzero": lambda input: reduce_sum(graph.cast_to_bool(input)),
    "linalg_vector_norm": lambda x, ord=2, dim=None, keepdim=False: norm(x, ord, dim, keepdim),
}
