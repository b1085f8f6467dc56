"""Matrix products that are known to be symmetric, of which one triangle is computed and then mirrored.

The method follows from fixed tables of shapes and never from timing, so that a resumed run gives the same bits.
"""

import warnings
from functools import cache

import torch
from torch import Tensor

# For the CPU: the minimum size, the minimum depth and the number of block rows. The first match applies.
_CPU_BLOCK_COUNTS = {
    torch.float32: ((1024, 128, 8), (768, 128, 6), (512, 256, 4)),
    torch.bfloat16: ((768, 768, 4),),
}
# The range around the products on which the Triton kernel has been timed. With fewer result elements, its tiles do not
# fill an H100.
_TRITON_CAPABILITY = (9, 0)
_TRITON_SIZES, _TRITON_MIN_DEPTH, _TRITON_MIN_NUMEL = range(768, 8193, 64), 768, 12 * 768**2


def symmetric_matmul(a: Tensor, b: Tensor, *, add: Tensor | None = None, alpha: float = 1, beta: float = 1) -> Tensor:
    """Returns `alpha * a @ b + beta * add`, in up to half the time, for matrices on which that result is symmetric.

    The symmetry is not checked. Where it does not hold, the upper triangle of the result is unspecified.

    Args:
        a: A matrix or a stack of shape (..., size, depth), with any strides.
        b: Of shape (..., depth, size), such as `a.mT`.
        add: Of shape (..., size, size). As in `torch.baddbmm`, it is not read if `beta` is 0.
        alpha: Multiplies the product.
        beta: Multiplies `add`.

    Example:
        >>> grads = torch.tensor([[[1.0, 2.0], [0.0, 3.0]]])
        >>> symmetric_matmul(grads, grads.mT)
        tensor([[[5., 6.],
                 [6., 9.]]])
    """
    _check_operands(a, b, add)
    if a.dim() != 3:
        a_stack, b_stack = _flatten_batch(a), _flatten_batch(b)
        add_stack = None if add is None else _flatten_batch(add)
        result = symmetric_matmul(a_stack, b_stack, add=add_stack, alpha=alpha, beta=beta)
        return result.view(*a.shape[:-1], a.shape[-2])
    alpha, beta = float(alpha), float(beta)
    add = add if beta else None
    block_count = _get_block_count(a)
    if (block_count > 1 or uses_triton(a.shape, a.dtype, a.device)) and not _needs_torch_dispatch(a, b, add):
        if block_count > 1:
            return _multiply_block_rows(a, b, add, alpha, beta, block_count)
        from fused_optim.matrix.symmetric_kernel import multiply_with_triton  # Triton takes a second to import.

        return multiply_with_triton(a, b, add, alpha, beta)
    return _multiply(a, b, add, alpha, beta)


def uses_triton(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `symmetric_matmul` runs its Triton kernel on an `a` of shape (matrix_count, size, depth)."""
    matrix_count, size, depth = shape
    return (
        size in _TRITON_SIZES
        and depth >= _TRITON_MIN_DEPTH
        and matrix_count * size**2 >= _TRITON_MIN_NUMEL
        and dtype in (torch.float16, torch.bfloat16)
        and device.type == "cuda"
        and _supports_triton(device)
    )


def _probe_triton(device: torch.device) -> bool:
    if torch.cuda.get_device_capability(device) != _TRITON_CAPABILITY:
        return False
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # It builds a C extension, so it needs a compiler.
    except Exception as error:
        warnings.warn(f"symmetric_matmul takes torch's slower product, because Triton fails: {error!r}", stacklevel=2)
        return False
    return True


_supports_triton = cache(_probe_triton)


def _check_operands(a: Tensor, b: Tensor, add: Tensor | None) -> None:
    operands = {"a": a, "b": b} if add is None else {"a": a, "b": b, "add": add}
    for name, operand in operands.items():
        if not isinstance(operand, Tensor):
            raise TypeError(f"symmetric_matmul: {name} must be a tensor, not a {type(operand).__name__}")
        if operand.dtype != a.dtype or operand.device != a.device:
            raise TypeError(
                f"symmetric_matmul: {name} is {operand.dtype} on {operand.device}, but a is {a.dtype} on {a.device}"
            )
    if a.dim() < 2:
        raise ValueError(f"symmetric_matmul: a must have at least 2 dimensions, but has shape {tuple(a.shape)}")
    *batch, size, depth = a.shape
    for name, expected in (("b", (*batch, depth, size)), ("add", (*batch, size, size))):
        if name in operands and operands[name].shape != expected:
            raise ValueError(
                f"symmetric_matmul: for a of shape {tuple(a.shape)}, {name} must have shape {expected}, "
                f"not {tuple(operands[name].shape)}"
            )


def _flatten_batch(matrices: Tensor) -> Tensor:
    return matrices[None] if matrices.dim() == 2 else matrices.flatten(0, -3)


def _needs_torch_dispatch(a: Tensor, b: Tensor, add: Tensor | None) -> bool:
    """Autograd, autocast and tensor subclasses must see one ordinary product."""
    return torch.is_autocast_enabled(a.device.type) or any(
        type(operand) not in (Tensor, torch.nn.Parameter) or (operand.requires_grad and torch.is_grad_enabled())
        for operand in (a, b, add)
        if operand is not None
    )


def _get_block_count(a: Tensor) -> int:
    _, size, depth = a.shape
    table = _CPU_BLOCK_COUNTS.get(a.dtype, ()) if a.is_cpu else ()
    return next((count for min_size, min_depth, count in table if size >= min_size and depth >= min_depth), 1)


def _multiply(a: Tensor, b: Tensor, add: Tensor | None, alpha: float, beta: float) -> Tensor:
    if add is not None:
        return torch.baddbmm(add, a, b, alpha=alpha, beta=beta)
    return torch.bmm(a, b) if alpha == 1 else torch.baddbmm(a.new_empty(()), a, b, alpha=alpha, beta=0)


def _multiply_block_rows(a: Tensor, b: Tensor, add: Tensor | None, alpha: float, beta: float, count: int) -> Tensor:
    matrix_count, size, _ = a.shape
    output = a.new_empty((matrix_count, size, size))
    block_size = -(-size // (16 * count)) * 16
    for start in range(0, size, block_size):
        end = start + block_size
        block_add = None if add is None else add[:, start:end, :end]
        output[:, start:end, :end] = block = _multiply(a[:, start:end], b[:, :, :end], block_add, alpha, beta)
        output[:, :start, start:end] = block[:, :, :start].mT
    return output
