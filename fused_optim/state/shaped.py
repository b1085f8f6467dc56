"""State with a shape of its own. For a DTensor only one rank, its owner, has it; the others have empty tensors."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from operator import attrgetter, countOf
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fused_optim.distributed import ownership
from fused_optim.state.conversion import convert_to_entries, convert_to_view
from fused_optim.state.moment_tensor import MomentTensor
from fused_optim.state.param_registry import ParamInfo, is_trainable
from fused_optim.state.parsing import parse_state
from fused_optim.state.schema import StateSchema
from fused_optim.state.spec import State, StateSpec
from fused_optim.state.store import StateStore
from mta.formats.encoded import Encoded, convert_format
from mta.formats.registry import FORMATS
from mta.runtime.copy_on_write import clone_lazily, materialize, shared_storage_ids

ShapedSpec = tuple[StateSpec, tuple[int, ...], tuple[int, ...]]
"""An item of `MatrixLayout.get_shaped_specs`."""
_get_metadata = attrgetter("dtype", "layout", "shape", "device", "requires_grad")


def has_shaped_state(info: ParamInfo) -> bool:
    """Whether the parameter's rule uses any."""
    return bool(info.layout.matrices and info.layout.matrices.specs) and is_trainable(info.param)


def get_shaped_specs(info: ParamInfo) -> list[ShapedSpec]:
    """Returns none unless `has_shaped_state` holds."""
    return info.layout.matrices.get_shaped_specs(info.param) if info.layout.matrices and has_shaped_state(info) else []


def assign_owners(infos_by_group: Iterable[Iterable[ParamInfo]]) -> dict[int, int]:
    """Returns the owner of each DTensor's state, by the parameter's id. A new group changes none of them."""
    balancers, owners = defaultdict[Any, ownership.LoadBalancer](ownership.LoadBalancer), {}
    for infos in infos_by_group:
        costs = {
            param: ownership.estimate_cost(param.numel(), layout.matrices.get_matrix_shape(param))
            for param, layout, _ in filter(has_shaped_state, infos)
            if layout.matrices and ownership.is_on_several_ranks(param)
        }
        param: Any
        for param in sorted(costs, key=costs.__getitem__, reverse=True):
            owners[id(param)] = balancers[param.device_mesh].assign(costs[param], ownership.get_mesh_ranks(param))
    return owners


def is_owner(param: Tensor, owners: dict[int, int]) -> bool:
    """`owners` is the result of `assign_owners`."""
    return id(param) not in owners or owners[id(param)] == dist.get_rank()


def parse_shaped_state(entries: State, spec: StateSpec, shape: Any, schema: StateSchema, label: str) -> Encoded | None:
    """Validates one state in any format. `schema` is that of the state with its own shape."""
    entries = {key: entries[key] for key in schema.keys_by_name[spec.name] if key in entries}
    template = torch.empty(shape, dtype=torch.float32, device="meta")
    found = schema.find_encoding(entries, schema.specs[spec.name], label)
    if found and found.meta_key:
        entries.setdefault(found.meta_key, template)  # A checkpoint has only the flat codes.
    return parse_state(entries, template, schema, [schema.specs[spec.name]], label).moments.get(spec.name)


def convert_shaped_state(
    source: Encoded | None, spec: StateSpec, shape: Any, device: torch.device, holders: Collection[object] = ()
) -> Encoded:
    """Returns a copy in the format of `spec`, or the initial value. `holders` is as for `clone_lazily`."""
    if source and source.format == spec.format:
        tensors = [each.to(device).contiguous() for each in source.get_tensors()]
        is_new = [new is not old for new, old in zip(tensors, source.get_tensors(), strict=True)]
        copies = (
            x if flag else clone_lazily(x, holders) if holders else x.clone()
            for x, flag in zip(tensors, is_new, strict=True)
        )
        return source.replace_tensors(list(copies))
    template = torch.empty(shape, dtype=torch.float32, device="meta")
    codes = torch.zeros(spec.format.get_code_shape(shape), dtype=spec.format.dtype, device=device)
    scales = spec.format.make_zero_scales(codes.new_empty(()).expand(shape))
    result = Encoded(spec.format, codes, scales, template if spec.format.is_packed else None)
    if source or spec.initial:
        values = (
            source.to(device).decode() if source else codes.new_full(shape, float(spec.initial), dtype=torch.float32)
        )
        convert_format(Encoded(FORMATS["fp32"], values.contiguous()), result)
    return result


