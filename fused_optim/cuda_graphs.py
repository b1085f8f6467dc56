"""What a step needs in order to be captured in a CUDA graph."""

import torch
from torch import Tensor

from fused_optim.groups import Group


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. The host may not wait for the device then."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def move_lr_to_device(group: Group, dtype: torch.dtype) -> None:
    """Makes the group's lr a tensor, because a graph replays a number as it was at capture but rereads a tensor."""
    lr = group["lr"]
    if lr is None or not group["params"] or (isinstance(lr, Tensor) and lr.device == group["params"][0].device):
        return
    if is_capturing():
        raise RuntimeError("an lr was assigned since the last step; take one more step before capturing")
    with torch.inference_mode(False):
        group["lr"] = torch.full((), float(lr), dtype=dtype, device=group["params"][0].device)
