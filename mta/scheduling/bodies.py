"""Kernel bodies: the work of one program in one pass. A backend compiles a body, and the extension runs it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from mta import _C
from mta.caching import cached_property
from mta.tracing.errors import RuleError
from mta.tracing.graph import ONE, REDUCTION_OPS, Granularity, Node, ScalarInput, TensorScalar, sort_topologically
from mta.tracing.program import Program, Store
from mta.tracing.tracer import OVERFLOW_OUTPUT

SLOT_COUNT = _C.SUMS_PER_PASS + _C.MAXIMA_PER_PASS
"""The reduction slots per entry of a pass's reduction buffer: the sums, then the maxima."""

ResultOffsets = Mapping[Node, int]
"""Each reduction's result offset: `buffer_index * SLOT_COUNT + slot` for a scalar, or else its workspace index."""

_REDUCTION_ACCESS = {"realize": "direct", "extern_call": "direct", "sum": "summed", "amax": "maximized"}


class ScalarBinding(NamedTuple):
    """A scalar that a body reads or writes: the name of an accessor in kernels/scalars.h, and its argument."""

    kind: str
    index: int  # type: ignore[assignment]


class Operand(NamedTuple):
    """An array that a loop body reads or writes."""

    is_workspace: bool
    index: int  # type: ignore[assignment]
    """Among the tensor's operands or the workspace arrays. A per-element workspace array is a scratch array."""
    granularity: Granularity
    access: str
    """A member of Access in kernels/cpu/dispatch_table.h."""


def is_loaded(node: Node) -> bool:
    """Whether a body loads `node` from memory instead of computing it."""
    return (
        node.op in REDUCTION_OPS
        or node.op in ("global_sum", "extern_result")
        or not (node.args or node.op == "constant")
    )


class KernelBody:
    """The scalar part, which loop bodies and scalar bodies share. It runs once per tensor, in fp64."""

    is_loop = is_first_tensor_only = has_reductions = False
    iteration_domain = Granularity.TENSOR
    operands: Sequence[Operand] = ()
    output_bindings: Sequence[ScalarBinding] = ()
    constants: Sequence[Node] = ()
    read_mask = write_mask = absmax_mask = idle_mask = moment_count = sum_slot_count = max_slot_count = 0
    overflow_input_index = -1
    is_update = rounds_stochastically = ignores_zero_tiles = False

    def __init__(self, roots: Iterable[Node], offsets: ResultOffsets) -> None:
        self.scalar_inputs: list[ScalarInput] = []
        self.tensor_scalars: list[TensorScalar] = []
        self.scalar_nodes = sort_topologically(roots, is_loaded)
        # Global inputs come first, so that the CPU loads them once for all tensors of a job.
        loads = sorted(filter(is_loaded, self.scalar_nodes), key=lambda node: node.granularity)
        self.bindings = {node: self._bind_scalar(node, offsets) for node in loads}
        self.input_bindings = list(self.bindings.values())
        self.global_input_count = sum(node.granularity is Granularity.GLOBAL for node in loads)

    def _bind_scalar(self, node: Node, offsets: ResultOffsets) -> ScalarBinding:
        if node.op == "input":
            return ScalarBinding("setting", _find_or_append(self.scalar_inputs, node.payload))
        if node.op in ("scalar", "address"):
            return ScalarBinding(node.op, _find_or_append(self.tensor_scalars, node.payload))
        if node.op == "global_sum":
            return ScalarBinding("total", offsets[node.args[0]])
        return ScalarBinding("is_first", 0) if node.op == "is_first" else ScalarBinding("sum", offsets[node])

    def check_limits(self) -> None:
        """Raises if the body exceeds the extension's fixed-size arrays."""
        if len(self.operands) > _C.MAX_OPERANDS:
            raise RuleError(f"a pass needs {len(self.operands)} arrays (limit {_C.MAX_OPERANDS})")
        count = max(map(len, (self.input_bindings, self.output_bindings, self.scalar_inputs, self.tensor_scalars)))
        if count > _C.MAX_BINDINGS or len(self.constants) > _C.MAX_CONSTANTS:
            raise RuleError(
                f"too many scalars: a pass needs {count} scalar bindings (limit {_C.MAX_BINDINGS}) "
                f"and {len(self.constants)} constants (limit {_C.MAX_CONSTANTS})"
            )

    @cached_property
    def native(self) -> _C.Body:
        """The extension's copy."""
        return _C.Body(self)


class ScalarBody(KernelBody):
    """Runs once per tensor. It executes `stores`, and writes the values of `realized` to the reduction buffer."""

    def __init__(
        self, stores: Sequence[Store], realized: Sequence[Node], offsets: ResultOffsets, has_reductions: bool,
        is_first_tensor_only: bool = False,
    ) -> None:  # fmt: skip
        self.has_reductions, self.is_first_tensor_only = has_reductions, is_first_tensor_only
        self.output_values = [(value, condition) for target, value, condition in stores if target]
        """The value and the condition of each output."""
        self.output_values += [(node.args[0], ONE) for node in realized]
        side_effects = [store.value for store in stores if not store.target]
        super().__init__([*(node for pair in self.output_values for node in pair), *side_effects], offsets)
        self.output_bindings = [self._bind_scalar(store.target, offsets) for store in stores if store.target]
        self.output_bindings += [ScalarBinding("sum", offsets[node] % SLOT_COUNT) for node in realized]


