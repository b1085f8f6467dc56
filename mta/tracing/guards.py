"""Guards: the conditions on scalar inputs that a traced function branches on, evaluated on the host."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from mta.tracing.errors import RuleError
from mta.tracing.graph import Node, sort_topologically

HOST_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: getattr(math, name) for name in ("sqrt", "exp", "log", "pow", "tanh", "atan2", "copysign")},
    **{name: getattr(math, name) for name in ("expm1", "log1p", "sin", "cos", "floor", "fmod")},
    "rint": round,
    "div": operator.truediv,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "select": lambda condition, if_true, if_false: if_true if condition else if_false,
}


class UnboundInputError(Exception):
    """Tracing needs the value of a scalar input that only a call provides."""


class UnboundInput(float):
    """A placeholder for such an input. Tracing stops if a guard reads it."""

    def __float__(self) -> float:
        raise UnboundInputError


class Guard:
    """A value that a trace has branched on. The trace is valid for all inputs that give the same value."""

    def __init__(self, node: Node, inputs: Mapping[str, Any], fallback: bool | None) -> None:
        """`fallback` is the value if the host cannot read an input. If it is None, such an input raises."""
        self._nodes, self._fallback = sort_topologically([node]), fallback
        for dependency in self._nodes:
            is_known = dependency.op == "input" and (dependency.payload.name in inputs or fallback is not None)
            if not (is_known or dependency.op == "constant" or dependency.op in HOST_OPERATIONS):
                raise RuleError(
                    "an `if`, `and`, `or` or `not` can depend only on hyperparameters, and not on a tensor, the step "
                    "or lr. Use torch.where, or & and |"
                )
        self.value = self._evaluate(inputs)

    def is_satisfied(self, inputs: Mapping[str, Any]) -> bool:
        """Whether `inputs` give the recorded value."""
        return bool(self._evaluate(inputs) == self.value)

    def _evaluate(self, inputs: Mapping[str, Any]) -> Any:
        values: dict[Node, Any] = {}
        for node in self._nodes:
            if node.op != "input":
                values[node] = (
                    HOST_OPERATIONS[node.op](*map(values.get, node.args)) if node.args else node.constant_value
                )
                continue
            value = inputs.get(node.payload.name)
            if value is not None and (not isinstance(value, Tensor) or value.is_cpu):
                values[node] = float(value)
            elif self._fallback is None:
                raise TypeError(f"{node.payload.name} controls a branch, so it cannot be a tensor on a GPU")
            else:
                return self._fallback
        return values[self._nodes[-1]]
