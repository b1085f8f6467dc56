"""Relates the dimensions of a tensor to the granularities of the values that are computed from it."""

from mta.tracing.context import get_tracer
from mta.tracing.errors import RuleError
from mta.tracing.graph import ONE, Granularity, Node, TensorScalar, make_leaf


def get_first_dim_granularity(ndim: int) -> Granularity:
    """Returns the granularity of an array of shape `(size(0), 1, ..., 1)`."""
    if ndim == 0:
        raise RuleError("a tensor with ndim=0 has no first dimension")
    return {1: Granularity.ELEMENT, 2: Granularity.ROW, 3: Granularity.MATRIX}.get(ndim, Granularity.SLICE)


def count_from_end(dim: int, ndim: int) -> int:
    """Returns the negative index of dimension `dim`."""
    if not -ndim <= dim < ndim:
        raise RuleError(f"dim={dim} is out of range for a tensor with ndim={ndim}")
    return dim if dim < 0 else dim - ndim


def has_dim(granularity: Granularity, dim: int) -> bool:
    """Whether values vary along the dimension with the negative index `dim`."""
    if dim >= -2:
        return granularity.has_columns if dim == -1 else granularity.has_rows
    return granularity >= (Granularity.SLICE if dim == -get_tracer().get_ndim() else Granularity.MATRIX)


def get_size(node: Node, dim: int) -> Node:
    """Returns the extent of a dimension. For a sharded tensor it includes all shards."""
    ndim = 0 if node.is_scalar else get_tracer().get_ndim()
    dim = count_from_end(dim, ndim)
    return (
        make_leaf("scalar", TensorScalar("size", ndim + dim), Granularity.TENSOR)
        if has_dim(node.granularity, dim)
        else ONE
    )
