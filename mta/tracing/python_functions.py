"""Replacements for `math.sqrt`, `min`, `isinstance` and other functions that cannot dispatch to a proxy.

As in torch.fx, they are bound to the names that the traced code uses, for the duration of a trace. On any value but a
proxy they call the original, so other threads are not affected.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from typing import Any

import torch

from mta.tracing.elementwise import ELEMENTWISE, div, where
from mta.tracing.errors import RuleError
from mta.tracing.external_values import Binding
from mta.tracing.graph import Node, apply_op
from mta.tracing.proxy import Proxy, call_op, get_node
from mta.tracing.variants import DimProxy

_ORIGINAL_IS_TENSOR = torch.is_tensor


def _make_dispatcher(original: Callable[..., Any], trace_call: Callable[..., Any]) -> Callable[..., Any]:
    def dispatch_call(*args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(arg, Proxy) for arg in args):
            return original(*args, **kwargs)
        if not all(get_node(arg).is_scalar for arg in args):
            raise RuleError(f"Python's {original.__name__} takes single numbers; use torch's function on a tensor")
        return trace_call(*args, **kwargs)

    return dispatch_call


def _trace_math_call(function: Callable[..., Node], result_type: type, *args: Any) -> Proxy:
    return Proxy(call_op(function, *args).node, False, element_type=result_type)


def _trace_extremum(compare: Callable[..., Node], first: Any, second: Any, *others: Any) -> Proxy:
    """Unlike torch, Python keeps the earlier argument unless the later one compares as better, which NaN never does."""
    return reduce(lambda best, x: call_op(where, call_op(compare, x, best), x, best), (first, second, *others))


def _log(x: Node, base: Node | None = None) -> Node:
    return apply_op("log", x) if base is None else div(apply_op("log", x), apply_op("log", base))


def _get_eager_type(value: Any) -> type:
    if isinstance(value, DimProxy):
        return int
    return (torch.Tensor if value.is_tensor else value.element_type) if isinstance(value, Proxy) else type(value)


def _is_instance(value: Any, classes: Any) -> bool:
    return isinstance(value, classes) or (
        isinstance(value, Proxy | DimProxy) and issubclass(_get_eager_type(value), classes)
    )


def _has_attribute(value: Any, name: str) -> bool:
    return hasattr(_get_eager_type(value) if isinstance(value, Proxy) else value, name)


class _TypeMetaclass(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return _get_eager_type(*args) if len(args) == 1 else type(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)


_FLOAT_FUNCTIONS = ("sqrt", "exp", "expm1", "log1p", "pow", "sin", "cos", "tanh", "atan2", "copysign", "fmod")
_RESULT_TYPES = {
    **dict.fromkeys((*_FLOAT_FUNCTIONS, "log", "fabs"), float),
    **dict.fromkeys(("floor", "ceil", "trunc"), int),
    **dict.fromkeys(("isnan", "isinf", "isfinite"), bool),
}
_NODE_FUNCTIONS = ELEMENTWISE | {"log": _log, "fabs": ELEMENTWISE["abs"]}
_TRACED_CALLS: dict[Any, Callable[..., Any]] = {
    **{getattr(math, x): partial(_trace_math_call, _NODE_FUNCTIONS[x], result) for x, result in _RESULT_TYPES.items()},
    min: partial(_trace_extremum, ELEMENTWISE["lt"]),
    max: partial(_trace_extremum, ELEMENTWISE["gt"]),
}
_ARITHMETIC = {id(original): _make_dispatcher(original, call) for original, call in _TRACED_CALLS.items()}
_TYPE_QUERIES = {
    id(isinstance): _is_instance,
    id(hasattr): _has_attribute,
    id(type): _TypeMetaclass("type", (), {}),
    id(torch.is_tensor): lambda obj: _ORIGINAL_IS_TENSOR(obj) or _get_eager_type(obj) is torch.Tensor,
}


@contextmanager
def patch_python_functions(bindings: Iterable[Binding]) -> Iterator[None]:
    """Rebinds each name whose value has a replacement. This library's own code keeps seeing the type of a proxy."""
    with ExitStack() as stack:
        for binding in bindings:
            replacements = _ARITHMETIC if binding.is_internal else _ARITHMETIC | _TYPE_QUERIES
            if replacement := replacements.get(id(binding.value)):
                stack.enter_context(binding.rebind(replacement))
        yield
