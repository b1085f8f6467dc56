"""Caches the traces of a function, and discards them when a value that they hold as a constant changes."""

import warnings
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any, Generic, TypeVar

from mta.caching import COMPILER_LOCK
from mta.tracing.context import current_tracer
from mta.tracing.errors import RuleError, make_rule_error
from mta.tracing.external_values import ExternalValues, is_internal
from mta.tracing.guards import Guard, UnboundInputError
from mta.tracing.tracer import Tracer
from mta.tracing.variants import MAX_EXACT_NDIM, ExactNdimRequired, TraceFailure

Result = TypeVar("Result")
TraceFunction = Callable[[Tracer, Any], Result]
Variants = tuple[Result | TraceFailure, ...]

# Each new value of a constant compiles a kernel, whose memory is never freed.
MAX_INVALIDATIONS, _INVALIDATIONS_BEFORE_WARNING = 1000, 20


class TraceCache(Generic[Result]):
    """Caches the results of tracing, and retraces only for inputs that fail the guards of every entry."""

    def __init__(self, function: FunctionType) -> None:
        self._function, self._is_internal = function, is_internal(function)
        self._entries: dict[Hashable, list[tuple[list[Guard], Variants[Result]]]] = {}
        self._external_values: ExternalValues | None = None
        self._version = self._invalidation_count = 0

    def get(self, key: Hashable, inputs: Mapping[str, Any], trace: TraceFunction[Result]) -> Variants[Result]:
        """Returns `trace(tracer, key)` for each variant. `key` has the function's constant arguments."""
        if self._external_values:
            self.check_external_values()
        if results := self._find_entry(key, inputs):
            return results
        with COMPILER_LOCK:  # Another thread may have added the entry in the meantime.
            return self._find_entry(key, inputs) or self._add_entry(key, inputs, trace)

    def check_external_values(self) -> int:
        """Discards the traces if a global or a similar value has changed. Returns the count of all discards."""
        if (values := self._external_values) and values.find_changed_value():
            with COMPILER_LOCK:  # Another thread's trace may have patched the value temporarily.
                if (values := self._external_values) and (label := values.find_changed_value()):
                    self._count_invalidation(label)
                    self._discard_entries()
        return self._version

    def reset(self) -> None:
        """Makes a user's function run again, since no guard covers a value such as the contents of a file."""
        with COMPILER_LOCK:
            if self._external_values:
                self._invalidation_count = 0
                self._discard_entries()

    def _discard_entries(self) -> None:
        self._entries, self._external_values = {}, None
        self._version += 1

    def _count_invalidation(self, label: str) -> None:
        self._invalidation_count += 1
        message = (
            f"{self._function.__qualname__} reads {label}, and such values have changed {self._invalidation_count} "
            f"times (limit {MAX_INVALIDATIONS}). Each change compiles it again, so make the value a keyword argument"
        )
        if self._invalidation_count > MAX_INVALIDATIONS:
            raise make_rule_error(message, self._function)
        if self._invalidation_count == _INVALIDATIONS_BEFORE_WARNING:
            warnings.warn(message, stacklevel=2)

    def _find_entry(self, key: Hashable, inputs: Mapping[str, Any]) -> Variants[Result] | None:
        for guards, results in self._entries.get(key, ()):
            if not guards or all(guard.is_satisfied(inputs) for guard in guards):
                return results
        return None

    def _add_entry(self, key: Hashable, inputs: Mapping, trace: TraceFunction[Result]) -> Variants[Result]:
        guards, results = _trace_variants(key, inputs, trace)
        if not self._is_internal:
            if _trace_variants(key, inputs, trace)[1] != results:
                raise make_rule_error(
                    "two runs of the function gave different operations. It runs only while it is compiled, so it "
                    "cannot draw random numbers or count its calls: pass such a number as a keyword argument",
                    self._function,
                )
            self._external_values = ExternalValues([self._function, key, *self._entries])
        self._entries.setdefault(key, []).append((guards, results))
        return results


def _trace_variants(
    key: Hashable, inputs: Mapping[str, Any], trace: TraceFunction[Result]
) -> tuple[list[Guard], Variants[Result]]:
    matrix_tracer, vector_tracer = Tracer(inputs, 2, False), Tracer(inputs, 1, False)
    with suppress(ExactNdimRequired):
        vector_result = matrix_result = _run_trace(matrix_tracer, trace, key)
        if matrix_tracer.has_queried_dim:
            vector_result = _run_trace(vector_tracer, trace, key)
            matrix_tracer.check_consistency(vector_tracer)
        return matrix_tracer.guards + vector_tracer.guards, (vector_result, matrix_result)
    return _trace_each_ndim(key, inputs, trace)


def _trace_each_ndim(
    key: Hashable, inputs: Mapping[str, Any], trace: TraceFunction[Result]
) -> tuple[list[Guard], Variants[Result]]:
    tracers = [Tracer(inputs, ndim, True) for ndim in range(MAX_EXACT_NDIM + 1)]
    variants: list[Result | TraceFailure] = []
    errors: dict[int, RuleError] = {}
    for ndim, tracer in enumerate(tracers):
        try:
            variants.append(_run_trace(tracer, trace, key))
        except RuleError as error:
            if isinstance(error.__cause__, UnboundInputError):
                raise
            errors[ndim] = error
            variants.append(TraceFailure(str(error)))
    if len(errors) == len(tracers):
        raise errors[2]
    first, *others = (tracer for ndim, tracer in enumerate(tracers) if ndim not in errors)
    for tracer in others:
        first.check_consistency(tracer)
    variants.append(TraceFailure(f"a function that needs the exact ndim takes at most {MAX_EXACT_NDIM} dimensions"))
    return [guard for tracer in tracers for guard in tracer.guards], tuple(variants)


def _run_trace(tracer: Tracer, trace: TraceFunction[Result], key: Hashable) -> Result:
    token = current_tracer.set(tracer)
    try:
        return trace(tracer, key)
    finally:
        tracer.scope.is_open = False
        current_tracer.reset(token)
