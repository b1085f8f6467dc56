"""Reads the moving average of the weights that `ema_decay` keeps, and swaps it in temporarily."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fused_optim.distributed.dtensors import wrap_as_dtensor
from fused_optim.options.ema import EMA
from fused_optim.state import masters
from fused_optim.state.param_registry import ParamInfo, is_trainable
from fused_optim.state.store import StateStore
from mta.runtime.copy_on_write import materialize
from mta.runtime.tensors import unwrap_tensor


def _has_ema(store: StateStore, info: ParamInfo) -> bool:
    return is_trainable(info.param) and EMA.name in store.state.get(info.param, ())


def check_has_ema(store: StateStore) -> None:
    """Raises if the optimizer keeps none, since the plain weights would be mistaken for an average."""
    registry = store.registry
    # The groups are checked too, since one may be empty on this rank.
    is_on = any(EMA in registry.get_layouts(group)[0].specs for group in registry.param_groups)
    if not is_on and not any(EMA in each.layout.specs or _has_ema(store, each) for each in registry.iter_param_infos()):
        raise ValueError("this optimizer keeps no average of the weights: pass ema_decay, or set it in a group")


def decode_ema(store: StateStore, info: ParamInfo) -> Tensor | None:
    """Returns an fp32 copy, if the parameter has one."""
    if not _has_ema(store, info):
        return None
    store.wait_for_paged_state([info])
    with store.registry.annotate_errors():
        found = store.parse(info.param, (EMA,), info.label).moments[EMA.name]
    return wrap_as_dtensor(found.to(info.param.device).decode(), info.param)


@contextmanager
def swap_in_ema(store: StateStore) -> Iterator[None]:
    """Each weight that has an average, and its master, hold that average. Afterwards they have their old bits."""
    infos = [info for info in store.registry.iter_param_infos() if _has_ema(store, info)]
    store.wait_for_paged_state(infos)
    originals: list[tuple[Tensor, Tensor]] = []
    try:
        for info in infos:
            if (average := decode_ema(store, info)) is not None:
                state = store.state[info.param]
                keys = store.schema.master_view_keys
                tensors = [info.param, *(state[key] for key in keys if isinstance(state.get(key), Tensor))]
                originals += [(tensor, _get_local_tensor(tensor).clone()) for tensor in tensors]
                masters.set_weight(store, info, average)
        yield
    finally:
        try:
            _restore_tensors(originals)
        except KeyboardInterrupt:  # These are the only copies of the trained weights.
            _restore_tensors(originals)
            raise


@torch.inference_mode()  # The weights may be inference tensors, or the copies may.
def _restore_tensors(originals: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, original in originals:
        materialize(_get_local_tensor(tensor)).copy_(original)


def _get_local_tensor(tensor: Tensor) -> Tensor:
    """It is looked up at each use, because moving a model gives its parameters other memory."""
    return unwrap_tensor(tensor, "a parameter").detach()
