"""The proxy that a traced function receives instead of a tensor or a scalar."""

import operator
from collections.abc import Callable
from functools import partial
from numbers import Integral, Real
from typing import Any, NoReturn

import torch

from mta.tracing import elementwise, graph, reductions
from mta.tracing.context import get_tracer
from mta.tracing.elementwise import ELEMENTWISE
from mta.tracing.errors import RuleError
from mta.tracing.graph import Granularity, Node
from mta.tracing.shapes import get_size
from mta.tracing.type_promotion import DTYPES, cast_node, infer_reduction_type, infer_result_type, promote_types
from mta.tracing.variants import DimProxy

_DEFAULT_HINT = "docs/custom-rules.md lists the supported operations"
# The CPU backend expands each of these into many instructions.
_OP_COSTS = dict.fromkeys(("exp", "expm1", "log", "log1p", "pow", "sin", "cos", "tanh", "atan2"), 10)
_IN_PLACE_ONLY = ("copy", "fill", "zero")
_SHAPE_HINT = "One kernel handles all shapes: use size(), dim(), or a reduction with keepdim=True"
_HINTS = {
    **dict.fromkeys(("view", "reshape", "flatten", "unsqueeze", "squeeze"), _SHAPE_HINT),
    **{name: f"Did you mean {name}_?" for name in _IN_PLACE_ONLY},
    "grad": "The gradient is the rule's first argument",
}


def get_node(value: Any) -> Node:
    """Returns the node of a Proxy or of a real number. Raises RuleError for any other value."""
    if isinstance(value, Proxy):
        if not value.scope.is_open:
            raise RuleError("this proxy is from an earlier call; only state and tensor lists persist between calls")
        return value.node
    if isinstance(value, torch.Tensor):
        raise RuleError(
            "a rule cannot use a tensor from outside. A keyword argument can be a tensor of one element, and one in "
            "`step_inputs` can have a value per row. Store any other tensor in state"
        )
    if not isinstance(value, Real) and type(value).__name__ not in ("bool", "bool_"):  # numpy's bool is not a Real.
        raise RuleError(f"expected a tensor or a number, not {value!r}")
    return graph.make_constant(float(value))


def _get_element_type(value: Any) -> type:
    if isinstance(value, Proxy):
        return value.element_type
    return bool if type(value).__name__ in ("bool", "bool_") else int if isinstance(value, Integral) else float


def call_op(function: Callable[..., Node], *args: Any, **kwargs: Any) -> "Proxy":
    """Calls a function of nodes on proxies and numbers. None means an omitted argument."""
    kwargs = {name: arg for name, arg in kwargs.items() if arg is not None}
    node = function(
        *(arg if arg is None else get_node(arg) for arg in args),
        **{name: get_node(arg) for name, arg in kwargs.items()},
    )
    get_tracer().count_operation(1 if node.is_scalar else _OP_COSTS.get(node.op, 1))
    arg_types = [_get_element_type(arg) for arg in args if arg is not None]
    kwarg_types = {name: _get_element_type(arg) for name, arg in kwargs.items()}
    is_tensor = any(getattr(arg, "is_tensor", False) for arg in (*args, *kwargs.values()))
    result_type = infer_result_type(function, arg_types, kwarg_types)
    if not (is_tensor or node.is_bool):  # In Python, True + True is 2.
        result_type = promote_types(result_type, int)
    node = cast_node(node, result_type, float in (*arg_types, *kwarg_types.values()))
    return Proxy(node, is_tensor, element_type=result_type)


def _call_reduction(name: str, value: "Proxy", *args: Any, **kwargs: Any) -> "Proxy":
    get_tracer().count_operation()
    if name in ("max", "min") and (args or kwargs):
        if not (args and isinstance(args[0], Proxy | torch.Tensor)):
            raise RuleError(f"{name} takes one tensor or two; use a{name} along a dimension, or clamp with a number")
        return call_op(ELEMENTWISE[f"{name}imum"], value, *args, **kwargs)
    node = reductions.REDUCTION_FUNCTIONS[name](get_node(value), *args, **kwargs)
    result_type = infer_reduction_type(name, value.element_type)
    return Proxy(cast_node(node, result_type, False), value.is_tensor, element_type=result_type)


