"""The Triton kernel of `symmetric_matmul`, for stacks of 16-bit matrices."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

# The fastest of five configurations on an H100, or within 2% of it.
TILE_SIZE, TILE_DEPTH = 128, 64
LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 3}
_ALIGNMENT_BYTES = 16  # Of the address and the strides in a tensor descriptor.


@triton.jit(do_not_specialize=["tile_count", "depth"])
def multiply_lower_tiles(  # type: ignore[no-untyped-def]
    a, b, add, output, tile_count, depth, alpha, beta, TILE_SIZE: tl.constexpr, TILE_DEPTH: tl.constexpr,
    IS_A_TRANSPOSED: tl.constexpr, IS_B_TRANSPOSED: tl.constexpr, HAS_ADD: tl.constexpr,
):  # fmt: skip
    """Each program computes one of the `tile_count` tiles in a matrix's lower triangle, and also stores its transpose.

    The descriptors read zeros outside their tensors, and do not write there.
    """
    matrix, tile = tl.program_id(0) // tile_count, tl.program_id(0) % tile_count
    tile_row = ((tl.sqrt(8.0 * tile + 2.0) - 1.0) * 0.5).to(tl.int32)  # Inverts the triangular numbers.
    row, column = tile_row * TILE_SIZE, (tile - tile_row * (tile_row + 1) // 2) * TILE_SIZE
    accumulator = tl.full((TILE_SIZE, TILE_SIZE), 0.0, tl.float32)
    for k in range(0, depth, TILE_DEPTH):
        if IS_A_TRANSPOSED:
            a_tile = a.load([matrix, k, row]).reshape(TILE_DEPTH, TILE_SIZE).T
        else:
            a_tile = a.load([matrix, row, k]).reshape(TILE_SIZE, TILE_DEPTH)
        if IS_B_TRANSPOSED:
            b_tile = b.load([matrix, column, k]).reshape(TILE_SIZE, TILE_DEPTH).T
        else:
            b_tile = b.load([matrix, k, column]).reshape(TILE_DEPTH, TILE_SIZE)
        accumulator = tl.dot(a_tile, b_tile, accumulator)
    accumulator *= alpha
    if HAS_ADD:
        accumulator += beta * add.load([matrix, row, column]).reshape(TILE_SIZE, TILE_SIZE).to(tl.float32)
    result = accumulator.to(output.dtype)
    output.store([matrix, row, column], result.reshape(1, TILE_SIZE, TILE_SIZE))
    if row != column:
        output.store([matrix, column, row], result.T.reshape(1, TILE_SIZE, TILE_SIZE))


def _allocate_aligned(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    padding = -shape[2] % (_ALIGNMENT_BYTES // like.itemsize)
    padded = like.new_empty((shape[0], shape[1], shape[2] + padding))
    return padded[:, :, : shape[2]] if padding else padded


def _create_descriptor(stack: Tensor, tile_rows: int, tile_columns: int) -> TensorDescriptor:
    """Copies `stack` if a descriptor cannot express its layout."""
    matrix_stride, row_stride, column_stride = stack.stride()
    byte_offsets = (stack.data_ptr(), matrix_stride * stack.itemsize, row_stride * stack.itemsize)
    if column_stride != 1 or any(not offset or offset % _ALIGNMENT_BYTES for offset in byte_offsets):
        stack = _allocate_aligned(stack, stack.shape).copy_(stack)
    return TensorDescriptor.from_tensor(stack, [1, tile_rows, tile_columns])


def multiply_with_triton(a: Tensor, b: Tensor, add: Tensor | None, alpha: float, beta: float) -> Tensor:
    """Takes the arguments of `symmetric_matmul`, as non-empty stacks of three dimensions."""
    matrix_count, size, depth = a.shape
    output = _allocate_aligned(a, (matrix_count, size, size))
    is_a_transposed, is_b_transposed = a.stride(2) != 1, b.stride(2) != 1
    a_tile, b_tile = (TILE_SIZE, TILE_DEPTH), (TILE_DEPTH, TILE_SIZE)
    output_descriptor = _create_descriptor(output, TILE_SIZE, TILE_SIZE)
    tiles_per_side = -(-size // TILE_SIZE)
    tile_count = tiles_per_side * (tiles_per_side + 1) // 2
    with torch.cuda.device_of(a):
        multiply_lower_tiles[(matrix_count * tile_count,)](
            _create_descriptor(a.mT, *b_tile) if is_a_transposed else _create_descriptor(a, *a_tile),
            _create_descriptor(b.mT, *a_tile) if is_b_transposed else _create_descriptor(b, *b_tile),
            output_descriptor if add is None else _create_descriptor(add, TILE_SIZE, TILE_SIZE),
            output_descriptor, tile_count, depth, alpha, beta, TILE_SIZE, TILE_DEPTH,
            is_a_transposed, is_b_transposed, add is not None, **LAUNCH_OPTIONS,
        )  # fmt: skip
    return output.contiguous()
