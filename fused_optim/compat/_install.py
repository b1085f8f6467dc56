"""Redirects the imports of another library's optimizers to our adapters."""

import importlib
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from fused_optim.compat._stub_modules import StubPackageFinder, create_stub_module
from fused_optim.patching import run_after_import, wrap_on_import


class _Replacement(NamedTuple):
    """A package of the other library that an adapter replaces."""

    name: str
    adapter: str
    submodules: tuple[str, ...]
    excluded_names: tuple[str, ...] = ()
    """The names that are not replaced, because the rest of the real library depends on its own."""


_APEX_OPTIMIZERS = ("adagrad", "adam", "lamb", "mixed_precision_lamb", "novograd", "sgd")
_BNB_MODULES = ("adagrad", "adam", "adamw", "ademamix", "lamb", "lars", "lion", "optimizer", "rmsprop", "sgd")
_REPLACEMENTS = {
    "apex": [
        _Replacement("apex.optimizers", "apex.optimizers", tuple(f"fused_{name}" for name in _APEX_OPTIMIZERS)),
        _Replacement("apex.multi_tensor_apply", "apex.multi_tensor_apply", ("multi_tensor_apply",)),
    ],
    # Our optimizers read the real manager too.
    "bitsandbytes": [_Replacement("bitsandbytes.optim", "bitsandbytes.optim", _BNB_MODULES, ("GlobalOptimManager",))],
    "transformer_engine": [
        _Replacement(
            "transformer_engine.pytorch.optimizers",
            "transformer_engine",
            ("fused_adam", "fused_sgd", "multi_tensor_apply"),
            ("MultiTensorApply", "multi_tensor_applier"),
        )
    ],
}
LIBRARIES = tuple(_REPLACEMENTS)

# Code that uses these modules binds their classes and kernels at import, so a later replacement has no effect.
_EARLY_BINDING_MODULES = {"apex": ("apex.optimizers", "amp_C"), "transformer_engine": ("megatron.core.optimizer",)}
# The Transformer Engine release whose FusedAdam we implement.
_TE_VERSION = (2, 14)

_installed: set[str] = set()


def install(library: str) -> None:
    """Makes the imports of a library's optimizers return ours, for code that you cannot edit.

    If the library is installed, the rest of it is unchanged. If not, code that checks for it still finds that it is
    missing. Call this before importing such code. Calling it again does nothing.

    Args:
        library: "apex", "bitsandbytes" or "transformer_engine".
    """
    if library not in _REPLACEMENTS:
        choices = ", ".join(map(repr, _REPLACEMENTS))
        raise ValueError(f"library must be one of {choices}, not {library!r}; for the others, change the import")
    if library in _installed:
        return
    for name in _EARLY_BINDING_MODULES.get(library, ()):
        if sys.modules.get(name) is not None:
            raise RuntimeError(f"{name} is already imported; call install({library!r}) before anything imports it")
    replacements = {replacement: _get_exports(replacement.adapter) for replacement in _REPLACEMENTS[library]}
    if library == "apex":
        sys.modules["amp_C"] = create_stub_module("amp_C", _get_exports("apex.amp_C"))
    if _is_library_installed(library):
        for replacement, exports in replacements.items():
            run_after_import(replacement.name, partial(_replace_names, replacement, exports))
    else:
        _install_stub_modules(library, replacements)
    _installed.add(library)


def _get_exports(adapter: str) -> dict[str, Any]:
    module = importlib.import_module(f"fused_optim.compat.{adapter}")
    return {name: getattr(module, name) for name in module.__all__}


def _is_library_installed(library: str) -> bool:
    """An unrelated package with the same name, or a clone that is not built, does not count."""
    directories = getattr(find_spec(library), "submodule_search_locations", None) or ()
    return any(Path(directory, *_REPLACEMENTS[library][0].name.split(".")[1:]).is_dir() for directory in directories)


def _replace_names(replacement: _Replacement, exports: Mapping[str, Any], package: ModuleType) -> None:
    exports = {name: value for name, value in exports.items() if name not in replacement.excluded_names}
    vars(package).update(exports)
    for submodule in filter(None, (sys.modules.get(f"{replacement.name}.{name}") for name in replacement.submodules)):
        vars(submodule).update({name: exports[name] for name in exports.keys() & vars(submodule).keys()})


def _install_stub_modules(library: str, replacements: Mapping[_Replacement, Mapping[str, Any]]) -> None:
    modules: dict[str, Mapping[str, Any]] = {}
    for replacement, exports in replacements.items():
        modules |= dict.fromkeys(
            (replacement.name, *(f"{replacement.name}.{name}" for name in replacement.submodules)), exports
        )
    if library == "apex":
        clipping_modules = ("apex.contrib.clip_grad", "apex.contrib.clip_grad.clip_grad")
        modules |= {"apex.contrib": {}} | dict.fromkeys(clipping_modules, _get_exports("apex.contrib.clip_grad"))
    if library == "transformer_engine":
        # Megatron checks the version before it uses precision-aware mode. Only its optimizer modules are patched.
        for name in ("megatron.core.optimizer", "megatron.core.optimizer.optimizer_config"):
            wrap_on_import(name, {"is_te_min_version": _is_te_min_version})
    sys.meta_path.insert(0, StubPackageFinder(library, modules))


def _is_te_min_version(original: Callable[..., bool], version: str, check_equality: bool = True) -> bool:
    required = tuple(map(int, version.split(".")[:2]))
    return required <= _TE_VERSION if check_equality else required < _TE_VERSION