def _make_operator(name: str) -> Callable[..., "Proxy"]:
    def apply_operator(self: "Proxy", *others: Any) -> "Proxy":
        for other in others:
            get_node(other)  # Rejects None, which `call_op` would treat as an omitted argument.
        return call_op(ELEMENTWISE[name], self, *others)

    return apply_operator


def _make_augmented_operator(name: str) -> Callable[..., "Proxy"]:
    """`x += y` mutates a tensor, but only rebinds the name of a Python scalar or of a hyperparameter."""

    def apply_operator(self: "Proxy", other: Any) -> "Proxy":
        is_mutable = self.is_tensor and not self.is_read_only
        return self._mutate(name, other) if is_mutable else _make_operator(name)(self, other)

    return apply_operator


def _make_arithmetic_operators(name: str) -> tuple[Callable[..., "Proxy"], ...]:
    """Returns the binary operator, and its reflected and augmented forms."""
    return _make_operator(name), lambda x, y: call_op(ELEMENTWISE[name], y, x), _make_augmented_operator(name)


def _make_logical_operator(name: str, in_place: bool = False) -> Callable[..., "Proxy"]:
    """It accepts only masks, because on integers Python's operator is bitwise, as in `step & 1`."""

    def apply_operator(self: "Proxy", *others: Any) -> "Proxy":
        if any(_get_element_type(operand) is not bool for operand in (self, *others)):
            raise RuleError("&, |, ^ and ~ take the results of comparisons, and not numbers")
        return (_make_augmented_operator if in_place else _make_operator)(f"logical_{name}")(self, *others)

    return apply_operator


def _raise_unsupported(operation: str, hint: str = _DEFAULT_HINT, is_eager_error: bool = False) -> NoReturn:
    raise RuleError(f"{operation} is not supported. {hint}", is_eager_error=is_eager_error)


def _make_cast(element_type: type) -> Callable[["Proxy"], "Proxy"]:
    return lambda self: self.to(DTYPES[element_type])


def _call_torch_function(name: str, *args: Any, **kwargs: Any) -> "Proxy":
    if name in reductions.REDUCTION_FUNCTIONS:
        return _call_reduction(name, *args, **kwargs)
    if name != "where" and name not in ELEMENTWISE:
        for arg in args:
            if isinstance(arg, torch.Tensor):
                get_node(arg)
        _raise_unsupported(f"torch.{name}")
    return call_op(ELEMENTWISE.get(name, elementwise.where), *args, **kwargs)


