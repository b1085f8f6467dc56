"""Orders the passes of the programs that run in one launch."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mta import _C
from mta.caching import cache_once, cached_property
from mta.scheduling.bodies import SLOT_COUNT, KernelBody, LoopBody, ScalarBody, is_loaded
from mta.scheduling.reduction_depth import ReductionDepths, assign_depths, get_final_loop_roots, get_min_depth
from mta.tracing.errors import RuleError
from mta.tracing.graph import ONE, Granularity, Node, sort_topologically
from mta.tracing.program import Program, Store, check_global_sum_sites

# Each pass is compiled separately and reads the tensors again, so a longer schedule indicates a bug in the rule.
MAX_PASSES = 64


class _PassKey(NamedTuple):
    """Identifies a pass. Passes run in the sort order of their keys."""

    reduction_depth: float
    phase: int
    iteration_domain: Granularity
    part: int = 0
    """A reduction buffer has few slots, so the reductions that exceed them go to further passes."""


# The phases of one depth, in order. The only stores before the update are results, which change no state.
_RESULTS, _REDUCE, _REDUCE_FACTORED, _EXTERN_CALL, _UPDATE, _STORE_FACTORED, _STORE_SCALARS, _STORE_GLOBALS = range(8)


class FactoredResult(NamedTuple):
    """A workspace array that a pass fills with sums or maxima along rows or columns."""

    index: int  # type: ignore[assignment]
    granularity: Granularity
    is_maximum: bool


@dataclass(frozen=True, eq=False)
class Pass:
    """One iteration over all tensors of a batch."""

    bodies: tuple[KernelBody | None, ...]
    """Indexed by program. None for a program that has no work in this pass."""
    iteration_domain: Granularity
    buffer_index: int
    """The index of its reduction buffer, or -1."""
    global_slots: tuple[int, ...]
    """The reduction slots whose sum over all tensors is read."""
    has_tensor_results: bool
    """Whether a per-tensor sum or maximum is read."""
    factored_results: tuple[tuple[FactoredResult, ...], ...]
    """Indexed by program."""
    has_extern_call: bool
    """Whether it writes scratch arrays, which Python then reads."""

    @property
    def sum_slot_count(self) -> int:
        """The number of sum slots in use."""
        counts = [body.sum_slot_count for body in self.bodies if body]
        return max(*counts, *(slot + 1 for slot in self.global_slots), 0)

    @property
    def max_slot_count(self) -> int:
        """The number of maximum slots in use."""
        return max(body.max_slot_count for body in self.bodies if body)

    @property
    def reduces_partials(self) -> bool:
        """Whether partial results must be reduced after it."""
        return self.buffer_index >= 0 and (bool(self.global_slots) or not self.iteration_domain.is_scalar)


class TensorRequirements(NamedTuple):
    """What a program requires of each tensor descriptor."""

    operand_count: int
    scalar_count: int
    is_matrix: bool
    has_slices: bool
    scratch_count: int
    workspace: list[Granularity]


@dataclass(frozen=True, eq=False)
class Schedule:
    """The passes of several programs. One batch can mix tensors of all of them, and they share their global sums."""

    programs: tuple[Program, ...]
    passes: tuple[Pass, ...]
    requirements: tuple[TensorRequirements, ...]

    @cached_property
    def reduction_buffer_count(self) -> int:
        """The number of passes that have a reduction buffer."""
        return sum(pass_.buffer_index >= 0 for pass_ in self.passes)

    @cached_property
    def has_global_sums(self) -> bool:
        """Whether any pass reduces over all tensors."""
        return any(pass_.global_slots for pass_ in self.passes)

    @cached_property
    def has_extern_call(self) -> bool:
        """Whether Python runs between two passes."""
        return any(pass_.has_extern_call for pass_ in self.passes)

    @cached_property
    def has_reductions(self) -> bool:
        """Whether it computes any sum or maximum."""
        return any(pass_.buffer_index >= 0 or any(pass_.factored_results) for pass_ in self.passes)

    @property
    def flushes_subnormals(self) -> bool:
        """Whether subnormal results are flushed to zero, as they are in an optimizer's step."""
        return any(program.moment_count is not None for program in self.programs)

    @cached_property
    def native(self) -> _C.Schedule:
        """The extension's copy."""
        return _C.Schedule(self)


