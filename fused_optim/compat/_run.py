"""Runs a program as Python would, with adapters installed."""

import multiprocessing.spawn
import runpy
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from fused_optim.compat._install import install


def run_program(libraries: Sequence[str], program: str, arguments: Sequence[str], *, is_module: bool) -> None:
    """Runs a script, or a module as `python -m` does, in this process."""
    sys.argv = [program, *arguments]
    if not is_module and not getattr(sys.flags, "safe_path", False):
        sys.path[0] = str(Path(program).resolve().parent)
    _install_recursively(libraries)
    # A fork server would preload the script without the adapters. Each of its children imports it instead.
    multiprocessing.set_forkserver_preload([])
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program, run_name="__main__")


def _install_recursively(libraries: Iterable[str]) -> None:
    """Also installs in spawned processes, which unpickle the preparation data before they import the script."""
    for library in libraries:
        install(library)
    original = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: original(name) | {__name__: _InstallOnUnpickle(libraries)}


class _InstallOnUnpickle:
    def __init__(self, libraries: Iterable[str]) -> None:
        self._libraries = libraries

    def __reduce__(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        return _install_recursively, (self._libraries,)
