"""The device-independent form of a traced function, and the rewrites that prepare it for the backends."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from mta.caching import cache_once, cached_property
from mta.tracing import graph
from mta.tracing.elementwise import add, isfinite, mul, sub, where
from mta.tracing.errors import RuleError, SourceLine
from mta.tracing.graph import ONE, REDUCTION_OPS, ZERO, Granularity, Node, apply_op, make_constant, make_node

NEXT_VALUE_PREFIX = "new "
"""This prefix and an argument's name form the name of the tensor that receives the argument's next value. That tensor
is written last, after all passes have read the old value."""


class Store(NamedTuple):
    """One write of a program."""

    target: Node | None
    """The memory reference to write. If it is None, `value` is computed for its side effect."""
    value: Node
    condition: Node = ONE
    """Only for scalars. A loop body writes all of its operands or none."""

    @property
    def changes_state(self) -> bool:
        """False for a result, which the program does not read."""
        return not self.target or self.target.op != "input" or self.target.payload.name.startswith(NEXT_VALUE_PREFIX)

    @property
    def changes_global_state(self) -> bool:
        """Whether it writes state that all tensors share."""
        scalar_input = self.target.payload if self.target and self.target.op == "input" else None
        return self.changes_state and scalar_input is not None and not scalar_input.is_per_tensor


class GlobalSumSite(NamedTuple):
    """One call site of `sum_over_all`."""

    line: SourceLine
    sum_index: int
    """The index in `Program.global_sums`."""


def check_global_sum_sites(sites_by_program: Iterable[Sequence[GlobalSumSite]]) -> None:
    """The programs of a schedule combine their global sums by index, so an index must have the same site in each."""
    *others, longest = sorted(sites_by_program, key=len)
    for sites in others:
        for site, expected in zip(sites, longest, strict=False):
            if site != expected:
                raise RuleError(
                    "all tensors must reach the same calls of sum_over_all, in the same order; "
                    f"move this call out of its `if`\n{expected.line.format_frame()}"
                )


@dataclass(frozen=True, eq=False)
class Program:
    """The effect of a function on one tensor of each list. Equal programs are the same object."""

    stores: tuple[Store, ...]
    predicate: Node
    """If this is false, no operand is written."""
    global_sums: tuple[Node, ...]
    """The per-tensor sums that are also reduced over all tensors, in call order."""
    finite_checks: tuple[Node, ...]
    """Arrays that set the overflow buffer if an element is not finite."""
    rounding_step: Node | None
    """Unless this is None, formats round stochastically, with it as part of the seed."""
    moment_count: int | None
    """For an optimizer update, the operands are a gradient, a weight and this many moments. Such a program also flushes
    subnormal results to zero, because they are slow."""
    inverse_scale: Node
    """Multiplies the gradients that the batch has marked for unscaling."""
    ignores_zero_tiles: bool
    """Whether elements with a zero gradient stay unchanged, so that a tile of them need not be read."""
    idle_operands: tuple[int, ...]
    """The operands whose elements may stay unchanged for many steps. Quantized formats keep those from drifting."""
    global_sum_sites: tuple[GlobalSumSite, ...] = ()
    extern_calls: tuple[tuple[Node, ...], ...] = ()
    """For each time that Python runs between two passes: the nodes that write its scratch arrays."""
    is_row_major: bool = False
    """Whether the scratch arrays must be in row-major order, and not in the memory order of the operands."""

    def get_roots(self) -> list[Node]:
        """Returns the nodes that the program must compute."""
        roots = [node for store in self.stores for node in store if node]
        roots += [self.predicate, *self.global_sums, *self.finite_checks, *chain.from_iterable(self.extern_calls)]
        return [*roots, self.rounding_step or ONE, self.inverse_scale]

    @cached_property
    def nodes(self) -> list[Node]:
        """All of its nodes, in topological order."""
        return graph.sort_topologically(self.get_roots())

    @cached_property
    def needs_matrix_shape(self) -> bool:
        """Whether it has a factored node, or must be row-major."""
        return self.is_row_major or any(node.granularity.is_factored for node in self.nodes)

    @cached_property
    def reads_sizes(self) -> bool:
        """Whether it reads the extent of a dimension by its index."""
        return any(node.op == "scalar" and node.payload.kind == "size" for node in self.nodes)

    @cached_property
    def scratch_count(self) -> int:
        """The number of scratch arrays that it shares with Python."""
        return max((node.payload + 1 for node in self.nodes if node.op in ("extern_call", "extern_result")), default=0)

    def _rewrite_nodes(self, rewrite_node: Callable[[Node], Node]) -> "Program":
        new = graph.rewrite_graph(self.get_roots(), rewrite_node)
        return replace(
            self,
            stores=tuple(Store(target, new[value], new[condition]) for target, value, condition in self.stores),
            predicate=new[self.predicate],
            global_sums=tuple(new[node] for node in self.global_sums),
            finite_checks=tuple(new[node] for node in self.finite_checks),
            rounding_step=self.rounding_step and new[self.rounding_step],
            inverse_scale=new[self.inverse_scale],
            extern_calls=tuple(tuple(new[node] for node in nodes) for nodes in self.extern_calls),
        )

    def lower_graph(self) -> "Program":
        """Returns the equivalent interned program in the form that the backends compile."""
        targets = frozenset(store.target for store in self.stores if store.target)
        program = self._rewrite_nodes(_realize_factored_args)._rewrite_nodes(partial(_contract_fma, targets))
        return _intern_program(*(getattr(program, field.name) for field in fields(program)))


_intern_program = cache_once(Program)


def _realize_factored_args(node: Node) -> Node:
    """A factored argument of an elementwise node is computed once, in a small pass, instead of once per element."""

    def realize_arg(arg: Node) -> Node:
        if not arg.granularity.is_factored or arg.op == "operand" or arg.op in REDUCTION_OPS:
            return arg
        result = make_node("realize", arg.granularity, graph.cast_to_float(arg))
        return make_node("not_equal", Granularity.ELEMENT, result, ZERO) if arg.is_bool else result

    if node.granularity is not Granularity.ELEMENT or not node.args:
        return node
    return make_node(node.op, node.granularity, *map(realize_arg, node.args), payload=node.payload)


def _contract_fma(store_targets: frozenset[Node], node: Node) -> Node:
    """Contracts a multiply and an add into an FMA. Doing so here, not in LLVM and NVRTC, makes the devices agree."""
    if node.op not in ("add", "sub") or node.is_scalar:
        return node
    left, right = node.args
    is_subtraction = node.op == "sub"
    candidates = []
    if _is_array_product(left):
        candidates.append((*_sort_scalar_first(left.args), apply_op("neg", right) if is_subtraction else right))
    if _is_array_product(right):
        factor, array = _sort_scalar_first(right.args)
        candidates.append((apply_op("neg", factor) if is_subtraction else factor, array, left))
    for factor, array, addend in candidates:
        if factor.is_scalar and array in store_targets:
            high, low = _split_factor(factor)
            return apply_op("fma", high, array, apply_op("fma", low, array, addend))
    return apply_op("fma", *candidates[0]) if candidates else node


def _is_array_product(node: Node) -> bool:
    return node.op == "mul" and not node.is_scalar


def _sort_scalar_first(factors: Iterable[Node]) -> list[Node]:
    return sorted(factors, key=lambda factor: not factor.is_scalar)


def _split_factor(factor: Node) -> tuple[Node, Node]:
    """Splits a factor that multiplies a stored value at every step into a sum of two fp32 values.

    Rounding beta = 0.999 to fp32 would give 1 - beta a relative error of 1.3e-5. The low part has the factor's sign and
    is not zero, so that an infinite value stays infinite.
    """
    nearest = apply_op("round_fp32", factor)
    is_too_large = apply_op("less", apply_op("abs", factor), apply_op("abs", nearest))
    high = where(is_too_large, apply_op("round_fp32", mul(factor, make_constant(1 - 1.2e-7))), nearest)
    return high, where(isfinite(high), add(sub(factor, high), mul(high, make_constant(2.0**-60))), high)
