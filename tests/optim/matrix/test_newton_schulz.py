"""The Newton-Schulz iteration on stacks of matrices."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from fused_optim.matrix import newton_schulz, symmetric
from fused_optim.matrix.newton_schulz import Iteration, orthogonalize_
from tests.support import muon_reference as reference
from tests.support.assertions import compute_relative_error
from tests.support.cuda_devices import requires_real_gpu

JORDAN_STEPS = 5 * (reference.JORDAN_COEFFICIENTS,)


def orthogonalize(stack, dtype=None, eps=0.0, steps=JORDAN_STEPS):
    result = stack.clone()
    orthogonalize_(result, Iteration(steps, eps, dtype), 1.0)
    return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("stack_dtype", [torch.float32, torch.bfloat16])
def test_result_does_not_depend_on_the_scale_of_a_matrix(device, dtype, stack_dtype):
    matrix = torch.randn(24, 56)
    scales = torch.tensor([1e-33, 1e-30, 1e-22, 1e-13, 1.0, 1e16, 1e20, 1e30, 1e36])
    stack = (scales[:, None, None] * matrix).to(device, stack_dtype)
    results = torch.cat([orthogonalize(part, dtype) for part in (stack, *stack.split(1))]).cpu()
    expected = reference.apply_newton_schulz(matrix)
    assert max(compute_relative_error([result], [expected]) for result in results) < 0.04


@pytest.mark.parametrize("eps", [0.0, 1e-7])
def test_a_zero_matrix_stays_zero(eps):
    assert not orthogonalize(torch.zeros(2, 8, 8), eps=eps).any()


def test_a_matrix_with_a_norm_below_eps_is_divided_by_eps():
    stack = torch.randn(1, 8, 20) * 1e-9
    torch.testing.assert_close(orthogonalize(stack, eps=1e-3, steps=()), stack / 1e-3, atol=0, rtol=1e-6)


@pytest.mark.parametrize("shape", [(505, 505), (505, 1000), (300, 100), (9, 100)])
def test_zero_padding_stays_zero_and_does_not_affect_the_result(shape):
    matrix = torch.randn(1, *shape)
    result = orthogonalize(torch.nn.functional.pad(matrix, (0, 50, 0, 11)), torch.float32)
    assert not result[:, shape[0] :].any() and not result[:, :, shape[1] :].any()
    assert compute_relative_error([result[:, : shape[0], : shape[1]]], [orthogonalize(matrix, torch.float32)]) < 1e-4


SPECTRA = {
    "three decades": lambda size: torch.logspace(0, -3, size),
    "flat": lambda size: torch.logspace(0, -0.3, size),
    "power law": lambda size: torch.arange(1.0, size + 1) ** -1.5,
}


def compute_errors(shape, spectrum, monkeypatch, dtype, device="cpu", matrix_count=1):
    """Returns the error against fp64 with symmetric products, and that with only torch's products."""
    left, right = (torch.linalg.qr(torch.randn(size, min(shape), device=device))[0] for size in shape)
    matrix = (left * SPECTRA[spectrum](min(shape)).to(device) @ right.T).to(dtype)
    stack, expected = matrix.repeat(matrix_count, 1, 1), reference.apply_newton_schulz(matrix)
    requested_dtype = dtype if dtype == torch.float32 else None
    symmetric_error = compute_relative_error([orthogonalize(stack, requested_dtype)[-1]], [expected])
    monkeypatch.setattr(symmetric, "_get_block_count", lambda a: 1)
    for module in (symmetric, newton_schulz):
        monkeypatch.setattr(module, "uses_triton", lambda *args: False)
    return symmetric_error, compute_relative_error([orthogonalize(stack, requested_dtype)[-1]], [expected])


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("shape", [(512, 512), (512, 1024)])
def test_block_rows_keep_the_accuracy_of_fp32(shape, spectrum, monkeypatch):
    symmetric_error, plain_error = compute_errors(shape, spectrum, monkeypatch, torch.float32)
    assert symmetric_error < 1.5 * plain_error < 1e-3


class Fp32Accumulation(TorchFunctionMode):
    """Multiplies 16-bit matrices as tensor cores do. Most CPUs are very slow at those dtypes."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function not in (torch.bmm, torch.baddbmm):
            return function(*args, **kwargs)
        out = kwargs.pop("out", None)
        result = function(*(arg.float() for arg in args), **kwargs).to(args[-1].dtype)
        return result if out is None else out.copy_(result)


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("shape", [(256, 256), (256, 1024), (768, 256)])
def test_the_forms_for_triton_keep_the_accuracy_of_bf16(shape, spectrum, monkeypatch):
    """Block rows mirror the same elements as the kernel's tiles."""
    monkeypatch.setattr(newton_schulz, "has_fast_bf16", lambda device: True)
    monkeypatch.setattr(newton_schulz, "uses_triton", lambda *args: True)
    monkeypatch.setattr(symmetric, "_get_block_count", lambda a: 8)
    with Fp32Accumulation():
        symmetric_error, plain_error = compute_errors(shape, spectrum, monkeypatch, torch.bfloat16)
    assert symmetric_error < 1.5 * plain_error and plain_error < 0.16


@requires_real_gpu
@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("shape", [(768, 768), (768, 3072), (2304, 768)])
def test_triton_keeps_the_accuracy_of_bf16_on_a_gpu(cuda_device, shape, spectrum, monkeypatch):
    symmetric_error, plain_error = compute_errors(shape, spectrum, monkeypatch, torch.bfloat16, cuda_device, 12)
    assert symmetric_error < 1.5 * plain_error and plain_error < 0.16
