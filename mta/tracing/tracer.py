"""Calls a function on proxies, and records its effects as a Program."""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mta.tracing import elementwise, graph
from mta.tracing.context import Scope, current_tracer
from mta.tracing.errors import RuleError, SourceLine, make_rule_error, reraise_caught_errors
from mta.tracing.external_values import ExternalValues
from mta.tracing.graph import ONE, ZERO, Granularity, Node, ScalarInput, TensorScalar, apply_op, make_leaf, make_node
from mta.tracing.guards import Guard, UnboundInput, UnboundInputError
from mta.tracing.line_tracer import LineLimitExceeded, LineTracer
from mta.tracing.program import NEXT_VALUE_PREFIX, GlobalSumSite, Program, Store, check_global_sum_sites
from mta.tracing.proxy import Proxy, get_node
from mta.tracing.python_functions import patch_python_functions
from mta.tracing.reductions import reduce_tensor
from mta.tracing.settings import COUNT, NUMBER_KINDS
from mta.tracing.shapes import get_first_dim_granularity
from mta.tracing.variants import MAX_EXACT_NDIM, ExactNdimRequired

MAX_OPERATIONS = 1000  # Far more than any optimizer has, and few enough to compile in seconds.
OVERFLOW_OUTPUT = ScalarInput("overflow buffer", is_argument=True, is_written=True)
OVERFLOW = OVERFLOW_OUTPUT.name


def _combine_conditions(first: Node, second: Node) -> Node:
    """Returns the logical AND. `first` may be ONE, which is always true."""
    return graph.cast_to_bool(second) if first is ONE else apply_op("and", first, second)


