"""Validates one parameter's state entries, and decodes their keys."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fused_optim.state.schema import StateSchema
from fused_optim.state.spec import MASTERS, State, StateSpec
from mta.formats.encoded import Encoded
from mta.runtime.tensors import check_supported, unwrap_tensor


@dataclass
class ParsedState:
    """The internal form of one parameter's state. `optimizer.state` and checkpoints are both converted to it."""

    moments: dict[str, Encoded] = field(default_factory=dict)
    """By name, whatever their keys were."""
    rest: State = field(default_factory=dict)
    """The master, the state with fewer dimensions, and the user's own entries."""
    checkpoint_values: Collection[object] | None = None
    """Set if it comes from a checkpoint whose memory the new state may share until one of the two is written."""


def get_validated_tensor(state: State, key: str, label: str, dtype: torch.dtype | None, shape: Any = None) -> Tensor:
    """Returns `state[key]` as a plain tensor. Raises unless it has `dtype` and `shape`, where those are given."""
    label = f"{label}[{key!r}]"
    tensor = unwrap_tensor(state[key], label)
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.is_sparse and tensor.shape == shape:
        # SGD's buffer for sparse gradients. A corrupt index would make `to_dense` write out of bounds.
        tensor = torch.sparse_coo_tensor(tensor._indices(), tensor._values(), shape, check_invariants=True).to_dense()
    check_supported(tensor, label)
    if dtype is not None and tensor.dtype != dtype:
        raise TypeError(f"{label} has dtype {tensor.dtype}; expected {dtype}")
    if shape is not None and tensor.shape != shape:
        raise ValueError(f"{label} has shape {tuple(tensor.shape)}; expected {tuple(shape)}")
    return tensor


def cast_to_integers(values: Tensor, dtype: torch.dtype, label: str) -> Tensor:
    """Raises if the cast to the integer `dtype` would change a value."""
    if values.dtype == dtype:
        return values
    if values.is_complex() or not torch.equal((integers := values.to(dtype)).to(values.dtype), values):
        raise ValueError(f"{label} is corrupt: it has dtype {values.dtype}, and values that {dtype} lacks")
    return integers


def parse_codes(state: State, spec: StateSpec, local: Tensor, label: str, shape: Any) -> Tensor:
    """Returns them in the format's dtype. torch's loader casts them to the parameter's, which keeps 8-bit codes."""
    codes = get_validated_tensor(state, spec.key, label, None, shape)
    dtype = torch.complex64 if local.is_complex() else spec.format.dtype
    if codes.dtype == dtype:
        return codes
    if codes.is_complex() != local.is_complex():
        raise TypeError(f"{label}[{spec.key!r}] has dtype {codes.dtype}; expected {dtype}")
    if not dtype.to_real().is_floating_point:
        return cast_to_integers(codes, dtype, f"{label}[{spec.key!r}]")
    if spec.aux_key:  # bf16 rounds the largest fp16 code up to a number that fp16 lacks.
        codes = codes.float().where(codes.isinf(), codes.float().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max))
    return codes.to(dtype)


def parse_scales(state: State, spec: StateSpec, label: str) -> Tensor:
    """Returns them in the format's dtype. Raises if they went through a cast that may have changed their meaning."""
    assert spec.aux_key and spec.format.auxiliary_dtype
    scales, dtype = get_validated_tensor(state, spec.aux_key, label, None), spec.format.auxiliary_dtype
    if scales.dtype == dtype:
        return scales
    if dtype == torch.int32:  # These pack two numbers, so every bit counts.
        is_intact = scales.dtype == torch.float32 and bool((scales < 2**24).all())
    else:  # A block's scale is a factor and may be rounded. A per-tensor scale selects an exponent.
        is_intact = scales.dtype == torch.float32 or (scales.dtype == torch.bfloat16 and spec.format.is_blockwise)
    if not is_intact:
        raise TypeError(
            f"{label}[{spec.aux_key!r}] has dtype {scales.dtype}, which cannot hold these {dtype} scales. "
            "The load_state_dict of torch's own optimizers casts them; load the checkpoint from before that"
        )
    return scales.to(dtype)


def _parse_master(state: State, spec: StateSpec, local: Tensor, label: str) -> Tensor:
    """A master that was cast is only less exact: a step never trusts it beyond half an ulp of the weight."""
    master, dtype = get_validated_tensor(state, spec.key, label, None, local.shape), spec.format.dtype
    if master.dtype != dtype and not master.dtype.is_floating_point:
        raise TypeError(f"{label}[{spec.key!r}] has dtype {master.dtype}; expected {dtype}")
    if dtype == torch.int16 and master.dtype != dtype:
        master = master.float().nan_to_num().clamp(-(2**15), 2**15 - 1)
    return master.to(dtype)


def _parse_moment(state: State, spec: StateSpec, local: Tensor, label: str) -> Encoded:
    tensors = [parse_codes(state, spec, local, label, spec.format.get_code_shape(local.shape))]
    if spec.aux_key:
        tensors.append(scales := parse_scales(state, spec, label).reshape(-1))
        if scales.numel() != (expected := spec.format.get_scale_count(local.numel())):
            raise ValueError(f"{label}[{spec.aux_key!r}] has {scales.numel()} scales; expected {expected}")
    if spec.meta_key:
        if spec.meta_key not in state:
            raise ValueError(f"{label} has {spec.key!r} but lacks 'block_order'")
        if (shape := state[spec.meta_key].shape) != local.shape:
            raise ValueError(f"{label}[{spec.key!r}] has shape {tuple(shape)}; expected {tuple(local.shape)}")
        tensors.append(state[spec.meta_key])
    return Encoded(spec.format, *tensors)


def parse_state(
    entries: State, local: Tensor, schema: StateSchema, moments: Iterable[StateSpec], label: str
) -> ParsedState:
    """Validates `moments` and the master against the parameter's local tensor. Only a cast makes a copy."""
    parsed = ParsedState(rest={key: value for key, value in entries.items() if value is not None})
    for moment in moments:
        if spec := schema.find_encoding(entries, moment, label):
            parsed.moments[spec.name] = _parse_moment(entries, spec, local, label)
            for key in schema.keys_by_name[spec.name].intersection(parsed.rest):
                del parsed.rest[key]
    for spec in MASTERS.values():
        if spec.key in parsed.rest:
            parsed.rest[spec.key] = _parse_master(entries, spec, local, label)
    return parsed


def check_required_moments(
    parsed: ParsedState, saved: State, schema: StateSchema, moments: Iterable[StateSpec], label: str
) -> None:
    """Raises if a checkpoint lacks one of `moments` that no setting disables."""
    # A mean square may be saved as a variance, and the reverse. `parse_saved_state` has checked those.
    mean_squares = {spec.torch_key for spec in schema.variances}
    for spec in moments:
        if spec.switch is None and spec.torch_key not in mean_squares and spec.name not in parsed.moments:
            raise ValueError(f"{label} lacks {spec.key!r}; it has {', '.join(map(repr, saved))}")
