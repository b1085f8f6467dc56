"""All state that one optimizer class can have, and its keys in every format."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fused_optim.state.spec import MASTER_KEYS, MASTERS, STEP, State, StateSpec
from mta.formats.registry import CODECS, FORMATS, get_scaled_format, has_tensorwise_form

STATE_FORMATS = ("fp32", "bf16", *CODECS)


class StateNaming:
    """Maps moments to keys. Each format has its own, so that no loader can mistake one for another.

    A key with a dot, such as "exp_avg.int8", starts with the key of its moment in `optimizer.state`.
    """

    wraps_moments = True
    """Whether `optimizer.state` shows each moment as one tensor under torch's key, and not as codes and scales."""
    master_key: str | None = None
    """If set, `optimizer.state` shows the master under this key, whatever the weight's dtype."""
    stacked_keys: dict[str, str] = {}
    """For two entries that `optimizer.state` shows as one stack under the first's key: the second's, by the first's."""

    def encode(self, spec: StateSpec, state_format: str, block_wise: bool) -> StateSpec:
        """Returns `spec` with the format and the keys for these options."""
        key = f"{spec.torch_key}.{spec.name}" if spec.variance_of else spec.name
        if state_format not in CODECS:
            format = FORMATS["bf16_moment" if state_format == "bf16" else "fp32"]
            return replace(spec, format=format, key=key, aux_key=None)
        key += f"_{state_format}" if spec.variance_of else f".{state_format}"
        format = get_scaled_format(state_format, str(spec.kind.sign), block_wise)
        return replace(spec, format=format, key=key, aux_key=f"{key}_{'scales' if block_wise else 'absmax'}")

    def iter_encodings(self, spec: StateSpec) -> Iterator[StateSpec]:
        """Yields every encoding of a quantizable moment that a checkpoint may hold, starting with fp32."""
        for state_format in STATE_FORMATS:
            yield self.encode(spec, state_format, True)
            if has_tensorwise_form(state_format):
                yield self.encode(spec, state_format, False)
        yield replace(spec, format=FORMATS["fp16"])  # torch's, for an fp16 parameter

    def add_entries(self, entries: State, param_info: Any, schema: "StateSchema") -> None:
        """Adds to new `entries` whatever the users of another library expect to find there."""


class StateSchema:
    """Only this class consults the naming. Its specs have their final keys."""

    def __init__(self, specs: Iterable[StateSpec], naming: StateNaming, shaped: "StateSchema | None" = None) -> None:
        self.shaped = shaped
        """That of the state with a shape of its own, which is in no other attribute."""
        self.specs = {spec.name: naming.encode(spec, "fp32", True) if spec.kind.sign else spec for spec in specs}
        """By name, in fp32."""
        self.moments = tuple(spec for spec in self.specs.values() if spec.is_moment)
        self.factored = tuple(spec for spec in self.specs.values() if spec.granularity.is_factored)
        self.has_default_naming = type(naming) is StateNaming
        self.plain_keys = frozenset((STEP.key, MASTERS[torch.float16].key, *(spec.torch_key for spec in self.moments)))
        """Entries with only these keys are saved as they are."""
        self.variances = tuple(spec for spec in self.moments if spec.variance_of)
        self.encode, self.add_entries, self.wraps_moments = naming.encode, naming.add_entries, naming.wraps_moments
        self.master_key, self.stacked_keys = naming.master_key, naming.stacked_keys
        self.slice_keys = {
            key: f"{pair[0]}[{index}]" for pair in self.stacked_keys.items() for index, key in enumerate(pair)
        }
        """By the key of a stacked entry: that of the view of it in `optimizer.state`, which the kernels read."""
        self.master_view_keys = frozenset([naming.master_key]) if naming.master_key else MASTER_KEYS
        self.encodings: dict[str, dict[str, list[StateSpec]]] = {spec.name: {} for spec in self.moments}
        """By the name of a moment, and then by the key of its values."""
        for spec in self.moments:
            casts = (replace(spec, format=FORMATS[name]) for name in ("fp32", "fp16"))
            for encoding in naming.iter_encodings(spec) if spec.kind.sign else casts:
                self.encodings[spec.name].setdefault(encoding.key, []).append(encoding)
        all_specs = [spec for by_key in self.encodings.values() for specs in by_key.values() for spec in specs]
        self.keys_by_name = {name: {k for s in all_specs if s.name == name for k in s.keys} for name in self.encodings}
        self.value_keys = frozenset(spec.key for spec in all_specs)
        self.scale_keys = frozenset(spec.aux_key for spec in all_specs if spec.aux_key)
        self.block_scale_keys = frozenset(
            spec.aux_key for spec in all_specs if spec.aux_key and spec.format.is_blockwise
        )
        self.packed_keys = frozenset(spec.key for spec in all_specs if spec.format.is_packed)
        self.all_keys = frozenset().union(*self.keys_by_name.values())
        self.wrapped_keys = self.scale_keys | {spec.key for spec in self.variances}
        """A state with one of these keys has a moment that no plain tensor can show."""

    def get_view_key(self, spec: StateSpec) -> str:
        """Returns the key of `spec` in `optimizer.state`."""
        if spec.kind.is_master:
            return self.master_key or spec.key
        return spec.torch_key if self.wraps_moments and spec.is_moment else self.slice_keys.get(spec.key, spec.key)

    def needs_wrapper(self, spec: StateSpec, siblings: Iterable[StateSpec]) -> bool:
        """Whether a MomentTensor shows this moment, even if it is not paged."""
        is_paired = spec.variance_of or any(each.mean_name == spec.name for each in siblings)
        return self.wraps_moments and bool(spec.aux_key or is_paired)

    def find_encoding(self, entries: State, spec: StateSpec, label: str = "the state") -> StateSpec | None:
        """Returns the spec with which `entries` hold this moment, if they do."""
        by_key = self.encodings[spec.name]
        if by_key.keys().isdisjoint(entries):
            return None
        # The plain key comes first, because a tensor that was assigned to it replaces any codes.
        for key, candidates in by_key.items():
            if (value := entries.get(key)) is None:
                continue
            if not isinstance(value, Tensor):
                raise TypeError(f"{label}[{key!r}] is a {type(value).__name__}, not a tensor")
            matching = [each for each in candidates if each.format.dtype == value.dtype.to_real()]
            # These keys name the format, so the codes can also be read after a cast.
            if not matching and self.wraps_moments and value.dtype.to_real().is_floating_point:
                matching = candidates
            if not matching:
                raise TypeError(f"{label}[{key!r}] has dtype {value.dtype}; expected {candidates[0].format.dtype}")
            for candidate in matching:
                if candidate.aux_key is None or candidate.aux_key in entries:
                    return candidate
            raise ValueError(f"{label} has {key!r} but lacks its scales, {matching[0].aux_key!r}")
        return None

    def find_encodings(self, entries: State, label: str = "the state") -> list[StateSpec]:
        """Returns the spec of each moment in `entries`."""
        return [found for spec in self.moments if (found := self.find_encoding(entries, spec, label))]
