"""Reduces a rank's partial sums and maxima to per-tensor and global results."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fused_optim.distributed import collectives, factored_reduction, flat_buffers, sharding
from fused_optim.distributed.replicas import NO_REPLICAS, ReplicaCounts
from fused_optim.groups import REPLICATED
from fused_optim.streams import record_events, wait_for_events
from mta.runtime.launch import SUMS_PER_PASS, AllReduceHook, PassResults
from mta.runtime.tensors import is_dtensor
from mta.scheduling import Pass
from mta.tracing import Granularity

Slots = tuple[tuple[int, int, float], ...]
"""For some tensors of a batch: the index in the batch, the index in their pool, and the weight of this rank's sums."""


class ShardReduction:
    """Reduces across the shards of parameters. Its collectives do not depend on which parameters have gradients.

    `owners` are the tensors that the batches list instead of `params`. With `merge_fsdp1_shards`, the FSDP1 shards of a
    parameter count as one tensor.
    """

    def __init__(
        self, params: Sequence[Tensor], sharded_over: Any, replicas: ReplicaCounts = NO_REPLICAS, *,
        owners: Sequence[Tensor | None] | None = None, merge_fsdp1_shards: bool = False,
    ) -> None:  # fmt: skip
        self._sharded_over, self._replicas = sharded_over, replicas
        self._group = sharding.get_process_group(sharded_over)
        self._pools: dict[Any, list[Tensor]] = defaultdict(list)
        self._locations: dict[int, tuple[Any, int]] = {}
        if merge_fsdp1_shards or sharding.has_dtensors(params):
            param: Any
            for param, owner in zip(params, params if owners is None else owners, strict=True):
                if is_dtensor(param):
                    if param.device_mesh.get_coordinate() is not None:
                        self._add_to_pool(param, owner, param.device_mesh)
                elif merge_fsdp1_shards and flat_buffers.belongs_to_fsdp1(param):
                    self._add_to_pool(param, owner, self._group)

    def _add_to_pool(self, param: Tensor, owner: Tensor | None, ranks: Any) -> None:
        """A pool holds the tensors of one mesh or process group, which are reduced in the same collective."""
        self._locations[id(owner)] = (ranks, len(self._pools[ranks]))
        self._pools[ranks].append(param)

    def get_hook(self) -> AllReduceHook | None:
        """The hook for a launch, or None if no other rank contributes to any reduction."""
        return self._all_reduce if self._pools or self._sharded_over not in (None, REPLICATED) else None

    def _all_reduce(self, completed: Pass, results: list[PassResults]) -> None:
        if any(completed.factored_results):
            factored_reduction.all_reduce_factored(completed, results, self._pools, self._locations)
            return
        partials = self._reduce_pools(completed, [result for result in results if len(result.batch)])
        if completed.global_slots:
            device = results[0].batch.device
            partials = partials or [torch.zeros(completed.sum_slot_count, dtype=torch.float64, device=device)]
            total = sharding.reduce_global_sum(partials, device, self._sharded_over)
            for result in results:
                result.get_reduction_buffer()[-1, : completed.sum_slot_count].copy_(total)

    def _group_slots_by_pool(self, result: PassResults, domain: Granularity) -> dict[Any, Slots]:
        """The key None holds the tensors that are not sharded."""
        by_pool = defaultdict(list)
        for batch_index, owner in enumerate(result.batch.owners):
            ranks, pool_index = self._locations.get(id(owner), (None, 0))
            param: Any = None if ranks is None else self._pools[ranks][pool_index]
            weight = _get_rank_weight(ranks, param._spec.placements, param.ndim, domain) if is_dtensor(param) else 1.0
            by_pool[ranks].append((batch_index, pool_index, weight))
        return {ranks: tuple(slots) for ranks, slots in by_pool.items()}

    def _reduce_pools(self, completed: Pass, results: list[PassResults]) -> list[Tensor]:
        """Returns this rank's terms of the global sums, and all-reduces per-tensor results if the pass has any."""
        sums = slice(0, completed.sum_slot_count)
        maxima = slice(SUMS_PER_PASS, SUMS_PER_PASS + completed.max_slot_count)
        if not self._pools:
            return [_divide(result.get_reduction_buffer()[-1, sums], self._replicas.plain) for result in results]
        by_pool = defaultdict(list)
        for result in results:
            for ranks, slots in self._group_slots_by_pool(result, completed.iteration_domain).items():
                by_pool[ranks].append((result.get_reduction_buffer(), *_get_slot_tensors(slots, result.batch.device)))
        partials = [
            _divide(buffer[indices, sums].sum(0), self._replicas.plain) for buffer, indices, *_ in by_pool[None]
        ]
        for ranks, pool in self._pools.items():
            for span, operation, identity in ((sums, "sum", 0.0), (maxima, "max", -math.inf)):
                if not (width := span.stop - span.start):
                    continue
                pooled = torch.full((len(pool), width), identity, dtype=torch.float64, device=pool[0].device)
                for buffer, indices, pool_indices, weights in by_pool[ranks]:
                    local = buffer[indices, span] * weights if operation == "sum" else buffer[indices, span]
                    pooled[pool_indices.to(pooled.device)] = local.to(pooled.device)
                if operation == "sum" and not completed.has_tensor_results:
                    pooled = pooled.sum(0, keepdim=True)
                _all_reduce_over(pooled, ranks, operation)
                if operation == "sum":
                    partials.append(_divide(pooled.sum(0), self._count_duplicates(ranks)))
                for buffer, indices, pool_indices, _ in by_pool[ranks] if completed.has_tensor_results else ():
                    buffer[indices, span] = pooled.to(buffer.device)[pool_indices]
        return partials

    def _count_duplicates(self, ranks: Any) -> int:
        """The number of ranks that will add this pool's sum to the global sum over the process group."""
        if self._group is None:
            return 1
        if ranks is self._group:
            return dist.get_world_size(ranks) * self._replicas.plain
        return _count_common_ranks(ranks, self._group) * self._replicas.dtensors


