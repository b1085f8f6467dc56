"""Wraps the constructor and the checkpoints of ZeroRedundancyOptimizer, when the optimizer inside it is ours.

It saves its own groups, which lack our overrides and step lags. It loads by assigning to the inner optimizer's state,
which skips our checks.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from fused_optim import patching
from fused_optim.checkpoint import group_remapping
from fused_optim.groups import REPLICATED, WORLD
from mta.caching import cache_once

_MODULE, _CLASS = "torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer"
_FROM_INNER_GROUPS = ("overrides", "format_version", "step", "step_lags")
_WRAPPERS: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()
"""By the optimizer inside each."""


def patch_constructor() -> None:
    """This must precede our first optimizer, which that constructor may be the one to build."""
    patching.wrap_on_import(_MODULE, {f"{_CLASS}.__init__": _construct})


@cache_once
def patch_checkpoints() -> None:
    """Wraps those methods, now or when their module is imported."""
    patching.wrap_on_import(_MODULE, {f"{_CLASS}.state_dict": _save, f"{_CLASS}.load_state_dict": _load})


def send_weights(optimizer: Any, _: object) -> None:
    """If the optimizer is one rank's part of such a wrapper, all ranks get the weights that each of them owns."""
    if optimizer in _WRAPPERS and (wrapper := _WRAPPERS[optimizer]()) is not None:
        # The wrapper copies its groups to the inner ones at each step, and the mode must match the weights.
        for outer, inner in zip(wrapper.param_groups, optimizer.param_groups, strict=True):
            outer.update({key: inner[key] for key in inner.keys() & {"train_mode"}})
        wrapper._sync_params()


def _construct(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    inner: Any = getattr(self, "optim", None)
    if hasattr(inner, "state_store"):
        _WRAPPERS[inner] = weakref.ref(self)
        if self.world_size > 1:
            inner.step_executor.reduction_scope.get_wrapper = weakref.ref(self)
        if inner.sharded_over == REPLICATED:  # The gradients are, but the inner optimizer holds only a part of them.
            inner.sharded_over = WORLD if self.world_size == dist.get_world_size() else self.process_group


def _save(original: Callable[..., Any], self: Any) -> dict[str, Any]:
    saved = original(self)
    if not group_remapping.has_our_groups(self):
        return saved
    inner_groups = [
        group | {"params": [self._param_to_index[param] for param in part["params"]]}
        for rank_state, parts in zip(self._all_state_dicts, self._partition_parameters(), strict=True)
        for group, part in zip(rank_state["param_groups"], parts, strict=True)
    ]
    keys = [group["params"] for group in saved["param_groups"]]
    joined = group_remapping.remap_groups({"state": {}, "param_groups": inner_groups}, keys)
    for group, inner in zip(saved["param_groups"], joined["param_groups"], strict=True):
        group.update({key: inner[key] for key in _FROM_INNER_GROUPS if key in inner})
    return saved


def _load(original: Callable[..., Any], self: Any, state_dict: dict[str, Any]) -> None:
    if not group_remapping.has_our_groups(self):
        return original(self, state_dict)
    groups = state_dict["param_groups"]
    sizes, own_sizes = ([len(group["params"]) for group in each] for each in (groups, self.param_groups))
    if sizes != own_sizes:
        raise ValueError(f"the checkpoint's groups have {sizes} parameters, but the optimizer's have {own_sizes}")
    keys_by_param = {
        param: key
        for live, saved in zip(self.param_groups, groups, strict=True)
        for param, key in zip(live["params"], saved["params"], strict=True)
    }
    keys = [[keys_by_param[param] for param in group["params"]] for group in self.optim.param_groups]
    self.optim.load_state_dict(group_remapping.remap_groups(state_dict, keys))
    # torch's part is left with the settings, which it copies to both the outer and the inner groups.
    loaded = [inner | {"params": saved["params"]} for inner, saved in zip(self.optim.param_groups, groups, strict=True)]
    return original(self, state_dict | {"state": {}, "param_groups": loaded})
