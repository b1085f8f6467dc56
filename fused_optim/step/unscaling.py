"""Divides the gradients by the loss scale in memory, for user code that reads them before or after a step."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from fused_optim.groups import Settings
from mta.ops import multi_tensor_scale
from mta.runtime.launch import TensorBatch
from mta.runtime.tensors import make_dense_copy, unwrap_tensor


def leave_gradients_unscaled(batch: TensorBatch, gate: Settings) -> None:
    """Arranges that the batch's gradients are divided by the loss scale when its update has run, or was skipped."""
    if (scale := gate.get("loss_scale")) is None or gate.get("leave_grads_scaled"):
        return
    # These are unscaled as copies, so that memory which several of them share is not divided twice.
    copies = []
    for grad in batch.fuse_unscaling():
        if isinstance(grad, Tensor):
            values = grad._values() if grad.is_sparse else unwrap_tensor(grad, "a gradient")
            copies.append(make_dense_copy(_remove_broadcast(values), None, "a gradient", batch.copy_backs))
            batch.written_tensors.append(grad)
        else:  # A gradient that is not a tensor has a scale of its own, and dividing changes only that.
            batch.copy_backs.append(partial(grad.div_, scale))
    if copies:
        multi_tensor_scale(0, None, [copies, copies], 1 / torch.as_tensor(scale, dtype=torch.float64))


@contextmanager
def widen_gradients(params: Iterable[Tensor]) -> Iterator[None]:
    """In this block, plain fp16 gradients are fp32, so that unscaling them loses no small value."""
    grads = {id(grad): grad for param in params if type(grad := param.grad) is Tensor}.values()
    originals = [(grad, grad.data) for grad in grads if grad.dtype == torch.float16 and not grad.is_sparse]
    try:
        for grad, original in originals:
            grad.data = original.float()
        yield
    finally:
        for grad, original in originals:
            _remove_broadcast(original).copy_(grad.detach()[_get_unique_slices(original)])
            grad.data = original


def _get_unique_slices(tensor: Tensor) -> tuple[slice, ...]:
    return tuple(slice(None if stride else 1) for stride in tensor.stride())


def _remove_broadcast(tensor: Tensor) -> Tensor:
    return tensor.detach()[_get_unique_slices(tensor)]
