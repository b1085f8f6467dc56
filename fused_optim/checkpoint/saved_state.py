"""The saved form of one parameter's state. docs/formats.md specifies it."""

import math
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from fused_optim.checkpoint import nesting, packing, resharding
from fused_optim.checkpoint.factored_state import export_factored_state, get_local_factored_state
from fused_optim.checkpoint.foreign import bitsandbytes
from fused_optim.distributed.dtensors import get_local_shard, wrap_as_dtensor
from fused_optim.groups import Group
from fused_optim.state import parsing
from fused_optim.state.conversion import convert_to_entries
from fused_optim.state.dim_order import get_dim_order, has_dim_order, make_empty
from fused_optim.state.param_registry import ParamInfo
from fused_optim.state.parsing import ParsedState, get_validated_tensor
from fused_optim.state.schema import STATE_FORMATS, StateSchema
from fused_optim.state.spec import MASTER_KEYS, MASTERS, State
from mta.formats.encoded import Encoded
from mta.formats.registry import FORMATS
from mta.runtime.tensors import is_dtensor, unwrap_tensor

_REMAINDER_KEY = MASTERS[torch.bfloat16].key
# One of these in a checkpoint, where the optimizer has no such state, shows that another kind of optimizer saved it.
_WELL_KNOWN_NAMES = (
    "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "grad_variance", "grad_avg", "sum",
    "acc_delta", "exp_inf", "mu_product",
)  # fmt: skip
_WELL_KNOWN_KEYS = {*_WELL_KNOWN_NAMES, *(f"{name}_{format}" for name in _WELL_KNOWN_NAMES for format in STATE_FORMATS)}


class DeferredState(dict[str, Any]):
    """Has only the keys of one parameter's saved state. `read` takes the parameter and returns the state."""

    def __init__(self, keys: Iterable[str], read: Callable[[Tensor | None], State]) -> None:
        super().__init__(dict.fromkeys(keys))
        self.read = read

    def copy(self) -> "DeferredState":
        """The copy is still deferred."""
        return DeferredState(self, self.read)


def encode_block_order(tensor: Tensor) -> Tensor:
    """Returns the tensor's dimension order as a checkpoint holds it under "block_order"."""
    return torch.tensor(get_dim_order(tensor), dtype=torch.uint8, device="cpu")


