"""Routes messages between the ranks of a device mesh over the process groups that the mesh already has.

Creating a group for a whole submesh is a collective of all ranks, which other pipeline stages would never enter.
"""

import itertools
from typing import Any

import torch.distributed as dist


class RankGrid:
    """A message takes one hop per dimension, each within a process group. All ranks are global ranks."""

    def __init__(self, groups: list[Any], ranks: list[int]) -> None:
        """`groups` has this rank's process group along each dimension, and `ranks` is in row-major order."""
        self.groups, self.ranks = groups, sorted(ranks)
        coordinates = itertools.product(*(range(dist.get_world_size(group)) for group in groups))
        self._ranks_by_coordinate = dict(zip(coordinates, ranks, strict=True))
        self._coordinates = {rank: coordinate for coordinate, rank in self._ranks_by_coordinate.items()}

    def find_holder(self, source: int, destination: int, hop_count: int) -> int:
        """The rank that holds a message from `source` to `destination` after `hop_count` hops."""
        coordinate = self._coordinates[destination][:hop_count] + self._coordinates[source][hop_count:]
        return self._ranks_by_coordinate[coordinate]


def create_rank_grid(mesh: Any) -> RankGrid:
    """The grid of the ranks of `mesh`, or of all ranks if it is None."""
    if mesh is None or mesh.size() == dist.get_world_size():
        return RankGrid([dist.group.WORLD], list(range(dist.get_world_size())))
    groups = [mesh.get_group(dim) for dim in range(mesh.ndim) if mesh.size(dim) > 1]
    return RankGrid(groups, mesh.mesh.flatten().tolist())
