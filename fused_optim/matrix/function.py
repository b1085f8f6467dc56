"""`@matrix_function`: PyTorch code on stacks of whole matrices, which a rule can call."""

import dis
import sys
from collections.abc import Callable, Hashable, Iterator
from functools import partial, update_wrapper
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fused_optim.matrix import dataflow
from mta.tracing import Granularity, Proxy, RuleError
from mta.tracing.context import current_tracer, get_tracer
from mta.tracing.graph import Node, cast_to_float, make_node
from mta.tracing.proxy import get_node

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MAX_PADDED_NUMEL = {"cpu": 2**12, "cuda": 2**16}
"""By device type. Up to this size after padding, a matrix costs less than the calls for a stack of its own."""


class ScalarKeyword(NamedTuple):
    """Stands for a traced number among a call's keywords."""

    argument_index: int
    """Among the arguments of the call's node."""
    element_type: type


class MatrixCall(NamedTuple):
    """The payload of a call's node. That node's arguments are the arrays, and then the traced numbers."""

    function: "MatrixFunction"
    array_count: int
    keywords: tuple[tuple[str, Any], ...]


class MatrixFunction:
    """What `matrix_function` returns. `function` is the original, which takes stacks."""

    def __init__(self, function: Callable[..., Any], dtype: torch.dtype, allows_padding: bool) -> None:
        if dtype not in _DTYPES:
            raise TypeError(f"dtype must be one of {', '.join(map(str, _DTYPES))}, not {dtype!r}")
        # Without `__wrapped__`, tracing does not search the function, which runs anew at every step.
        del update_wrapper(self, function).__wrapped__
        self.function, self.dtype, self.allows_padding = function, dtype, allows_padding
        self.name = getattr(function, "__name__", repr(function))

    def __call__(self, *arrays: Any, **keywords: Any) -> Any:
        if current_tracer.get(None) is None:
            return self._call_eagerly(arrays, keywords)
        if not arrays:
            raise RuleError(f"{self.name} needs at least one positional argument, which is a matrix")
        tracer, nodes = get_tracer(), [cast_to_float(get_node(array)) for array in arrays]
        tracer.count_operation()
        tracer.is_matrix()  # Vectors get a program of their own, which needs no matrix shape.
        templates = tuple((name, _make_template(name, value, nodes)) for name, value in keywords.items())
        call = make_node(dataflow.CALL, Granularity.ELEMENT, *nodes, payload=MatrixCall(self, len(arrays), templates))
        for index, array in enumerate(arrays):
            if dataflow.is_stacked(nodes[index]):  # The function may change it in place.
                array.node = dataflow.make_result(call, dataflow.Output(index, is_argument=True))
        return _Results(call)

    def _call_eagerly(self, arrays: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """A rule that runs on real tensors passes single matrices."""
        stacks = [array.to(self.dtype).unsqueeze(0) for array in arrays]
        shapes = {"shapes": [stacks[0].shape]} if self.allows_padding else {}
        return tree_map_only(Tensor, lambda result: result[0].float(), self.function(*stacks, **shapes, **keywords))


def _make_template(name: str, value: Any, nodes: list[Node]) -> Any:
    """Appends the node of each traced number in `value` to `nodes`."""
    if isinstance(value, tuple | list):
        return tuple(_make_template(name, item, nodes) for item in value)
    if not isinstance(value, Proxy):
        if isinstance(value, Tensor) or not isinstance(value, Hashable):
            raise RuleError(f"the keyword {name} must be a number, a tuple or a hashable constant, not {value!r}")
        return type(value), value  # 1, 1.0 and True are equal as keys.
    if not dataflow.is_known_on_host(node := get_node(value)):
        raise RuleError(
            f"the keyword {name} can depend only on hyperparameters and state.step. Pass a tensor by position"
        )
    nodes.append(node)
    return ScalarKeyword(len(nodes) - 1, int if node.op == "integer" else value.element_type)


def resolve_template(template: Any, get_number: Callable[[int], float]) -> Any:
    """Returns the value of a keyword. `get_number` takes the index of an argument of the call's node."""
    if isinstance(template, ScalarKeyword):
        return template.element_type(get_number(template.argument_index))
    if template and isinstance(template[0], type):
        return template[1]
    return tuple(resolve_template(item, get_number) for item in template)


class _Results(Proxy):
    """The result of a traced call. The function has not run, so only the caller shows whether it returns a tuple."""

    __slots__ = ("_call",)

    def __init__(self, call: Node) -> None:
        super().__init__(dataflow.make_result(call, dataflow.Output(None)), True)
        self._call = call

    def __iter__(self) -> Iterator[Proxy]:  # type: ignore[override]
        """As in torch.fx, the instruction that unpacks it has the number of results."""
        frame = sys._getframe(1)
        instruction = next(each for each in dis.get_instructions(frame.f_code) if each.offset >= frame.f_lasti)
        if instruction.opname != "UNPACK_SEQUENCE":
            raise RuleError("unpack the results of a matrix function into names, as in `a, b = function(x)`")
        outputs = (dataflow.Output(index, count=instruction.argval) for index in range(instruction.argval))
        return iter([Proxy(dataflow.make_result(self._call, output), True) for output in outputs])


@overload
def matrix_function(function: Callable[..., Any], /) -> MatrixFunction: ...
@overload
def matrix_function(
    *, dtype: torch.dtype = torch.float32, allows_padding: bool = False
) -> Callable[[Callable[..., Any]], MatrixFunction]: ...
def matrix_function(
    function: Any = None, /, *, dtype: torch.dtype = torch.float32, allows_padding: bool = False
) -> Any:
    """Lets a rule call ordinary PyTorch code, which gets stacks of whole matrices. docs/matrix-rules.md explains it.

    Args:
        function: Takes tensors of shape (batch, ...) by position and numbers by keyword. It returns one such tensor
            or a tuple of them.
        dtype: That of the arguments and results that have the parameter's shape.
        allows_padding: Whether zero rows and columns may be appended to small matrices, so that unequal ones share a
            stack. The function then gets the keyword `shapes`, with (count, rows, columns) for each run of equal ones.

    Example:
        >>> @matrix_function
        ... def normalize(stack):
        ...     return stack / torch.linalg.matrix_norm(stack, 2, keepdim=True)
        >>> normalize(torch.tensor([[4.0, 0.0], [0.0, 2.0]]))
        tensor([[1.0000, 0.0000],
                [0.0000, 0.5000]])
    """
    decorate = partial(MatrixFunction, dtype=dtype, allows_padding=allows_padding)
    return decorate if function is None else decorate(function)
