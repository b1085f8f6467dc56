"""Generates the LLVM module of a kernel body, with the two functions that kernels/host/schedule.h declares.

The source has only numbered variables, operators and constants, and never a user's identifier or hyperparameter.
"""

from collections.abc import Sequence
from typing import NamedTuple

from mta import _C
from mta.backends.cpu.elementary import decompose_node
from mta.backends.cpu.instructions import IRBuilder
from mta.scheduling.bodies import KernelBody, LoopBody, ScalarBody
from mta.tracing.graph import Node, sort_topologically

SCALAR_FUNCTION, LOOP_FUNCTION = "compute", "loop"

# The layout of LoopControl in kernels/table.h: these doubles, then one float absmax per operand.
_LOOP_CONTROL_FIELDS = ("is_enabled", "step", "inverse_scale")
_LOWEST_KEY, _NAN_KEY = 0x807FFFFF - 2**32, 0x7FC00000


class Target(NamedTuple):
    """The properties of an instruction set that the generated code depends on."""

    lane_count: int
    has_fma: bool


def _build_scalar_function(body: KernelBody) -> IRBuilder:
    """The function reads the input bindings, and writes a scalar body's outputs, or a loop's control and constants."""
    ir = IRBuilder()
    for index, node in enumerate(body.bindings):
        ir.variables[node] = ir.emit_load("double", ir.emit_gep("%inputs", "double", index))
    ir.emit_nodes(body.scalar_nodes)

    def store_node(ir_type: str, node: Node, pointer: str, index: int) -> None:
        value = ir.emit_float_cast(node)
        value = value if ir_type == "double" else ir.emit(f"fptrunc double {value} to float")
        ir.emit_store(ir_type, value, ir.emit_gep(pointer, ir_type, index))

    if isinstance(body, ScalarBody):
        for index, node in enumerate(node for pair in body.output_values for node in pair):
            store_node("double", node, "%results", index)
    if isinstance(body, LoopBody):
        for field, node in body.loop_control.items():
            store_node("double", node, "%results", _LOOP_CONTROL_FIELDS.index(field))
        for index, node in body.absmax_nodes.items():
            store_node("float", node, "%results", 2 * len(_LOOP_CONTROL_FIELDS) + index)
        for index, node in enumerate(body.constants):
            store_node("float", node, "%constants", index)
    ir.instructions.append("ret void")
    return ir


