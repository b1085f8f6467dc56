"""Saves and loads state with a shape of its own.

For a DTensor, each of its tensors is spread from the owner over all ranks, and gathered again on loading. A checkpoint
thus has ordinary DTensors, and its codes are the same on any number of ranks. All ranks must save and load together.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from fused_optim.checkpoint import corruption
from fused_optim.distributed import ownership, sharding
from fused_optim.distributed.dtensors import get_local_shard
from fused_optim.groups import Group
from fused_optim.state import shaped
from fused_optim.state.param_registry import ParamInfo, ParamRegistry
from fused_optim.state.schema import StateSchema
from fused_optim.state.spec import State


def find_owners(registry: ParamRegistry, groups: list[Group]) -> dict[int, int]:
    """Returns the result of `assign_owners` for `groups`, which have their overrides attached."""
    return shaped.assign_owners(registry.iter_param_infos([group]) for group in groups)


def split_entries(entries: State, schema: StateSchema) -> tuple[State, State]:
    """Returns the ordinary entries, and those of the state with its own shape."""
    keys = schema.shaped.all_keys if schema.shaped else frozenset()
    return {key: x for key, x in entries.items() if key not in keys}, {
        key: x for key, x in entries.items() if key in keys
    }


def export_shaped_state(state: State, info: ParamInfo, schema: StateSchema, owners: dict[int, int]) -> State:
    """Returns the entries for a checkpoint. `state` is the live dict, and gets the state that it lacks."""
    specs, param = shaped.get_shaped_specs(info), info.param
    if shaped.is_owner(param, owners):
        encoded = shaped.ensure_shaped_state(state, info, specs, schema)
    else:
        state.update(shaped.make_placeholders(specs, param.device))
        encoded = {spec.name: shaped.convert_shaped_state(None, spec, shape, param.device) for spec, _, shape in specs}
    entries = {
        key: x for spec, _, _ in specs for key, x in spec.to_entries(encoded[spec.name]).items() if not x.is_meta
    }
    if ownership.is_on_several_ranks(param):
        return {key: _spread(tensor, param, shaped.is_owner(param, owners)) for key, tensor in entries.items()}
    return entries


def _spread(tensor: Tensor, param: Any, is_owner: bool) -> Tensor:
    from torch.distributed.tensor import Shard, distribute_tensor

    whole, mesh = tensor.clone() if is_owner else tensor.zero_(), param.device_mesh
    sharding.reduce_over_mesh(whole.view(-1).view(torch.uint8), mesh)  # Adding zeros to bytes is exact.
    if not whole.dim() or not whole.numel():
        return whole
    return distribute_tensor(whole, mesh, [Shard(0)] * mesh.ndim, src_data_rank=None)


def import_shaped_state(
    saved: State, info: ParamInfo, schema: StateSchema, owners: dict[int, int], holders: Collection[object]
) -> tuple[State, str | None]:
    """Returns this rank's new entries, and a description of any invalid value. `holders` is as for `clone_lazily`."""
    assert schema.shaped
    param, _, label = info
    whole = {key: get_local_shard(saved[key], None) for key in sorted(saved)}
    specs, entries, problem = shaped.get_shaped_specs(info), State(), None
    for spec, _, shape in specs:
        if not (source := shaped.parse_shaped_state(whole, spec, shape, schema.shaped, label)):
            raise ValueError(f"{label} lacks {spec.name!r}")
        if found := corruption.describe_invalid_moment(source, spec):
            problem = f"its {spec.name!r} holds {found}"
        if shaped.is_owner(param, owners):
            entries |= spec.to_entries(shaped.convert_shaped_state(source, spec, shape, param.device, holders))
    return entries or shaped.make_placeholders(specs, param.device), problem
