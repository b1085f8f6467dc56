"""Adapts the dict that torch.distributed.checkpoint is about to read into to what the checkpoint holds.

A load reads only the keys of that dict, and casts to its dtypes. But the keys and dtypes of our state depend on its
format, and a parameter may have state on one side only.
"""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_optim.checkpoint import group_remapping, nesting, resharding
from fused_optim.checkpoint.foreign.bitsandbytes import NESTED_KEY
from fused_optim.distributed.dtensors import wrap_as_dtensor
from fused_optim.integrations.dcp import flat_checkpoint, flat_keys
from fused_optim.integrations.dcp.flat_keys import select_prefix
from fused_optim.state.schema import StateSchema
from fused_optim.state.spec import MASTER_KEYS
from mta.runtime.tensors import is_dtensor


class StoredEntry(NamedTuple):
    """Describes one value in a checkpoint. Only a tensor has a shape and a dtype."""

    path: tuple[Any, ...]
    shape: torch.Size | None
    dtype: torch.dtype | None


Stored = Mapping[str, StoredEntry]
"""By their dotted keys."""
Template = MutableMapping[Any, Any]

SCHEMAS: dict[StateSchema, None] = {}
"""An ordered set of those of all optimizers so far, because torch reads a checkpoint without its optimizer."""


def describe_entries(metadata: Any) -> Stored:
    """Returns those of torch's `metadata` in the order of saving, which a flattened checkpoint's indices refer to."""
    entries, paths = metadata.state_dict_metadata, metadata.planner_data
    paths = paths if isinstance(paths, Mapping) else {}

    def describe_entry(key: str) -> StoredEntry:
        shape = getattr(entries[key], "size", None)
        return StoredEntry(paths.get(key, ()), shape, None if shape is None else entries[key].properties.dtype)

    return {key: describe_entry(key) for key in {**paths, **entries} if key in entries}


def _select_schema(keys: Iterable[str]) -> StateSchema:
    """Returns the one that knows most of `keys`. One class's moment may be another's factored state or scalar."""
    names = {key.removeprefix(f"{NESTED_KEY}.") for key in keys}

    def count_known_keys(schema: StateSchema) -> tuple[int, int]:
        known = {*(spec.key for spec in schema.specs.values()), *schema.value_keys}
        return sum(nesting.migrate_key(name, schema) in known for name in names), len(schema.value_keys)

    return max(reversed(SCHEMAS), key=count_known_keys)


def adapt_template(template: Template, stored: Stored, is_partial: bool) -> None:
    """It changes only the parts that our optimizers made. With `is_partial`, state that was not saved stays."""
    for prefix, part in list(iter_optimizer_dicts(template)):
        if _is_nested(part):
            _adapt_nested(part, select_prefix(stored, prefix), is_partial)
        else:
            _adapt_flat(part, select_prefix(stored, prefix), is_partial, is_outermost=not prefix)


def record_order(template: Template, stored: Stored) -> None:
    """Records in each flattened group of the template what follows from the order of saving."""
    for prefix, part in iter_optimizer_dicts(template):
        groups = [f"param_groups.{name}" for name in flat_checkpoint.get_saved_names(part)]
        for index, (group, keys) in enumerate(flat_keys.group_by_prefix(select_prefix(stored, prefix), groups).items()):
            part.setdefault(group, {})[flat_checkpoint.SAVED_INDEX] = index
            part[group][flat_checkpoint.IS_SEPARATED] = flat_checkpoint.is_separated(keys)


def make_targets(stored: Stored, present: Mapping[str, Any], param: Any = None) -> dict[str, Any]:
    """Returns what to read one state or one group into. If `param` is a DTensor, the state is sharded like it."""
    schema = _select_schema([*stored, *present])
    entries = nesting.migrate_keys(dict(stored), schema)
    moment_keys = (resharding.get_value_keys(schema) | resharding.get_scale_keys(schema)) - MASTER_KEYS
    moments = {key: value for key, value in present.items() if key.removeprefix(f"{NESTED_KEY}.") in moment_keys}
    if not all(key in entries and _matches(value, entries[key]) for key, value in moments.items()):
        present = {}  # These are the live tensors, and a step count must not get there without its moments.
    shapes = {key: entry.shape for key, entry in entries.items() if entry.shape is not None}
    local_shapes = resharding.get_local_shapes(shapes, param, schema) if is_dtensor(param) else {}
    if local_shapes is None:  # Each rank reads it whole.
        present, local_shapes = {}, {}

    def make_target(key: str, entry: StoredEntry) -> Any:
        if key not in shapes or _matches(present.get(key), entry):
            return present.get(key)
        # On the CPU, because the optimizer moves and converts one tensor at a time.
        local = torch.empty(local_shapes.get(key, shapes[key]), dtype=entry.dtype, device="cpu")
        return wrap_as_dtensor(local, param, entry.shape) if key in local_shapes else local

    return {key: make_target(nesting.migrate_key(key, schema), entry) for key, entry in stored.items()}


def _matches(value: Any, entry: StoredEntry) -> bool:
    if entry.shape is None:
        return not isinstance(value, Tensor)
    if not isinstance(value, Tensor) or value.size() != entry.shape:
        return False
    is_widened = value.dtype == torch.float32 and entry.dtype in (torch.float16, torch.bfloat16)
    return is_widened or value.dtype == entry.dtype


def _adapt_entries(entries: Mapping[str, Any], stored: Stored) -> dict[str, Any]:
    """Takes and returns nested entries."""
    # We do not have the parameter here, but its moments are sharded like it. All other state has fewer dimensions.
    schema = _select_schema(present := flat_keys.flatten_dict(entries))
    keys = [key for key, value in present.items() if key in schema.value_keys and isinstance(value, Tensor)]
    prototypes = (_get_value_prototype(present, key, schema) for key in keys)
    targets = make_targets(stored, present, max(prototypes, key=Tensor.dim, default=None))
    return flat_keys.unflatten_dict(targets, stored)


