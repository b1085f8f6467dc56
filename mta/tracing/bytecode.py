"""Reads from a function's bytecode which names outside the function it uses."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

_GLOBAL_LOADS, _ATTRIBUTE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME"), ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")


class Accessor(NamedTuple):
    """An attribute, or a constant subscript."""

    is_attribute: bool
    key: Any

    def __str__(self) -> str:
        return f".{self.key}" if self.is_attribute else f"[{self.key!r}]"


class AccessPath(NamedTuple):
    """An expression such as `config.limits["clip"]`, which starts at a global or at a closure variable."""

    name: str
    is_global: bool
    accessors: tuple[Accessor, ...]


class CodeReferences(NamedTuple):
    """What a code object and the functions nested in it refer to."""

    paths: frozenset[AccessPath]
    attribute_names: frozenset[str]
    """They include its string constants, which it may pass to `getattr`."""
    imported_modules: frozenset[str]


def _iter_accessors(instructions: list[dis.Instruction], index: int) -> Iterator[Accessor]:
    while index + 1 < len(instructions):
        current, following = instructions[index : index + 2]
        is_subscript = following.opname == "BINARY_SUBSCR" or (following.opname, following.argrepr) == (
            "BINARY_OP",
            "[]",
        )
        is_attribute = current.opname in _ATTRIBUTE_LOADS
        if not (is_attribute or (current.opname in _CONSTANT_LOADS and is_subscript)):
            return
        yield Accessor(is_attribute, current.argval)
        index += 1 if is_attribute else 2


def _iter_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_instructions(constant)


@lru_cache(maxsize=1024)
def find_references(code: CodeType) -> CodeReferences:
    """Includes the branches that a trace does not take."""
    instructions, paths, names, modules = list(_iter_instructions(code)), set(), set(), set()
    for index, instruction in enumerate(instructions):
        opname, argument = instruction.opname, instruction.argval
        if opname in _GLOBAL_LOADS or (opname == "LOAD_DEREF" and argument in code.co_freevars):
            paths.add(AccessPath(argument, opname in _GLOBAL_LOADS, tuple(_iter_accessors(instructions, index + 1))))
        elif opname == "IMPORT_NAME":
            modules.add(argument)
        elif opname in (*_ATTRIBUTE_LOADS, "IMPORT_FROM", "LOAD_CONST") and isinstance(argument, str):
            names.add(argument)
    return CodeReferences(frozenset(paths), frozenset(names), frozenset(modules))
