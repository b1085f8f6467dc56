"""Collects parameters whose gradients are complete, until there are enough for a launch."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


class Bucket:
    """Parameters whose gradients were computed on one stream, and that are on the same ranks."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        """That of the gradients when they were complete."""
        self.params: dict[int, Tensor] = {}
        """By id."""
        self.size = 0
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    @contextmanager
    def use_stream(self) -> Iterator[None]:
        """FSDP2 computes gradients on a stream of its own, for which the current one may not have waited."""
        if self._stream is None or (current := torch.cuda.current_stream(self._stream.device)) == self._stream:
            yield
            return
        with torch.cuda.stream(self._stream):
            yield
        current.wait_stream(self._stream)


class Buckets:
    """The buckets that are not full yet. Sizes are those of whole tensors, so that all ranks fill theirs alike."""

    def __init__(self) -> None:
        self._open: dict[Hashable, Bucket] = {}

    def add(self, param: Any, capacity: float) -> Bucket | None:
        """Removes and returns the parameter's bucket if it is now full."""
        tensor = param if (grad := param.grad) is None else grad
        device = tensor.get_device()
        stream = torch._C._cuda_getCurrentRawStream(device) if tensor.is_cuda else None
        mesh = getattr(param, "device_mesh", None)
        if mesh is not None and mesh.device_type == "cuda" and grad is not None:
            _synchronize_sharded_gradient(param)
        key = device, stream, mesh
        bucket = self._open.get(key) or self._open.setdefault(key, Bucket(tensor.device))
        bucket.params[id(param)] = param
        bucket.size += param.numel() * param.itemsize
        return self._open.pop(key) if bucket.size >= capacity else None

    def pop_all(self) -> list[Bucket]:
        """Removes and returns all buckets."""
        buckets, self._open = list(self._open.values()), {}
        return buckets


def _synchronize_sharded_gradient(param: Any) -> None:
    """FSDP2 assumes that nothing reads or frees a gradient before backward ends."""
    stream = torch.cuda.current_stream(param.device if param.is_cuda else None)
    if param.is_cuda:  # With an all-reduce hook, its memory belongs to another stream, which would reuse it at once.
        getattr(param.grad, "_local_tensor", param.grad).record_stream(stream)
    else:  # Under torch 2.11, an offloaded gradient is still on its way to the CPU.
        stream.synchronize()
