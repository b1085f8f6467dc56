"""Wraps the functions of torch.distributed.checkpoint that would lose part of our checkpoints.

They assume that a checkpoint has the format and the memory of the live state, that a scalar is the same on all ranks,
and that a group holds nothing for single parameters.
Other optimizers still go through torch's own code.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fused_optim import patching
from fused_optim.checkpoint import group_remapping
from fused_optim.checkpoint.saved_state import DeferredState
from fused_optim.integrations.dcp import flat_checkpoint, flat_keys, in_place, load_template, shard_scalars
from fused_optim.state.param_registry import is_trainable
from fused_optim.state.store import StateStore
from mta.caching import cache_once

Original = Callable[..., Any]
_MODULE = "torch.distributed.checkpoint.state_dict"


def patch_state_initialization() -> None:
    """This must precede the first optimizer, because trainers import that function by name at startup."""
    patching.wrap_on_import(_MODULE, {"_init_optim_state": _init_state})


@cache_once
def patch_checkpoints() -> None:
    """Wraps the other functions, now or when their modules are imported."""
    patching.wrap_on_import(
        _MODULE, {"_flatten_optim_state_dict": _flatten_state, "_load_optim_state_dict": _load_state}
    )
    patching.wrap_on_import(
        "torch.distributed.checkpoint.default_planner",
        {"DefaultLoadPlanner.set_up_planner": _set_up_load, "DefaultSavePlanner.set_up_planner": _set_up_save},
    )
    patching.wrap_on_import("torch.distributed.checkpoint.state_dict_loader", {"_load_state_dict": _read_checkpoint})


def _set_up_save(
    original: Original, self: Any, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False
) -> None:
    scalars = shard_scalars.collect_scalars(state_dict)
    original(self, {**state_dict, **scalars} if scalars else state_dict, storage_meta, is_coordinator)


def _set_up_load(
    original: Original, self: Any, state_dict: Any, metadata: Any = None, is_coordinator: bool = False
) -> None:
    if metadata is None or not any(load_template.iter_optimizer_dicts(state_dict)):
        return original(self, state_dict, metadata, is_coordinator)
    stored = load_template.describe_entries(metadata)
    load_template.adapt_template(state_dict, stored, getattr(self, "allow_partial_load", False))
    state_dict.update(shard_scalars.make_target(stored))
    original(self, state_dict, metadata, is_coordinator)
    load_template.record_order(state_dict, stored)  # Last, or the planner would look for those keys in the checkpoint.


def _read_checkpoint(original: Original, state_dict: Any, *args: Any, **kwargs: Any) -> None:
    if not any(load_template.iter_optimizer_dicts(state_dict)):
        return original(state_dict, *args, **kwargs)
    owners = in_place.find_owners(state_dict)
    original(state_dict, *args, **kwargs)
    shard_scalars.restore_scalars(flat_keys.flatten_dict(state_dict), shard_scalars.pop_scalars(state_dict))
    load_template.migrate_flat_keys(state_dict)
    for owner in owners:
        in_place.load_state(owner)


def _init_state(original: Original, optim: Any) -> None:
    """Gives every trainable parameter its state, unless training has begun.

    torch takes a step to make the state, and makes none if there is any state or gradient already.
    """
    fused = getattr(optim, "optimizer", optim)  # Accelerate wraps it.
    if not isinstance(store := getattr(fused, "state_store", None), StateStore):
        original(optim)
    elif not any(counter.get("step", 0) for counter in store.counters.values()):
        infos = [
            each for each in store.registry.iter_param_infos() if each.param.requires_grad and is_trainable(each.param)
        ]
        with store.registry.annotate_errors():
            store.ensure_state([info for info in infos if not store.state.get(info.param)])


def _flatten_state(original: Original, state_dict: dict[str, Any]) -> dict[str, Any]:
    fused = [group for group in state_dict["param_groups"] if group_remapping.is_saved_by_us(group)]
    names = {name for group in fused for name in group["params"]}
    others = {
        "state": {name: state for name, state in state_dict["state"].items() if name not in names},
        "param_groups": [group for group in state_dict["param_groups"] if not group_remapping.is_saved_by_us(group)],
    }
    return original(others) | flat_checkpoint.flatten_checkpoint(state_dict | {"param_groups": fused})


def _load_state(
    original: Original, model: Any, optimizers: tuple[Any, ...], state_dict: dict[str, Any], info: Any
) -> None:
    for optimizer in optimizers:
        if not group_remapping.has_our_groups(optimizer):
            original(model, (optimizer,), state_dict, info)
        elif info.fsdp_modules:
            original(model, (optimizer,), state_dict and _prepare_for_fsdp1(optimizer, state_dict, info), info)
        elif info.broadcast_from_rank0:
            optimizer.load_state_dict(
                _broadcast_from_rank_0(state_dict and _select_optimizer_part(optimizer, state_dict, info))
            )
        else:
            optimizer.load_state_dict(_select_optimizer_part(optimizer, state_dict, info))


def _select_optimizer_part(optimizer: Any, saved: dict[str, Any], info: Any) -> dict[str, Any]:
    """Returns the optimizer's part of the checkpoint, in the order of its parameters."""
    if any(isinstance(key, int) for group in saved.get("param_groups", ()) for key in group["params"]):
        return saved  # It has no names.
    aliases = [[sorted(info.fqn_param_mapping[param]) for param in group["params"]] for group in optimizer.param_groups]
    if "state" not in saved:
        saved = flat_checkpoint.unflatten_checkpoint(
            saved, [[name for each in group for name in each] for group in aliases]
        )
    known = set(saved["state"]).union(*(group["params"] for group in saved["param_groups"]))

    def find_saved_name(names: list[str]) -> str:
        """A tied parameter has several names, and was saved under one."""
        name = next(filter(known.__contains__, names), names[0])
        if name not in known and info.strict and info.fqn_param_mapping[name].requires_grad:
            raise ValueError(
                f"the optimizer's checkpoint has no parameter {name!r}. To start it without state, pass "
                "strict=False to StateDictOptions or to load_distributed_checkpoint"
            )
        return name

    return group_remapping.remap_groups(saved, [list(map(find_saved_name, group)) for group in aliases])


