"""Converts between dotted keys, such as "exp_avg.int8", and the dict that a checkpoint has under "exp_avg".

A checkpoint thus has the keys of `optimizer.state`, which is where trainers' own loaders look.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fused_optim.state.schema import StateNaming, StateSchema
from fused_optim.state.spec import State

BLOCK_ORDER = "block_order"


@cache
def _get_nestable_keys(schema: StateSchema) -> dict[str, tuple[str, str]]:
    """Returns the outer and the inner key for each dotted key of any format."""
    moments = (*schema.moments, *(schema.shaped.moments if schema.shaped else ()))
    specs = (each for spec in moments if spec.kind.sign for each in StateNaming().iter_encodings(spec))
    keys = (key for spec in specs for key in (*spec.keys, f"{spec.torch_key}.{BLOCK_ORDER}") if "." in key)
    return {key: (key.partition(".")[0], key.partition(".")[2]) for key in keys}


@cache
def _get_migrated_keys(schema: StateSchema) -> dict[str, str]:
    """Returns each dotted key by the key that it had in format versions 1 to 3."""
    variances = tuple(spec.name for spec in schema.variances)
    return {
        inner if inner.startswith(variances) else f"{outer}_{inner}": key
        for key, (outer, inner) in _get_nestable_keys(schema).items()
    }


def migrate_key(key: str, schema: StateSchema) -> str:
    """Returns the dotted key for a key of format versions 1 to 3, and any other key as it is."""
    return _get_migrated_keys(schema).get(key, key)


def migrate_keys(state: State, schema: StateSchema) -> State:
    """Applies `migrate_key` to all keys."""
    return {migrate_key(key, schema): value for key, value in state.items()}


def nest_moments(flat: State, schema: StateSchema) -> State:
    """Each moment with blocks gets a copy of the block order, because safetensors rejects tensors that share memory."""
    nestable_keys, nested = _get_nestable_keys(schema), State()
    if nestable_keys.keys().isdisjoint(flat):
        return flat
    for key, value in flat.items():
        if key not in nestable_keys:
            nested[key] = value
            continue
        outer, inner = nestable_keys[key]
        nested.setdefault(outer, {})[inner] = value
    for key in schema.block_scale_keys.intersection(flat) if BLOCK_ORDER in flat else ():
        nested.pop(BLOCK_ORDER, None)
        nested[nestable_keys[key][0]][BLOCK_ORDER] = torch.as_tensor(flat[BLOCK_ORDER]).clone()
    return nested


def flatten_moments(saved: State, schema: StateSchema, label: str) -> State:
    """The inverse of `nest_moments`. It also takes dotted keys, and those of format versions 1 to 3."""
    nestable_keys, flat = _get_nestable_keys(schema), State()
    for key, value in saved.items():
        if not _is_nested_moment(key, value, schema):
            flat[migrate_key(key, schema)] = value
            continue
        for inner, tensor in value.items():
            if f"{key}.{inner}" not in nestable_keys:
                raise ValueError(f"{label}[{key!r}] has the key {inner!r}, which no state format has")
            flat[f"{key}.{inner}"] = tensor
    for key in [key for key in flat if key in nestable_keys and nestable_keys[key][1] == BLOCK_ORDER]:
        order = flat.pop(key)
        if _convert_to_list(flat.setdefault(BLOCK_ORDER, order)) != _convert_to_list(order):
            raise ValueError(f"{label} is corrupt: its {key!r} is {order}, but another moment's is {flat[BLOCK_ORDER]}")
    return flat


def has_checkpoint_keys(state: State, schema: StateSchema) -> bool:
    """Whether `flatten_moments` has to translate it, or it has a block order."""
    return any(
        _is_nested_moment(key, value, schema) or key in _get_migrated_keys(schema) or str(key).endswith(BLOCK_ORDER)
        for key, value in state.items()
    )


def _is_nested_moment(key: Any, value: Any, schema: StateSchema) -> bool:
    return isinstance(value, Mapping) and any(key in each.encodings for each in (schema, schema.shaped) if each)


def _convert_to_list(order: Any) -> Any:
    return order.tolist() if isinstance(order, Tensor) else order
