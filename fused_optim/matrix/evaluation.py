"""Runs a rule's matrix functions, and the elementwise work between them, on one stack of equal matrices."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_optim.matrix import elementwise
from fused_optim.matrix.dataflow import STATE, Output, is_source, make_state
from fused_optim.matrix.elementwise import Assignment, Segment
from fused_optim.matrix.function import MatrixCall, resolve_template
from fused_optim.matrix.program import MatrixProgram, Round, get_array_arguments
from mta.formats.encoded import Encoded
from mta.formats.registry import FORMATS
from mta.tracing import RuleError
from mta.tracing.graph import Node

_FP32 = FORMATS["fp32"]


class ShapedState(NamedTuple):
    """One state of all parameters in a stack. Both lists have an item per parameter, and one of them is empty."""

    matrix_shape: tuple[int, ...]
    fp32_tensors: list[Tensor]
    encoded: list[Encoded]
    """For any other format."""


class StackEvaluator:
    """Holds the stacked values of one step. Except in place, no state is written before `commit`."""

    def __init__(
        self, program: MatrixProgram, shapes: Sequence[tuple[int, ...]], states: Mapping[str, ShapedState],
        param_count: int, numbers: Sequence[float], step: float,
    ) -> None:  # fmt: skip
        """`shapes` has the count and the shape of each run of equal matrices."""
        self._program, self._shapes, self._states, self._numbers, self._step = program, shapes, states, numbers, step
        self._param_count, self._batch_size = param_count, sum(shape[0] for shape in shapes)
        self._outputs: dict[Node, tuple[list[Tensor], Any]] = {}
        """For each call: its arguments, and what it has returned."""
        self._copies: dict[Node, Tensor] = {}
        """The sources that no longer are what `_outputs` has."""
        self._state_stacks: dict[str, tuple[Tensor, int]] = {}
        """Each with its version before any function got it."""

    def run_round(self, current: Round, arguments: Mapping[int, Tensor], targets: Mapping[int, Tensor]) -> None:
        """Both mappings have a stack for each index of a scratch array. The results are written to `targets`."""
        for call in current.calls:
            dtype = call.payload.function.dtype
            self._run_call(call, {key[0]: arguments[x] for key, x in current.arguments.items() if key[1] is dtype})
        self._detach_from(targets.values(), {node: targets[index] for node, index in current.results.items()})
        for node, index in current.results.items():
            self._write_result(node, targets[index])

    def _write_result(self, node: Node, target: Tensor) -> None:
        result = self._get_source(node)
        if _is_same_view(result, target):
            return
        if result.dim() != target.dim() or any(
            size not in (1, full) for size, full in zip(result.shape, target.shape, strict=True)
        ):
            raise RuleError(
                f"{node.args[0].payload.function.name} returned shape {tuple(result.shape)} for a value that the rule "
                f"combines with the parameter; expected {tuple(target.shape)}, or 1 in any of those dimensions"
            )
        target.copy_(result.clone() if _share_storage(result, target) else result)

    def _detach_from(self, overwritten: Any, own_targets: Mapping[Node, Tensor]) -> None:
        """Copies each source that is about to be overwritten. A function may return a view of its argument."""
        for node in self._program.use_counts:
            if is_source(node) and node.op != STATE and node.args[0] in self._outputs:
                value = self._get_source(node)
                is_in_place = node in own_targets and _is_same_view(value, own_targets[node])
                if not is_in_place and any(_share_storage(value, each) for each in overwritten):
                    self._copies[node] = value.clone()

    def _run_call(self, node: Node, kernel_values: Mapping[Node, Tensor]) -> None:
        call: MatrixCall = node.payload
        nodes, program, function = get_array_arguments(node), self._program, call.function
        computed = [
            each for each in dict.fromkeys(nodes) if each not in kernel_values and not self._is_fp32_source(each)
        ]
        values = dict(kernel_values) | dict(
            zip(computed, self._assign([(each, None) for each in computed]), strict=True)
        )
        arrays = []
        for each in nodes:
            value = values[each] if each in values else self._get_source(each)
            is_shared = each not in computed and program.use_counts[each] > 1
            arrays.append(value.clone() if is_shared else value)

        def get_number(index: int) -> float:
            return self._numbers[program.scalars.indices[node.args[index]]]

        keywords = {name: resolve_template(template, get_number) for name, template in call.keywords}
        keywords |= {"shapes": self._shapes} if function.allows_padding else {}
        self._outputs[node] = arrays, function.function(*arrays, **keywords)

    def _is_fp32_source(self, node: Node) -> bool:
        return is_source(node) and (node.op != STATE or not self._states[node.payload].encoded)

    def _get_source(self, node: Node) -> Tensor:
        if node.op == STATE:
            return self._stack_state(node.payload)
        if node in self._copies:
            return self._copies[node]
        output: Output = node.payload
        arguments, returned = self._outputs[node.args[0]]
        if output.is_argument:
            return arguments[output.index]  # type: ignore[index]
        name, count = node.args[0].payload.function.name, len(returned) if isinstance(returned, tuple | list) else None
        if count != output.count:
            raise RuleError(f"{name} returned {count or 1} values, but the rule expects {output.count or 1}")
        value = returned if output.index is None else returned[output.index]
        if not isinstance(value, Tensor) or value.shape[:1] != (self._batch_size,) or value.is_complex():
            actual = f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise RuleError(f"{name} returned {actual}; expected a real tensor of {self._batch_size} matrices")
        return value

    def _stack_state(self, name: str) -> Tensor:
        """The state of a single parameter is not copied."""
        if name not in self._state_stacks:
            tensors = self._states[name].fp32_tensors
            stack = (torch.stack(tensors) if tensors[1:] else tensors[0]).view(self._get_stack_shape(name))
            self._state_stacks[name] = stack, stack._version
        return self._state_stacks[name][0]

    def _get_stack_shape(self, name: str) -> tuple[int, ...]:
        return self._batch_size, *self._states[name].matrix_shape

    def _assign(self, assignments: list[Assignment]) -> list[Tensor]:
        """Returns the new arrays of the assignments that have no name."""
        arrays: dict[Node, Tensor] = {}
        for segment in elementwise.fuse_assignments(tuple(assignments)):
            shape = self._get_segment_shape(segment)
            operands = [self._get_operand(source) for source in segment.sources]
            for value, name in segment.assignments:
                if name is None:
                    arrays[value] = operands[0][0].data.new_empty(shape, dtype=torch.float32)
                    operands.append(self._split_stack(arrays[value]))
            self._launch(segment, operands)
        return [arrays[value] for value, name in assignments if name is None]

    def _get_segment_shape(self, segment: Segment) -> tuple[int, ...]:
        shapes = {
            f"state.{node.payload}" if node.op == STATE else f"a value from {node.args[0].payload.function.name}": (
                self._get_stack_shape(node.payload) if node.op == STATE else tuple(self._get_source(node).shape)
            )
            for node in segment.sources
        }
        if len(set(shapes.values())) > 1:
            described = ", ".join(f"{label} has shape {shape[1:]}" for label, shape in shapes.items())
            raise RuleError(f"the rule combines or assigns values of different shapes: {described}")
        return next(iter(shapes.values()))

    def _get_operand(self, source: Node) -> list[Encoded]:
        if source.op == STATE:
            state = self._states[source.payload]
            return state.encoded or [Encoded(_FP32, tensor) for tensor in state.fp32_tensors]
        return self._split_stack(self._get_source(source).to(torch.float32).contiguous())

    def _split_stack(self, stack: Tensor) -> list[Encoded]:
        """Returns the part of each parameter."""
        return [Encoded(_FP32, part) for part in stack.view(self._param_count, -1).unbind()] if stack.numel() else []

    def _launch(self, segment: Segment, operands: list[list[Encoded]]) -> None:
        if not all(operands):
            return
        arguments = elementwise.name_arguments(self._numbers, self._step)
        if all(items[0].format == _FP32 for items in operands):
            segment.launch(operands, arguments, self._program.scalars)
            return
        # Rounding noise depends on the index in a launch, which must not depend on what else is in the stack.
        for items in zip(*operands, strict=True):
            segment.launch([[item] for item in items], arguments, self._program.scalars)

    def commit(self) -> None:
        """Writes the state with its own shape."""
        stacks = {name: stack for name, (stack, _) in self._state_stacks.items()}
        own_targets = {node: stacks[name] for name, node in self._program.stores.items() if name in stacks}
        self._detach_from(stacks.values(), own_targets)
        assignments: list[Assignment] = []
        for name, node in self._program.stores.items():
            if not self._is_stored(name, node):
                assignments.append((node, name))
        for segment in elementwise.fuse_assignments(tuple(assignments)):
            self._get_segment_shape(segment)  # All are valid before any is written.
        # Without arithmetic or conversion, one copy serves all parameters, at a fraction of a launch's host time.
        plain = [
            segment.assignments[0]
            for segment in elementwise.fuse_assignments(tuple(assignments))
            if len(segment.assignments) == 1 and self._is_plain_copy(*segment.assignments[0])
        ]
        self._assign([each for each in assignments if each not in plain])
        for source, target_name in plain:
            assert target_name is not None
            targets = self._states[target_name].fp32_tensors
            torch.unbind_copy(self._get_source(source).reshape(len(targets), *targets[0].shape), out=targets)

    def _is_plain_copy(self, node: Node, name: Any) -> bool:
        is_result = is_source(node) and node.op != STATE and self._get_source(node).dtype is torch.float32
        return is_result and not self._states[name].encoded and self._get_source(node).is_cpu

    def _is_stored(self, name: str, node: Node) -> bool:
        if node is make_state(name):
            return True
        if name not in self._state_stacks or not is_source(node) or node.op == STATE:
            return False
        stack, version = self._state_stacks[name]
        return _is_same_view(self._get_source(node), stack) and (self._param_count == 1 or stack._version == version)


def _share_storage(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def _is_same_view(first: Tensor, second: Tensor) -> bool:
    return first is second or (first.dtype is second.dtype and first.is_set_to(second))