class _Scheduler:
    """Assigns the reductions and the stores of one program to passes."""

    def __init__(self, program: Program, depths: ReductionDepths) -> None:
        self.program, self.depths = program, depths
        self.reductions: dict[_PassKey, list[Node]] = defaultdict(list)
        self.stores: dict[_PassKey, list[Store]] = defaultdict(list)
        self.slots: dict[Node, tuple[_PassKey, int]] = {}
        self.workspace_nodes = [node for node in depths if node.granularity.is_factored]

    def assign_reductions(self, global_sum_keys: list[_PassKey], update: _PassKey | None) -> None:
        """`global_sum_keys` has the earliest pass for each global sum, which gets the same slot in all programs."""
        used_counts: dict[tuple[_PassKey, bool], int] = defaultdict(int)

        def allocate_slot(key: _PassKey, is_maximum: bool) -> tuple[_PassKey, int]:
            part, slot = divmod(used_counts[key, is_maximum], _C.MAXIMA_PER_PASS if is_maximum else _C.SUMS_PER_PASS)
            used_counts[key, is_maximum] += 1
            key = key._replace(part=part)
            if update and key._replace(phase=_UPDATE) == update:  # The reduction is fused into the update's loop.
                key = update
            return key, slot + (_C.SUMS_PER_PASS if is_maximum else 0)

        global_sum_slots = [allocate_slot(key, False) for key in global_sum_keys]
        self.slots.update(zip(self.program.global_sums, global_sum_slots, strict=False))
        for node, depth in self.depths.items():
            if node.op == "extern_call":
                key = _PassKey(depth, _EXTERN_CALL, Granularity.ELEMENT)
            elif node.granularity.is_factored:
                # "realize" is an ordinary loop, while a row or column reduction has its own CUDA kernel.
                key = _PassKey(depth, _REDUCE_FACTORED, node.args[0].granularity, node.op == "realize")
            else:
                if node not in self.slots:
                    self.slots[node] = allocate_slot(_get_reduction_key(node, depth), node.op == "amax")
                key = self.slots[node][0]
            self.reductions[key].append(node)

    def assign_stores(self, update: _PassKey | None) -> None:
        scalar_stores = [store for store in self.program.stores if not store.target or store.target.op != "operand"]
        global_stores = [store for store in scalar_stores if store.changes_global_state]
        other_stores = [store for store in scalar_stores if not store.changes_global_state]
        if global_stores:
            self.stores[_PassKey(math.inf, _STORE_GLOBALS, Granularity.TENSOR)] = global_stores
        if any(store.changes_state for store in other_stores):
            self.stores[_PassKey(math.inf, _STORE_SCALARS, Granularity.TENSOR)] = other_stores
        elif other_stores:
            depth = get_min_depth((node for store in other_stores for node in store[1:]), self.depths)
            self.stores[_PassKey(depth, _RESULTS, Granularity.TENSOR)] = other_stores
        for store in self.program.stores:
            if store.target and store.target.op == "operand":
                granularity = store.target.granularity
                key = update if granularity is Granularity.ELEMENT else _PassKey(math.inf, _STORE_FACTORED, granularity)
                assert key
                self.stores[key].append(store)
        if update and self.program.finite_checks:
            self.stores.setdefault(update, [])

    def build_body(self, key: _PassKey, buffer_indices: dict[_PassKey, int]) -> KernelBody | None:
        offsets = {node: buffer_indices[owner] * SLOT_COUNT + slot for node, (owner, slot) in self.slots.items()}
        offsets |= {node: index for index, node in enumerate(self.workspace_nodes)}
        offsets |= {node: node.payload for node in self.program.nodes if node.op in ("extern_call", "extern_result")}
        stores, reductions, has_buffer = self.stores.get(key, []), self.reductions.get(key, []), key in buffer_indices
        if key not in self.stores and not reductions:
            # Its tensors still need their entries in the reduction buffer.
            return ScalarBody((), (), offsets, has_buffer) if has_buffer else None
        if key.iteration_domain.is_scalar:
            return ScalarBody(stores, reductions, offsets, has_buffer, key.phase == _STORE_GLOBALS)
        # If the predicate is available at this depth, a skipped call need not read any operand. Python always does.
        is_available = get_min_depth([self.program.predicate], self.depths) <= key.reduction_depth
        predicate = self.program.predicate if is_available and key.phase != _EXTERN_CALL else ONE
        domain, is_final = key.iteration_domain, key.phase == _UPDATE
        return LoopBody(self.program, domain, stores, reductions, offsets, predicate, has_buffer, is_final)

    def has_tensor_results(self, key: _PassKey) -> bool:
        roots = [root for root in self.program.get_roots() if root not in self.program.global_sums]
        roots += [node.args[0] for node in self.depths]
        return not set(self.reductions.get(key, ())).isdisjoint(sort_topologically(roots, is_loaded))

    def get_factored_results(self, key: _PassKey) -> tuple[FactoredResult, ...]:
        return tuple(
            FactoredResult(self.workspace_nodes.index(node), node.granularity, node.op == "amax")
            for node in self.reductions.get(key, ())
            if node.granularity.is_factored and node.op != "realize"
        )

    def get_requirements(self) -> TensorRequirements:
        program = self.program
        min_operand_index = int(program.moment_count is not None)  # An update has a gradient and a weight.
        operand_indices = [node.payload for node in program.nodes if node.op == "operand"]
        scalars = [node.payload for node in program.nodes if node.op in ("scalar", "address")]
        return TensorRequirements(
            max([min_operand_index, *operand_indices]) + 1,
            max((scalar.index + 1 for scalar in scalars if scalar.kind == "state"), default=0),
            program.needs_matrix_shape,
            any(node.granularity.is_per_slice for node in program.nodes),
            program.scratch_count,
            [node.granularity for node in self.workspace_nodes],
        )


