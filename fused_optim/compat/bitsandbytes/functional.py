"""bitsandbytes.functional's 8-bit functions. They take any codebook and block size, so they are plain torch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mta.ops import multi_tensor_l2norm
from mta.runtime.launch import WINDOW_SIZE


@dataclass
class QuantState:
    """What `dequantize_blockwise` needs besides the codes: the scales, the codebook, the block size and the dtype."""

    absmax: Tensor
    code: Tensor
    blocksize: int
    dtype: torch.dtype
    offset: Tensor | None = None
    state2: "QuantState | None" = None
    """If nested, `absmax` is itself quantized, around `offset`."""

    @property
    def nested(self) -> bool:
        """Whether the scales are themselves quantized."""
        return self.state2 is not None


def create_dynamic_map(signed: bool = True, max_exponent_bits: int = 7, total_bits: int = 8) -> Tensor:
    """256 ascending values: 0, 1, and the midpoints of equal bins in each decade below 1. Zeros pad a shorter map."""
    if not 1 <= max_exponent_bits < total_bits <= 8:
        raise ValueError(f"need 1 <= max_exponent_bits < total_bits <= 8, not {max_exponent_bits} and {total_bits}")
    spare_bits = total_bits - 1 - max_exponent_bits
    decades = [
        (decade + 1 - max_exponent_bits, 2 ** (decade + spare_bits + (not signed)))
        for decade in range(max_exponent_bits)
    ]
    decades.append((0, 2**spare_bits - 1))  # The remaining codes go to the top decade.
    magnitudes = [10.0**power * (0.1 + 0.9 * (index + 0.5) / bins) for power, bins in decades for index in range(bins)]
    values = [0.0, 1.0, *magnitudes, *(-magnitude for magnitude in magnitudes if signed)]
    return torch.tensor(sorted(values + [0.0] * (256 - len(values))), dtype=torch.float32)


def _get_codebook(code: Tensor | None, device: torch.device) -> Tensor:
    return (create_dynamic_map() if code is None else code).to(device)


def _find_nearest_codes(values: Tensor, absmax: Tensor, codebook: Tensor) -> Tensor:
    return torch.bucketize(values / absmax.where(absmax > 0, 1), (codebook[1:] + codebook[:-1]) / 2).to(torch.uint8)


def _write_output(out: Tensor | None, result: Tensor) -> Tensor:
    return result if out is None else out.copy_(result.view(out.shape))


def _split_blocks(values: Tensor, blocksize: int) -> Tensor:
    if blocksize < 1:
        raise ValueError(f"blocksize must be positive, not {blocksize}")
    return torch.nn.functional.pad(values.detach().reshape(-1), (0, -values.numel() % blocksize)).view(-1, blocksize)


def _merge_blocks(blocks: Tensor, like: Tensor) -> Tensor:
    return blocks.view(-1)[: like.numel()].view(like.shape)


def quantize_blockwise(
    A: Tensor, code: Tensor | None = None, absmax: Tensor | None = None, out: Tensor | None = None,
    blocksize: int = 4096, nested: bool = False,
) -> tuple[Tensor, QuantState]:  # fmt: skip
    """Returns the uint8 codes of `A`, with one scale for each `blocksize` elements, and their `QuantState`.

    `code` is the ascending codebook, by default the signed dynamic map. `absmax` and `out` receive the scales and the
    codes if they are given. With `nested`, the scales are quantized too.
    """
    codebook, blocks = _get_codebook(code, A.device), _split_blocks(A, blocksize).float()
    scales = blocks.abs().amax(1)
    codes = _write_output(out, _merge_blocks(_find_nearest_codes(blocks, scales[:, None], codebook), A))
    if not nested:
        return codes, QuantState(_write_output(absmax, scales), codebook, blocksize, A.dtype)
    scale_codes, scale_state = quantize_blockwise(scales - scales.mean(), blocksize=blocksize)
    return codes, QuantState(
        _write_output(absmax, scale_codes), codebook, blocksize, A.dtype, scales.mean(), scale_state
    )


def dequantize_blockwise(
    A: Tensor, quant_state: QuantState | None = None, absmax: Tensor | None = None, code: Tensor | None = None,
    out: Tensor | None = None, blocksize: int = 4096, nested: bool = False,
) -> Tensor:  # fmt: skip
    """Returns the values of the codes `A`, in `out` if it is given.

    Pass `quant_state`, or else the scales as `absmax` with their `code` and `blocksize`. `nested` has no effect.
    """
    if quant_state is None:
        if absmax is None:
            raise ValueError("quant_state and absmax are both None; pass one of them")
        quant_state = QuantState(absmax, _get_codebook(code, A.device), blocksize, torch.float32)
    scales = quant_state.absmax
    if quant_state.state2 is not None and quant_state.offset is not None:
        scales = dequantize_blockwise(scales, quant_state.state2) + quant_state.offset
    blocks = _split_blocks(A, quant_state.blocksize)
    if len(blocks) != scales.numel():
        raise ValueError(
            f"{A.numel()} codes in blocks of {quant_state.blocksize} need {len(blocks)} scales, not {scales.numel()}"
        )
    values = quant_state.code.to(A.device)[blocks.long()] * scales.view(-1, 1)
    return _write_output(out, _merge_blocks(values, A).to(quant_state.dtype))


def quantize(A: Tensor, code: Tensor | None = None, out: Tensor | None = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """As `quantize_blockwise` with one scale for the tensor. Returns the codes, and the scale with the codebook."""
    codes, state = quantize_blockwise(A, code, out=out, blocksize=A.numel())
    return codes, (state.absmax[0], state.code)


def dequantize(
    A: Tensor, quant_state: tuple[Tensor, Tensor] | None = None, absmax: Tensor | None = None,
    code: Tensor | None = None, out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Inverts `quantize`. Pass the pair that it returned as `quant_state`, or its parts as `absmax` and `code`."""
    absmax, code = quant_state or (absmax, code)
    return dequantize_blockwise(A, None, absmax, code, out, A.numel())


def percentile_clipping(
    grad: Tensor, gnorm_vec: Tensor, step: int, percentile: int = 5
) -> tuple[Tensor, Tensor, Tensor]:
    """Records the squared norm in `gnorm_vec`. Returns the norm, its limit, and the factor that would clip to it."""
    if gnorm_vec.shape != (WINDOW_SIZE,) or percentile not in range(WINDOW_SIZE):
        raise ValueError(
            f"gnorm_vec must have {WINDOW_SIZE} elements, and percentile must index one, not shape "
            f"{tuple(gnorm_vec.shape)} and percentile={percentile!r}"
        )
    norm = multi_tensor_l2norm(0, None, [[grad]])[0][0]
    # As in the optimizers, the first gradient that is not zero fills the history. A history of zeros would clip to 0.
    gnorm_vec.copy_(gnorm_vec.where(gnorm_vec.any(), norm.square()))
    gnorm_vec[slice(None) if step == 1 else step % WINDOW_SIZE] = norm.square()
    limit = gnorm_vec.sort().values[percentile].sqrt()
    return norm, limit, torch.where(norm > limit, limit / norm, 1.0)
