"""Makes `dcp.load` alone restore an optimizer's state, as it does for torch's optimizers.

torch reads into the tensors of `state_dict()`. Some of ours are copies there, and a checkpoint may have another format.
"""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fused_optim.checkpoint import group_remapping
from fused_optim.checkpoint.load import load_checkpoint
from fused_optim.integrations.dcp import flat_checkpoint, load_template
from fused_optim.rule import get_rule
from fused_optim.streams import synchronize_current_streams
from mta.runtime.tensors import is_dtensor

OPTIMIZERS: weakref.WeakSet[Any] = weakref.WeakSet()
"""All of ours, because torch reads a checkpoint without its optimizer."""


class Owner(NamedTuple):
    """An optimizer whose memory is in one part of a template, and the keys that its parameters have there."""

    optimizer: Any
    part: load_template.Template
    keys: dict[Tensor, str]
    flat_names: list[str]
    """Those of all parameters in the part, if it is flattened."""


def _iter_storages(state: Mapping[str, Any]) -> Iterator[torch.UntypedStorage]:
    for value in tree_leaves(dict(state)):
        local = value._local_tensor if is_dtensor(value) else value
        if type(local) is Tensor and local.layout is torch.strided:
            yield local.untyped_storage()


def find_owners(template: load_template.Template) -> list[Owner]:
    """Call it before the template is adapted to the checkpoint."""
    owners = []
    for _, part in load_template.iter_optimizer_dicts(template):
        states = load_template.get_states(part)
        key_by_storage = {storage: str(key) for key, state in states.items() for storage in _iter_storages(state)}
        for optimizer in list(OPTIMIZERS):
            store = optimizer.state_store
            keys = {
                param: key_by_storage[storage]
                for param in store.registry.get_params()
                for storage in _iter_storages(store.get_entries(param))
                # An fp32 weight may be its own master, in any optimizer that has it.
                if storage in key_by_storage and storage not in _iter_storages({"param": param.data})
            }
            owners += [Owner(optimizer, part, keys, flat_checkpoint.get_saved_names(part))] if keys else []
    return owners


def load_state(owner: Owner) -> None:
    """Gives those parameters the state that has been read. As in torch, the groups stay as they are."""
    optimizer, part, keys, flat_names = owner
    keys_by_group = [[keys.get(param, id(param)) for param in group["params"]] for group in optimizer.param_groups]
    if not flat_names:
        groups = [group | {"params": list(map(str, group["params"]))} for group in part["param_groups"]]
        saved = {"state": {str(key): state for key, state in part["state"].items()}, "param_groups": groups}
    else:
        saved = flat_checkpoint.unflatten_checkpoint(part, [flat_names])
    known_keys = set(saved["state"]).union(*(group["params"] for group in saved["param_groups"]))
    if unknown := [key for param, key in keys.items() if key not in known_keys and param.requires_grad]:
        raise ValueError(
            f"the optimizer's checkpoint has no parameter {unknown[0]!r}. To keep its present state, pass "
            "planner=DefaultLoadPlanner(allow_partial_load=True)"
        )
    store, rule = optimizer.state_store, get_rule(type(optimizer))
    optimizer.step_executor.check_weights_not_swapped("load a checkpoint")
    loaded = load_checkpoint(store, group_remapping.remap_groups(saved, keys_by_group), rule, optimizer, True)
    optimizer.step_executor.has_stepped = False
    for param in keys:
        store.replace_state(param, loaded.state[param], loaded.counters[param])
    synchronize_current_streams(keys)
