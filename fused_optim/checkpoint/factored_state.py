"""Converts state with a value per row or column between this rank's shard and the whole that a checkpoint holds."""

from typing import Any

import torch
from torch import Tensor

from fused_optim.distributed.dtensors import get_local_shard, get_reduced_placements, wrap_as_dtensor
from fused_optim.state.schema import StateSchema
from fused_optim.state.spec import State, StateSpec
from mta.runtime.tensors import is_dtensor, unwrap_tensor


def _find_factored_specs(state: State, param: Tensor, schema: StateSchema) -> list[StateSpec]:
    return [spec for spec in schema.factored if param.dim() >= 2 and isinstance(state.get(spec.key), Tensor)]


def _make_template(param: Any, spec: StateSpec) -> Tensor:
    """Returns a meta DTensor that is sharded as this state of `param` is."""
    placements = param.placements
    for dim in spec.get_reduced_dims(param.dim()):
        placements = get_reduced_placements(placements, dim)
    local = torch.empty(spec.get_shape(param._local_tensor.shape), device="meta")
    return wrap_as_dtensor(local, param, spec.get_shape(param.shape), placements)


def export_factored_state(entries: State, param: Tensor, schema: StateSchema) -> State:
    """Returns the factored state of a DTensor as DTensors, which share the live memory."""
    exported = {}
    for spec in _find_factored_specs(entries, param, schema) if is_dtensor(param) else ():
        local = unwrap_tensor(entries[spec.key], spec.key).reshape(spec.get_shape(unwrap_tensor(param, "param").shape))
        exported[spec.key] = wrap_as_dtensor(local, _make_template(param, spec))
    return exported


def get_local_factored_state(saved: State, param: Tensor, schema: StateSchema, label: str) -> State:
    """Returns this rank's shards. The saved tensors may be whole, DTensors, or those shards already."""
    shards = {}
    for spec in _find_factored_specs(saved, param, schema):
        value, shape, dims = saved[spec.key], spec.get_shape(param.shape), spec.get_reduced_dims(param.dim())
        # torch's Adafactor keeps the dimension that it has reduced.
        if value.shape == tuple(1 if dim in dims else size for dim, size in enumerate(param.shape)):
            for dim in dims:
                value = value.squeeze(dim)
        if value.shape != shape and (is_dtensor(value) or not is_dtensor(param)):
            raise ValueError(f"{label}[{spec.key!r}] has shape {tuple(value.shape)}; expected {shape}")
        shards[spec.key] = get_local_shard(value, _make_template(param, spec) if is_dtensor(param) else param)
    return shards
