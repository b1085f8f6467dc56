"""The trace in progress, as proxies and their operations see it."""

from contextvars import ContextVar
from typing import Protocol

from mta.tracing.errors import RuleError
from mta.tracing.graph import Node


class Scope:
    """One call of a traced function. Its proxies are invalid after it is closed."""

    is_open = True


class TracerProtocol(Protocol):
    """The part of the tracer that a Proxy uses."""

    scope: Scope
    has_exact_ndim: bool

    def count_operation(self, cost: int = 1) -> None: ...
    def check_input_bound(self, node: Node) -> None: ...
    def add_guard(self, node: Node, fallback: bool | None = None) -> float: ...
    def is_matrix(self) -> bool: ...
    def get_ndim(self) -> int: ...


current_tracer: ContextVar[TracerProtocol] = ContextVar("tracer")


def get_tracer() -> TracerProtocol:
    """Raises outside a trace."""
    if (tracer := current_tracer.get(None)) is None:
        raise RuleError("this value is a proxy from tracing a rule, and has no contents")
    return tracer
