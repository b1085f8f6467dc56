"""Finds which ranks hold each part of a matrix, and chooses the one that works on the whole of it."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from mta.runtime.tensors import is_dtensor

Box = tuple[tuple[int, int], ...]
"""A region of a tensor: its start and end along each dimension."""


def get_box_shape(box: Box) -> tuple[int, ...]:
    """Returns the size of each dimension."""
    return tuple(end - start for start, end in box)


def is_on_several_ranks(param: Any) -> bool:
    """Whether it is a DTensor that this rank shares with others."""
    return is_dtensor(param) and param.device_mesh.size() > 1 and param.device_mesh.get_coordinate() is not None


def compute_shard_boxes(param: Any) -> dict[int, Box]:
    """Maps each global rank to the region of `param` that it holds, if that is not empty."""
    if not is_dtensor(param):
        return dict.fromkeys(range(dist.get_world_size()), tuple((0, size) for size in param.shape))
    mesh, boxes = param.device_mesh, {}
    # FSDP2 shards the result of tensor parallelism, although its mesh dimension comes first.
    placements = sorted(enumerate(param.placements), key=lambda pair: hasattr(pair[1], "split_factor"))
    for coordinate, rank in zip(itertools.product(*map(range, mesh.shape)), mesh.mesh.flatten().tolist(), strict=True):
        box = [(0, size) for size in param.shape]
        for mesh_dim, placement in placements:
            if not placement.is_replicate():
                start, end = box[placement.dim]
                length = -(-(end - start) // mesh.size(mesh_dim))
                first = min(start + coordinate[mesh_dim] * length, end)
                box[placement.dim] = (first, min(first + length, end))
        boxes[rank] = tuple(box)
    if get_box_shape(boxes[dist.get_rank()]) != param._local_tensor.shape:
        raise ValueError(f"the shard offsets of a DTensor with placements {param.placements} are unknown")
    return {rank: box for rank, box in boxes.items() if all(get_box_shape(box))}


def estimate_cost(numel: int, matrix_shape: tuple[int, ...]) -> int:
    """Proportional to the multiplications in a product of such matrices with their transposes."""
    return numel * min(matrix_shape[0], math.prod(matrix_shape[1:]))


class LoadBalancer:
    """Every rank makes the same calls for a mesh, and so computes the same owners."""

    def __init__(self) -> None:
        self._loads: dict[int, int] = {}

    def assign(self, cost: int, candidates: Iterable[int]) -> int:
        """Returns the candidate with the least work so far, and adds `cost` to that."""
        owner = min(candidates, key=lambda rank: (self._loads.get(rank, 0), rank))
        self._loads[owner] = self._loads.get(owner, 0) + cost
        return owner


def get_mesh_ranks(param: Tensor) -> list[int]:
    """Returns the global ranks of a DTensor's mesh, or all ranks for a plain tensor."""
    return param.device_mesh.mesh.flatten().tolist() if is_dtensor(param) else list(range(dist.get_world_size()))  # type: ignore[attr-defined]