class Proxy:
    """Records the operations on it. An in-place operation replaces its node, which all its aliases then see."""

    __slots__ = ("element_type", "is_read_only", "is_tensor", "node", "scope", "storage_granularity")
    __array_ufunc__ = None  # numpy's scalars then defer to the reflected operators.
    is_sparse = False

    def __init__(
        self, node: Node, is_tensor: bool, storage_granularity: Granularity | None = None, element_type: type = float
    ) -> None:
        """`is_tensor` is false if it acts as a Python scalar. Only a value in memory has a `storage_granularity`."""
        self.node, self.is_tensor, self.storage_granularity = node, is_tensor, storage_granularity
        self.element_type = bool if node.is_bool else element_type
        self.scope, self.is_read_only = get_tracer().scope, False

    def __repr__(self) -> str:
        return f"<{self.node.granularity.description}>"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, {key: value for key, value in (kwargs or {}).items() if value is not None}
        if (out := kwargs.pop("out", None)) is not None:
            get_node(out)
            return out._mutate("copy", cls.__torch_function__(function, types, args, kwargs))
        result = _call_torch_function(name, *args, **kwargs)
        result.is_tensor = True
        return result

    def __getattr__(self, name: str) -> Any:
        if name in ELEMENTWISE and name not in _IN_PLACE_ONLY:
            return partial(call_op, ELEMENTWISE[name], self)
        if name in reductions.REDUCTION_FUNCTIONS:
            return partial(_call_reduction, name, self)
        if name.endswith("_") and name[:-1] in ELEMENTWISE:
            return partial(self._mutate, name[:-1])
        if name.startswith("_"):
            raise AttributeError(name)
        _raise_unsupported(f"Tensor.{name}", _HINTS.get(name, _DEFAULT_HINT))

    def _mutate(self, name: str, *args: Any, **kwargs: Any) -> "Proxy":
        if self.is_read_only:
            raise RuleError("a hyperparameter or the step cannot be modified in place")
        result, target = call_op(ELEMENTWISE[name], self, *args, **kwargs), self.storage_granularity
        _check_broadcastable(result.node, self.node.granularity | Granularity.TENSOR if target is None else target)
        # The destination keeps its type. Where torch would refuse to cast the result to that, it is promoted.
        self.element_type = promote_types(self.element_type, result.element_type)
        self.node = cast_node(result.node, self.element_type, False)
        return self

    def where(self, condition: Any, other: Any) -> "Proxy":
        """Returns `self` where `condition` is true, and `other` elsewhere."""
        return call_op(elementwise.where, condition, self, other)

    @property
    def dtype(self) -> torch.dtype:
        """Every floating-point value is fp32, whatever its format in memory."""
        return DTYPES[self.element_type]

    def to(self, dtype: Any = None) -> "Proxy":
        """`dtype` is one of DTYPES, or a proxy that has it. As in torch, it returns `self` if that has this dtype."""
        dtype = dtype.dtype if isinstance(dtype, Proxy) else dtype
        element_type = next((each for each in DTYPES if DTYPES[each] is dtype), None)
        if element_type is None:
            _raise_unsupported(f"converting from {self.dtype} to {dtype}")
        if element_type is self.element_type:
            return self
        node = cast_node(get_node(self), element_type, self.element_type is float)
        return Proxy(node, self.is_tensor, element_type=element_type)

    type_as = to

    def detach(self) -> "Proxy":
        """As in torch, the result is an alias."""
        return self

    data = property(detach, lambda *_: _raise_unsupported("assigning to .data", "Use copy_"))

    __copy__ = detach

    def __deepcopy__(self, _: Any) -> "Proxy":
        return self.clone()

    def item(self) -> "Proxy":
        """Returns a proxy that acts as a Python scalar. The value stays on the device."""
        if not self.node.is_scalar:
            raise RuleError(f"item() takes one number, but the tensor has {self.node.granularity.description}")
        return Proxy(get_node(self), False, element_type=self.element_type)

    def numel(self) -> "Proxy":
        """Returns the element count. For a sharded tensor it includes all shards."""
        return Proxy(reductions.numel(get_node(self)), False, element_type=int)

    def dim(self) -> DimProxy | int:
        """A reduction along a dimension keeps that dimension, so all arrays have the same number."""
        if self.node.is_scalar:
            return 0
        return get_tracer().get_ndim() if get_tracer().has_exact_ndim else DimProxy()

    def size(self, dim: int | None = None) -> Any:
        """Returns the extent of one dimension, or a tuple of all. They are traced numbers."""
        if dim is None:
            return tuple(self.size(each) for each in range(0 if self.node.is_scalar else get_tracer().get_ndim()))
        return Proxy(get_size(get_node(self), operator.index(dim)), False, element_type=int)

    ndim, ndimension, shape = property(dim), dim, property(size)

    def __bool__(self) -> bool:
        return bool(get_tracer().add_guard(graph.cast_to_bool(get_node(self))))

    def __index__(self) -> int:
        """For `range(count)`. Each count gets its own specialization."""
        value = get_tracer().add_guard(self.node)
        if value != int(value):
            raise RuleError(f"expected an integer, not {value}")
        return int(value)

    def __int__(self) -> int:
        return int(get_tracer().add_guard(ELEMENTWISE["trunc"](self.node)))

    def __round__(self) -> "Proxy":
        return self.round().item().to(torch.int64)

    def __hash__(self) -> NoReturn:
        get_tracer().check_input_bound(self.node)
        _raise_unsupported("a traced value as the key of a dict or a set", "Compare it with ==")

    def __float__(self) -> NoReturn:
        raise RuleError(
            "this value is not known at trace time, so it cannot be converted to a Python float. "
            "Use it directly, with operators (x ** 0.5) or torch's functions"
        )

    def _reject_indexing(self, *_: Any) -> NoReturn:
        get_tracer().check_input_bound(self.node)
        operation = f"indexing or iterating over {'a tensor' if self.is_tensor else 'a number'}"
        _raise_unsupported(operation, is_eager_error=self.node.is_scalar)

    def _compare_equality(self, name: str, other: Any) -> Any:
        if isinstance(other, Proxy | Real | torch.Tensor):
            return _make_operator(name)(self, other)
        get_tracer().check_input_bound(self.node)
        return name == "ne"

    __add__, __radd__, __iadd__ = _make_arithmetic_operators("add")
    __sub__, __rsub__, __isub__ = _make_arithmetic_operators("sub")
    __mul__, __rmul__, __imul__ = _make_arithmetic_operators("mul")
    __truediv__, __rtruediv__, __itruediv__ = _make_arithmetic_operators("div")
    __pow__, __rpow__, __ipow__ = _make_arithmetic_operators("pow")
    __mod__, __rmod__, __imod__ = _make_arithmetic_operators("remainder")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _make_arithmetic_operators("floor_divide")
    __xor__ = __rxor__ = _make_logical_operator("xor")
    __ixor__ = _make_logical_operator("xor", in_place=True)
    __and__ = __rand__ = _make_logical_operator("and")
    __or__ = __ror__ = _make_logical_operator("or")
    __iand__, __ior__ = _make_logical_operator("and", in_place=True), _make_logical_operator("or", in_place=True)
    __invert__ = _make_logical_operator("not")
    __neg__, __pos__, __abs__ = _make_operator("neg"), detach, _make_operator("abs")
    __lt__, __le__, __gt__, __ge__ = map(_make_operator, ("lt", "le", "gt", "ge"))
    __getitem__ = __setitem__ = __iter__ = __len__ = _reject_indexing
    __matmul__ = __rmatmul__ = lambda *_: _raise_unsupported("a matrix product")

    def __eq__(self, other: Any) -> Any:
        return self._compare_equality("eq", other)

    def __ne__(self, other: Any) -> Any:
        return self._compare_equality("ne", other)

    # These come last, because they hide the builtin types from the class body.
    float, long, bool = _make_cast(float), _make_cast(int), _make_cast(bool)


def _check_broadcastable(node: Node, target_bits: int) -> None:
    if node.granularity | target_bits != target_bits:
        actual, expected = node.granularity.description, Granularity(target_bits).description
        raise RuleError(f"wrong shape: the result has {actual}, but its destination has {expected}")


def broadcast_to(value: Any, granularity: Granularity) -> Proxy:
    """Returns the contents of state of this granularity after `value` is assigned. As in torch, a tensor is aliased."""
    node = get_node(value)
    _check_broadcastable(node, granularity)
    is_writable_tensor = isinstance(value, Proxy) and value.is_tensor and not value.is_read_only
    if is_writable_tensor and node.granularity is granularity and value.element_type is float:
        return value
    return Proxy(graph.expand_node(node, granularity), True, granularity)
