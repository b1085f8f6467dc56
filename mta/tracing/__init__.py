"""Traces a Python function on tensors into a Program: a graph of arithmetic, and the stores of its results."""

from mta.tracing.errors import RuleError, make_rule_error
from mta.tracing.external_values import is_internal, register_internal_package
from mta.tracing.graph import Granularity
from mta.tracing.program import NEXT_VALUE_PREFIX, Program
from mta.tracing.proxy import Proxy, broadcast_to
from mta.tracing.settings import NUMBER_KINDS, flatten_settings, get_value_kind
from mta.tracing.trace_cache import TraceCache
from mta.tracing.tracer import (
    OVERFLOW,
    Tracer,
    depends_on,
    get_current_tracer,
    has_tensor_reduction,
    may_be_nonzero,
    report_nonfinite,
    sum_over_all,
)
from mta.tracing.variants import TraceFailure, select_variant

__all__ = [
    "NEXT_VALUE_PREFIX",
    "NUMBER_KINDS",
    "OVERFLOW",
    "Granularity",
    "Program",
    "Proxy",
    "RuleError",
    "TraceCache",
    "TraceFailure",
    "Tracer",
    "broadcast_to",
    "depends_on",
    "flatten_settings",
    "get_current_tracer",
    "get_value_kind",
    "has_tensor_reduction",
    "is_internal",
    "make_rule_error",
    "may_be_nonzero",
    "register_internal_package",
    "report_nonfinite",
    "select_variant",
    "sum_over_all",
]
