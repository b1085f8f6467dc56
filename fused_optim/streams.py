"""Orders the work that an optimizer queues on one CUDA stream relative to other streams."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fused_optim.cuda_graphs import is_capturing


def _get_current_streams(tensors: Iterable[Tensor]) -> list[torch.cuda.Stream]:
    if not torch.cuda.is_initialized():
        return []
    return [torch.cuda.current_stream(index) for index in {tensor.get_device() for tensor in tensors if tensor.is_cuda}]


def synchronize_current_streams(tensors: Iterable[Tensor]) -> None:
    """Synchronizes the current stream of each GPU that holds one of `tensors`."""
    for stream in _get_current_streams(tensors):
        stream.synchronize()


def record_events(tensors: Iterable[Tensor]) -> list[torch.cuda.Event]:
    """Records an event on the current stream of each GPU that holds one of `tensors`, except during graph capture."""
    return [] if is_capturing() else [stream.record_event() for stream in _get_current_streams(tensors)]


def wait_for_events(events: Iterable[torch.cuda.Event], device: torch.device) -> None:
    """Makes the current stream of `device` wait for `events`. A capture cannot, but torch synchronizes before it."""
    if device.type == "cuda" and not is_capturing():
        for event in events:
            torch.cuda.current_stream(device).wait_event(event)


def record_current_stream(values: Iterable[object]) -> None:
    """Keeps the allocator from reusing the CUDA tensors among `values` before the current stream's work has run."""
    for value in values:
        if type(value) is Tensor and value.is_cuda and value.layout == torch.strided:
            value.record_stream(torch.cuda.current_stream(value.device))
