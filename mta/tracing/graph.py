"""The graph of a traced function. Nodes are immutable and interned, so equal nodes are the same object."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from mta.caching import cache_once


class Granularity(IntEnum):
    """The unit for which a node has one value. A member has the bits of every member that broadcasts to it."""

    GLOBAL = 0
    """One value for all tensors."""
    TENSOR = 0b00001
    SLICE = 0b00011
    """One value per index of the first dimension, for a tensor of four dimensions or more."""
    MATRIX = 0b00111
    """A tensor is a batch of matrices over its last two dimensions."""
    ROW = 0b01111
    COLUMN = 0b10111
    ELEMENT = 0b11111

    @property
    def is_scalar(self) -> bool:
        """Scalars are computed in fp64, once per tensor. Any other node is an fp32 array."""
        return self <= Granularity.TENSOR

    @property
    def is_factored(self) -> bool:
        """Whether there is one value per row, per column, per matrix or per slice."""
        return Granularity.TENSOR < self < Granularity.ELEMENT

    @property
    def is_per_slice(self) -> bool:
        """Whether values vary only with the index of the first dimension."""
        return self is Granularity.SLICE

    @property
    def has_rows(self) -> bool:
        """Whether values vary with the row index."""
        return bool(self & 0b01000)

    @property
    def has_columns(self) -> bool:
        """Whether values vary with the column index."""
        return bool(self & 0b10000)

    @property
    def description(self) -> str:
        """A phrase for error messages."""
        return "one value for all tensors" if self is Granularity.GLOBAL else f"a value per {self.name.lower()}"


class ScalarInput(NamedTuple):
    """A scalar that the launcher looks up by name."""

    name: str
    is_argument: bool = False
    """True for a launch argument. False for a hyperparameter, which each group of tensors has in its settings."""
    is_per_tensor: bool = False
    is_written: bool = False
    fallback: float | None = None


class TensorScalar(NamedTuple):
    """A scalar that belongs to one tensor."""

    kind: str
    """ "state" (an fp32 state scalar), "absmax" (an operand's per-tensor scale), "rows" or "columns" (their counts),
    or "size" (the extent of a dimension)."""
    index: int = 0  # type: ignore[assignment]


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Node:
    """An operation on other nodes, or a leaf: a constant or a memory reference."""

    op: str
    args: tuple["Node", ...]
    granularity: Granularity
    payload: Any
    """A leaf's constant or memory location, a scratch array's index, or the index that distinguishes a duplicate."""

    @property
    def is_scalar(self) -> bool:
        """Whether it has at most one value per tensor."""
        return self.granularity.is_scalar

    @property
    def is_bool(self) -> bool:
        """Whether it is a boolean mask."""
        return self.op in _BOOLEAN_OPS

    @property
    def constant_value(self) -> float | None:
        """None unless it is a constant."""
        return float.fromhex(self.payload) if self.op == "constant" else None


_BOOLEAN_OPS = frozenset(("less", "less_equal", "equal", "not_equal", "and", "or", "not"))
# One pass writes the result of such an op to memory, and later passes load it. "realize" does nothing else.
# "extern_call" writes the scratch array that its payload names, for Python to read between two passes. Python then
# writes the arrays that "extern_result" nodes load. The arguments of those are the "extern_call" nodes of that pass.
REDUCTION_OPS = frozenset(("sum", "sum_squares", "amax", "realize", "extern_call"))

_intern_node = cache_once(Node)


def make_leaf(op: str, payload: Hashable, granularity: Granularity) -> Node:
    """Returns a node without arguments."""
    return _intern_node(op, (), granularity, payload)


def make_constant(value: float) -> Node:
    """Returns a node that becomes a literal in the generated code."""
    return make_leaf("constant", float(value).hex(), Granularity.GLOBAL)  # As floats, 0.0 and -0.0 would be one key.


ZERO, ONE = make_constant(0), make_constant(1)


def make_node(op: str, granularity: Granularity, *args: Node, payload: Hashable = None) -> Node:
    """Returns a node without the casts and simplifications of `apply_op`."""
    return _intern_node(op, args, granularity, payload)


def make_duplicate(node: Node, index: int) -> Node:
    """Returns a distinct node with the same value, which gets its own reduction slot."""
    return _intern_node(node.op, node.args, node.granularity, index)


def apply_op(op: str, *args: Node) -> Node:
    """Returns an elementwise node. It broadcasts `args`, and casts between float and bool as torch does."""
    if op in ("and", "or", "not"):
        args = tuple(map(cast_to_bool, args))
    elif op == "select":
        args = (cast_to_bool(args[0]), cast_to_float(args[1]), cast_to_float(args[2]))
    else:
        args = tuple(map(cast_to_float, args))
    if op == "mul" and ONE in args:
        return args[args[0] is ONE]
    if op == "sub" and args[0] is ONE and args[1].op == "sub" and args[1].args[0] is ONE and args[1].is_scalar:
        return args[1].args[1]  # lerp takes 1 - beta, and needs the exact beta.
    if op == "div" and args[1].is_scalar and not args[0].is_scalar:
        return apply_op("mul", args[0], apply_op("div", ONE, args[1]))
    return make_node(op, Granularity(reduce(or_, (arg.granularity for arg in args), 0)), *args)


def cast_to_float(node: Node) -> Node:
    """Converts a mask to ones and zeros. Returns any other node unchanged."""
    return apply_op("select", node, ONE, ZERO) if node.is_bool else node


def cast_to_bool(node: Node) -> Node:
    """Returns the mask `node != 0`, or `node` if it is a mask."""
    return node if node.is_bool else apply_op("not_equal", node, ZERO)


def expand_node(node: Node, granularity: Granularity) -> Node:
    """Casts `node` to float, and broadcasts it if `granularity` is that of an array."""
    node = cast_to_float(node)
    return node if node.granularity == granularity or granularity.is_scalar else make_node("expand", granularity, node)


def sort_topologically(roots: Iterable[Node], is_boundary: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Returns `roots` and their dependencies, arguments first. It does not visit the arguments of a boundary node."""
    order: list[Node] = []
    visited: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            order.append(node)
        elif node not in visited:
            visited.add(node)
            stack.append((node, True))
            stack += [] if is_boundary(node) else [(arg, False) for arg in reversed(node.args)]
    return order


def rewrite_graph(roots: Iterable[Node], rewrite_node: Callable[[Node], Node]) -> dict[Node, Node]:
    """Applies `rewrite_node` bottom-up, and returns the replacement of each node."""
    replacements: dict[Node, Node] = {}
    for node in sort_topologically(roots):
        args = tuple(replacements[arg] for arg in node.args)
        replacements[node] = rewrite_node(_intern_node(node.op, args, node.granularity, node.payload))
    return replacements