def _divide(value: Tensor, count: int) -> Tensor:
    return value if count == 1 else value / count


def _all_reduce_over(tensor: Tensor, ranks: Any, operation: str) -> None:
    if isinstance(ranks, dist.ProcessGroup):
        collectives.all_reduce(tensor, getattr(dist.ReduceOp, operation.upper()), ranks)
    else:
        sharding.reduce_over_mesh(tensor, ranks, operation)


def _get_slot_tensors(slots: Slots, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    tensors, events = _upload_slots(slots, device)
    wait_for_events(events, device)  # Another stream may have filled the cache.
    return tensors


@lru_cache(maxsize=1024)
def _upload_slots(slots: Slots, device: torch.device) -> tuple[tuple[Tensor, Tensor, Tensor], list[torch.cuda.Event]]:
    """The cache also keeps the tensors alive for a CUDA graph that reads them."""
    values = torch.tensor(slots, dtype=torch.float64, device="cpu", pin_memory=device.type == "cuda")
    values = values.to(device, non_blocking=True)
    return (values[:, 0].long(), values[:, 1].long(), values[:, 2:]), record_events([values])


@lru_cache(maxsize=256)
def _get_rank_weight(mesh: Any, placements: Any, ndim: int, domain: Granularity) -> float:
    """Every replica contributes a fraction of its sum, so that an overflow on any one of them is detected."""
    weight = 1.0
    for mesh_dim, placement in enumerate(placements):
        if not factored_reduction.is_sharded_by(placement, ndim, domain):
            weight /= mesh.size(mesh_dim)
    return weight


@lru_cache(maxsize=64)
def _count_common_ranks(mesh: Any, group: Any) -> int:
    return len(set(mesh.mesh.flatten().tolist()).intersection(dist.get_process_group_ranks(group)))
