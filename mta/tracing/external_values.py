"""Finds the values that a function reads besides its arguments: globals, closure cells, and their attributes and items.

A trace holds them as constants, so each gets a guard. The search follows the functions that the code refers to.
"""

import builtins
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence, Set
from contextlib import contextmanager
from functools import partial
from numbers import Number
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from mta.tracing.bytecode import Accessor, AccessPath, find_references
from mta.tracing.errors import RuleError

MAX_EXTERNAL_VALUES = 10_000  # Each call compares all of them.

_MISSING = object()
_INTERNAL_PACKAGES = {"mta"}
# The search does not enter the functions of these packages.
_OPAQUE_PACKAGES = frozenset(("mta", "torch", "numpy", *sys.stdlib_module_names))
_COMPARED_BY_VALUE = (Number, str, bytes, MethodType, BuiltinMethodType)
# Python reads these attributes, although the code does not name them.
_IMPLICIT_ATTRIBUTES = ("__call__", "__init__", "__getitem__", "__wrapped__")


class Binding(NamedTuple):
    """A name by which a function refers to a value."""

    namespace: dict[str, Any] | CellType
    name: str
    value: Any
    is_internal: bool
    """Whether that function is a part of this library."""

    @contextmanager
    def rebind(self, value: Any) -> Iterator[None]:
        """Inside this context, the name refers to `value`. A builtin is shadowed by a global."""
        namespace = self.namespace
        if isinstance(namespace, CellType):
            restore: Callable[[], object] = partial(setattr, namespace, "cell_contents", namespace.cell_contents)
            namespace.cell_contents = value
        else:
            is_builtin = self.name not in namespace
            restore = (
                partial(namespace.pop, self.name)
                if is_builtin
                else partial(namespace.update, {self.name: namespace[self.name]})
            )
            namespace[self.name] = value
        try:
            yield
        finally:
            restore()


class _ValueGuard(NamedTuple):
    label: str
    read_value: Callable[[], Any]
    expected: Any


def _get_package(value: FunctionType | ModuleType) -> str:
    """`__module__` would be that of the wrapped function, for a decorator's wrapper."""
    namespace = value.__globals__ if isinstance(value, FunctionType) else vars(value)
    return str(namespace.get("__name__")).partition(".")[0]


def register_internal_package(name: str) -> None:
    """Declares that the functions of this package depend only on their arguments, and so need no guards."""
    _INTERNAL_PACKAGES.add(name)


def is_internal(function: FunctionType) -> bool:
    """Whether it belongs to mta, or to a package that was passed to `register_internal_package`."""
    return _get_package(function) in _INTERNAL_PACKAGES


def _is_same(value: Any, expected: Any) -> bool:
    if value is expected or type(value) is not type(expected):
        return value is expected
    if isinstance(value, tuple | list):
        return len(value) == len(expected) and all(map(_is_same, value, expected))
    return isinstance(value, _COMPARED_BY_VALUE) and bool(value == expected)


def _try_read(read_value: Callable[[], Any]) -> Any:
    """The expression may be in a branch that the function does not take."""
    try:
        return read_value()
    except Exception:
        return _MISSING


def _read_path(read_root: Callable[[], Any], accessors: Iterable[Accessor]) -> Any:
    value = read_root()
    for is_attribute, key in accessors:
        value = getattr(value, key) if is_attribute else value[key]
    return value


def _read_contents(value: Any) -> Any:
    """Returns a snapshot of a container or an array."""
    if isinstance(value, Tensor):  # Reading a GPU tensor would synchronize.
        return value.item() if value.is_cpu and value.numel() == 1 else value._version
    if isinstance(value, Mapping):
        return tuple(value.items())
    return value.tobytes() if hasattr(value, "tobytes") else tuple(value)


