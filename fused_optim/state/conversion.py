"""Converts one parameter's state between its view and its entries.

The view is what `optimizer.state` holds: one tensor per moment, under torch's key. The entries are the codes and scales
themselves, under the checkpoint keys, which name their format.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from fused_optim.state.dim_order import get_dim_order, make_empty
from fused_optim.state.moment_store import MomentStore
from fused_optim.state.moment_tensor import MomentTensor
from fused_optim.state.schema import StateSchema
from fused_optim.state.spec import MASTER_KEYS, MASTERS, State
from mta.runtime.tensors import unwrap_tensor


def convert_to_view(entries: State, schema: StateSchema, paged_for: torch.device | None = None) -> State:
    """`paged_for` is the GPU whose kernels write the moments, if they are paged."""
    if schema.shaped:
        entries = convert_to_view(entries, schema.shaped)
    if schema.master_key:
        entries = {schema.master_key if key in MASTER_KEYS else key: value for key, value in entries.items()}
    if schema.stacked_keys:
        return _stack_entries(entries, schema, paged_for)
    if not schema.wraps_moments or (not paged_for and schema.wrapped_keys.isdisjoint(entries)):
        return entries
    specs, stores, replacements = schema.find_encodings(entries), dict[str, MomentStore](), dict[str, State]()
    for spec in specs:
        if paged_for or schema.needs_wrapper(spec, specs):
            encoded = spec.from_entries(entries)
            stores[spec.name] = MomentStore(spec, encoded, paged_for or encoded.data.device)
            replacements |= {key: {} for key in spec.keys}
            replacements[spec.key] = {spec.torch_key: MomentTensor(stores[spec.name])}
    for spec in specs:
        if spec.mean_name:
            stores[spec.name].set_mean(stores[spec.mean_name])
    return {new: value for key, old in entries.items() for new, value in replacements.get(key, {key: old}).items()}


def convert_to_entries(view: State, schema: StateSchema) -> State:
    """The result shares the codes. A moment whose codes could not hold an edit comes as fp32 values."""
    if schema.master_key and schema.master_key in view:
        master = MASTERS[torch.float16 if view[schema.master_key].is_floating_point() else torch.bfloat16]
        view = {master.key if key == schema.master_key else key: value for key, value in view.items()}
    if schema.stacked_keys:
        return _unstack_entries(view, schema)
    if MomentTensor not in map(type, view.values()):
        return view
    entries = State()
    for key, value in view.items():
        if not isinstance(value, MomentTensor):
            entries[key] = value
        elif (spec := value.store.spec) and _has_valid_codes(view, key, schema):
            entries |= spec.to_entries(value.store.encoded)
        else:
            entries[key] = value.decode()
    return entries


def _stack_entries(entries: State, schema: StateSchema, paged_for: torch.device | None) -> State:
    view = dict(entries)
    for keys in schema.stacked_keys.items():
        if keys[0] in view and keys[1] in view:
            first, second = map(view.pop, keys)
            order = (0, *(dim + 1 for dim in get_dim_order(first)))
            device = paged_for if paged_for and first.is_cpu else first.device
            like = torch.empty((), device=device).expand(2, *first.shape)
            stack = view[keys[0]] = make_empty(like, order, first.dtype, paged=device != first.device)
            view |= {schema.slice_keys[keys[index]]: stack[index].copy_(x) for index, x in enumerate((first, second))}
    return view


def _unstack_entries(view: State, schema: StateSchema) -> State:
    """The stack has the values, also after the user has replaced it."""
    entries = {key: value for key, value in view.items() if key not in schema.slice_keys.values()}
    for first, second in schema.stacked_keys.items():
        if second not in entries and isinstance(stack := entries.get(first), Tensor) and stack.shape[:1] == (2,):
            entries[first], entries[second] = stack[0], stack[1]
    return entries


def drop_stale_slices(views: Iterable[State], schema: StateSchema) -> None:
    """Removes the slices of each stack that the user has replaced, so that the step makes them from the new one."""
    for view in views:
        for keys in schema.stacked_keys.items():
            stack = view.get(keys[0])
            for key in map(schema.slice_keys.__getitem__, keys):
                if key in view and (stack is None or view[key].untyped_storage() is not stack.untyped_storage()):
                    del view[key]


def _has_valid_codes(view: State, key: str, schema: StateSchema) -> bool:
    """False for a moment that the user has sliced, moved to another key, or separated from its mean."""
    store = view[key].store
    is_known = any(store.spec.key in each.value_keys for each in (schema, schema.shaped) if each)
    if not view[key].whole_store or store.spec.torch_key != key or not is_known:
        return False
    if store.mean is None:
        return True
    mean = view.get(store.spec.mean_name)
    return isinstance(mean, MomentTensor) and bool(mean.whole_store) and store.mean.has_same_codes(mean.store)


def reuse_moment_tensors(old_view: State, new_view: State) -> None:
    """Puts the old MomentTensor objects back with the new values, since a trainer may hold them."""
    for key, old in old_view.items():
        new = new_view.get(key)
        if isinstance(old, MomentTensor) and isinstance(new, MomentTensor) and old.redirect_to(new):
            new_view[key] = old


def mark_as_captured(views: Iterable[State]) -> None:
    """Records on each moment that a CUDA graph holds the address of its codes."""
    for view in views:
        for value in view.values():
            if isinstance(value, MomentTensor):
                value.store.is_captured = True


def drop_stale_masters(entries: State, param: Tensor) -> State:
    """Omits a master that no longer matches `param`. Code that resizes or casts a parameter leaves one behind."""
    if MASTER_KEYS.isdisjoint(entries):
        return entries
    local = unwrap_tensor(param, "a parameter")
    expected_key = MASTERS[local.dtype].key if local.dtype in MASTERS else None
    keys = [key for key in MASTER_KEYS if isinstance(entries.get(key), Tensor)]
    stale = [key for key in keys if key != expected_key or unwrap_tensor(entries[key], key).shape != local.shape]
    return {key: value for key, value in entries.items() if key not in stale} if stale else entries