def _parse_block_order(saved: Any, ndim: int, label: str) -> tuple[int, ...]:
    order = saved.tolist() if isinstance(saved, Tensor) else saved
    if isinstance(order, int):  # Version 1 has 0 for row-major, or else the dimensions as digits of base 64.
        order = [order // 64**digit % 64 for digit in range(ndim)] if 0 < order < 64**ndim else order or range(ndim)
    if not isinstance(order, list | range) or sorted(order) != list(range(ndim)):
        raise ValueError(f"{label}['block_order'] is {saved!r}, which is no order of {ndim} dimensions")
    return tuple(map(int, order))


def export_entries(entries: State, param: Tensor, schema: StateSchema, reshardable: bool) -> State:
    """Returns the saved form. It shares the live tensors, as torch's optimizers do."""
    saved = dict(entries)
    if type(param) is torch.nn.Parameter and schema.plain_keys.issuperset(entries):
        return saved
    saved |= export_factored_state(entries, param, schema)
    elementwise_keys, order = [key for key in MASTER_KEYS if key in entries], None
    for spec in schema.find_encodings(entries):
        if spec.aux_key and spec.format.is_blockwise:
            encoded = spec.from_entries(entries)
            if order is None:
                order, saved["block_order"] = get_dim_order(encoded.template), encode_block_order(encoded.template)
            if get_dim_order(encoded.template) == order:
                saved[spec.aux_key] = resharding.export_scales(encoded, param, reshardable)
            else:
                # There is one order for all moments. This one is unused or came from elsewhere, and fp32 is exact.
                for key in spec.keys:
                    del saved[key]
                spec = schema.specs[spec.name]
                saved |= spec.decode_to_entries(encoded, param.device)
            if spec.meta_key:
                del saved[spec.meta_key]
                saved[spec.key] = resharding.export_packed_codes(encoded, param, reshardable)
                continue
        elif spec.aux_key and is_dtensor(param):
            saved[spec.aux_key] = resharding.export_shard_scale(spec.from_entries(entries), param)
        elementwise_keys.append(spec.key)
    for key in elementwise_keys:
        local = unwrap_tensor(saved[key], key)
        if local.dtype == torch.int16:  # No collective takes it, so it is saved as pairs of bytes.
            saved[key] = wrap_as_dtensor(local.unsqueeze(-1).view(torch.uint8), param, (*param.shape, 2))
        else:
            saved[key] = wrap_as_dtensor(local, param)
    return saved


def is_saved_form(state: State, schema: StateSchema) -> bool:
    """Whether it has something that only a checkpoint's state has."""
    has_byte_pairs = getattr(state.get(_REMAINDER_KEY), "dtype", None) is torch.uint8
    return has_byte_pairs or bitsandbytes.NESTED_KEY in state or nesting.has_checkpoint_keys(state, schema)


def _restore_blocks(state: State, local: Tensor, schema: StateSchema, label: str) -> dict[str, Encoded]:
    """Puts codes in the order of their blocks. Removes and returns the moments that have a scale per element."""
    order = _parse_block_order(state.pop("block_order"), local.dim(), label) if "block_order" in state else None
    restored = {}
    for spec in schema.find_encodings(state, label):
        if not spec.aux_key:
            continue
        scales = parsing.parse_scales(state, spec, label)
        if not bool((((scales >= 0) | spec.format.has_negative_scales) & scales.isfinite()).all()):
            raise ValueError(f"{label}[{spec.aux_key!r}] is corrupt: it has a scale that is negative or not finite")
        if spec.meta_key and (packed := state[spec.key]).shape != local.shape:
            # Packed codes that were saved by rows must have the parameter's rows.
            shape = (len(local), local.shape[1] // 2) if packed.dim() == local.dim() == 2 else (packed.numel(),)
            state[spec.key] = get_validated_tensor(state, spec.key, label, None, shape).reshape(-1)
            if order is not None:
                state[spec.meta_key] = torch.empty_permuted(local.shape, order, device="meta")
            continue
        codes = parsing.parse_codes(state, spec, local, label, local.shape)
        if order is not None and not has_dim_order(codes, order):
            codes = state[spec.key] = make_empty(codes, order, codes.dtype).copy_(codes)
        if spec.format.is_blockwise and scales.shape == codes.shape:
            restored[spec.name] = resharding.collapse_scales(spec.format, codes, scales.to(codes.device))
            del state[spec.key], state[spec.aux_key]
        elif spec.format.is_tensorwise and scales.dim() > 1 and scales.shape[:-1] == codes.shape[: scales.dim() - 1]:
            restored[spec.name] = resharding.merge_shard_scales(spec.format, codes, scales.to(codes.device))
            del state[spec.key], state[spec.aux_key]
        elif spec.format.is_packed:
            state |= spec.to_entries(packing.pack_codes(spec.format, codes, scales))
    return restored


def _parse_local_state(state: State, local: Tensor, schema: StateSchema, label: str) -> ParsedState:
    if isinstance(state.get(_REMAINDER_KEY), Tensor) and state[_REMAINDER_KEY].dim() > local.dim():
        pairs = get_validated_tensor(state, _REMAINDER_KEY, label, None, (*local.shape, 2))
        pairs = parsing.cast_to_integers(pairs, torch.uint8, f"{label}[{_REMAINDER_KEY!r}]")
        state[_REMAINDER_KEY] = pairs.contiguous().view(torch.int16).squeeze(-1)
    if bitsandbytes.is_from_bitsandbytes(state):
        moments, state = bitsandbytes.parse_moments(state, local, schema, label)
        remaining = [spec for spec in schema.moments if not spec.kind.sign]
    else:
        moments, remaining = _restore_blocks(state, local, schema, label), list(schema.moments)
    parsed = parsing.parse_state(state, local, schema, remaining, label)
    parsed.moments |= moments
    return parsed


def _is_unsharded(saved: State, param: Tensor, schema: StateSchema, value_keys: Collection[str]) -> bool:
    def has_whole_shape(key: str, value: Tensor) -> bool:
        is_packed = key in schema.packed_keys and value.numel() == (param.numel() + 1) // 2
        return is_packed or value.shape[: param.dim()] == param.shape

    return any(
        isinstance(value, Tensor) and not is_dtensor(value) and has_whole_shape(key, value)
        for key, value in (saved | saved.get(bitsandbytes.NESTED_KEY, {})).items()
        if key in value_keys
    )


def parse_saved_state(saved: State, param: Tensor, schema: StateSchema, label: str) -> ParsedState:
    """Validates one parameter's saved state, and returns this rank's part of it."""
    local, saved = unwrap_tensor(param, label), convert_to_entries(saved, schema)
    saved = saved | get_local_factored_state(saved, param, schema, label)
    if local.shape == param.shape or not _is_unsharded(saved, param, schema, resharding.get_value_keys(schema)):
        state = {key: get_local_shard(value, param) if is_dtensor(value) else value for key, value in saved.items()}
        parsed = _parse_local_state(state, local, schema, label)
    elif shards := resharding.shard_state(saved, param, schema):
        parsed = _parse_local_state(shards, local, schema, label)
    else:  # The blocks of this rank's shard start elsewhere.
        parsed = _parse_local_state(dict(saved), param, schema, label)
        for name, whole in parsed.moments.items():
            parsed.moments[name] = Encoded(FORMATS["fp32"], get_local_shard(whole.decode(), param))
        parsed.rest |= {key: get_local_shard(parsed.rest[key], param) for key in parsed.rest.keys() & MASTER_KEYS}

    for key in sorted(schema.scale_keys.intersection(parsed.rest)):
        expected = next(spec.key for spec in schema.moments if key in schema.keys_by_name[spec.name])
        raise ValueError(f"{label} is corrupt and lacks {expected!r}: it has {key!r}, but not their codes")
    if unknown := _WELL_KNOWN_KEYS.intersection(str(key).partition(".")[0] for key in parsed.rest) - {*schema.specs}:
        raise ValueError(f"{label} has {', '.join(map(repr, unknown))}, and so was saved by another kind of optimizer")
    for spec in schema.variances:
        if spec.torch_key not in parsed.moments and not parsed.moments.keys() >= {spec.name, spec.mean_name}:
            raise ValueError(f"{label} lacks {spec.torch_key!r}; it has {', '.join(map(repr, saved))}")
    return parsed


def check_complete(parsed: ParsedState, saved: State, group: Group, schema: StateSchema, info: ParamInfo) -> None:
    """Raises if the saved state lacks a spec of the layout, unless the checkpoint's own `group` has it disabled."""
    label = info.label
    parsing.check_required_moments(parsed, saved, schema, info.layout.moments, label)
    for spec in info.layout.specs:
        if not spec.is_moment and spec.is_required and spec.key not in parsed.rest:
            raise ValueError(f"{label} lacks {spec.key!r}; it has {', '.join(map(repr, saved))}")
        # torch's SGD has None for a buffer that it has not created yet. Version 1 omitted a moment that was enabled
        # after the last step.
        is_missing = spec.is_moment and spec.name not in parsed.moments and spec.key not in saved
        if is_missing and group.get(spec.switch or "") and group.get("format_version") != 1:
            raise ValueError(f"{label} lacks {spec.name!r}, although its group has {spec.switch!r} on")


def parse_step(step: Any, label: str) -> float:
    """Returns a saved step count as a Python number. Raises unless that is a non-negative integer."""
    value = step.item() if isinstance(step, Tensor) and step.numel() == 1 else step
    if not (isinstance(value, int | float) and 0 <= value < math.inf and value == int(value)):
        raise ValueError(f"{label} has step {step!r}; expected a non-negative integer")
    return value
