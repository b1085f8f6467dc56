"""The Triton kernel of `symmetric_matmul`: in Triton's interpreter, as machine code, and on a real GPU."""

import itertools
import re
import subprocess

import pytest
import torch

import fused_optim as fo
from fused_optim.matrix import symmetric
from tests.support.assertions import compute_relative_error
from tests.support.cuda_devices import requires_real_gpu

triton = pytest.importorskip("triton")
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.runtime.interpreter import InterpretedFunction  # noqa: E402

from fused_optim.matrix import symmetric_kernel  # noqa: E402

KERNEL = symmetric_kernel.multiply_lower_tiles
LAYOUTS = {
    "contiguous": lambda stack: stack.contiguous(),
    "transposed": lambda stack: stack.mT.contiguous().mT,
    "strided": lambda stack: stack.repeat_interleave(2, dim=2)[:, :, ::2],
    "offset": lambda stack: torch.nn.functional.pad(stack, (1, 7, 1, 0))[:, 1:, 1:-7],
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=requires_real_gpu)])
def triton_device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(symmetric_kernel, "multiply_lower_tiles", InterpretedFunction(KERNEL.fn))
    return request.param


def check_product(shape, device, a_layout="contiguous", b_layout="transposed", dtype=torch.float16):
    """`b` differs from `a.mT`, so that swapped operands would be noticed."""
    a = torch.randn(shape, device=device).to(dtype)
    b = a.mT * 2.0 ** torch.randint(3, (shape[2], 1), device=device).to(dtype)
    add = torch.randn(shape[0], shape[1], shape[1], device=device).to(dtype)
    add = add + add.mT
    operands = LAYOUTS[a_layout](a), LAYOUTS[b_layout](b)
    product = a.double() @ b.double()
    for addend, expected in ((None, 0.25 * product), (LAYOUTS[a_layout](add), 0.25 * product - 3 * add.double())):
        actual = symmetric_kernel.multiply_with_triton(*operands, addend, 0.25, -3.0)
        assert actual.is_contiguous()
        torch.testing.assert_close(actual.double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-5 * shape[2])


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 7, 3), (2, 128, 64), (2, 129, 65), (1, 391, 50), (3, 136, 200)])
def test_kernel_matches_fp64_for_odd_sizes(triton_device, shape):
    check_product(shape, triton_device)


@pytest.mark.parametrize(("a_layout", "b_layout"), list(itertools.product(LAYOUTS, repeat=2)))
def test_kernel_matches_fp64_for_any_strides(triton_device, a_layout, b_layout):
    check_product((2, 136, 72), triton_device, a_layout, b_layout)


def test_kernel_takes_an_expanded_stack(triton_device):
    a = torch.randn(1, 16, 24, device=triton_device).half().expand(3, -1, -1)
    actual = symmetric_kernel.multiply_with_triton(a, a.mT, None, 1.0, 1.0)
    torch.testing.assert_close(actual.double(), a.double() @ a.double().mT, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("architecture", "dtype", "is_a_transposed", "is_b_transposed", "instruction"),
    [
        (80, "bf16", False, True, "mma.sync"),
        (90, "bf16", False, True, "wgmma.mma_async"),
        (90, "fp16", True, False, "wgmma.mma_async"),
        (100, "bf16", False, True, "tcgen05.mma"),
    ],
)
def test_kernel_compiles_to_matrix_instructions_without_spills(
    architecture, dtype, is_a_transposed, is_b_transposed, instruction, tmp_path
):
    # Before sm_90, descriptors become tensors of pointers, which leave registers only for smaller tiles.
    size, depth = (symmetric_kernel.TILE_SIZE, symmetric_kernel.TILE_DEPTH) if architecture >= 90 else (64, 32)
    tiles = {
        "a": (depth, size) if is_a_transposed else (size, depth),
        "b": (size, depth) if is_b_transposed else (depth, size),
        "add": (size, size),
        "output": (size, size),
    }
    constants = {"TILE_SIZE": size, "TILE_DEPTH": depth, "IS_A_TRANSPOSED": is_a_transposed}
    constants |= {"IS_B_TRANSPOSED": is_b_transposed, "HAS_ADD": True}
    signature = {name: f"tensordesc<{dtype}[1, {rows}, {columns}]>" for name, (rows, columns) in tiles.items()}
    signature |= {"tile_count": "i32", "depth": "i32", "alpha": "fp32", "beta": "fp32"}
    source = triton.compiler.ASTSource(KERNEL, signature | dict.fromkeys(constants, "constexpr"), constants)
    options = symmetric_kernel.LAUNCH_OPTIONS
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
    assert instruction in compiled.asm["ptx"]
    (tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(r"STACK:0 .*LOCAL:0 ", usage), usage
    if architecture == 90:  # Two blocks fit on a multiprocessor.
        assert compiled.metadata.shared <= 113 * 1024


@requires_real_gpu
@pytest.mark.parametrize("shape", [(12, 768, 3072), (1, 4096, 1000)])
def test_large_bf16_products_match_fp64(cuda_device, shape):
    check_product(shape, cuda_device, dtype=torch.bfloat16)


@requires_real_gpu
def test_graph_replay_equals_eager_products(cuda_device):
    a, graph = torch.randn(12, 768, 1024, device=cuda_device).bfloat16(), torch.cuda.CUDAGraph()
    assert symmetric.uses_triton(a.shape, a.dtype, a.device) == (torch.cuda.get_device_capability() == (9, 0))
    fo.symmetric_matmul(a, a.mT)
    with torch.cuda.graph(graph):
        captured = fo.symmetric_matmul(a, a.mT)
    a.normal_()
    graph.replay()
    assert torch.equal(captured, fo.symmetric_matmul(a, a.mT))
    assert compute_relative_error([captured], [a.double() @ a.double().mT]) < 2**-8
