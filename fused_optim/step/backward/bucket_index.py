"""Finds a bucket's parameters among the ranges of a partition, and keeps the launch cache of each bucket."""

from collections.abc import Iterable
from itertools import accumulate

from fused_optim.groups import Group, iter_params
from fused_optim.step.partition import ParamPartition
from fused_optim.step.step import ParamSubset, make_subset

# A model with data-dependent control flow has new buckets at each step. The cache holds those of so many steps.
_CACHED_STEP_COUNT = 4


class BucketIndex:
    """It is valid while the groups list the same parameters in the same order."""

    def __init__(self, groups: list[Group]) -> None:
        self.params = list(iter_params(groups))
        self.indices = {id(param): index for index, param in enumerate(self.params)}
        self.subsets: dict[tuple[int, ...], ParamSubset] = {}
        self._ids = _get_param_ids(groups)
        self._group_starts = [0, *accumulate(map(len, self._ids))]
        self._range_starts: list[int] = []
        self._partition: ParamPartition | None = None
        self._cached_param_count = 0

    def is_valid(self, groups: list[Group]) -> bool:
        """Whether `groups` still list its parameters."""
        return self._ids == _get_param_ids(groups)

    def get_subset(self, partition: ParamPartition, ids: Iterable[int]) -> ParamSubset:
        """Returns the parameters with these ids, in the order of the groups."""
        if partition is not self._partition:
            starts = [self._group_starts[group_index] + start for group_index, start, *_ in partition.ranges]
            if starts != self._range_starts:
                self.subsets, self._cached_param_count = {}, 0
            self._partition, self._range_starts = partition, starts
        indices = tuple(sorted(map(self.indices.__getitem__, ids)))
        if indices not in self.subsets:
            if self._cached_param_count > _CACHED_STEP_COUNT * len(self.params):
                self.subsets, self._cached_param_count = {}, 0
            self.subsets[indices] = make_subset({index: self.params[index] for index in indices}, self._range_starts)
            self._cached_param_count += len(indices)
        return self.subsets[indices]


def _get_param_ids(groups: list[Group]) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in groups]