class _LoopBuilder:
    """Builds the vectorized loop over a loop body's decoded values. The last vector may extend into padding."""

    def __init__(self, body: LoopBody, target: Target) -> None:
        self.ir = ir = IRBuilder(target.lane_count, target.has_fma)
        self._body, self._lane_count = body, target.lane_count
        self._phis: list[tuple[str, str, str, str]] = []
        self._partial_results: list[tuple[str, str, int]] = []

        for index, node in enumerate(body.constants):
            value = ir.emit_splat("float", ir.emit_load("float", ir.emit_gep("%constants", "float", index)))
            comparison = f"fcmp une {ir.float_type} {value}, zeroinitializer"
            ir.variables[node] = ir.emit(comparison) if node.is_bool else value
        operand_indices = [k for k in range(len(body.operands)) if (body.read_mask | body.write_mask) >> k & 1]
        bases, prefetches, itemsizes = (
            {k: ir.emit_load(ir_type, ir.emit_gep(array, ir_type, k)) for k in operand_indices}
            for ir_type, array in (("ptr", "%values"), ("ptr", "%prefetch"), ("i64", "%sizes"))
        )
        strides = {k: ir.emit(f"mul i64 {itemsizes[k]}, {target.lane_count}") for k in operand_indices}
        ir.instructions += ["br label %loop", "loop:"]
        loop_start = len(ir.instructions)

        pointers = {k: ir.emit_gep(bases[k], "float", "%i") for k in operand_indices}
        ir.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        for k in operand_indices:  # Prefetch into L2, which allows more outstanding requests than L1.
            ir.instructions.append(f"call void @llvm.prefetch.p0(ptr %prefetch{k}, i32 0, i32 2, i32 1)")
            self._phis.append((f"%prefetch{k}", "ptr", prefetches[k], ir.emit_gep(f"%prefetch{k}", "i8", strides[k])))
        for node, k in body.loads.items():
            ir.variables[node] = ir.emit_load(ir.float_type, pointers[k])
        for node in body.array_nodes:
            decomposition = decompose_node(node)
            ir.emit_nodes(sort_topologically([decomposition], ir.variables.__contains__))
            ir.variables[node] = ir.variables[decomposition]
        self._emit_reductions()
        for k, node in body.results.items():
            ir.emit_store(ir.float_type, ir.get_value(node), pointers[k])

        next_index = ir.emit(f"add i64 %i, {target.lane_count}")
        self._phis.append(("%i", "i64", "0", next_index))
        ir.instructions += [f"br i1 {ir.emit(f'icmp slt i64 {next_index}, %count')}, label %loop, label %done", "done:"]
        self._emit_accumulator_update()
        ir.instructions.append("ret void")
        ir.instructions[loop_start:loop_start] = [
            f"{name} = phi {ir_type} [{initial}, %entry], [{new}, %loop]" for name, ir_type, initial, new in self._phis
        ]

    def _mask_padding(self, source: Node | None, ir_type: str, value: str, identity: str) -> str:
        if source in self._body.loads:
            return value  # The kernel template has filled the padding with zeros.
        ir = self.ir
        remaining = ir.emit_splat("i32", ir.emit(f"trunc i64 {ir.emit('sub i64 %count, %i')} to i32"))
        lanes = f"<{', '.join(f'i32 {lane}' for lane in range(self._lane_count))}>"
        return ir.emit_select(ir_type, ir.emit(f"icmp slt {ir.int_type} {lanes}, {remaining}"), value, identity)

    def _emit_reductions(self) -> None:
        """Offsets follow Accumulator in kernels/cpu/multi_tensor_apply.h, in units of 4 bytes per lane."""
        ir, maxima_start = self.ir, 2 * _C.SUMS_PER_PASS
        for slot, node in self._body.slot_reductions.items():
            (term,) = node.args
            if node.op == "amax":
                self._emit_maximum(f"%maximum{slot}", [term], maxima_start + slot - _C.SUMS_PER_PASS)
                continue
            name, double_type = f"%sum{slot}", ir.get_vector_type("double")
            addend = ir.emit_fpext(self._mask_padding(term, ir.float_type, ir.get_value(term), "zeroinitializer"))
            if node.op == "sum_squares":
                new_sum = ir.emit_intrinsic("fmuladd", "double", addend, addend, name)
            else:
                new_sum = ir.emit(f"fadd {double_type} {name}, {addend}")
            self._phis.append((name, double_type, "zeroinitializer", new_sum))
            self._partial_results.append(("double", new_sum, 2 * slot))
        if self._body.finite_checks:
            self._emit_maximum("%checked", self._body.finite_checks, maxima_start + _C.MAXIMA_PER_PASS, is_absmax=True)

    def _emit_maximum(self, name: str, terms: Sequence[Node], offset: int, is_absmax: bool = False) -> None:
        """It compares integer keys that have the order of the floats, like to_order_key in kernels/numerics.h."""
        ir, int_type = self.ir, self.ir.int_type
        lowest, maximum = ir.format_constant("i32", _LOWEST_KEY), name
        for term in terms:
            bits = ir.emit_int_bitcast(ir.get_value(term))
            if is_absmax or term.op == "abs":
                source = term if is_absmax else term.args[0]
                key = self._mask_padding(source, int_type, ir.emit_int_op("and", bits, 2**31 - 1), lowest)
            else:
                flip_mask = ir.emit_int_op("lshr", ir.emit_int_op("ashr", bits, 31), 1)
                is_nan = ir.emit(f"fcmp uno {ir.float_type} {ir.get_value(term)}, zeroinitializer")
                key = ir.emit(f"xor {int_type} {bits}, {flip_mask}")
                key = ir.emit_select(int_type, is_nan, ir.format_constant("i32", _NAN_KEY), key)
                key = self._mask_padding(None, int_type, key, lowest)
            maximum = ir.emit_intrinsic("smax", "i32", maximum, key)
        self._phis.append((name, int_type, lowest, maximum))
        self._partial_results.append(("i32", maximum, offset))

    def _emit_accumulator_update(self) -> None:
        ir = self.ir
        for element_type, value, offset in self._partial_results:
            ir_type, pointer = ir.get_vector_type(element_type), ir.emit_gep("%acc", "i32", offset * self._lane_count)
            old, is_sum = ir.emit_load(ir_type, pointer), element_type == "double"
            new = ir.emit(f"fadd {ir_type} {old}, {value}") if is_sum else ir.emit_intrinsic("smax", "i32", old, value)
            ir.emit_store(ir_type, new, pointer)


def generate_module(body: KernelBody, target: Target) -> str:
    """Returns the LLVM IR of the body's scalar function and, for a loop body, of its loop."""
    signature = f"@{SCALAR_FUNCTION}(ptr noalias %inputs, ptr noalias %results, ptr noalias %constants)"
    functions = {signature: _build_scalar_function(body)}
    if isinstance(body, LoopBody):
        signature = f"@{LOOP_FUNCTION}(ptr %constants, ptr %values, i64 %count, ptr %prefetch, ptr %sizes, ptr %acc)"
        functions[signature] = _LoopBuilder(body, target).ir
    source_lines = sorted({declaration for ir in functions.values() for declaration in ir.declarations})
    for signature, ir in functions.items():
        source_lines += [f"define void {signature} nounwind {{", "entry:", *ir.instructions, "}"]
    return "\n".join(source_lines)
