"""Reads the optimizer state that bitsandbytes saves."""

from functools import cache

import torch
from torch import Tensor

from fused_optim.groups import Group
from fused_optim.options.clipping import NORM_HISTORY
from fused_optim.state.parsing import get_validated_tensor
from fused_optim.state.schema import StateSchema
from fused_optim.state.spec import State, StateSpec
from mta.formats.encoded import Encoded
from mta.formats.registry import FORMATS, Format, get_scaled_format

NESTED_KEY = "__bnb_optimizer_quant_state__"
BLOCK_SIZES = (256, 2048)
_NUMBERS = (1, 2, 3)
_STEMS = ("state", "qmap", "absmax", "max", "new_max")
_OWN_KEYS = {f"{stem}{number}" for stem in _STEMS for number in _NUMBERS}
NUMBERED_VALUES = frozenset(f"state{number}" for number in _NUMBERS)
NUMBERED_SCALES = frozenset(f"absmax{number}" for number in _NUMBERS)


def is_from_bitsandbytes(state: State) -> bool:
    """Our adapter saves sharded parameters under the same keys, but in our own form, which has a block order."""
    return NESTED_KEY in state or ("state1" in state and "block_order" not in state)


def stack_moments(saved: State) -> State:
    """Returns AdEMAMix's state as bitsandbytes saves it, with `state3` and its scales stacked on `state1`'s."""
    if "state3" not in saved.get(NESTED_KEY, ()):
        return saved
    tensors = dict(saved[NESTED_KEY])
    tensors.pop("qmap3", None)
    for stem in _STEMS:
        if f"{stem}3" in tensors:
            tensors[f"{stem}1"] = torch.stack([tensors[f"{stem}1"], tensors.pop(f"{stem}3")])
    return saved | {NESTED_KEY: tensors}


def unstack_moments(saved: State) -> State:
    """The inverse of `stack_moments`. Any other state stays as it is."""
    if NESTED_KEY in saved:
        return saved | {NESTED_KEY: unstack_moments(saved[NESTED_KEY])}
    both, second = saved.get("state1"), saved.get("state2")
    if not (isinstance(both, Tensor) and isinstance(second, Tensor) and both.shape == (2, *second.shape)):
        return saved
    tensors = dict(saved)
    for stem in _STEMS:
        if stem == "qmap" and "qmap1" in saved:
            tensors["qmap3"] = saved["qmap1"]
        elif isinstance(pair := saved.get(f"{stem}1"), Tensor) and pair.shape[:1] == (2,):
            tensors[f"{stem}1"], tensors[f"{stem}3"] = pair
    return tensors


def get_dynamic_format(number: int, spec: StateSpec, block_wise: bool) -> Format:
    """state1 has the signed map, even where it is positive."""
    sign = "signed_positive" if (number, spec.kind.sign) == (1, "positive") else str(spec.kind.sign)
    return get_scaled_format("dynamic8", sign, block_wise)


@cache
def get_dynamic_map(signed: bool) -> Tensor:
    """The 256 values of the codes, as the kernels decode them."""
    dynamic = get_scaled_format("dynamic8", "signed" if signed else "positive")
    return Encoded(
        dynamic, torch.arange(256, device="cpu").byte(), torch.ones(1, dtype=torch.float32, device="cpu")
    ).decode()


def _parse_moment(state: State, number: int, spec: StateSpec, local: Tensor, label: str) -> Encoded:
    data = get_validated_tensor(state, f"state{number}", label, None, local.shape)
    if data.dtype == torch.float32:
        return Encoded(FORMATS["fp32"], data)
    codes = get_validated_tensor(state, f"state{number}", label, torch.uint8).contiguous()
    block_wise = f"absmax{number}" in state
    scales_key = f"absmax{number}" if block_wise else f"max{number}"
    for key in (f"qmap{number}", scales_key):
        if key not in state:
            raise ValueError(f"{label} has 8-bit 'state{number}' but lacks {key!r}")
    table = get_validated_tensor(state, f"qmap{number}", label, torch.float32).reshape(-1)
    scales = get_validated_tensor(state, scales_key, label, torch.float32).reshape(-1)
    count = codes.numel()
    block = next(
        (size for size in (BLOCK_SIZES if block_wise else (max(count, 1),)) if scales.numel() == -(-count // size)), 0
    )
    if not block or table.numel() < 256:
        raise ValueError(f"{label}: {scales.numel()} scales and a map of {table.numel()} do not fit {count} codes")
    if block_wise:
        # A larger block is several of ours with one scale, so nothing is rounded again.
        scales = scales.repeat_interleave(block // 256)[: -(-count // 256)]
    dynamic = get_dynamic_format(number, spec, block_wise)
    if table.numel() == 256 and torch.allclose(
        table.cpu(), get_dynamic_map("signed" in dynamic.name), rtol=1e-5, atol=0
    ):
        return Encoded(dynamic, codes, scales)
    per_element = scales.repeat_interleave(256)[:count].view(codes.shape) if block_wise else scales[0]
    return Encoded(FORMATS["fp32"], table[codes.long()] * per_element)


def parse_moments(state: State, local: Tensor, schema: StateSchema, label: str) -> tuple[dict[str, Encoded], State]:
    """Returns `state1` to `state3` under the names of the schema's first moments, and the remaining entries."""
    state = {key: value for key, value in state.items() if key != NESTED_KEY} | state.get(NESTED_KEY, {})
    count = len(NUMBERED_VALUES.intersection(state))
    specs = [spec for spec in schema.moments if spec.kind.sign and not spec.variance_of]
    min_count = max(sum(spec.switch is None for spec in specs), 1)
    # Our adapter's RMSprop has a second moment, its momentum, which bitsandbytes' own lacks.
    has_momentum = "momentum" in (spec.switch for spec in specs[1:2])
    if not min_count <= count <= (len(specs) if "state1" in schema.value_keys else 2 if has_momentum else min_count):
        raise ValueError(f"{label} has {count} moment(s), and so was saved by another kind of optimizer")
    moments = {spec.name: _parse_moment(state, i, spec, local, label) for i, spec in enumerate(specs[:count], 1)}
    if specs[0].kind.sign == "positive" and bool((moments[specs[0].name].to(local.device).decode() < 0).any()):
        raise ValueError(f"{label}['state1'] has negative values, and so was saved by another kind of optimizer")
    dropped = _OWN_KEYS if "unorm_vec" in schema.specs else _OWN_KEYS | {"unorm_vec"}
    history_key = schema.specs[NORM_HISTORY.name].key
    return moments, {history_key if key == "gnorm_vec" else key: x for key, x in state.items() if key not in dropped}


def translate_group(saved: Group, live: Group) -> Group:
    """bitsandbytes keeps SGD's momentum and RMSprop's alpha in `betas`."""
    if "betas" in live or "betas" not in saved:
        return saved
    translated = {key: value for key, value in saved.items() if key != "betas"}
    if "alpha" not in live:
        return translated | ({"momentum": saved["betas"][0]} if "momentum" in live else {})
    # bitsandbytes ignores RMSprop's momentum, and our adapter does not.
    is_from_adapter = "format_version" in saved
    return translated | {"alpha": saved["betas"][0]} | ({"momentum": saved["betas"][1]} if is_from_adapter else {})
