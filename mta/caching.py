"""Thread-safe caches. Those of functools may compute a value twice and give two threads different objects.

The compiler compares nodes and programs by identity, and a discarded LLVM engine frees code that is still in use.
"""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast, overload

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")

COMPILER_LOCK = threading.RLock()
"""Held on a cache miss only. It is the compiler's only lock, and a thread that waits for it releases the GIL."""

# Otherwise a forked child could inherit the lock as held by another thread, and LLVM in the middle of a call.
os.register_at_fork(
    before=COMPILER_LOCK.acquire, after_in_parent=COMPILER_LOCK.release, after_in_child=COMPILER_LOCK.release
)


def cache_once(function: Function) -> Function:
    """Like `functools.cache`, but `function` runs once for each key, under COMPILER_LOCK. A hit takes no lock."""
    cached = functools.cache(function)

    @functools.wraps(function, updated=())
    def call_locked(*args: Any) -> Any:
        with COMPILER_LOCK:
            return cached(*args)

    return cast(Function, functools.cache(call_locked))


class cached_property(Generic[Result]):
    """Like `functools.cached_property`, but all threads get the first stored value, and it takes no lock.

    Before Python 3.12, functools' version holds a lock for the whole class, which a forked child can inherit as held.
    """

    def __init__(self, function: Callable[[Any], Result]) -> None:
        self._function, self.__doc__ = function, function.__doc__

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> "cached_property[Result]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Result: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return vars(instance).setdefault(self._function.__name__, self._function(instance))