def make_placeholders(specs: list[ShapedSpec], device: torch.device) -> State:
    """Returns what the other ranks have in `optimizer.state`, so that all ranks have the same keys."""
    return {spec.name: torch.empty(0, dtype=torch.float32, device=device) for spec, _, _ in specs}


def _are_values_ready(values: list[Any], spec: StateSpec, shape: tuple[int, ...], device: torch.device) -> bool:
    """This runs for all state at every step, so it loops with builtins."""
    if spec.aux_key:
        if not all(type(x) is MomentTensor and x.whole_store and x.store.tag is spec.tag for x in values):
            return False
        if any(value.store.encoded.template.shape != shape for value in values):
            return False
        values = [value.store.encoded.data for value in values]
        shape = values[0].shape
    elif set(map(type, values)) != {Tensor}:
        return False
    expected = spec.format.dtype, torch.strided, shape, device, False
    return (
        countOf(map(_get_metadata, values), expected) == len(values)
        and all(map(Tensor.is_contiguous, values))
        and min(map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, values))) >= values[0].nbytes
    )


def get_encoded(value: Any, spec: StateSpec) -> Encoded:
    """Returns the tensors of a value that `ensure_shaped_state` has accepted or created."""
    return value.store.encoded if spec.aux_key else Encoded(spec.format, value)


def prepare_missing_state(state: State, info: ParamInfo, specs: list[ShapedSpec], store: StateStore) -> bool:
    """Runs on every rank, before a state that a setting has enabled is created. Returns whether the count restarts."""
    assert store.schema.shaped
    keys_by_name = store.schema.shaped.keys_by_name
    if not (missing := [spec for spec, _, _ in specs if keys_by_name[spec.name].isdisjoint(state)]):
        return False
    with torch.inference_mode(False):
        store.hooks.prepare_state([info])
    if restarts_count := any(spec.restarts_count for spec in missing):
        materialize(store.counters[info.param]["step"]).zero_()
    return restarts_count


def are_states_ready(states: list[State], specs: list[ShapedSpec], device: torch.device) -> bool:
    """Whether `ensure_shaped_state` has nothing to create, convert or materialize in any of `states`."""
    return not shared_storage_ids and all(
        _are_values_ready([state.get(spec.name) for state in states], spec, shape, device) for spec, _, shape in specs
    )


@torch.inference_mode(False)  # The state outlives that mode.
def ensure_shaped_state(
    state: State, info: ParamInfo, specs: list[ShapedSpec], schema: StateSchema
) -> dict[str, Encoded]:
    """On the owner: creates or converts what `state` lacks, and returns tensors that may be written."""
    assert schema.shaped
    found, device = {}, info.param.device
    for spec, _, shape in specs:
        if _are_values_ready([state.get(spec.name)], spec, shape, device):
            encoded = get_encoded(state[spec.name], spec)
        else:
            entries = convert_to_entries(state, schema)
            if math.prod(shape) and getattr(state.get(spec.name), "shape", None) == (0,):
                raise ValueError(f"{info.label}[{spec.name!r}] is on another rank. Resume from a checkpoint to move it")
            source = parse_shaped_state(entries, spec, shape, schema.shaped, info.label)
            encoded = convert_shaped_state(source, spec, shape, device)
            for key in schema.shaped.keys_by_name[spec.name] - {spec.name}:
                state.pop(key, None)
            state.update(convert_to_view(spec.to_entries(encoded), schema.shaped))
        for tensor in encoded.get_tensors():
            materialize(tensor)
        found[spec.name] = encoded
    return found
