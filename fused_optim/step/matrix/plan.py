"""Decides which parameters of a step go through matrix functions, and caches their chunks."""

import math
from collections import defaultdict
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from fused_optim.checkpoint.shaped_state import find_owners
from fused_optim.distributed import sharding
from fused_optim.distributed.ownership import is_on_several_ranks
from fused_optim.distributed.rank_grid import create_rank_grid
from fused_optim.groups import REPLICATED
from fused_optim.state import shaped
from fused_optim.state.param_registry import ParamInfo, is_trainable
from fused_optim.step.matrix.chunks import Chunk, Member, create_chunks
from fused_optim.step.step import ParamSubset, Step, make_subset
from mta.runtime.launch import ParamSlice
from mta.runtime.tensors import is_dtensor, unwrap_tensor
from mta.tracing import select_variant

_LOCAL, _WORLD = "local", "world"
_get_attributes = attrgetter("shape", "dtype", "device", "requires_grad")


class MeshPlan(NamedTuple):
    """The chunks that the ranks of one mesh run together, or those that involve no other rank."""

    mesh: Any
    """None unless the parameters are DTensors on several ranks."""
    chunks: list[Chunk]
    counted: list[Member]
    """Those whose step counts the host must read."""


class MatrixPlan(NamedTuple):
    """It is the same on all ranks of a mesh, whichever of their parameters have gradients."""

    meshes: list[MeshPlan]
    rest: ParamSubset
    """The parameters with elementwise rules."""
    shaped_specs: dict[int, tuple[ParamInfo, list[shaped.ShapedSpec]]]
    """By the index of a member that has state of its own shape. Equal parameters share one list object."""


def get_matrix_plan(step: Step, subset: ParamSubset | None, cache: dict[str, Any]) -> MatrixPlan:
    """Raises for a parameter that the rule cannot take as matrices."""
    optimizer, partition = step.optimizer, step.partition
    params = list(subset.params.values()) if subset else optimizer.roster.get_params()
    is_trained = [param.requires_grad or param.grad is not None for param in params]
    key = list(map(id, params)), list(map(_get_attributes, params)), is_trained, optimizer.sharded_over == REPLICATED
    if cache.get("partition") is partition and cache["key"] == key:
        return cache["plan"]

    group_starts = [0, *accumulate(len(group["params"]) for group in optimizer.param_groups)]
    range_starts = [group_starts[each.group_index] + each.first for each in partition.ranges]
    slices = subset.slices if subset else _slice_all_params(range_starts, group_starts[-1])
    locations = [(x.range_index, x.offset + index, x.seed + index) for x in slices for index in range(x.length)]
    members, rest, specs = _find_members(step, locations, is_trained)
    # A scheduler may change a setting at every step, which leaves the chunks as they are.
    signature = key, range_starts, [member[1:] for member in members]
    if cache.get("signature") == signature:
        plan = cache["plan"]._replace(shaped_specs=specs)
    else:
        meshes = _plan_meshes(members, range_starts, are_replicated=key[-1] and sharding.is_distributed())
        plan = MatrixPlan(meshes, make_subset(rest, range_starts), specs)
    cache.update(partition=partition, key=key, signature=signature, plan=plan)
    return plan


def _slice_all_params(range_starts: list[int], count: int) -> list[ParamSlice]:
    pairs = zip(range_starts, [*range_starts[1:], count], strict=True)
    return [ParamSlice(index, 0, end - start, start) for index, (start, end) in enumerate(pairs)]


def _find_members(
    step: Step, locations: list[tuple[int, int, int]], is_trained: list[bool]
) -> tuple[list[Member], dict[int, Tensor], dict[int, Any]]:
    """`locations` has each parameter's range, its offset in that, and its index."""
    optimizer, partition = step.optimizer, step.partition
    members, rest, specs, registry = [], {}, {}, optimizer.roster
    specs_by_key: dict[Any, list[shaped.ShapedSpec]] = {}
    has_state = any(each and each.stores for each in partition.step_schedule.matrix_programs)
    owners = find_owners(registry, registry.get_groups()) if has_state and sharding.is_distributed() else {}
    for (range_index, offset, index), is_updated in zip(locations, is_trained, strict=True):
        param, layout, _ = info = partition.get_param_info(optimizer.param_groups, range_index, offset)
        variant = select_variant(partition.ranges[range_index].variants, param.dim())
        program = None if variant.error else partition.step_schedule.matrix_programs[variant.program_index]
        is_here = not is_dtensor(param) or param.device_mesh.get_coordinate() is not None  # type: ignore[attr-defined]
        if not (program and layout.matrices and is_updated and is_here and param.numel() and is_trainable(param)):
            rest[index] = param
            continue
        try:
            matrix_shape, state_numel = layout.matrices.get_matrix_shape(param), 0
            if program.stores:
                if (key := (layout, param.shape, param.dtype)) not in specs_by_key:
                    specs_by_key[key] = shaped.get_shaped_specs(info)
                specs[index] = info, specs_by_key[key]
                state_numel = sum(math.prod(shape) for _, _, shape in specs[index][1])
            members.append(Member(param, index, range_index, program, matrix_shape, owners.get(id(param)), state_numel))
        except ValueError as error:
            error.args = (f"{info.label.removeprefix('state[').removesuffix(']')}: {error}",)
            registry.add_param_names(error)
            raise
    return members, rest, specs


def _plan_meshes(members: list[Member], range_starts: list[int], are_replicated: bool) -> list[MeshPlan]:
    by_mesh: dict[Any, dict[Any, list[Member]]] = defaultdict(lambda: defaultdict(list))
    for member in members:
        param: Any = member.param
        # Each replica keeps its own state, so that any one of them can save it.
        is_shared = are_replicated and not is_dtensor(param) and not member.program.needs_step_counts
        mesh = param.device_mesh if is_on_several_ranks(param) else _WORLD if is_shared else _LOCAL
        by_mesh[mesh][member.program, unwrap_tensor(param, "a parameter").device].append(member)
    plans = []
    for key, by_program in by_mesh.items():
        mesh = None if isinstance(key, str) else key
        grid = None if key is _LOCAL else create_rank_grid(mesh)
        chunks = list(create_chunks(by_program.values(), grid, range_starts))
        counted = [member for each in by_program.values() for member in each if member.program.needs_step_counts]
        plans.append(MeshPlan(mesh, chunks, counted))
    return plans
