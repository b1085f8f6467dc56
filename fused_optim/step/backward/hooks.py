"""Has autograd report each parameter whose gradient is complete."""

import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from fused_optim.state.param_registry import is_trainable
from fused_optim.step.backward.wrapper_detection import OWNERS


class GradientHooks:
    """They do not keep their listener alive, and are removed with it, so a dropped optimizer stops stepping."""

    def __init__(self, method: Callable[[Tensor], None]) -> None:
        listener = weakref.WeakMethod(method)

        def hook(param: Tensor) -> None:
            if (call := listener()) is not None:
                call(param)

        self._hook = torch._disable_dynamo(hook)
        self._handles: dict[int, RemovableHandle] = {}
        weakref.finalize(self, _remove_handles, self._handles)

    def set_params(self, params: Iterable[Tensor]) -> None:
        """Afterwards exactly `params` have a hook. The caller keeps them alive until its next call."""
        by_id = {id(param): param for param in params if param.is_leaf and is_trainable(param)}
        for key in self._handles.keys() - by_id.keys():
            self._handles.pop(key).remove()
            OWNERS.pop(key, None)
        for key, param in by_id.items():
            if key not in self._handles and not param.is_inference():
                self._handles[key], OWNERS[key] = self._register(param), self

    def _register(self, param: Tensor) -> RemovableHandle:
        """torch rejects a hook on a frozen parameter, but keeps one that was registered before it was frozen."""
        was_trained = param.requires_grad
        try:
            return param.requires_grad_().register_post_accumulate_grad_hook(self._hook)
        finally:
            param.requires_grad_(was_trained)


def _remove_handles(handles: dict[int, RemovableHandle]) -> None:
    for handle in handles.values():
        handle.remove()
