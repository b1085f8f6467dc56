"""Generates the CUDA struct of a kernel body, which the templates in kernels/cuda/multi_tensor_apply.h take.

The source has only numbered variables, operators and constants, and never a user's identifier or hyperparameter.
"""

import struct
from collections.abc import Iterable, Iterator

import torch

from mta import _C
from mta.scheduling.bodies import KernelBody, LoopBody, ScalarBody
from mta.tracing.graph import Node

_OPERATORS = {
    "add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-{}", "less": "{} < {}",
    "less_equal": "{} <= {}", "equal": "{} == {}", "not_equal": "{} != {}", "and": "{} & {}", "or": "{} | {}",
    "not": "!{}", "select": "{} ? {} : {}", "round_fp32": "float({})", "integer": "{}", "expand": "{}",
}  # fmt: skip
# The C names for doubles. The names for floats have the suffix f.
_C_FUNCTIONS = (
    "sqrt", "exp", "expm1", "log", "log1p", "pow", "sin", "cos", "tanh", "atan2", "copysign", "fma", "floor", "rint",
    "fmod",
)  # fmt: skip
_FUNCTIONS = {"abs": "fabs"} | {name: name for name in (*_C_FUNCTIONS, *_C.SCALAR_FUNCTIONS)}


def _format_literal(value: float, is_double: bool) -> str:
    """It uses the bit pattern, which can also express inf and NaN."""
    if is_double:
        return f"as_double({struct.unpack('Q', struct.pack('d', value))[0]:#x}ull)"
    return f"from_bits({int(torch.tensor(value, dtype=torch.float32, device='cpu').view(torch.uint32)):#x}u)"


def _is_sqrt_plus_scalar(node: Node) -> bool:
    terms = [arg for arg in node.args if not arg.is_scalar] if node.op == "add" else [node]
    return [term.op for term in terms] == ["sqrt"]


class _CodeBlock:
    """Declares one const variable for each node. `inputs` has the expressions of the nodes that are loaded."""

    def __init__(self, nodes: Iterable[Node], inputs: dict[Node, str], is_double: bool) -> None:
        self._is_double, self._variables = is_double, dict(inputs)
        self.statements: list[str] = []
        for node in nodes:
            if node.op != "constant":
                c_type = "bool" if node.is_bool else "double" if is_double else "float"
                name = f"v{len(self.statements)}"
                self.statements.append(f"const {c_type} {name} = {inputs.get(node) or self._format_expression(node)};")
                self._variables[node] = name

    def get_value(self, node: Node) -> str:
        constant = node.constant_value
        return self._variables[node] if constant is None else _format_literal(constant, self._is_double)

    def _format_expression(self, node: Node) -> str:
        args = list(map(self.get_value, node.args))
        if node.op == "div" and not self._is_double and _is_sqrt_plus_scalar(node.args[1]):
            return f"divide_fast({', '.join(args)})"
        if node.op in _OPERATORS:
            return _OPERATORS[node.op].format(*args)
        return f"{_FUNCTIONS[node.op]}{'' if self._is_double else 'f'}({', '.join(args)})"


def _build_scalar_block(body: KernelBody) -> _CodeBlock:
    inputs = {node: f"bindings.get_{kind}({index})" for node, (kind, index) in body.bindings.items()}
    return _CodeBlock(body.scalar_nodes, inputs, is_double=True)


def _generate_scalar_body(body: ScalarBody) -> Iterator[str]:
    yield "static void run(const ScalarBindings& bindings, ReductionResults& results) {"
    block = _build_scalar_block(body)
    yield from block.statements
    for (kind, index), nodes in zip(body.output_bindings, body.output_values, strict=True):
        value, condition = map(block.get_value, nodes)
        write = f"results.sums[{index}] = {value}" if kind == "sum" else f"bindings.set_{kind}({index}, {value})"
        yield f"if ({condition}) {write};"
    yield "}"


