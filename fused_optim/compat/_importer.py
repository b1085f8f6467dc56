"""Inspects the bytecode that imports a package, to find which of its submodules the importer uses.

Many programs take a successful `import apex` to mean that all of apex is installed. Only their bytecode distinguishes
them from a program that needs just the optimizers.
"""

import dis
import sys
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

# These import the first component of a path such as "apex.optimizers.FusedAdam", and then look up the rest.
_RESOLVERS = ("hydra", "pkgutil")


def should_import_succeed(submodules: Collection[str], package: str, frame: FrameType) -> bool:
    """Whether the import of `package` that runs in `frame` should succeed, if the package has only `submodules`."""
    requested = package
    while _get_frame_package(frame) in ("importlib", "_frozen_importlib") and frame.f_back:
        if frame.f_code.co_name == "_find_and_load":
            requested = frame.f_locals["name"]
        frame = frame.f_back
    if requested != package:  # It is imported only as the parent of a module that we do not provide.
        return False
    if _get_frame_package(frame) in _RESOLVERS:
        return True
    instructions = _get_instructions(frame.f_code)
    current = max(index for index, instruction in enumerate(instructions) if instruction.offset <= frame.f_lasti)
    if instructions[current].opname != "IMPORT_NAME":  # Such as `find_spec`
        return False
    names, statement, binding = (instruction.argval for instruction in instructions[current - 1 : current + 2])
    if statement != package:  # Such as `import apex.optimizers`, which has found its module already
        return True
    if names:
        return set(names) <= set(submodules)
    used = set(_iter_used_submodules(frame.f_code, package, binding))
    if _has_exception_handler(frame):
        return bool(used) and used <= set(submodules)
    # This program cannot run without the package. In a notebook, it uses the package only in a later cell.
    return not used.isdisjoint(submodules) if used else bool(submodules)


def _get_frame_package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


@lru_cache(maxsize=64)  # Megatron tries an import each time that it checks a version.
def _get_instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def _iter_used_submodules(code: CodeType, package: str, variable: str) -> Iterator[str]:
    """Yields the names that `code` and its functions import from `package`, or read as attributes of `variable`."""
    for first, second in pairwise(_get_instructions(code)):
        if first.opname == "IMPORT_NAME" and first.argval.startswith(f"{package}."):
            yield first.argval.split(".")[1]
        elif first.opname == "IMPORT_NAME" and first.argval == package and second.opname == "IMPORT_FROM":
            yield second.argval
        elif second.opname in ("LOAD_ATTR", "LOAD_METHOD") and first.opname != "LOAD_ATTR":
            # From Python 3.13 on, one instruction may load two variables.
            loaded = first.argval[-1:] if isinstance(first.argval, tuple) else (first.argval,)
            if loaded == (variable,):
                yield second.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_used_submodules(constant, package, variable)


def _has_exception_handler(frame: FrameType) -> bool:
    """Whether `frame` is inside a `try` or a `with`."""
    code, offset = dis.Bytecode(frame.f_code), frame.f_lasti
    if sys.version_info >= (3, 11):
        return any(entry.start <= offset < entry.end for entry in code.exception_entries)  # type: ignore[attr-defined]
    return any(each.offset < offset < each.argval for each in code if each.opname in ("SETUP_FINALLY", "SETUP_WITH"))