class ExternalValues:
    """A snapshot of all that `roots` can read. They are a function and its constant arguments."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.bindings: list[Binding] = []
        self._guards: list[_ValueGuard] = []
        self._visited: dict[int, Any] = {}
        self._attribute_names = set(_IMPLICIT_ATTRIBUTES)
        self._objects: list[tuple[str, Any, set[str]]] = []
        self._pending = [(getattr(root, "__name__", "an argument"), root) for root in roots]
        while self._pending:
            while self._pending:
                self._visit_value(*self._pending.pop())
            self._visit_attributes()

    def find_changed_value(self) -> str | None:
        """Returns the expression of a value that differs from the snapshot."""
        for label, read_value, expected in self._guards:
            if (value := _try_read(read_value)) is not expected and not _is_same(value, expected):
                return label
        return None

    def _add_guard(self, label: str, read_value: Callable[[], Any]) -> Any:
        """Returns the value, or _MISSING without adding a guard if there is none or each read gives another."""
        value = _try_read(read_value)
        if value is _MISSING or not _is_same(_try_read(read_value), value):
            return _MISSING
        self._guards.append(_ValueGuard(label, read_value, value))
        return value

    def _check_count(self, label: str, item_count: int) -> None:
        if len(self._visited) + item_count > MAX_EXTERNAL_VALUES:
            raise RuleError(
                f"through {label}, the function can read over {MAX_EXTERNAL_VALUES:,} values from outside, which each "
                "call would have to compare. Pass the numbers that it needs as keyword arguments"
            )

    def _visit_value(self, label: str, value: Any) -> None:
        if id(value) in self._visited or value is None or value is _MISSING or isinstance(value, Number | str | bytes):
            return
        self._visited[id(value)] = value
        self._check_count(label, 0)
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, MethodType):
            self._pending += [(label, value.__func__), (label, value.__self__)]
        elif isinstance(value, BuiltinMethodType):
            self._pending += [] if isinstance(value.__self__, ModuleType) else [(label, value.__self__)]
        elif isinstance(value, partial):
            self._pending += [(label, value.func), (label, value.args), (label, value.keywords)]
        elif isinstance(value, Tensor) or hasattr(type(value), "tobytes"):
            self._add_guard(label, partial(_read_contents, value))
        elif isinstance(value, tuple | Mapping | MutableSequence | Set):
            self._check_count(label, len(value))
            items = value if isinstance(value, tuple) else self._add_guard(label, partial(_read_contents, value))
            self._pending += [] if items is _MISSING else [(label, item) for item in items]
        else:
            self._objects.append((label, value, set()))

    def _visit_attributes(self) -> None:
        """Any function may have received an object, so it counts each attribute that any of them names."""
        for label, value, visited_names in self._objects:
            for name in self._attribute_names - visited_names:
                if isinstance(value, ModuleType):
                    self._visit_module_attribute(label, value, name)
                else:
                    self._pending.append(
                        (f"{label}.{name}", self._add_guard(f"{label}.{name}", partial(getattr, value, name)))
                    )
            visited_names |= self._attribute_names

    def _visit_module_attribute(self, label: str, module: ModuleType, name: str) -> None:
        if name in vars(module):
            self._visit_path(lambda: module, label, (Accessor(True, name),), is_internal=False)

    def _visit_function(self, function: FunctionType) -> None:
        name, code = function.__name__, function.__code__
        self._pending.append((name, getattr(function, "__wrapped__", None)))
        if _get_package(function) in _OPAQUE_PACKAGES:
            return
        references = find_references(code)
        for path in references.paths:
            self._visit_variable(function, path)
        if not is_internal(function):
            self._attribute_names |= references.attribute_names
            self._add_guard(f"the code of {name}", partial(getattr, function, "__code__"))
            self._pending += [(f"a default of {name}", function.__defaults__)]
            self._pending += [(f"a default of {name}", tuple((function.__kwdefaults__ or {}).values()))]
            self._pending += [(module, sys.modules.get(module)) for module in references.imported_modules]

    def _visit_variable(self, function: FunctionType, path: AccessPath) -> None:
        namespace: dict[str, Any] | CellType
        if path.is_global:
            namespace = function.__globals__
            read_root: Callable[[], Any] = partial(namespace.__getitem__, path.name)
        else:
            namespace = (function.__closure__ or ())[function.__code__.co_freevars.index(path.name)]
            read_root = partial(getattr, namespace, "cell_contents")
        root = _try_read(read_root)
        value = vars(builtins).get(path.name) if root is _MISSING and path.is_global else root
        self.bindings.append(Binding(namespace, path.name, value, is_internal(function)))
        self._visit_path(read_root, path.name, path.accessors, is_internal(function))

    def _visit_path(
        self, read_root: Callable[[], Any], name: str, accessors: tuple[Accessor, ...], is_internal: bool
    ) -> None:
        value = _try_read(partial(_read_path, read_root, accessors))
        owner = _try_read(partial(_read_path, read_root, accessors[:-1])) if accessors else None
        is_library_function = False
        if isinstance(owner, ModuleType):
            self.bindings.append(Binding(vars(owner), accessors[-1].key, value, is_internal))
            is_library_function = (
                _get_package(owner) in _OPAQUE_PACKAGES and callable(value) and not inspect.ismethod(value)
            )
        if is_internal or is_library_function:
            self._pending += [(name, value)] if isinstance(value, FunctionType) else []
            return
        for length in reversed(range(len(accessors) + 1)):  # The longest prefix with a stable value is guarded.
            label = name + "".join(map(str, accessors[:length]))
            read_value = partial(_read_path, read_root, accessors[:length]) if length else read_root
            if (value := self._add_guard(label, read_value)) is not _MISSING:
                self._pending.append((label, value))
                return
