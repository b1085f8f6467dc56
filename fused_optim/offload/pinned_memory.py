"""Pinned host memory for paged state, which kernels write without torch's allocator tracking them.

torch would reuse the memory of a freed tensor at once, while a kernel on any stream may still write it. So the free
is deferred until the next synchronization of its device.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

# Both are keyed by the id of the allocation. A finalizer may change them at any time, from any thread.
_live_ids: defaultdict[torch.device, set[int]] = defaultdict(set)
_pending_frees: defaultdict[torch.device, dict[int, Tensor]] = defaultdict(dict)


def empty_paged(like: Tensor, order: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocates a pinned tensor with the shape of `like`, for kernels on the GPU of `like`."""
    if _pending_frees[like.device]:
        _release_pending(like.device)
    memory = torch.empty_permuted(like.shape, order, dtype=dtype, device="cpu", pin_memory=True)
    _live_ids[like.device].add(id(memory))
    weakref.finalize(tensor := memory.detach(), _defer_free, memory, like.device).atexit = False
    return tensor


def wait_for_paged_state(params: Iterable[Tensor]) -> None:
    """Synchronizes the GPUs of `params`: torch does not order host reads after kernels that write paged state."""
    for device in {param.device for param in params if param.is_cuda}:
        _synchronize_and_release(device)


def _synchronize_and_release(device: torch.device) -> None:
    releasable = _pending_frees[device].copy()
    torch.cuda.synchronize(device)
    for key in releasable:
        _pending_frees[device].pop(key, None)


def _release_pending(device: torch.device) -> None:
    # Synchronizing would invalidate a graph capture. In a forked child, CUDA reports uninitialized and is unusable.
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        _synchronize_and_release(device)


def _defer_free(memory: Tensor, device: torch.device) -> None:
    _pending_frees[device][id(memory)] = memory
    _live_ids[device].discard(id(memory))
    if not _live_ids[device]:  # This was the last paged tensor, so no later call would release the memory.
        _release_pending(device)