class Tracer:
    """Creates the input proxies of one trace, and records its outputs.

    `inputs` has the current values of the flattened settings that a guard may read. Without `has_exact_ndim`, an
    `ndim` of 1 stands for all vectors and scalars, and 2 for all other tensors.
    """

    def __init__(self, inputs: Mapping[str, Any], ndim: int, has_exact_ndim: bool) -> None:
        self.guards: list[Guard] = []
        self.has_exact_ndim = self.has_queried_dim = has_exact_ndim
        self.scope = Scope()
        self.return_line: SourceLine | None = None
        """The line at which the last traced function returned, if it is known."""
        self._is_dry_run = False
        self._function: Callable[..., Any]
        self._inputs, self._ndim, self._op_count = inputs, ndim, 0
        self._stores: list[Store] = []
        self._results: list[Store] = []
        self._global_sums: list[Node] = []
        self._sum_sites: list[GlobalSumSite] = []
        self._finite_checks: list[Node] = []
        self._extern_calls: tuple[tuple[Node, ...], ...] = ()
        self._predicate, self._has_overflow = ONE, ZERO
        self._rounding_step: Node | None = None
        self._moment_count: int | None = None
        self._inverse_scale, self._ignores_zero_tiles, self._idle_operands = ONE, False, tuple[int, ...]()

    @property
    def global_sum_count(self) -> int:
        """The number of global sums recorded so far."""
        return len(self._global_sums)

    def count_operation(self, cost: int = 1) -> None:
        """Raises if the function is too large or does not terminate."""
        self._op_count += cost
        if self._op_count > MAX_OPERATIONS:
            raise RuleError(f"a rule can have {MAX_OPERATIONS} operations at most, and this line exceeds the limit")

    def add_guard(self, node: Node, fallback: bool | None = None) -> float:
        """Evaluates `node`, which depends only on scalar inputs, and specializes the trace on the result."""
        self.count_operation()
        self.guards.append(Guard(node, self._inputs, fallback))
        return self.guards[-1].value

    def check_input_bound(self, node: Node) -> None:
        """Stops the trace at an input that only a call provides, since its value may not be a number."""
        if node.op == "input" and isinstance(self._inputs.get(node.payload.name), UnboundInput):
            raise UnboundInputError

    def is_matrix(self) -> bool:
        """Whether this trace is for tensors of two or more dimensions."""
        self.has_queried_dim = True
        return self._ndim >= 2

    def get_ndim(self) -> int:
        """Returns the exact number of dimensions of the tensors that this trace is for."""
        if not self.has_exact_ndim:
            raise ExactNdimRequired
        return self._ndim

    def get_other_ndims(self) -> list[int]:
        """Returns the `ndim` of each other variant of the function."""
        ndims = range(MAX_EXACT_NDIM + 1) if self.has_exact_ndim else (1, 2) if self.has_queried_dim else ()
        return [ndim for ndim in ndims if ndim != self._ndim]

    def trace_function(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls a user's function. Any exception in it becomes a RuleError that shows the source line."""
        self._function = function
        try:
            constants = [value for value in kwargs.values() if not isinstance(value, Proxy | tuple)]
            bindings = ExternalValues([function, *constants]).bindings
            with patch_python_functions(bindings), reraise_caught_errors(), LineTracer(function) as line_tracer:
                result = function(*args, **kwargs)
        except (Exception, LineLimitExceeded) as error:
            raise make_rule_error(error, function) from error
        self.return_line = line_tracer.return_line
        return result

    @contextmanager
    def dry_run(self, ndim: int | None = None) -> Iterator[None]:
        """A rule traced in this context does not affect the program. `ndim` selects another variant."""
        saved = self._global_sums.copy(), self._sum_sites.copy(), self._op_count, self._ndim, self.scope
        self.scope, self._is_dry_run, self._ndim = Scope(), True, self._ndim if ndim is None else ndim
        try:
            yield
        finally:
            self.scope.is_open = self._is_dry_run = False
            self._global_sums, self._sum_sites, self._op_count, self._ndim, self.scope = saved

    def get_operand(self, index: int, granularity: Granularity = Granularity.ELEMENT) -> Proxy:
        """Returns the proxy of a tensor's operand."""
        return Proxy(make_leaf("operand", index, granularity), True, granularity)

    def get_step_input(self, index: int, dtype: torch.dtype) -> Proxy:
        """Returns the proxy of a read-only fp32 operand with one value per index of the first dimension."""
        proxy = self.get_operand(index, get_first_dim_granularity(self.get_ndim())).to(dtype)
        proxy.is_read_only = True
        return proxy

    def get_state_scalar(self, index: int) -> Proxy:
        """Returns the proxy of a tensor's fp32 state scalar."""
        return Proxy(make_leaf("scalar", TensorScalar("state", index), Granularity.TENSOR), True, Granularity.TENSOR)

    def get_scalar_input(
        self, name: str, *, is_argument: bool, per_tensor: bool = False, fallback: float | None = None
    ) -> Proxy:
        """Returns the proxy of a ScalarInput."""
        scalar_input = ScalarInput(name, is_argument, per_tensor, False, fallback)
        return Proxy(make_leaf("input", scalar_input, Granularity.TENSOR if per_tensor else Granularity.GLOBAL), False)

    def wrap_input(self, name: str, kind: Hashable, *, is_argument: bool) -> Any:
        """Returns the traced function's argument for a `kind` from `get_value_kind`, or for COUNT."""
        if kind is COUNT:
            return self.mark_integer(self.get_scalar_input(name, is_argument=is_argument))
        if isinstance(kind, tuple):
            return tuple(self.wrap_input(f"{name}[{i}]", item, is_argument=is_argument) for i, item in enumerate(kind))
        if not any(kind is each for each in NUMBER_KINDS):
            return kind
        node = self.get_scalar_input(name, is_argument=is_argument).node
        proxy = Proxy(node, kind is Tensor, element_type=int if kind is int else float)
        proxy.is_read_only = True
        return proxy

    def mark_integer(self, value: Any) -> Proxy:
        """Marks a count, such as the step. A power with this exponent then takes a few multiplications."""
        proxy = Proxy(apply_op("integer", get_node(value)), False)
        proxy.is_read_only = True
        return proxy

    def skip_if(self, condition: Any) -> None:
        """Disables all stores if `condition` is true. Results are still written."""
        self._predicate = _combine_conditions(self._predicate, apply_op("not", get_node(condition)))

    def store(self, target: Node, value: Any) -> None:
        """`target` is the node from `get_operand` or `get_state_scalar`."""
        self._stores.append(Store(target, graph.expand_node(get_node(value), target.granularity)))

    def store_absmax(self, operand_index: int, value: Proxy, is_power_of_two: bool = False) -> None:
        """Computes the finite absmax of `value` before the update, for an operand that may have a per-tensor scale.

        With `is_power_of_two` it is rounded up to one, so that the scale takes few distinct values.
        """
        magnitude = apply_op("abs", graph.expand_node(value.node, Granularity.ELEMENT))
        finite = elementwise.where(apply_op("less", magnitude, graph.make_constant(2.0**127)), magnitude, ZERO)
        absmax = elementwise.maximum(reduce_tensor("amax", apply_op("abs", finite)), ZERO)
        if is_power_of_two:  # Rump's NextPowerTwo in fp64: the sum rounds to the next multiple of that power.
            shifted = apply_op("mul", absmax, graph.make_constant(2.0**53))
            absmax = elementwise.maximum(apply_op("sub", apply_op("add", shifted, absmax), shifted), absmax)
        self.store(make_leaf("scalar", TensorScalar("absmax", operand_index), Granularity.TENSOR), Proxy(absmax, True))

    def store_argument(self, name: str, value: Any, *, per_tensor: bool = False, always: bool = False) -> None:
        """Writes the launch argument `name`, if the launch has it. With `always`, a skipped call writes it too."""
        target = make_leaf("input", ScalarInput(name, True, per_tensor, True), Granularity.TENSOR)
        condition = ONE if per_tensor else make_leaf("is_first", None, Granularity.TENSOR)
        store = Store(target, graph.cast_to_float(get_node(value)), condition)
        (self._results if always else self._stores).append(store)

    def select_from_window(self, scalar_index: int, step: Proxy, value: Proxy, rank: Any) -> Proxy:
        """Pushes `value` into a sliding window of recent steps, and returns the entry at `rank` in ascending order."""
        entry = (make_leaf("address", TensorScalar("state", scalar_index), Granularity.TENSOR), step.node, value.node)
        self._stores.append(Store(None, apply_op("window_push", *entry, ONE)))
        return Proxy(make_node("realize", Granularity.TENSOR, apply_op("window_rank", *entry, get_node(rank))), True)

    def round_stochastically(self, step: Any) -> None:
        """Enables unbiased rounding in the formats that support it, with noise that is seeded by `step`."""
        self._rounding_step = get_node(step)

    def mark_as_update(
        self, moment_count: int, inverse_scale: Any = 1, ignores_zero_tiles: bool = False,
        idle_operands: tuple[int, ...] = (),
    ) -> None:  # fmt: skip
        """Marks the trace as an optimizer update. Program documents the parameters."""
        self._moment_count, self._inverse_scale = moment_count, get_node(inverse_scale)
        self._ignores_zero_tiles, self._idle_operands = ignores_zero_tiles, idle_operands

    def add_global_sum(self, node: Node, line: SourceLine | None = None) -> Node:
        """Returns the sum of `node` over all tensors. `line` is the call site of `sum_over_all`, if there is one."""
        node = reduce_tensor("sum", node)
        if node.op not in ("sum", "sum_squares") or node.args[0].granularity is not Granularity.ELEMENT:
            node = make_node("realize", Granularity.TENSOR, node)
        if line and node in self._global_sums:  # In another program of the schedule, the two calls may differ.
            node = graph.make_duplicate(node, len(self._global_sums))
        if node not in self._global_sums:
            self._global_sums.append(node)
        if line:
            self._sum_sites.append(GlobalSumSite(line, self._global_sums.index(node)))
        return make_node("global_sum", Granularity.GLOBAL, node)

    def set_extern_calls(self, extern_calls: tuple[tuple[Node, ...], ...]) -> None:
        """Program documents the parameter."""
        self._extern_calls = extern_calls

    def add_finite_check(self, node: Node) -> None:
        """Makes the program set the overflow buffer if a value of `node` is not finite in fp32."""
        if self._is_dry_run:
            raise RuleError("report_nonfinite is only for kernels; in an optimizer, use skip_nonfinite=True")
        if node.granularity is Granularity.ELEMENT:
            self._finite_checks.append(graph.cast_to_float(node))
            return
        absmax = reduce_tensor("amax", apply_op("abs", node))
        overflow = apply_op("not", apply_op("less_equal", absmax, graph.make_constant(elementwise.FLOAT32_MAX)))
        self._has_overflow = overflow if self._has_overflow is ZERO else apply_op("or", self._has_overflow, overflow)

    def skip_on_overflow(self) -> None:
        """Disables all stores on overflow. Call it last: it moves the recorded finite checks before the first write."""
        self.skip_if(self.get_scalar_input(OVERFLOW, is_argument=True, fallback=0))
        if not self._stores:
            return
        checked_nodes, self._finite_checks = self._finite_checks, []
        for node in checked_nodes:
            self.add_finite_check(self.add_global_sum(elementwise.mul(node, ZERO)))
        if self._has_overflow is not ZERO:
            is_global = self._has_overflow.granularity is Granularity.GLOBAL
            self.skip_if(Proxy(self._has_overflow if is_global else self.add_global_sum(self._has_overflow), True))

    def check_consistency(self, other: "Tracer") -> None:
        """Raises if two variants differ in their global sums or global state."""
        check_global_sum_sites([self._sum_sites, other._sum_sites])
        if self._get_modified_global_state() != other._get_modified_global_state():
            raise make_rule_error('state of the kind "optimizer" must change outside any `if` on dim()', self._function)

    def _get_modified_global_state(self) -> set[Node | None]:
        """Only the first tensor of a launch writes global state."""
        return {
            target
            for target, value, _ in filter(lambda store: store.changes_global_state, self._stores)
            if target and not (value.op == "input" and NEXT_VALUE_PREFIX + value.payload.name == target.payload.name)
        }

    def build_program(self) -> Program:
        """Returns everything that has been recorded."""
        stores = [self._add_predicate(store) for store in self._stores] + self._results
        if self._has_overflow is not ZERO:
            stores.append(Store(make_leaf("input", OVERFLOW_OUTPUT, Granularity.TENSOR), ONE, self._has_overflow))
        return Program(
            tuple(stores), self._predicate, tuple(self._global_sums), tuple(self._finite_checks), self._rounding_step,
            self._moment_count, self._inverse_scale, self._ignores_zero_tiles, self._idle_operands,
            tuple(self._sum_sites),
            self._extern_calls, bool(self._extern_calls) and self.is_matrix(),
        ).lower_graph()  # fmt: skip

    def _add_predicate(self, store: Store) -> Store:
        if store.target is None:
            return Store(None, apply_op("window_push", *store.value.args[:-1], self._predicate))
        if store.target.op == "operand" or self._predicate is ONE:
            return store
        return store._replace(condition=_combine_conditions(store.condition, self._predicate))


def get_current_tracer() -> Tracer:
    """Returns the tracer of the trace in progress."""
    tracer = current_tracer.get()
    assert isinstance(tracer, Tracer)
    return tracer


def sum_over_all(value: Any) -> Any:
    """In a rule or a kernel: returns the sum over every element of every tensor. In a rule it spans groups and ranks.

    On a real tensor, as when a rule runs eagerly for debugging, it returns the sum of that tensor.
    """
    if current_tracer.get(None) is None:
        return torch.as_tensor(value).sum()
    tracer, caller = get_current_tracer(), sys._getframe(1)
    tracer.count_operation()
    return Proxy(tracer.add_global_sum(get_node(value), SourceLine(caller.f_code.co_filename, caller.f_lineno)), True)


def may_be_nonzero(value: Any) -> bool:
    """For a branch that only saves work. Unlike `value != 0`, it accepts a tensor that the host cannot read."""
    if isinstance(value, Proxy):
        return bool(get_current_tracer().add_guard(graph.cast_to_bool(value.node), fallback=True))
    return bool(value != 0)


def depends_on(values: Iterable[Proxy], dependency: Proxy) -> bool:
    """Whether any of `values` is computed from `dependency`."""
    return dependency.node in graph.sort_topologically(value.node for value in values)


def has_tensor_reduction(values: Iterable[Proxy]) -> bool:
    """Whether any of `values` depends on a sum or a maximum over a single tensor, or over its rows or columns."""
    nodes = graph.sort_topologically((value.node for value in values), lambda node: node.op == "global_sum")
    return any(node.op in graph.REDUCTION_OPS for node in nodes)


def report_nonfinite(value: Any) -> None:
    """In a kernel: sets the overflow buffer if `value` has an infinity or a NaN. On real tensors it is a no-op."""
    if current_tracer.get(None) is not None:
        get_current_tracer().count_operation()
        get_current_tracer().add_finite_check(get_node(value))
