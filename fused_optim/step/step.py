"""A step in progress, and the subsets of the parameters that it may update one after another."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_optim.groups import Settings, get_first_device
from fused_optim.step.param_stats import ParamStats
from fused_optim.step.partition import ParamPartition
from fused_optim.step.protocol import Optimizer
from fused_optim.step.unscaling import leave_gradients_unscaled
from mta.runtime.launch import LaunchCache, ParamSlice, TensorBatch


class ParamSubset(NamedTuple):
    """Some of the parameters. Updating them takes no time for the others."""

    params: dict[int, Tensor]
    """By id, in the order of the groups."""
    slices: list[ParamSlice]
    launch_cache: LaunchCache
    plan_cache: dict[str, Any]
    """For a rule with matrix functions."""


def make_subset(params: Mapping[int, Tensor], range_starts: Sequence[int]) -> ParamSubset:
    """`params` are by their index in the whole optimizer, and `range_starts` has that of each range's first."""
    slices: list[ParamSlice] = []
    for index in (indices := sorted(params)):
        range_index = bisect_right(range_starts, index) - 1
        if slices and (last := slices[-1])[0] == range_index and last.seed + last.length == index:
            slices[-1] = last._replace(length=last.length + 1)
        else:
            slices.append(ParamSlice(range_index, index - range_starts[range_index], 1, index))
    return ParamSubset({id(params[index]): params[index] for index in indices}, slices, LaunchCache(), {})


@dataclass(slots=True)
class Step:
    """The state of a step in progress."""

    optimizer: Optimizer
    partition: ParamPartition
    arguments: Settings
    """The launch arguments that scale, clip or skip it."""
    sharded_over: Any
    is_captured: bool
    stats: ParamStats
    outputs: dict[str, Tensor] = field(default_factory=dict)
    updated: dict[int, Tensor] = field(default_factory=dict)
    """The parameters of the subsets so far, by id."""

    def make_empty_batch(self, device: torch.device | None = None) -> TensorBatch:
        """For a rank without gradients."""
        groups = self.optimizer.param_groups
        empty = torch.empty(0, device=device or get_first_device(groups))
        return TensorBatch(empty, self.partition.ranges[0].settings, groups[0])

    def prepare_batches(self, batches: Sequence[TensorBatch]) -> Sequence[dict[str, Tensor]]:
        """Arranges for the unscaling of their gradients, and returns the per-parameter outputs of each."""
        for batch in batches:
            leave_gradients_unscaled(batch, self.arguments)
        return self.stats.allocate_outputs(batches) if self.partition.step_schedule.outputs else ()