def _prepare_for_fsdp1(optimizer: Any, saved: dict[str, Any], info: Any) -> dict[str, Any]:
    """FSDP1 has to divide the state itself."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    if not any(hasattr(param, "_fqns") for param in params):
        saved = _select_optimizer_part(optimizer, saved, info)
    elif "state" not in saved:
        # A flat parameter has many names. FSDP1 lists them all, while our positions count flat parameters.
        names = [
            [name for param in group["params"] for name in _get_flat_names(param, info)]
            for group in optimizer.param_groups
        ]
        saved = group_remapping.remap_groups(flat_checkpoint.unflatten_checkpoint(saved, names), names)
    # FSDP1 cannot read deferred state.
    state = {
        key: state.read(None) if isinstance(state, DeferredState) else state for key, state in saved["state"].items()
    }
    return saved | {"state": state}


def _get_flat_names(param: Any, info: Any) -> list[str]:
    names = info.fqn_param_mapping[param]
    shortest_first = sorted(names, key=len)
    return [next(name for name in shortest_first if name.endswith(own)) for own in getattr(param, "_fqns", names)]


def _broadcast_from_rank_0(saved: dict[str, Any]) -> dict[str, Any]:
    """The other ranks get one parameter's state at a time, and keep only their part of it."""

    def broadcast(make: Callable[[], Any]) -> Any:
        objects = [tree_map_only(Tensor, Tensor.cpu, make()) if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(objects, src=0)
        return objects[0]

    def read(key: Any, _: Tensor | None) -> Any:
        return broadcast(lambda: saved["state"][key])

    groups, keys = broadcast(lambda: (saved["param_groups"], {key: list(each) for key, each in saved["state"].items()}))
    return {
        "state": {key: DeferredState(each, partial(read, key)) for key, each in keys.items()},
        "param_groups": groups,
    }
