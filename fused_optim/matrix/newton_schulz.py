"""The Newton-Schulz iteration, on stacks of matrices of one shape.

A step maps X to a X + (b G + c G^2) X, where G = X X^T. For a wide X, several steps can run on the small G alone and
be applied to X at once: this is the Gram form (dao-ailab.github.io/blog/2026/gram-newton-schulz).
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from fused_optim.matrix.symmetric import symmetric_matmul, uses_triton

Coefficients = tuple[float, float, float]

# Each step multiplies the rounding error in G by up to a^2. G is recomputed from X once the growth exceeds this.
_MAX_ERROR_GROWTH = {torch.bfloat16: 12.5, torch.float16: 12.5, torch.float32: 2.5e4}
# With the Triton kernel, the Gram form runs in fp16. It restarts after two steps, and then allows three.
_TRITON_FIRST_RESTART, _TRITON_MAX_ERROR_GROWTH = 2, 170.0
# Below this ratio of columns to rows, the Gram form costs more arithmetic than it saves.
_MIN_GRAM_ASPECT_RATIO = 1.75
# Up to this many rows, fp32 is as fast as bf16, and gains the most accuracy.
_MAX_FP32_ROWS = 32
# Stacks are split into chunks of this many elements. That bounds the temporaries, and fits the CPU's cache.
_CHUNK_NUMEL = {"cpu": 2**19, "cuda": 2**26}
# In this range of norms, the squares that matter are normal numbers in fp32.
_EXACT_NORM_RANGE = (1e-12, 1e18)
_EXPONENT_MASK = 0x7F800000


class Iteration(NamedTuple):
    """The settings of the Newton-Schulz iteration."""

    steps: tuple[Coefficients, ...]
    eps: float
    dtype: torch.dtype | None
    """The dtype of the matrix products. None selects it from the shape and the device."""


@cache
def has_fast_bf16(device: torch.device) -> bool:
    """Whether the device multiplies bf16 matrices natively."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def _get_max_error_growth(dtype: torch.dtype, device: torch.device) -> float:
    """`torch.set_float32_matmul_precision` can reduce fp32 products to the precision of 16-bit ones."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    is_reduced_precision = dtype == torch.float32 and backend.matmul.fp32_precision in ("tf32", "bf16")
    return _MAX_ERROR_GROWTH[torch.float16 if is_reduced_precision else dtype]


def _split_at_restarts(steps: Sequence[Coefficients], max_growth: float) -> list[list[Coefficients]]:
    segments: list[list[Coefficients]] = []
    growth = float("inf")
    for coefficients in steps:
        if growth > max_growth:
            segments.append([])
            growth = 1.0
        segments[-1].append(coefficients)
        growth *= coefficients[0] ** 2
    return segments


def _compute_polynomial(gram: Tensor, steps: list[Coefficients]) -> tuple[float, Tensor]:
    """`steps` multiply X by a matrix Q = s I + R. Returns s and R."""
    (a, b, c), *later_steps = steps
    change = symmetric_matmul(gram, gram.mT, add=gram, beta=b, alpha=c)
    if not later_steps:
        return a, change
    # Over several steps, s I and R would largely cancel after rounding, so Q is accumulated as one matrix.
    product = change.clone()
    product.diagonal(dim1=1, dim2=2).add_(a)
    for next_a, b, c in later_steps:
        half = symmetric_matmul(gram, change.mT, add=gram, beta=a)
        gram, a = symmetric_matmul(change, half, add=half, beta=a), next_a
        change = symmetric_matmul(gram, gram.mT, add=gram, beta=b, alpha=c)
        if gram.dtype == torch.float32:  # Over its many steps, mirroring Q would multiply the error by up to 12.
            product = torch.baddbmm(product, change, product, beta=a)
        else:
            product = symmetric_matmul(product, change.mT, add=product, beta=a)
    return 0, product


def _normalize(stack: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Returns a copy in `dtype` in which each matrix is divided by its norm, or by `eps` if that is larger."""
    x = stack.to(dtype, memory_format=torch.contiguous_format) if dtype == torch.float32 else stack
    out = stack.new_empty(stack.shape, dtype=dtype) if x is stack else x
    if x.is_cpu:  # Checking the norms saves three passes. On a GPU it would synchronize.
        norm = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
        if torch.equal(norm.float(), norm.float().clamp(*_EXACT_NORM_RANGE)):
            return torch.div(x, norm.clamp_(min=eps), out=out)
    # The squares of the elements could overflow or underflow, so each matrix is first scaled by a power of two.
    absmax = torch.maximum(x.amax((1, 2), keepdim=True), -x.amin((1, 2), keepdim=True)).float()
    unit = (absmax.clamp_(min=torch.finfo(torch.float32).tiny).view(torch.int32) & _EXPONENT_MASK).view(torch.float32)
    torch.div(x, unit.to(x.dtype), out=out)
    norm = torch.linalg.vector_norm(out, dim=(1, 2), keepdim=True)
    return out.div_(norm.clamp_(min=1).maximum((eps / unit).to(dtype)))


def _select_form(stack: Tensor, iteration: Iteration) -> tuple[torch.dtype, list[list[Coefficients]]]:
    """Returns the dtype of the products, and the runs of steps that share one Gram matrix."""
    short_side, long_side = sorted(stack.shape[1:])
    steps, device = iteration.steps, stack.device
    use_bf16 = short_side > _MAX_FP32_ROWS and has_fast_bf16(device)
    dtype = iteration.dtype or (torch.bfloat16 if use_bf16 else torch.float32)
    if long_side < _MIN_GRAM_ASPECT_RATIO * short_side:
        return dtype, [[step] for step in steps]
    if uses_triton((len(stack), short_side, short_side), dtype, device) and iteration.dtype != torch.bfloat16:
        parts = steps[:_TRITON_FIRST_RESTART], steps[_TRITON_FIRST_RESTART:]
        return torch.float16, [run for part in parts for run in _split_at_restarts(part, _TRITON_MAX_ERROR_GROWTH)]
    return dtype, _split_at_restarts(steps, _get_max_error_growth(dtype, device))


def orthogonalize_(stack: Tensor, iteration: Iteration, scale: float) -> None:
    """Replaces each matrix of `stack` with the iteration's result, times `scale`. Zero padding does not affect it."""
    if not stack.numel():
        return
    if stack.stride(1) < stack.stride(2):  # The iteration commutes with transposition, so no copy need transpose.
        stack = stack.mT
    for chunk in stack.split(max(_CHUNK_NUMEL[stack.device.type] // stack[0].numel(), 1)):
        dtype, segments = _select_form(chunk, iteration)
        is_tall = chunk.shape[1] > chunk.shape[2]
        if is_tall and chunk.shape[2] <= _MAX_FP32_ROWS:  # Products with few columns are slow.
            chunk, is_tall = chunk.mT, False
        x = _normalize(chunk, iteration.eps, dtype)
        for segment in segments:
            gram = symmetric_matmul(x.mT, x) if is_tall else symmetric_matmul(x, x.mT)
            diagonal, remainder = _compute_polynomial(gram, segment)
            is_last = segment is segments[-1]
            factor = scale if is_last else 1
            out = chunk if is_last and dtype == chunk.dtype and chunk.is_contiguous() else None  # This saves a copy.
            factors = (x, remainder.mT) if is_tall else (remainder, x)
            x = torch.baddbmm(x, *factors, beta=diagonal * factor, alpha=factor, out=out)
        chunk.copy_(x if segments else x * scale)
