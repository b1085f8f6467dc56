"""Emits nodes as LLVM instructions, on a scalar double or on a vector of floats."""

import struct
from collections.abc import Iterable

import torch

from mta import _C
from mta.tracing.graph import Node

_BINARY_INSTRUCTIONS = {
    "add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "less": "fcmp olt", "less_equal": "fcmp ole",
    "equal": "fcmp oeq", "not_equal": "fcmp une", "fmod": "frem",
}  # fmt: skip
# For sin, cos and frem, LLVM calls the C library once per lane, whose argument reduction is exact at any magnitude.
_INTRINSICS = {"abs": "fabs"} | {name: name for name in ("sqrt", "copysign", "fma", "floor", "rint", "sin", "cos")}


class IRBuilder:
    """Collects the instructions of one function. Values are fp32 vectors, or doubles if `lane_count` is None."""

    def __init__(self, lane_count: int | None = None, has_fma: bool = True) -> None:
        self._lane_count, self._has_fma, self._element_type = lane_count, has_fma, "float" if lane_count else "double"
        self.float_type, self.int_type, self.bool_type = map(self.get_vector_type, (self._element_type, "i32", "i1"))
        self.instructions: list[str] = []
        self.declarations: set[str] = set()
        self.variables: dict[Node, str] = {}

    def get_vector_type(self, element_type: str) -> str:
        """Returns the type with `element_type` in every lane."""
        return f"<{self._lane_count} x {element_type}>" if self._lane_count else element_type

    def emit(self, instruction: str) -> str:
        """Appends an instruction, and returns the name of its result."""
        name = f"%v{len(self.instructions)}"
        self.instructions.append(f"{name} = {instruction}")
        return name

    def _emit_call(self, function: str, ir_type: str, *args: str) -> str:
        self.declarations.add(f"declare {ir_type} @{function}({', '.join([ir_type] * len(args))})")
        return self.emit(f"call {ir_type} @{function}({', '.join(f'{ir_type} {arg}' for arg in args)})")

    def emit_intrinsic(self, name: str, element_type: str, *args: str) -> str:
        """Calls an LLVM intrinsic whose arguments and result have lanes of `element_type`."""
        prefix = f"v{self._lane_count}" if self._lane_count else ""
        suffix = {"float": "f32", "double": "f64", "i32": "i32"}[element_type]
        return self._emit_call(f"llvm.{name}.{prefix}{suffix}", self.get_vector_type(element_type), *args)

    def emit_gep(self, pointer: str, ir_type: str, index: int | str) -> str:
        """Computes the address of `pointer[index]`."""
        return self.emit(f"getelementptr {ir_type}, ptr {pointer}, i64 {index}")

    def emit_load(self, ir_type: str, pointer: str) -> str:
        """`pointer` needs only 4-byte alignment."""
        return self.emit(f"load {ir_type}, ptr {pointer}, align 4")

    def emit_store(self, ir_type: str, value: str, pointer: str) -> None:
        """`pointer` needs only 4-byte alignment."""
        self.instructions.append(f"store {ir_type} {value}, ptr {pointer}, align 4")

    def emit_splat(self, element_type: str, value: str) -> str:
        """Broadcasts `value` to every lane."""
        ir_type = self.get_vector_type(element_type)
        vector = self.emit(f"insertelement {ir_type} poison, {element_type} {value}, i32 0")
        return self.emit(f"shufflevector {ir_type} {vector}, {ir_type} poison, {self.int_type} zeroinitializer")

    def format_constant(self, element_type: str, value: float) -> str:
        """Returns a literal with `value` in every lane."""
        if element_type == "float":  # LLVM spells a float as the double that equals it.
            value = torch.tensor(value, dtype=torch.float32, device="cpu").item()
        text = str(value) if element_type == "i32" else f"0x{struct.unpack('Q', struct.pack('d', value))[0]:016X}"
        return f"<{', '.join([f'{element_type} {text}'] * self._lane_count)}>" if self._lane_count else text

    def emit_select(self, ir_type: str, condition: str, if_true: str, if_false: str) -> str:
        """Selects per lane."""
        return self.emit(f"select {self.bool_type} {condition}, {ir_type} {if_true}, {ir_type} {if_false}")

    def emit_int_bitcast(self, value: str) -> str:
        """Reinterprets a vector of floats as integers."""
        return self.emit(f"bitcast {self.float_type} {value} to {self.int_type}")

    def emit_int_op(self, op: str, value: str, constant: int) -> str:
        """Applies a binary integer instruction to `value` and `constant`."""
        return self.emit(f"{op} {self.int_type} {value}, {self.format_constant('i32', constant)}")

    def emit_fpext(self, value: str) -> str:
        """Extends a vector of floats to doubles."""
        return self.emit(f"fpext {self.float_type} {value} to {self.get_vector_type('double')}")

    def get_value(self, node: Node) -> str:
        """Returns the variable or the literal of `node`."""
        constant = node.constant_value
        return self.variables[node] if constant is None else self.format_constant(self._element_type, constant)

    def emit_float_cast(self, node: Node) -> str:
        """Like `get_value`, but converts a boolean to 0 or 1."""
        value = self.get_value(node)
        return self.emit(f"uitofp {self.bool_type} {value} to {self.float_type}") if node.is_bool else value

    def emit_nodes(self, nodes: Iterable[Node]) -> None:
        """Emits the nodes that have no variable yet. `nodes` must be in topological order."""
        for node in nodes:
            if node not in self.variables and node.constant_value is None:
                self.variables[node] = self._emit_op(node.op, *map(self.get_value, node.args))

    def _emit_op(self, op: str, *args: str) -> str:
        float_type, int_type = self.float_type, self.int_type
        if op in _BINARY_INSTRUCTIONS:
            return self.emit(f"{_BINARY_INSTRUCTIONS[op]} {float_type} {args[0]}, {args[1]}")
        if op in ("and", "or"):
            return self.emit(f"{op} {self.bool_type} {args[0]}, {args[1]}")
        if op == "not":
            return self.emit(f"icmp eq {self.bool_type} {args[0]}, zeroinitializer")
        if op == "neg":
            return self.emit(f"fneg {float_type} {args[0]}")
        if op == "select":
            return self.emit_select(float_type, *args)
        if op in ("integer", "expand"):
            return args[0]
        if op == "round_fp32":
            return self.emit(f"fpext float {self.emit(f'fptrunc double {args[0]} to float')} to double")
        if op == "fma" and not self._has_fma:  # The product must be exact, which it is in fp64.
            result = self.emit_intrinsic("fmuladd", "double", *map(self.emit_fpext, args))
            return self.emit(f"fptrunc {self.get_vector_type('double')} {result} to {float_type}")
        if op in _INTRINSICS:
            return self.emit_intrinsic(_INTRINSICS[op], self._element_type, *args)
        if op in _C.SCALAR_FUNCTIONS:
            typed_args = ", ".join(f"double {arg}" for arg in args)
            return self.emit(f"call double inttoptr (i64 {_C.SCALAR_FUNCTIONS[op]} to ptr)({typed_args})")
        if not self._lane_count:
            return self._emit_call(op, "double", *args)  # A function of the C library.
        # elementary.py documents the three remaining ops.
        if op == "power_of_two":
            biased = self.emit(f"fadd {float_type} {args[0]}, {self.format_constant('float', 2**23 + 127)}")
            bits = self.emit_int_op("shl", self.emit_int_bitcast(biased), 23)
            return self.emit(f"bitcast {int_type} {bits} to {float_type}")
        if op == "exponent":
            biased = self.emit_int_op("lshr", self.emit_int_bitcast(args[0]), 23)
            return self.emit(f"sitofp {int_type} {self.emit_int_op('sub', biased, 127)} to {float_type}")
        assert op == "mantissa"
        fraction = self.emit_int_op("and", self.emit_int_bitcast(args[0]), 2**23 - 1)
        return self.emit(f"bitcast {int_type} {self.emit_int_op('or', fraction, 127 << 23)} to {float_type}")
