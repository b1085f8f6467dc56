"""Turns what torch's `state_dict` has packed into a checkpoint of plain tensors."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fused_optim.checkpoint import shaped_state
from fused_optim.checkpoint.nesting import nest_moments
from fused_optim.checkpoint.saved_groups import save_group
from fused_optim.options.schema import OptionSchema
from fused_optim.state.conversion import convert_to_entries, drop_stale_masters
from fused_optim.state.layout import PLAIN_TYPES
from fused_optim.state.shaped import get_shaped_specs, has_shaped_state, prepare_missing_state
from fused_optim.state.spec import MASTER_KEYS, State
from fused_optim.state.store import StateStore
from mta.runtime.launch import has_only_plain_tensors


def _needs_no_conversion(store: StateStore) -> bool:
    """Whether each parameter is plain, and has one plain tensor for each spec of a layout that all share."""
    registry = store.registry
    with contextlib.suppress(TypeError, ValueError):  # State that no step would accept can still be saved.
        layout, *others = {layout for group in registry.param_groups for layout in registry.get_layouts(group)}
        if not others and not registry.overrides and set(map(type, store.state)) <= PLAIN_TYPES:
            return layout.is_plain[False] and has_only_plain_tensors(store.state.values(), layout.keys)
    return False


def _add_missing_moments(store: StateStore) -> None:
    """Creates the moments that were enabled or deleted since the last step. Loading rejects state without them."""
    with contextlib.suppress(TypeError, ValueError):  # State that no step would accept can still be saved.
        incomplete = [
            info
            for info in store.registry.iter_param_infos()
            if (state := store.state.get(info.param))
            and any(store.schema.get_view_key(spec) not in state for spec in info.layout.moments)
            and not store.hooks.is_saved_form(state)
        ]
        if incomplete:
            store.ensure_state(incomplete)


def _export_shaped_states(store: StateStore) -> dict[int, State]:
    """Returns the entries by the parameter's id. A rank without state for a DTensor still joins its collectives."""
    if not store.schema.shaped:
        return {}
    owners, entries = shaped_state.find_owners(store.registry, store.registry.get_groups()), {}
    for info in filter(has_shaped_state, store.registry.iter_param_infos()):
        state = store.state.get(info.param, {})
        if (state and not store.hooks.is_saved_form(state)) or id(info.param) in owners:
            if state:
                prepare_missing_state(state, info, get_shaped_specs(info), store)
            entries[id(info.param)] = shaped_state.export_shaped_state(state or {}, info, store.schema, owners)
    return entries


def save_checkpoint(
    store: StateStore, schema: OptionSchema, packed: dict[str, Any], export_state: Callable[[Tensor, State], State],
    has_export_hook: bool,
) -> dict[str, Any]:  # fmt: skip
    """Returns a converted copy of `packed`. A subclass's own `export_state` is called for every parameter."""
    pairs = list(zip(store.registry.get_groups(), packed["param_groups"], strict=True))
    groups = [save_group(saved, group.get("overrides", ()), schema) for group, saved in pairs]
    if not has_export_hook and _needs_no_conversion(store):
        state = dict(zip(packed["state"], map(dict.copy, packed["state"].values()), strict=True))
        return packed | {"state": state, "param_groups": groups}
    _add_missing_moments(store)  # `packed` has the live dicts, and so it gets them too.
    store.wait_for_paged_state()
    state = dict(packed["state"])
    keys = [key for _, saved in pairs for key in saved["params"]]
    shaped_entries = _export_shaped_states(store)
    for param, key in zip(store.registry.get_params(), keys, strict=True):
        if state.get(key) and not store.hooks.is_saved_form(state[key]):
            entries = drop_stale_masters(convert_to_entries(state[key], store.schema), param)
            if id(param) in shaped_entries:
                entries = shaped_state.split_entries(entries, store.schema)[0]
            state[key] = nest_moments(export_state(param, entries) | shaped_entries.get(id(param), {}), store.schema)
    return packed | {"state": state, "param_groups": groups}


def decode_saved_state(store: StateStore, param: Tensor, saved: State) -> State:
    """Returns `saved` with fp32 values in place of codes and scales. fp32 also holds a master's remainder exactly."""
    parsed = store.parse_saved(saved, param, "the saved state")
    state = {key: value.float() if key in MASTER_KEYS else value for key, value in parsed.rest.items()}
    for name, moment in parsed.moments.items():
        state |= store.schema.specs[name].decode_to_entries(moment, param.device)
    return state
