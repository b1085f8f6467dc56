"""Decides over which ranks a step reduces its norms, and rejects a step whose norms would be wrong."""

from collections.abc import Callable, Iterable
from typing import Any

from fused_optim.distributed import flat_buffers, sharding
from fused_optim.distributed.flat_buffers import OriginalParams
from fused_optim.distributed.replicas import NO_REPLICAS, ReplicaCheck
from fused_optim.distributed.shard_reduction import ShardReduction
from fused_optim.groups import REPLICATED, WORLD, Group, iter_params
from fused_optim.step.partition import StepSchedule
from mta.runtime.launch import AllReduceHook


def check_sharded_over(value: Any) -> None:
    """Raises unless `value` is valid for the option `sharded_over`."""
    if value not in (None, REPLICATED, WORLD) and not hasattr(value, "allreduce"):
        raise ValueError(f'sharded_over must be a process group, "world" or "replicated", not {value!r}')


class ReductionScope:
    """Records the parameters that the optimizer was given, and which ranks are replicas."""

    def __init__(self, groups: Iterable[Group] = ()) -> None:
        self.original_params = OriginalParams(groups)
        self._replicas = ReplicaCheck()
        self.get_wrapper: Callable[[], Any] = lambda: None
        """Returns the ZeroRedundancyOptimizer of several ranks that the optimizer is one part of, or None."""

    def make_all_reduce(
        self, groups: list[Group], step_schedule: StepSchedule, measures_norm: bool, clips: bool, sharded_over: Any
    ) -> AllReduceHook | None:
        """Returns None if no other rank contributes to the sums. `clips` says that the norm must be exact."""
        has_global_sums = step_schedule.has_global_sums
        needs_exact_total, has_total = clips or has_global_sums, measures_norm or has_global_sums
        if needs_exact_total or step_schedule.has_global_state:
            self.original_params.check_has_all_gradients(groups, has_global_sums or step_schedule.has_global_state)
        if not sharding.is_distributed():
            return None
        if has_total and sharded_over == REPLICATED and self.get_wrapper() is not None:
            raise ValueError(
                'sharded_over is "replicated", but ZeroRedundancyOptimizer gives each rank a part of the parameters. '
                'Set it to "world", or to the process group of that optimizer'
            )
        params, ranks = list(iter_params(groups)), sharding.get_process_group(sharded_over)
        needs_every_shard = step_schedule.needs_whole_layers or (has_total and sharded_over == REPLICATED)
        if has_flat_shards := needs_every_shard and flat_buffers.has_fsdp1_shards(params):
            if step_schedule.needs_shapes:
                raise ValueError("this rule needs the shapes of the layers, but FSDP1 has flattened them. Use FSDP2")
            flat_buffers.check_fsdp1_group(ranks)
        copies = NO_REPLICAS
        if ranks is not None and (has_total or has_flat_shards):
            copies = self._replicas.count_replicas(params, ranks, must_be_shards=needs_exact_total or has_flat_shards)
        return ShardReduction(params, sharded_over, copies, merge_fsdp1_shards=has_flat_shards).get_hook()
