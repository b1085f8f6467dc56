"""The nodes that matrix functions add to a rule's graph, and where each value of that graph is computed.

A *stacked* value comes from matrix functions and from state with a shape of its own. It is computed for whole matrices,
on the rank that owns them. Any other array has the parameter's shape, and the step's kernels compute it by shards.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from mta.tracing import Granularity
from mta.tracing.graph import Node, TensorScalar, make_leaf, make_node, sort_topologically
from mta.tracing.guards import HOST_OPERATIONS

CALL, RESULT, STATE = "matrix_call", "matrix_result", "shaped_state"
_STEP = TensorScalar("state", 0)
_OPERATIONS: dict[str, Any] = HOST_OPERATIONS | {"integer": float, "whole_power": math.pow}


class Output(NamedTuple):
    """The payload of a result's node."""

    index: int | None  # type: ignore[assignment]
    """None if the function returns a single tensor."""
    count: int | None = None  # type: ignore[assignment]
    """The number of tensors that it must return."""
    is_argument: bool = False
    """If true, this is the argument at `index` as the function has left it."""


def make_result(call: Node, output: Output) -> Node:
    """Returns the node of one output of `call`."""
    return make_node(RESULT, Granularity.ELEMENT, call, payload=output)


def make_state(name: str) -> Node:
    """Returns the node of a state with a shape of its own, as it is before the step."""
    return make_leaf(STATE, name, Granularity.ELEMENT)


def is_source(node: Node) -> bool:
    """Whether it is a stacked value that no elementwise operation computes."""
    return node.op in (RESULT, STATE)


def find_sources(roots: Iterable[Node]) -> list[Node]:
    """Returns the results and the state that `roots` read directly."""
    return list(filter(is_source, sort_topologically(roots, is_source)))


def is_known_on_host(node: Node) -> bool:
    """Whether it is a number that depends only on hyperparameters and the step count."""
    return node.is_scalar and all(
        each.op in ("constant", *_OPERATIONS)
        or each.payload == _STEP
        or (each.op == "input" and not each.payload.is_argument)
        for each in sort_topologically([node])
    )


def is_stacked(node: Node) -> bool:
    """Whether it is an elementwise function of results, of state with its own shape, and of numbers on the host."""
    nodes = sort_topologically([node], lambda each: is_source(each) or each.is_scalar)
    return any(map(is_source, nodes)) and all(
        is_known_on_host(each) if each.is_scalar else each.granularity is Granularity.ELEMENT and each.op != "operand"
        for each in nodes
    )


class HostScalars:
    """Evaluates numbers for which `is_known_on_host` holds."""

    def __init__(self, roots: Iterable[Node]) -> None:
        self.indices = {node: index for index, node in enumerate(dict.fromkeys(roots))}
        """Of each root in the result of `evaluate`."""
        self._nodes = sort_topologically(self.indices)
        self.reads_step = any(node.op == "scalar" for node in self._nodes)
        self.setting_names = [node.payload.name for node in self._nodes if node.op == "input"]

    def evaluate(self, settings: Mapping[str, Any], completed_steps: float) -> tuple[float, ...]:
        """Returns the value of each root. `settings` has all of `setting_names`."""
        values: dict[Node, Any] = {}
        for node in self._nodes:
            if node.op == "input":
                values[node] = float(settings[node.payload.name])
            elif not node.args:
                values[node] = completed_steps if node.op == "scalar" else node.constant_value
            else:
                try:
                    values[node] = _OPERATIONS[node.op](*map(values.get, node.args))
                except (ArithmeticError, ValueError):  # It may be in the branch of a `where` that is not selected.
                    values[node] = math.nan
        return tuple(map(values.__getitem__, self.indices))
