"""Saves each rank's own scalars of sharded parameters, such as the step count of a shard that has missed steps.

torch takes a plain tensor to be the same on all ranks, and keeps one rank's. So each rank adds an entry of its own.
"""

import json
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fused_optim.integrations.dcp import flat_keys, load_template
from mta.runtime.tensors import is_dtensor


def _get_entry_key() -> str | None:
    """With another number of ranks, the shards are different ones."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    return f"fused_optim_scalars_of_rank_{dist.get_rank()}_of_{dist.get_world_size()}"


def _iter_states(state_dict: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yields each parameter's state with its dotted key."""
    for prefix, part in load_template.iter_optimizer_dicts(state_dict):
        for key, state in load_template.get_states(part).items():
            yield f"{prefix}.state.{key}".removeprefix("."), state


def collect_scalars(state_dict: Any) -> dict[str, str]:
    """Returns this rank's entry, if `state_dict` has sharded state of our optimizers."""
    if not (entry_key := _get_entry_key()):
        return {}
    keys = {
        spec.key for schema in load_template.SCHEMAS for spec in schema.specs.values() if spec.granularity.is_scalar
    }
    scalars = {
        f"{prefix}.{key}": state[key].tolist()
        for prefix, state in _iter_states(state_dict)
        if any(map(is_dtensor, flat_keys.flatten_dict(state).values()))
        for key in state.keys() & keys
        if type(state[key]) is Tensor
    }
    return {entry_key: json.dumps(scalars, sort_keys=True)} if scalars else {}


def make_target(stored: load_template.Stored) -> dict[str, Any]:
    """Returns what to add to a template to read this rank's entry, if the checkpoint has one."""
    return {key: ""} if (key := _get_entry_key()) and key in stored else {}


def pop_scalars(loaded: MutableMapping[str, Any]) -> dict[str, Any]:
    """Removes this rank's entry, and returns its values by their dotted keys."""
    return json.loads(loaded.pop(key, "{}")) if (key := _get_entry_key()) else {}


def restore_scalars(loaded: Mapping[str, Any], scalars: Mapping[str, Any]) -> None:
    """Writes `scalars` into the tensors that `loaded` has under the same dotted keys."""
    for key in filter(scalars.__contains__, loaded):
        loaded[key].copy_(torch.tensor(scalars[key], device="cpu"))