class LoopBody(KernelBody):
    """Runs for each index of the iteration domain. It executes `stores`, and accumulates `reductions`."""

    is_loop = True

    def __init__(
        self, program: Program, iteration_domain: Granularity, stores: Sequence[Store], reductions: Sequence[Node],
        offsets: ResultOffsets, predicate: Node, has_reductions: bool, is_final: bool,
    ) -> None:  # fmt: skip
        """The loop that `is_final` writes the elements. `has_reductions` is whether the pass has a reduction buffer."""
        self.iteration_domain, self.has_reductions = iteration_domain, has_reductions
        self.is_update = is_final and program.moment_count is not None
        self.rounds_stochastically = is_final and program.rounding_step is not None
        self.finite_checks = program.finite_checks if is_final else ()
        self.slot_reductions = slots = {offsets[node] % SLOT_COUNT: node for node in reductions if node.is_scalar}
        self.sum_slot_count = max((slot + 1 for slot in slots if slot < _C.SUMS_PER_PASS), default=0)
        self.max_slot_count = max(max(slots, default=0) + 1 - _C.SUMS_PER_PASS, 0)

        written = {self._make_operand(store.target, offsets): store.value for store in stores if store.target}
        for node in reductions:
            if not node.is_scalar:
                written[Operand(True, offsets[node], node.granularity, _REDUCTION_ACCESS[node.op])] = node.args[0]
        roots = [*written.values(), *(node.args[0] for node in slots.values()), *self.finite_checks]
        nodes = sort_topologically(roots, lambda node: node.is_scalar or is_loaded(node))
        self.array_nodes = [node for node in nodes if not node.is_scalar]
        self.constants = [node for node in nodes if node.is_scalar and node.constant_value is None]
        """The loop-invariant scalars that the arrays use, rounded to fp32."""
        read = {node: self._make_operand(node, offsets) for node in self.array_nodes if is_loaded(node)}
        # A kernel template needs at least one operand, and for an update always the gradient and the weight.
        grad_and_weight = [Operand(False, index, iteration_domain, "direct") for index in range(2)]
        required = grad_and_weight if self.is_update else []
        self.operands = sorted({*written, *read.values(), *required}) or grad_and_weight[:1]
        self.loads = {node: self.operands.index(operand) for node, operand in read.items()}
        self.results = {self.operands.index(operand): value for operand, value in written.items()}
        self.read_mask = _make_bitmask([*self.loads.values(), *range(len(required))])
        self.write_mask = _make_bitmask(self.results)

        self.loop_control = {"is_enabled": predicate}
        """The members of LoopControl in kernels/table.h that it sets."""
        self.absmax_nodes: dict[int, Node] = {}
        if self.rounds_stochastically and program.rounding_step:
            self.loop_control["step"] = program.rounding_step
        if self.is_update:
            self.loop_control["inverse_scale"] = program.inverse_scale
            self.moment_count, self.absmax_nodes = program.moment_count or 0, get_absmax_nodes(program)
            self.ignores_zero_tiles = program.ignores_zero_tiles and not self.absmax_nodes and not slots
            self.idle_mask = _make_bitmask(
                k
                for k, each in enumerate(self.operands)
                if not each.is_workspace and each.index in program.idle_operands
            )
        self.absmax_mask = _make_bitmask(self.absmax_nodes)
        super().__init__([*self.loop_control.values(), *self.absmax_nodes.values(), *self.constants], offsets)
        if self.finite_checks:
            self.overflow_input_index = _find_or_append(self.scalar_inputs, OVERFLOW_OUTPUT)

    def _make_operand(self, node: Node, offsets: ResultOffsets) -> Operand:
        is_workspace = node.op != "operand"
        access = "direct" if node.granularity == self.iteration_domain else "broadcast"
        return Operand(is_workspace, offsets[node] if is_workspace else node.payload, node.granularity, access)

    def get_access_mask(self, *accesses: str) -> int:
        """Returns the bitmask of the operands whose access is one of `accesses`."""
        return _make_bitmask(index for index, operand in enumerate(self.operands) if operand.access in accesses)


def get_absmax_nodes(program: Program) -> dict[int, Node]:
    """Maps the index of each operand that may have a per-tensor scale to its new absmax."""
    scalars = {target.payload: value for target, value, _ in program.stores if target and target.op == "scalar"}
    return {scalar.index: value for scalar, value in scalars.items() if scalar.kind == "absmax"}


def _find_or_append(items: list, item: object) -> int:
    if item not in items:
        items.append(item)
    return items.index(item)


def _make_bitmask(indices: Iterable[int]) -> int:
    return sum(1 << index for index in set(indices))