def _get_value_prototype(present: Mapping[str, Any], key: str, schema: StateSchema) -> Any:
    """Returns a tensor that has the shape of this moment's values, and is sharded like them."""
    codes = present[key]
    # A matrix has scales of its own shape exactly if its codes are unpacked.
    if key not in schema.packed_keys or not is_dtensor(codes) or codes.dim() != 2:
        return codes
    if getattr(present.get(f"{key}_scales"), "shape", None) == codes.shape:
        return codes
    rows, columns = codes.to_local().shape
    return wrap_as_dtensor(torch.empty(rows, 2 * columns, device="meta"), codes, (len(codes), 2 * codes.shape[1]))


def _is_nested(part: Template) -> bool:
    groups = part.get("param_groups")
    return (
        isinstance(part.get("state"), dict)
        and isinstance(groups, list)
        and any(map(group_remapping.is_saved_by_us, groups))
    )


def iter_optimizer_dicts(container: Any, prefix: str = "") -> Iterator[tuple[str, Template]]:
    """Yields each dict in which one of our optimizers has its checkpoint, with its dotted key."""
    if isinstance(container, MutableMapping) and (_is_nested(container) or flat_checkpoint.get_saved_names(container)):
        yield prefix, container
    if isinstance(container, Mapping | list):
        for key, value in container.items() if isinstance(container, Mapping) else enumerate(container):
            yield from iter_optimizer_dicts(value, f"{prefix}.{key}" if prefix else str(key))


def get_states(part: Template) -> Mapping[Any, Any]:
    """Returns the state of each parameter in one of those dicts, by the parameter's key."""
    if _is_nested(part):
        return part["state"]
    return flat_checkpoint.get_entries(part, {f"state.{name}": name for name in flat_checkpoint.get_saved_names(part)})


def _adapt_nested(part: Template, stored: Stored, is_partial: bool) -> None:
    groups, state = part["param_groups"], part["state"]
    stored_groups = get_stored_groups(stored)
    if not stored_groups:
        return
    keys = [key for group in groups if group_remapping.is_saved_by_us(group) for key in group["params"]]
    _check_key_type(keys, select_prefix(stored, "state"))
    stored_state = flat_keys.group_by_prefix(stored, (f"state.{key}" for key in keys))
    for key in keys:
        if entries := stored_state.get(f"state.{key}"):
            adapted = _adapt_entries(state.pop(key, {}), entries)
            # torch puts whatever is not a tensor under the text of its key.
            has_only_tensors = all(entry.shape is not None for entry in entries.values())
            state[key if has_only_tensors else str(key)] = adapted
        elif not is_partial:
            state.pop(key, None)
    for index, stored_group in enumerate(stored_groups):
        if index == len(groups):
            groups.append(_adapt_entries({}, stored_group))
        elif group_remapping.is_saved_by_us(groups[index]):
            groups[index] = _adapt_entries(groups[index], stored_group)


def get_stored_groups(stored: Stored) -> list[Stored]:
    """Returns none if the checkpoint is flattened."""
    prefixes: list[str] = []
    while f"param_groups.{len(prefixes)}.params" in stored:
        prefixes.append(f"param_groups.{len(prefixes)}")
    found = flat_keys.group_by_prefix(stored, prefixes)
    return [found[prefix] for prefix in prefixes]


def _check_key_type(keys: list[Any], stored_state: Stored) -> None:
    owners = (flat_keys.split_key(key, entry.path)[0] for key, entry in stored_state.items())
    is_by_index = any(owner.isdigit() and owner not in keys for owner in owners)
    if keys and stored_state and is_by_index != isinstance(keys[0], int):
        raise ValueError(
            "one of the checkpoint and the dict to load it into comes from get_state_dict, which uses names, and the "
            "other from the optimizer's state_dict, which uses indices. fused_optim.load_distributed_checkpoint "
            "reads both kinds"
        )


def _adapt_flat(part: Template, stored: Stored, is_partial: bool, is_outermost: bool) -> None:
    """torch copies the outermost dict, and returns only the values of the keys that it had."""
    names = flat_checkpoint.get_saved_names(part)
    prefixes = {f"{section}.{name}": f"{section}.{name}" for section in ("state", "param_groups") for name in names}
    present, stored_entries = flat_keys.group_by_prefix(part, prefixes), flat_keys.group_by_prefix(stored, prefixes)
    entries = flat_checkpoint.get_entries(part, prefixes)
    for name in names:
        if f"param_groups.{name}" not in stored_entries:
            continue
        for prefix in (f"state.{name}", f"param_groups.{name}"):
            if prefix in stored_entries or not is_partial:
                adapted = _adapt_entries(entries.get(prefix, {}), stored_entries.get(prefix, {}))
                flat_checkpoint.put_entries(part, prefix, adapted, present.get(prefix, {}), is_outermost)


def migrate_flat_keys(template: Template) -> None:
    """Gives flattened state of format versions 1 to 3 the keys that torchtitan looks for."""
    for outer_prefix, part in iter_optimizer_dicts(template):
        prefixes = {f"state.{name}": f"state.{name}" for name in flat_checkpoint.get_saved_names(part)}
        present = flat_keys.group_by_prefix(part, prefixes)
        for prefix, entries in flat_checkpoint.get_entries(part, prefixes).items() if outer_prefix else ():
            schema = _select_schema(flat_keys.flatten_dict(entries))
            migrated = nesting.nest_moments(nesting.flatten_moments(entries, schema, prefix), schema)
            flat_checkpoint.put_entries(part, prefix, migrated, present.get(prefix, {}))
