"""Allocates one parameter's state as its specs say, and fills it from existing state or with initial values."""

from collections.abc import Iterator
from dataclasses import replace
from numbers import Real

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fused_optim.state.dim_order import get_dim_order, has_dim_order, make_empty
from fused_optim.state.param_registry import ParamInfo
from fused_optim.state.parsing import ParsedState, get_validated_tensor
from fused_optim.state.schema import StateSchema
from fused_optim.state.spec import MASTER_FORMATS, MASTER_KEYS, MASTERS, State, StateSpec
from mta.formats.encoded import Encoded, compute_finite_absmax, convert_format
from mta.formats.registry import FORMATS, Format
from mta.runtime.copy_on_write import clone_lazily, get_address
from mta.runtime.tensors import unwrap_tensor
from mta.tracing import Granularity


def _needs_copy(tensor: Tensor) -> bool:
    """Whether kernels cannot use its memory directly."""
    return bool(get_address(tensor) % tensor.itemsize or tensor.is_neg() or tensor.is_conj())


class StateAllocator:
    """Copies every tensor of `source`, except for aliases of `live` tensors that match their spec already.

    So a checkpoint is never written, and one that was read into the live tensors, as torch.distributed.checkpoint does,
    takes no more memory.
    """

    def __init__(self, info: ParamInfo, schema: StateSchema, live: State, source: ParsedState) -> None:
        self._info, self._schema, self._live, self._source = info, schema, live, source
        self._local = local = unwrap_tensor(info.param, info.label).data
        self._order = tuple(range(local.dim())) if info.layout.is_row_major else get_dim_order(local)

    def build_entries(self) -> State:
        """Returns the new state under its checkpoint keys."""
        source, entries = self._source, State()
        for spec in self._iter_specs():
            if spec.granularity is not Granularity.ELEMENT:
                entries[spec.key] = self._build_reduced_state(spec)
                continue
            entries |= spec.to_entries(self._build_elementwise_state(spec))
            if spec.restarts_count and not (spec.name in source.moments and "step" in source.rest):
                # torch's SGD has a buffer, but no count.
                entries["step"] = torch.full_like(entries["step"], spec.name in source.moments)
        for key, value in source.rest.items():
            if key not in entries and key not in MASTER_KEYS:
                entries[key] = value if value is self._live.get(key) else tree_map_only(Tensor, self._copy, value)
        self._schema.add_entries(entries, self._info, self._schema)
        return entries

    def _copy(self, tensor: Tensor) -> Tensor:
        """As in torch, a user's own entry loads onto the parameter's device."""
        return tensor.detach().to(self._local.device, copy=True)

    def _iter_specs(self) -> Iterator[StateSpec]:
        """As in torch, a moment that a setting has disabled stays in the state. It keeps its format."""
        yield from (specs := self._info.specs)
        for name, unused in self._source.moments.items():
            if all(spec.name != name for spec in specs):
                encodings = (each for by_key in self._schema.encodings[name].values() for each in by_key)
                spec = next(each for each in encodings if each.format == unused.format)
                yield replace(spec, is_paged=any(each.is_paged for each in specs), restarts_count=False)

    def _build_reduced_state(self, spec: StateSpec) -> Tensor:
        rest, label, shape = self._source.rest, self._info.label, spec.get_shape(self._local.shape)
        result = torch.full(shape, float(spec.initial), dtype=torch.float32, device=self._local.device)
        if spec.key not in rest:
            return result
        if isinstance(number := rest[spec.key], Real):
            if not abs(number) < 2**64:  # type: ignore[operator]
                raise ValueError(f"{label}[{spec.key!r}] is {number}; expected a number below 2^64")
            return result.fill_(float(number))
        value = get_validated_tensor(rest, spec.key, label, None)
        if value.is_complex():
            raise TypeError(f"{label}[{spec.key!r}] has dtype {value.dtype}; expected a real one")
        if value.numel() != result.numel():
            raise ValueError(f"{label}[{spec.key!r}] has {value.numel()} elements; expected {result.numel()}")
        live = self._find_live_alias(value)
        is_reusable = live is not None and live.is_contiguous() and live.shape == shape
        if live is not None and is_reusable and (live.dtype, live.device) == (result.dtype, result.device):
            return live
        return result.copy_(value.reshape(shape), non_blocking=result.is_cuda)

    def _build_elementwise_state(self, spec: StateSpec) -> Encoded:
        if source := self._source.moments.get(spec.name):
            return self._convert(source, spec)
        if spec.kind.is_master and spec.key in self._source.rest:
            return Encoded(spec.format, self._take_ownership(self._source.rest[spec.key], spec))
        if spec.kind.starts_from_weight:
            return Encoded(spec.format, self._take_ownership(self._decode_weight(), spec, is_new=True))
        if spec.initial:
            initial = complex(float(spec.initial), float(spec.initial)) if self._local.is_complex() else spec.initial
            return self._convert(Encoded(FORMATS["fp32"], self._make_empty(torch.float32).fill_(initial)), spec)  # type: ignore[arg-type]
        zeros = self._make_empty_encoded(spec.format, spec.is_paged)
        zeros.data.zero_()
        return zeros

    def _decode_weight(self) -> Tensor:
        local, master = self._local, MASTERS.get(self._local.dtype)
        if master and master.key in self._source.rest and any(spec.kind.is_master for spec in self._info.specs):
            return Encoded(MASTER_FORMATS[local.dtype], local, self._source.rest[master.key].to(local.device)).decode()
        return self._make_empty(torch.float32).copy_(local)

    def _convert(self, source: Encoded, spec: StateSpec) -> Encoded:
        device, target = self._local.device, spec.format
        keeps_blocks = not source.format.is_blockwise or has_dim_order(source.template, self._order)
        if source.format == target and keeps_blocks:
            scales = source.auxiliary_tensor
            if scales is not None:
                scales = scales.to(device, copy=self._find_live_alias(scales) is None).contiguous()
            return Encoded(target, self._take_ownership(source.data, spec), scales, source.meta_tensor)

        source, result = source.to(device), self._make_empty_encoded(target, False)
        if target.is_tensorwise or not keeps_blocks:
            source = Encoded(FORMATS["fp32"], source.decode())
        if target.is_tensorwise:  # A shard takes its own scale: other ranks may have nothing to convert.
            result = result._replace(auxiliary_tensor=compute_finite_absmax(source.data))
        convert_format(source, result)
        return result._replace(data=self._take_ownership(result.data, spec, is_new=True))

    def _take_ownership(self, tensor: Tensor, spec: StateSpec, is_new: bool = False) -> Tensor:
        """Returns a tensor that the state owns, with the placement and the dimension order of `spec`."""
        owned = tensor if is_new else self._find_live_alias(tensor)
        order, is_paged = (0,) if spec.format.is_packed else self._order, spec.is_paged and self._local.is_cuda
        if owned is not None and has_dim_order(owned, order):
            is_placed = owned.is_cpu and owned.is_pinned() if is_paged else owned.device == self._local.device
            if is_placed:
                return owned
        if not is_paged and tensor.device == self._local.device and has_dim_order(tensor, order):
            holders = self._source.checkpoint_values
            return tensor.clone() if holders is None or _needs_copy(tensor) else clone_lazily(tensor, holders)
        return self._make_empty_encoded(spec.format, spec.is_paged).data.copy_(tensor)

    def _find_live_alias(self, tensor: Tensor) -> Tensor | None:
        if tensor.layout != torch.strided or _needs_copy(tensor):
            return None
        for live in self._live.values():
            is_plain = type(live) is Tensor and live.layout == torch.strided
            is_alias = is_plain and get_address(live) == get_address(tensor) and live.dtype == tensor.dtype
            if is_alias and (live.shape, live.stride()) == (tensor.shape, tensor.stride()):
                return live
        return None

    def _make_empty(self, dtype: torch.dtype, is_paged: bool = False) -> Tensor:
        return make_empty(self._local, self._order, torch.complex64 if self._local.is_complex() else dtype, is_paged)

    def _make_empty_encoded(self, format: Format, is_paged: bool) -> Encoded:
        """Its scales are zero, and its codes are uninitialized."""
        scales = format.make_zero_scales(self._local)
        if not format.is_packed:
            return Encoded(format, self._make_empty(format.dtype, is_paged), scales)
        flat = self._local.new_empty(()).expand(format.get_code_shape(self._local.shape))
        meta = torch.empty_permuted(self._local.shape, self._order, device="meta")
        return Encoded(format, make_empty(flat, (0,), format.dtype, is_paged), scales, meta)
