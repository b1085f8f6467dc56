"""Provides stub modules for a library that is not installed, while the library as a whole still appears missing."""

import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from fused_optim.compat._importer import should_import_succeed

ORIGIN = "fused_optim.compat"


def create_stub_module(name: str, contents: Mapping[str, Any]) -> ModuleType:
    """Returns a package that exports only `contents`."""
    module = module_from_spec(ModuleSpec(name, None, origin=ORIGIN, is_package=True))
    vars(module).update(contents, __all__=list(contents))
    return module


class StubPackageFinder:
    """The finder and loader of the library's top-level package.

    Python finds a module in `sys.modules` without importing its parents. So `modules` are registered there, but the
    top-level package never is, which lets each import of it succeed or fail independently.
    """

    def __init__(self, name: str, modules: Mapping[str, Mapping[str, Any]]) -> None:
        self._name, self._package = name, ModuleType(name)
        self._submodules = {path.split(".")[1] for path in modules if path.count(".") == 1}
        stubs = {path: create_stub_module(path, contents) for path, contents in modules.items()}
        sys.modules.update(stubs)
        for path, module in stubs.items():
            *parent_names, leaf_name = path.split(".")[1:]
            parent = self._package
            for parent_name in parent_names:
                parent = vars(parent).setdefault(parent_name, ModuleType(f"{parent.__name__}.{parent_name}"))
            setattr(parent, leaf_name, module)

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Python calls this for each module that is not in `sys.modules`."""
        if name == self._name and should_import_succeed(self._submodules, name, sys._getframe(1)):
            # Python registers a module in `sys.modules` under the name in its spec.
            return ModuleSpec(f"{ORIGIN}.stub_{name}", self, origin=ORIGIN)  # type: ignore[arg-type]
        if name.startswith(f"{self._name}."):
            # `from apex.contrib import xentropy` then raises the same exception type as it does without the stubs.
            raise ModuleNotFoundError(f"fused-optim has no {name}, and {self._name} is not installed", name=self._name)
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        """Returns the same package for every import."""
        return self._package

    def exec_module(self, module: ModuleType) -> None:
        """Does nothing: the package is populated already."""
