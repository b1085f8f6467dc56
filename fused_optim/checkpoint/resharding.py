"""Saves state in a form that torch.distributed.checkpoint can reshard, and reads it back for this rank.

Codes and masters have the parameter's shape, so they are sharded like it. Scales are too, if every shard starts on a
block boundary whatever the number of ranks: then they have shape (rows, blocks per row). Otherwise each element carries
a copy of its block's scale. Packed codes stay packed only in the first case and for a matrix, as (rows, bytes per row).
A shard's single scale is repeated for each of its rows, because shards may differ in it.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fused_optim.checkpoint import packing
from fused_optim.checkpoint.foreign.bitsandbytes import NESTED_KEY, NUMBERED_SCALES, NUMBERED_VALUES
from fused_optim.distributed.dtensors import slice_local_shard, wrap_as_dtensor
from fused_optim.state.dim_order import get_dim_order, make_empty
from fused_optim.state.schema import StateSchema
from fused_optim.state.spec import MASTER_KEYS, State
from mta.formats.encoded import Encoded
from mta.formats.registry import FORMATS, Format
from mta.runtime.tensors import is_dtensor


def get_value_keys(schema: StateSchema) -> frozenset[str]:
    """Returns the keys under which a checkpoint for this schema may have a value or a code per element."""
    return schema.value_keys | MASTER_KEYS | NUMBERED_VALUES


def _get_block_scale_keys(schema: StateSchema) -> frozenset[str]:
    return schema.block_scale_keys | NUMBERED_SCALES


def get_scale_keys(schema: StateSchema) -> frozenset[str]:
    """Returns the keys under which it may have scales."""
    return schema.scale_keys | NUMBERED_SCALES


def get_local_shapes(shapes: Mapping[str, torch.Size], param: Any, schema: StateSchema) -> dict[str, tuple] | None:
    """Returns this rank's shapes of the saved tensors that are sharded like `param`, or None if decoding is needed."""
    local, pieces, found = param.to_local().shape, _count_pieces_per_row(param), {}
    value_keys, scale_keys = get_value_keys(schema), get_scale_keys(schema)
    for key, shape in shapes.items():
        if key.startswith(NESTED_KEY):
            return None
        is_shared_scale = shape == (1,) and key not in _get_block_scale_keys(schema)
        if key not in value_keys and (key not in scale_keys or is_shared_scale):
            continue
        has_whole_rows = param.dim() >= 2 and len(shape) == 2 and shape[0] == param.shape[0]
        if shape[: param.dim()] == param.shape:
            found[key] = (*local, *shape[param.dim() :])
        elif (key in scale_keys or key in schema.packed_keys) and has_whole_rows and pieces and shape[1] % pieces == 0:
            found[key] = (local[0], shape[1] // pieces)
        elif key in scale_keys:
            return None
    return found


def shard_state(whole: State, param: Any, schema: StateSchema) -> State | None:
    """Returns this rank's part of a state that was saved whole, if the codes can stay as they are."""
    shapes = {key: value.shape for key, value in whole.items() if isinstance(value, Tensor)}
    local_shapes = get_local_shapes(shapes, param, schema)
    # Without a block order the codes' strides imply it, and a shard does not keep them.
    if not local_shapes or ("block_order" not in whole and not _get_block_scale_keys(schema).isdisjoint(shapes)):
        return None
    return whole | {key: slice_local_shard(whole[key], param) for key in local_shapes}


def _count_pieces_per_row(param: Any) -> int:
    """Counts the contiguous ranges into which the ranks divide a row, or returns 0 if a rank has several."""
    pieces = 1
    for mesh_dim, placement in enumerate(param.placements if is_dtensor(param) else ()):
        if getattr(placement, "dim", 0) != 0:
            if param.dim() > 2:
                return 0
            pieces *= param.device_mesh.size(mesh_dim)
    return pieces


def _count_blocks_per_row(param: Any, codes: Tensor, block: int) -> int:
    """Returns 0 unless the blocks of every shard are whole blocks of whole rows."""
    row, pieces = math.prod(param.shape[1:]), _count_pieces_per_row(param)
    if param.dim() < 2 or get_dim_order(codes)[0] != 0 or not pieces:
        return 0
    return 0 if row % (block * pieces) else row // block


def export_packed_codes(moment: Encoded, param: Tensor, reshardable: bool) -> Tensor:
    """Returns a moment's packed codes, in the shape that the top of this module describes."""
    if param.dim() == 2 and _count_blocks_per_row(param, moment.template, moment.format.block_size):
        rows, columns = moment.template.shape
        return wrap_as_dtensor(moment.data.view(rows, columns // 2), param, (len(param), param.shape[1] // 2))
    if not reshardable and not is_dtensor(param):
        return moment.data
    return wrap_as_dtensor(packing.unpack_codes(moment), param)


def export_scales(moment: Encoded, param: Tensor, reshardable: bool) -> Tensor:
    """Returns a moment's scales in the shape that the top of this module describes."""
    codes, scales, block = moment.template, moment.auxiliary_tensor, moment.format.block_size
    assert scales is not None
    if per_row := _count_blocks_per_row(param, codes, block):
        return wrap_as_dtensor(
            scales.view(len(codes), math.prod(codes.shape[1:]) // block), param, (len(param), per_row)
        )
    if not reshardable and not is_dtensor(param):
        return scales
    order = get_dim_order(codes)
    expanded = make_empty(codes, order, scales.dtype, device=scales.device)
    expanded.permute(order).view(-1).copy_(scales.repeat_interleave(block)[: codes.numel()])
    return wrap_as_dtensor(expanded, param)


def export_shard_scale(moment: Encoded, param: Any) -> Tensor:
    """Returns the single scale of a DTensor's shard, in a shape that can be sharded like `param`."""
    assert moment.auxiliary_tensor is not None
    # Only whole rows can be found again, whatever the order and the sizes of the pieces of a row.
    dim_count = 1 if param.dim() and _count_pieces_per_row(param) == 1 else param.dim()
    local_shape, shape = (*moment.data.shape[:dim_count], 1), (*param.shape[:dim_count], 1)
    return wrap_as_dtensor(moment.auxiliary_tensor.repeat(math.prod(local_shape)).view(local_shape), param, shape)


def merge_shard_scales(format: Format, codes: Tensor, scales: Tensor) -> Encoded:
    """The inverse of `export_shard_scale`. If the codes come from shards with different scales, it decodes to fp32."""
    distinct = scales.unique() if scales.numel() else scales.new_zeros(1)
    if len(distinct) == 1:
        return Encoded(format, codes, distinct)
    per_element = scales.view(*scales.shape[:-1], *[1] * (codes.dim() + 1 - scales.dim()))
    values = torch.zeros_like(codes, dtype=torch.float32)
    for scale in distinct:
        torch.where(per_element == scale, Encoded(format, codes, scale.reshape(1)).decode(), values, out=values)
    return Encoded(FORMATS["fp32"], values)


def collapse_scales(format: Format, codes: Tensor, expanded: Tensor) -> Encoded:
    """Converts a scale per element to one per block. If the block boundaries have moved, it decodes to fp32."""
    block, order = format.block_size, get_dim_order(codes)
    per_element = expanded.permute(order).reshape(-1)
    index = torch.arange(len(per_element), device=codes.device)
    starts_range = (index % block == 0) | (per_element != per_element.roll(1))
    scales = per_element[starts_range]
    if len(scales) == format.get_scale_count(codes.numel()):
        return packing.pack_codes(format, codes, scales)
    # Decode each block once for every scale that occurs in it, and take from each result its own range.
    blocks = torch.nn.functional.pad(codes.permute(order).reshape(-1), (0, -len(index) % block)).view(-1, block)
    repeated = blocks[index[starts_range] // block]
    decoded = packing.pack_codes(format, repeated, scales).decode()[starts_range.cumsum(0) - 1, index % block]
    values = make_empty(codes, order, torch.float32)
    values.permute(order).view(-1).copy_(decoded)
    return Encoded(FORMATS["fp32"], values)