def _get_reduction_key(node: Node, depth: int) -> _PassKey:
    return _PassKey(depth, _REDUCE, max(node.args[0].granularity, Granularity.TENSOR))


def _get_global_sum_keys(schedulers: Sequence[_Scheduler]) -> list[_PassKey]:
    keys: dict[int, _PassKey] = {}
    for scheduler in schedulers:
        for index, node in enumerate(scheduler.program.global_sums):
            key = _get_reduction_key(node, scheduler.depths[node])
            if keys.setdefault(index, key) != key:
                raise RuleError("the argument of sum_over_all must have the same shape in both branches of an `if`")
    return list(keys.values())


def _build_pass(key: _PassKey, schedulers: Sequence[_Scheduler], buffer_indices: dict[_PassKey, int]) -> Pass:
    bodies = tuple(scheduler.build_body(key, buffer_indices) for scheduler in schedulers)
    for body in filter(None, bodies):
        body.check_limits()
    slots = {scheduler.slots[node] for scheduler in schedulers for node in scheduler.program.global_sums}
    reduces_arrays = key in buffer_indices and not key.iteration_domain.is_scalar
    return Pass(
        bodies,
        key.iteration_domain,
        buffer_indices.get(key, -1),
        tuple(sorted(slot for owner, slot in slots if owner == key)),
        reduces_arrays and any(scheduler.has_tensor_results(key) for scheduler in schedulers),
        tuple(scheduler.get_factored_results(key) for scheduler in schedulers),
        key.phase == _EXTERN_CALL,
    )


@cache_once
def build_schedule(programs: tuple[Program, ...]) -> Schedule:
    """Raises RuleError if a pass exceeds the extension's limits, or if there are more than MAX_PASSES."""
    check_global_sum_sites([(), *(program.global_sum_sites for program in programs)])
    depths_by_program, final_depth = assign_depths(programs)
    schedulers = [_Scheduler(*pair) for pair in zip(programs, depths_by_program, strict=True)]
    update = _PassKey(final_depth, _UPDATE, Granularity.ELEMENT) if any(map(get_final_loop_roots, programs)) else None
    global_sum_keys = _get_global_sum_keys(schedulers)
    for scheduler in schedulers:
        scheduler.assign_reductions(global_sum_keys, update)
        scheduler.assign_stores(update)
    keys_with_buffer = sorted({key for scheduler in schedulers for key, _ in scheduler.slots.values()})
    buffer_indices = {key: index for index, key in enumerate(keys_with_buffer)}

    keys = sorted({key for scheduler in schedulers for key in (*scheduler.reductions, *scheduler.stores)})
    if len(keys) > MAX_PASSES:
        raise RuleError(f"the reductions need {len(keys)} passes over the tensors (limit {MAX_PASSES})")
    passes = tuple(_build_pass(key, schedulers, buffer_indices) for key in keys)
    return Schedule(programs, passes, tuple(scheduler.get_requirements() for scheduler in schedulers))
