"""Converts 4-bit codes between packed and one per element, which can be sharded like a parameter."""

import torch
from torch import Tensor

from fused_optim.state.dim_order import get_dim_order, make_empty
from mta.formats.encoded import Encoded, Format, make_meta_tensor


def unpack_codes(moment: Encoded) -> Tensor:
    """Returns a code in the low half of each byte, with the shape and the memory order of the values."""
    order = get_dim_order(moment.template)
    codes = make_empty(moment.template, order, moment.data.dtype, device=moment.data.device)
    flat = codes.permute(order).view(-1)
    flat[0::2] = moment.data & 15
    flat[1::2] = moment.data[: len(flat) // 2] >> 4 & 15
    return codes


def pack_codes(format: Format, codes: Tensor, scales: Tensor) -> Encoded:
    """Builds a moment from a code per element, in any format."""
    if not format.is_packed:
        return Encoded(format, codes, scales)
    flat = torch.nn.functional.pad(codes.permute(get_dim_order(codes)).reshape(-1), (0, codes.numel() % 2))
    return Encoded(format, flat[0::2] & 15 | flat[1::2] << 4, scales, make_meta_tensor(codes))
