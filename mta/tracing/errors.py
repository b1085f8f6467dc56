"""The error for an invalid rule or kernel, with the source line that caused it."""

import inspect
import linecache
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple

import torch

# The trailing separator keeps a directory such as torch_optimizer from matching.
_LIBRARY_DIRECTORIES = tuple(os.path.join(os.path.dirname(file), "") for file in (__file__, torch.__file__))


class RuleError(TypeError, ValueError):
    """A rule or a kernel cannot be compiled. The message shows the source line."""

    def __init__(self, *args: object, is_eager_error: bool = False) -> None:
        """`is_eager_error` says that the same code also raises on real values, so that it may handle the error."""
        super().__init__(*args)
        if not is_eager_error:
            _raised_errors.get([]).append(self)


_raised_errors: ContextVar[list[RuleError]] = ContextVar("raised errors")


class SourceLine(NamedTuple):
    """The location of a line of source code."""

    filename: str
    lineno: int

    def format_frame(self, function_name: str = "") -> str:
        """Formats the line like a traceback entry."""
        source, suffix = linecache.getline(*self).strip(), function_name and f", in {function_name}"
        return f'  File "{self.filename}", line {self.lineno}{suffix}\n    {source}'.rstrip()


def _is_library_frame(frame: FrameType) -> bool:
    """Another module can hide its frames by setting `__tracebackhide__`, as it does for pytest."""
    return frame.f_code.co_filename.startswith(_LIBRARY_DIRECTORIES) or "__tracebackhide__" in frame.f_globals


@contextmanager
def reraise_caught_errors() -> Iterator[None]:
    """Raises a RuleError that a user's `except` has caught, since on real values that handler would not have run."""
    errors: list[RuleError] = []
    token = _raised_errors.set(errors)
    try:
        yield
    finally:
        _raised_errors.reset(token)
    for error in errors:  # One that never reached a user's frame comes from torch or numpy probing an argument.
        if not all(_is_library_frame(frame) for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise error


def make_rule_error(error: BaseException | str, function: Callable, line: SourceLine | None = None) -> RuleError:
    """Returns an error that shows the innermost user frame of `error`, or else `line`, or else `function`'s `def`."""
    code = inspect.unwrap(function).__code__
    if line is None:
        line = SourceLine(code.co_filename, code.co_firstlineno)
        while linecache.getline(*line).lstrip().startswith("@"):
            line = line._replace(lineno=line.lineno + 1)
    frames = [] if isinstance(error, str) else list(traceback.walk_tb(error.__traceback__))
    # The function's file comes first, because another file may be a library that it called with invalid arguments.
    same_file_frames = [(frame, lineno) for frame, lineno in frames if frame.f_code.co_filename == code.co_filename]
    user_frames = [(frame, lineno) for frame, lineno in frames if not _is_library_frame(frame)]
    entries = []
    for frame, lineno in dict.fromkeys(same_file_frames[-1:] + user_frames[-1:]):
        name = function.__qualname__ if frame.f_code is code else frame.f_code.co_name
        entries.append(SourceLine(frame.f_code.co_filename, lineno or frame.f_code.co_firstlineno).format_frame(name))
    message = error if isinstance(error, str | RuleError) else f"{type(error).__name__}: {error}"
    return RuleError("\n".join([str(message), *(entries or [line.format_frame(function.__qualname__)])]))