def _get_accumulator_method(reduction: Node) -> str:
    if reduction.op == "amax":
        return "add_magnitude" if reduction.args[0].op == "abs" else "add_maximum"
    return "add_square" if reduction.op == "sum_squares" else "add"


def _generate_loop_body(body: LoopBody, unscales_gradient: bool) -> Iterator[str]:
    reduced_mask = body.get_access_mask("summed", "maximized")
    members = {
        "int kSumCount": body.sum_slot_count,
        "int kMaximumCount": body.max_slot_count,
        "int kMomentCount": body.moment_count,
        "int kOverflowSetting": body.overflow_input_index,
        "u32 kReads": body.read_mask,
        "u32 kWrites": body.write_mask & ~reduced_mask | unscales_gradient,
        "u32 kFactored": body.get_access_mask("broadcast") | reduced_mask,
        "u32 kPerColumn": sum(operand.granularity.has_columns << k for k, operand in enumerate(body.operands)),
        "int kReadTensorCount": (body.read_mask & body.get_access_mask("direct")).bit_count(),
        "u32 kReduced": reduced_mask,
        "u32 kMaximized": body.get_access_mask("maximized"),
        "u32 kHasAbsmax": body.absmax_mask,
        "u32 kHasIdleElements": body.idle_mask,
        "bool kIsUpdate": body.is_update,
        "bool kRoundsStochastically": body.rounds_stochastically,
        "bool kIgnoresZeroTiles": body.ignores_zero_tiles,
        "bool kUnscalesGradient": unscales_gradient,
    }
    yield from (f"static constexpr {member} = {value:d};" for member, value in members.items())
    yield f"float constants[{max(len(body.constants), 1)}];"

    yield "void prepare(const ScalarBindings& bindings, LoopControl& control) {"
    block = _build_scalar_block(body)
    yield from block.statements
    yield from (f"control.{member} = {block.get_value(node)};" for member, node in body.loop_control.items())
    yield from (f"control.absmax[{k}] = float({block.get_value(node)});" for k, node in body.absmax_nodes.items())
    yield from (f"constants[{i}] = float({block.get_value(node)});" for i, node in enumerate(body.constants))
    yield "}"

    yield "void apply(F* x, Accumulator& accumulator) const {"
    inputs = {node: f"(constants[{i}]{' != 0' if node.is_bool else ''})" for i, node in enumerate(body.constants)}
    arrays = _CodeBlock(body.array_nodes, inputs | {node: f"x[{k}]" for node, k in body.loads.items()}, is_double=False)
    yield from arrays.statements
    for slot, node in body.slot_reductions.items():
        function, term = _get_accumulator_method(node), arrays.get_value(node.args[0])
        yield f"accumulator.{function}({slot % _C.SUMS_PER_PASS}, {term});"
    yield from (f"accumulator.check_finite({arrays.get_value(node)});" for node in body.finite_checks)
    yield from (f"x[{k}] = {arrays.get_value(node)};" for k, node in body.results.items())
    yield "}"


def generate_source(body: KernelBody | None, instantiation: str, unscales_gradient: bool = False) -> str:
    """Returns the source of a kernel. `instantiation` instantiates a kernel template, and may name the struct."""
    source_lines = ['#include "cuda/multi_tensor_apply.h"']
    if body:
        source_lines += [
            "namespace mta::cuda {",
            "struct Body {",
            f"static constexpr int kOperandCount = {len(body.operands)}, kScalarCount = {len(body.tensor_scalars)};",
            f"static constexpr bool kReduces = {body.has_reductions:d};",
            *(_generate_scalar_body(body) if isinstance(body, ScalarBody) else ()),
            *(_generate_loop_body(body, unscales_gradient) if isinstance(body, LoopBody) else ()),
            "};",
            "}",
        ]
    return "\n".join([*source_lines, instantiation]) + "\n"
