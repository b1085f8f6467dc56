"""Changes a module of another library once the program imports it, whether that is before us or after."""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

Wrappers = Mapping[str, Callable[..., Any]]
"""By the dotted name of what each wraps. A wrapper takes the original, and then arguments with the original's names."""

_pending: dict[str, list[Callable[[ModuleType], None]]] = {}
_unpatched: dict[str, str] = {}
"""For each module that is not as we expect, the name of a function that differs."""


def wrap_on_import(module_name: str, wrappers: Wrappers) -> None:
    """Wraps functions of this module: at once if it is imported already, and otherwise when it is."""
    run_after_import(module_name, functools.partial(_wrap_functions, wrappers=wrappers))


def run_after_import(module_name: str, change: Callable[[ModuleType], None]) -> None:
    """Passes the module to `change`: at once if it is imported already, and otherwise when it is."""
    if module_name in sys.modules:
        change(sys.modules[module_name])
        return
    _pending.setdefault(module_name, []).append(change)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def check_caller_is_patched() -> None:
    """Raises if the call comes from a module that could not be wrapped. Other ways to save and load still work."""
    for frame, _ in traceback.walk_stack(None) if _unpatched else ():
        if (module_name := frame.f_globals.get("__name__")) in _unpatched:
            raise RuntimeError(
                f"{module_name} would lose part of this optimizer's checkpoint: in torch {torch.__version__}, its "
                f"{_unpatched[module_name]} is not as fused-optim expects. Upgrade fused-optim, or call the "
                "optimizer's own state_dict and load_state_dict"
            )


def _wrap_functions(module: ModuleType, wrappers: Wrappers) -> None:
    replacements = []
    for name, wrapper in wrappers.items():
        class_name, _, attribute = name.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        original = getattr(owner, attribute, None)
        if original is None or not _takes_same_arguments(wrapper, original):
            _unpatched[module.__name__] = name
            return
        replacements.append((owner, attribute, _bind_wrapper(original, wrapper)))
    for replacement in replacements:
        setattr(*replacement)


def _takes_same_arguments(wrapper: Callable[..., Any], original: Callable[..., Any]) -> bool:
    wrapper_spec, original_names = inspect.getfullargspec(wrapper), list(inspect.signature(original).parameters)
    names = wrapper_spec.args[1:]
    return names == (original_names[: len(names)] if wrapper_spec.varargs else original_names)


def _bind_wrapper(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))


class _Finder:
    """Lets the other finders find a module that we wait for, and changes it once it has run."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        for finder in sys.meta_path if name in _pending else ():
            if finder is not cls and hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for change in _pending[module.__name__]:
            change(module)
