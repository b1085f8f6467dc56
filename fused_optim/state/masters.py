"""Reads and sets weights in full precision, together with their masters."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fused_optim.distributed.dtensors import get_local_shard, wrap_as_dtensor
from fused_optim.state.conversion import drop_stale_masters
from fused_optim.state.param_registry import ParamInfo, is_trainable
from fused_optim.state.spec import MASTER_FORMATS, MASTERS, StateSpec
from fused_optim.state.store import StateStore
from mta.formats.encoded import Encoded, convert_format
from mta.formats.registry import FORMATS, PLAIN_FORMATS
from mta.runtime.copy_on_write import materialize
from mta.runtime.tensors import check_supported, unwrap_tensor


def get_fp32_weights(store: StateStore, infos: list[ParamInfo]) -> list[Tensor]:
    """Returns copies of the weights. One that cannot be trained keeps its dtype."""
    store.wait_for_paged_state(infos)
    with store.registry.annotate_errors():
        return [
            wrap_as_dtensor(get_encoded_weight(store, info).decode(), info.param)
            if is_trainable(info.param)
            else info.param.data.clone()
            for info in infos
        ]


def validate_weights(values: Iterable[Tensor], infos: list[ParamInfo]) -> list[Tensor]:
    """Returns `values` ready for `load_fp32_weights`. Raises if any does not match its parameter."""
    values = list(values)
    if len(values) != len(infos):
        raise ValueError(f"got {len(values)} values for {len(infos)} parameters")
    for index, (value, (param, _, _)) in enumerate(zip(values, infos, strict=True)):
        if not isinstance(value, Tensor) or value.shape != param.shape:
            raise ValueError(f"values[{index}] must be a tensor of shape {tuple(param.shape)}")
        if is_trainable(param):
            check_supported(unwrap_tensor(value, f"values[{index}]"), f"values[{index}]")
            if value.is_complex() and not param.is_complex():
                raise TypeError(f"values[{index}] is complex, but its parameter has dtype {param.dtype}")
        elif value.dtype != param.dtype:
            raise TypeError(f"values[{index}] has dtype {value.dtype}; its weight has {param.dtype}")
    # A value that aliases another of these parameters would be overwritten before it is read.
    addresses = {_get_storage_address(info.param) for info in infos} - {None}
    return [value.detach().clone() if _get_storage_address(value) in addresses else value for value in values]


def load_fp32_weights(store: StateStore, infos: list[ParamInfo], values: list[Tensor]) -> None:
    """Sets the weights and their masters to the result of `validate_weights`."""
    if missing := [info for info in infos if _lacks_master(store, info)]:
        # Code that loads into existing state takes any state as a sign that all exists, so all is created at once.
        if not any(store.state.values()):
            ids = {id(info.param) for info in missing}
            all_infos = store.registry.iter_param_infos()
            missing = [x for x in all_infos if id(x.param) in ids or (x.param.requires_grad and is_trainable(x.param))]
        with store.registry.annotate_errors():
            store.ensure_state(missing)
    for value, info in zip(values, infos, strict=True):
        if is_trainable(info.param):
            set_weight(store, info, value)
        else:
            info.param.data.copy_(value)
    reset_weight_copies(store, infos)


def reset_weight_copies(store: StateStore, infos: Iterable[ParamInfo]) -> None:
    """Sets the state of the kind "weight" to the current weight, for parameters that have not taken a step.

    Their state may be older than their weights: torch.distributed.checkpoint creates it before anything is loaded.
    """
    for info in infos:
        state, step = store.state.get(info.param, {}), store.counters.get(info.param, {}).get("step")
        copies = [state[spec.key] for spec in info.layout.specs if spec.kind.starts_from_weight and spec.key in state]
        if (
            not copies
            or not isinstance(step, Tensor)
            or (step.is_cpu and step != 0)
            or store.hooks.is_saved_form(state)
        ):
            continue
        store.wait_for_paged_state([info])
        weight = get_encoded_weight(store, info).decode()
        for copy in copies:
            if isinstance(copy, Tensor) and copy.shape == weight.shape:  # The step rejects anything else.
                materialize(copy).copy_(weight.where(step.to(weight.device) == 0, copy.to(weight.device)))


def set_weight(store: StateStore, info: ParamInfo, value: Tensor) -> None:
    """Sets a trainable weight, and its master if it has one."""
    weight = get_encoded_weight(store, info)
    dtype = torch.complex64 if weight.data.is_complex() else torch.float32
    source = get_local_shard(value.detach(), info.param).to(weight.data.device, dtype, copy=True)
    convert_format(Encoded(FORMATS["fp32"], source), weight)
    if weight.auxiliary_tensor is not None:  # It is a copy if the master is paged.
        materialize(store.state[info.param][store.schema.get_view_key(MASTERS[weight.data.dtype])]).copy_(
            weight.auxiliary_tensor
        )


def _get_master_spec(info: ParamInfo) -> StateSpec | None:
    return next((spec for spec in info.specs if spec.kind.is_master), None)


def get_encoded_weight(store: StateStore, info: ParamInfo) -> Encoded:
    """Returns this rank's part of a weight, with its master on the same device."""
    local, spec = unwrap_tensor(info.param, info.label).detach(), _get_master_spec(info)
    if spec and spec.key in (rest := store.parse(info.param, (), info.label).rest):
        return Encoded(MASTER_FORMATS[local.dtype], local, rest[spec.key].to(local.device, non_blocking=local.is_cuda))
    return Encoded(PLAIN_FORMATS.get(local.dtype, FORMATS["fp32"]), local)


def _lacks_master(store: StateStore, info: ParamInfo) -> bool:
    """Only such parameters get new state. The others keep theirs, since a CUDA graph may hold its addresses."""
    if not is_trainable(info.param) or not (spec := _get_master_spec(info)):
        return False
    master = drop_stale_masters(store.get_entries(info.param), info.param).get(spec.key)
    return getattr(master, "dtype", None) != spec.format.dtype


def _get_storage_address(tensor: Tensor) -> int | None:
    return unwrap_tensor(tensor, "a tensor").untyped_storage().data_ptr() if is_trainable(tensor) else None
