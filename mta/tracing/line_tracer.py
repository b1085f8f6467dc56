"""Traces the source lines that a function executes, to stop an infinite loop and to record the line of its return."""

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from mta.tracing.errors import SourceLine

_MAX_LINE_COUNT = 500_000  # Python executes these in a fraction of a second.


class LineLimitExceeded(BaseException):
    """It does not derive from Exception, so an `except Exception` inside the loop does not catch it."""


class LineTracer:
    """A context manager. It is a no-op while a debugger or a coverage tool holds the `sys.settrace` hook."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._code = inspect.unwrap(function).__code__
        self._line_count, self._has_hook = 0, sys.gettrace() is None
        self.return_line: SourceLine | None = None

    def __enter__(self) -> "LineTracer":
        if self._has_hook:
            sys.settrace(self._on_call)
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_hook and sys.gettrace() == self._on_call:  # A breakpoint() in the function replaces the hook.
            sys.settrace(None)

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        return self._on_event if frame.f_code.co_filename == self._code.co_filename else None

    def _on_event(self, frame: FrameType, event: str, _: Any) -> Any:
        self._line_count += 1
        if self._line_count > _MAX_LINE_COUNT:
            raise LineLimitExceeded(f"tracing executed {_MAX_LINE_COUNT:,} lines, so the function seems never to end")
        if event == "return" and frame.f_code is self._code:
            self.return_line = SourceLine(self._code.co_filename, frame.f_lineno)
        return self._on_event
