"""All-reduces the partial row and column reductions (sums and maxima) of a DTensor's shards."""

import math
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fused_optim.distributed import collectives
from mta.runtime.launch import PassResults
from mta.scheduling import Pass
from mta.tracing import Granularity


def is_sharded_by(placement: Any, ndim: int, granularity: Granularity) -> bool:
    """Whether an array of this granularity differs across the ranks of a parameter's `placement`."""
    if placement.is_replicate() or granularity.is_scalar:
        return False
    if granularity.is_per_slice:
        return bool(placement.dim == 0)
    dim_from_end = ndim - placement.dim
    return granularity is Granularity.ELEMENT or (
        granularity.has_columns if dim_from_end == 1 else granularity.has_rows if dim_from_end == 2 else True
    )


def _count_elements(shape: torch.Size, granularity: Granularity) -> int:
    if granularity.is_per_slice:
        return shape[0]
    *batch_dims, rows, columns = shape
    return math.prod(batch_dims) * (rows if granularity.has_rows else 1) * (columns if granularity.has_columns else 1)


def all_reduce_factored(
    completed: Pass, results: list[PassResults], pools: dict[Any, list[Any]], locations: dict[int, tuple[Any, int]]
) -> None:
    """Runs one collective per reduction of the pass and per mesh dimension that shards the reduced dimension.

    `pools` maps each mesh to its parameters, and `locations` maps a parameter's id to its mesh and its index there.
    """
    reductions = completed.factored_results
    for index in range(max(map(len, reductions))):
        partials: dict[Any, dict[tuple[Any, int], Tensor]] = defaultdict(dict)
        for result in results:
            batch = result.batch
            for owner, program, values in zip(
                batch.owners, batch.get_program_indices(), result.get_factored_results(index), strict=True
            ):
                if id(owner) in locations and index < len(reductions[program]):
                    partials[reductions[program][index][1:]][locations[id(owner)]] = values
        for granularity, is_max in dict.fromkeys(each[index][1:] for each in reductions if index < len(each)):
            for mesh, pool in pools.items():
                local = {key: values for (ranks, key), values in partials[granularity, is_max].items() if ranks is mesh}
                for mesh_dim in range(mesh.ndim):
                    _all_reduce_along_mesh_dim(
                        mesh, mesh_dim, pool, local, completed.iteration_domain, granularity, is_max
                    )


def _all_reduce_along_mesh_dim(
    mesh: Any,
    mesh_dim: int,
    pool: list[Any],
    partials: dict[int, Tensor],
    domain: Granularity,
    granularity: Granularity,
    is_max: bool,
) -> None:
    """A parameter without a gradient contributes the identity, so that all ranks send the same size."""
    op, identity = (dist.ReduceOp.MAX, -math.inf) if is_max else (dist.ReduceOp.SUM, 0.0)
    operands = []
    for index, param in enumerate(pool):
        placement, ndim = param._spec.placements[mesh_dim], param.ndim
        if ndim >= 2 and is_sharded_by(placement, ndim, domain) and not is_sharded_by(placement, ndim, granularity):
            if (operand := partials.get(index)) is None:
                size = _count_elements(param._local_tensor.shape, granularity)
                operand = torch.full((size,), identity, dtype=torch.float32, device=param.device)
            operands.append(operand)
    if operands:
        flat = torch.cat([operand.to(pool[0].device) for operand in operands])
        collectives.all_reduce(flat, op, mesh.get_group(mesh_dim))
        torch._foreach_copy_(operands, flat.split([len(operand) for operand in operands]))
