"""Updates weights that a trainer has moved off their GPU between their backward and their bucket's launch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor


@contextmanager
def swap_in_params(params: list[Tensor], device: torch.device) -> Iterator[None]:
    """In this block `params` and their gradients are on `device`. Then the weights are copied to where they were.

    So the state stays on `device`, and the result has the bits of a run without swapping.
    """
    for gpu in {each for param in params for each in (device, param.device) if each.type == "cuda"}:
        torch.cuda.synchronize(gpu)  # The trainer's copy may be in flight on any stream.
    with ExitStack() as stack:
        for param in params:
            stack.enter_context(_swap_in_param(param, device))
        yield


@contextmanager
def _swap_in_param(param: Tensor, device: torch.device) -> Iterator[None]:
    assert param.grad is not None
    grad, weight, grad_device = param.grad, param.data, param.grad.device
    try:
        param.data, grad.data = weight.to(device), grad.data.to(device)
        yield
    finally:
        param.data = weight.copy_(param.data)
        if param.grad is grad:  # The launch has failed, and the gradient has not been freed.
            grad.data = grad.data.to(grad_device)
