"""Records the parameters whose gradients DistributedDataParallel makes equal on all ranks."""

import gc
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fused_optim import patching
from mta.caching import cache_once

_REDUCED_IDS: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()
"""By each wrapper that spans all ranks. The wrapper keeps those parameters alive."""


@cache_once
def track_wrappers() -> None:
    """Records the wrappers that exist, and wraps the constructor for later ones. No parameter refers to its wrapper."""
    patching.wrap_on_import("torch.nn.parallel.distributed", {"DistributedDataParallel.__init__": _construct})
    for value in gc.get_objects() if dist.is_available() and dist.is_initialized() else ():
        if issubclass(type(value), DistributedDataParallel) and "reducer" in vars(value):
            _record_wrapper(value)


def _construct(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    _record_wrapper(self)


def _record_wrapper(ddp: Any) -> None:
    if ddp.process_group.size() == dist.get_world_size():
        _REDUCED_IDS[ddp] = {id(param) for param in ddp._module_parameters if param.requires_grad}


def are_reduced_on_all_ranks(params: Iterable[Tensor]) -> bool:
    """Whether some of `params` are trainable, and DDP averages the gradients of all those over all ranks."""
    ids = {id(param) for param in params if param.requires_grad}
    return bool(ids) and not ids.difference(*_REDUCED_IDS.values())
