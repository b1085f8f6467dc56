"""Records which weights each activation checkpoint reads, because backward reads them again to recompute it.

Autograd waits for that only if the weight gets a gradient there, and not if it is detached or only selects a mask.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakSet

import torch
from torch.overrides import TorchFunctionMode

from fused_optim import patching
from fused_optim.step.backward.wrapper_detection import OWNERS
from mta.caching import cache_once

_READERS: defaultdict[int, WeakSet["_Region"]] = defaultdict(WeakSet)
"""By the id of the weight."""


class _ReadRecorder(TorchFunctionMode):
    def __init__(self, region: "_Region | None") -> None:
        super().__init__()
        self._region = region

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling() and self._region is not None:
            self._record_reads(self._region, (*args, *kwargs.values()) if kwargs else args)
        return func(*args, **kwargs or {})

    def _record_reads(self, region: "_Region", values: Iterable[Any]) -> None:
        for value in values:
            if type(value) in (list, tuple):
                self._record_reads(region, value)
            elif isinstance(value, torch.Tensor) and id(value) in OWNERS:
                _READERS[id(value)].add(region)


class _Region:
    """Wraps a checkpoint's function. Only the graph holds it, so it goes away with a graph that is never used."""

    def __init__(self, function: Callable[..., Any], has_run: bool) -> None:
        self._function, self._has_run = function, has_run
        self.is_recomputed = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_recomputation, self._has_run = self._has_run, True
        try:
            # The recomputation has the mode too, so that torch.compile selects the same code for both runs.
            with _ReadRecorder(None if is_recomputation else self):
                return self._function(*args, **kwargs)
        finally:
            self.is_recomputed = is_recomputation


def awaits_recomputation(param: torch.Tensor) -> bool:
    """Whether a checkpoint that reads `param` has yet to be recomputed."""
    return id(param) in _READERS and not all(region.is_recomputed for region in _READERS[id(param)])


def forget_readers(param_ids: Iterable[int]) -> None:
    """For the end of a step. A graph that outlives it must not delay later updates."""
    for key in param_ids if _READERS else ():
        _READERS.pop(key, None)


@cache_once
def install_patches() -> None:
    """Wraps both kinds of checkpoint. The wrappers do nothing new while no optimizer steps in backward."""
    wrappers = {
        "CheckpointFunction.forward": _forward_reentrant,
        "_checkpoint_hook.__init__": _construct_hook,
        "_checkpoint_hook.__enter__": _enter_hook,
        "_checkpoint_hook.__exit__": _exit_hook,
    }
    patching.wrap_on_import("torch.utils.checkpoint", wrappers)  # type: ignore[arg-type]


def _forward_reentrant(original: Callable[..., Any], ctx: Any, run_function: Any, *args: Any) -> Any:
    return original(ctx, _Region(run_function, has_run=False) if OWNERS else run_function, *args)


def _construct_hook(original: Callable[..., Any], self: Any, frame: Any) -> None:
    original(self, frame)
    self.read_recorder = None
    if OWNERS:
        frame.recompute_fn = _Region(frame.recompute_fn, has_run=True)
        self.read_recorder = _ReadRecorder(frame.recompute_fn)


def _enter_hook(original: Callable[..., Any], self: Any) -> None:
    original(self)
    if self.read_recorder is not None:
        self.read_recorder.__enter__()


def _exit_hook(original: Callable[..., Any], self: Any, *args: Any) -> None:
    if self.read_recorder is not None:
        self.read_recorder.__exit__(*args)
    original(self, *args)
