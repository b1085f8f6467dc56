"""The order in which a dense tensor's dimensions lie in memory. State follows its parameter's order."""

import torch
from torch import Tensor

from fused_optim.offload.pinned_memory import empty_paged


def get_dim_order(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions from outermost to innermost. A tensor with gaps counts as row-major."""
    if not tensor.is_contiguous():
        order = tuple(sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True))
        if tensor.permute(order).is_contiguous():
            return order
    return tuple(range(tensor.dim()))


def has_dim_order(tensor: Tensor, order: tuple[int, ...]) -> bool:
    """Whether the tensor is dense, with its dimensions in this order."""
    return tensor.permute(order).is_contiguous()


def make_empty(
    like: Tensor, order: tuple[int, ...], dtype: torch.dtype, paged: bool = False, device: torch.device | None = None
) -> Tensor:
    """A new tensor of the same shape in this order. With `paged`, one for a GPU lies in pinned host memory."""
    if paged and like.is_cuda:
        return empty_paged(like, order, dtype)
    return torch.empty_permuted(like.shape, order, dtype=dtype, device=device or like.device)
