"""Copies that share their source's memory until one side is written. No other module uses torch's lazy clones.

Before 2.16, torch materializes a lazy clone on the current GPU, whichever holds the tensor. It copies on the legacy
default stream, which no side stream waits for, and a failed allocation corrupts the storage. So each write to a tensor
that may be shared is preceded by `materialize`. The extension calls it for all tensors of a launch.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

shared_storage_ids: dict[int, set[int]] = {}
"""The ids of the storages that share each address. The extension reads it."""

_MARGIN_BYTES = 2**21
"""Headroom for small allocations between the trial allocation and torch's. Python's allocator grows by 1 MiB."""

# From torch 2.16 on, a materialized CUDA storage keeps a reference to the shared memory until this is called.
_release_reference = getattr(torch._C, "_cow_record_done", None)
_unreleased_storages: "weakref.WeakValueDictionary[int, UntypedStorage]" = weakref.WeakValueDictionary()


def get_address(tensor: Tensor) -> int:
    """Like `data_ptr()`, which counts as a write and so would copy memory that is shared."""
    return _get_storage_address(tensor) + int(tensor.storage_offset()) * tensor.itemsize


def clone_lazily(tensor: Tensor, holders: Iterable[object]) -> Tensor:
    """Returns a copy with the same strides. `holders` must include all of the caller's tensors on this storage."""
    storage = tensor.untyped_storage()
    strided_tensors = (holder for holder in holders if type(holder) is Tensor and holder.layout == torch.strided)
    owners = [holder for holder in strided_tensors if holder.untyped_storage() is storage]
    # A view of an inference tensor as another dtype does not count as one itself.
    if tensor.nbytes != storage.nbytes() or any(view.is_inference() for view in (tensor, *owners)):
        return tensor.clone()
    try:
        lazy = _share_storage(tensor)
    except RuntimeError:  # The memory is mapped, pinned or numpy's.
        return tensor.clone()
    if storage.resizable():
        return lazy
    # torch.load returns memory without an allocator, and torch crashes when it has to copy that on a write. So the
    # checkpoint's tensor moves to ordinary memory, which frees the old.
    del lazy
    moved = tensor.clone()
    for owner in owners:
        offset = owner.storage_offset()
        owner.data = owner.new_empty(0).set_(moved.untyped_storage(), offset, owner.shape, owner.stride())
    return _share_storage(moved)


def materialize(tensor: Tensor) -> Tensor:
    """Gives a strided tensor its own memory if it shares any, and returns it. The copy is complete on every stream."""
    if shared_storage_ids and type(tensor) in (Tensor, torch.nn.Parameter):
        _materialize_storage(tensor.untyped_storage(), _get_storage_address(tensor))
    return tensor


def release_copied_memory() -> None:
    """Makes each materialized storage drop its reference to the memory that it shared."""
    if not _release_reference or not _unreleased_storages or torch.cuda.is_current_stream_capturing():
        return
    for storage in [reference() for reference in _unreleased_storages.valuerefs()]:
        if storage is None:
            continue
        tensor = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        if not torch._C._is_cow_tensor(tensor):  # type: ignore[attr-defined]
            _release_reference(tensor)
            _unreleased_storages.pop(id(storage), None)


def _get_storage_address(tensor: Tensor) -> int:
    address: int = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return address


def _share_storage(tensor: Tensor) -> Tensor:
    lazy, address = torch._lazy_clone(tensor), _get_storage_address(tensor)
    for storage in (tensor.untyped_storage(), lazy.untyped_storage()):
        shared_storage_ids.setdefault(address, set()).add(id(storage))
        weakref.finalize(storage, _unregister_storage, address, id(storage)).atexit = False
        # torch.save calls `data_ptr`. Offloading code calls `resize_`, which corrupts a storage that is shared.
        for name in ("data_ptr", "resize_"):
            setattr(storage, name, partial(_call_materialized, weakref.ref(storage), address, name))
        if _release_reference and tensor.is_cuda:
            _unreleased_storages[id(storage)] = storage
    return lazy


def _unregister_storage(address: int, storage_id: int) -> None:
    storage_ids = shared_storage_ids.get(address, set())
    storage_ids.discard(storage_id)
    if len(storage_ids) < 2:  # The last storage takes ownership, without a copy.
        shared_storage_ids.pop(address, None)


def _call_materialized(reference: "weakref.ref[UntypedStorage]", address: int, method_name: str, *args: Any) -> Any:
    storage = reference()
    assert storage is not None
    _materialize_storage(storage, address)
    UntypedStorage.data_ptr(storage)  # The last storage on an address is still marked as shared until this call.
    return getattr(UntypedStorage, method_name)(storage, *args)


def _materialize_storage(storage: UntypedStorage, address: int) -> None:
    if id(storage) not in shared_storage_ids.get(address, ()):
        return
    with _synchronize_copy(storage.device) if storage.device.type == "cuda" else nullcontext():
        # If the copy does not fit, this raises torch's own error while the storage is still intact.
        torch.empty(storage.nbytes() + _MARGIN_BYTES, dtype=torch.uint8, device=storage.device)
        UntypedStorage.data_ptr(storage)
    _unregister_storage(address, id(storage))


@contextmanager
def _synchronize_copy(device: torch.device) -> Iterator[None]:
    """Orders torch's copy after the current stream's work, whichever of the two streams runs it.

    The host waits for the copy, because the owner of the source may then write or free it on any stream.
    """
    with torch.cuda.device(device):
        current, default = torch.cuda.current_stream(), torch.cuda.default_stream()
        default.wait_stream(current)
        try:
            yield
        finally:
            current.wait_stream(default)
            current.synchronize()
