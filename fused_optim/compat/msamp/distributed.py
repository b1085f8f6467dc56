"""Collectives on lists of tensors, scaled or plain."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fused_optim.compat.msamp.tensor import ScalingTensor
from fused_optim.distributed.collectives import on_supported_device
from fused_optim.distributed.sharding import is_distributed

BUCKET_SIZE = 2**29


def _run_in_buckets(tensors: Any, bucket_size: int, group: Any, collective: Callable[[Tensor], object]) -> None:
    """Scaled tensors are sent in fp32: no backend can add FP8, and a sum needs a new scale anyway."""
    if not is_distributed():
        return
    buckets: list[list[Any]] = []
    bucket_numel = bucket_size
    for tensor in tensors if isinstance(tensors, Sequence) else [tensors]:
        if bucket_numel + tensor.numel() > bucket_size or not buckets:
            buckets.append([])
            bucket_numel = 0
        buckets[-1].append(tensor)
        bucket_numel += tensor.numel()
    for bucket in buckets:
        flat = torch.cat(
            [(each.float() if isinstance(each, ScalingTensor) else each.detach()).reshape(-1) for each in bucket]
        )
        with on_supported_device(flat, group) as operand:
            collective(operand)
        with torch.no_grad():
            for tensor, values in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
                tensor.copy_(values.view(tensor.shape))


class TensorDist:
    """Collectives on one tensor or a list, scaled or plain. All act in place, and do nothing on a single rank.

    `bucket_size` is the maximum number of elements per collective, and `group` is the process group.
    """

    @classmethod
    def broadcast(cls, tensors: Any, src: int, bucket_size: int = BUCKET_SIZE, group: Any = None) -> None:
        """Copies the values of rank `src` to every rank."""
        _run_in_buckets(tensors, bucket_size, group, lambda flat: dist.broadcast(flat, src, group))

    @classmethod
    def all_reduce(cls, tensors: Any, op: Any, bucket_size: int = BUCKET_SIZE, group: Any = None) -> None:
        """Combines the ranks' values with `op`, which is a `torch.distributed.ReduceOp`."""
        _run_in_buckets(tensors, bucket_size, group, lambda flat: dist.all_reduce(flat, op, group))

    @classmethod
    def all_reduce_sum(cls, tensors: Any, bucket_size: int = BUCKET_SIZE, group: Any = None) -> None:
        """Replaces the values with their sum over all ranks."""
        cls.all_reduce(tensors, dist.ReduceOp.SUM, bucket_size, group)

    @classmethod
    def all_reduce_avg(cls, tensors: Any, bucket_size: int = BUCKET_SIZE, group: Any = None) -> None:
        """Replaces the values with their mean over all ranks."""

        def average(flat: Tensor) -> None:
            dist.all_reduce(flat.div_(dist.get_world_size(group)), group=group)

        _run_in_buckets(tensors, bucket_size, group, average)


def all_reduce_grads(model: torch.nn.Module) -> None:
    """Averages the gradients of the model's scaled weights. DDP reduces those of its other parameters."""
    TensorDist.all_reduce_avg([param.grad for param in model.parameters() if isinstance(param.grad, ScalingTensor)])
