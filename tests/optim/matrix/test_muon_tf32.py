"""The Newton-Schulz iteration with TF32 matrix products."""

from functools import partial

import torch

import fused_optim as fo


def test_muon_stays_orthogonal_with_tf32_matmuls(monkeypatch, request):
    def round_to_tf32(matrix):
        return ((matrix.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)

    original_baddbmm = torch.baddbmm
    monkeypatch.setattr(
        torch, "baddbmm", lambda c, a, b, **factors: original_baddbmm(c, round_to_tf32(a), round_to_tf32(b), **factors)
    )
    matmul_backend = torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, matmul_backend, "fp32_precision", matmul_backend.fp32_precision))
    matmul_backend.fp32_precision = "tf32"
    weights = torch.zeros(200, 4, 256)
    weights.grad = torch.randn(200, 4, 2) @ torch.randn(200, 2, 256) + 0.02 * torch.randn_like(weights)
    fo.FusedMuon([weights], lr=1.0, ns_coefficients="polar_express", as_matrices="stack").step()
    assert torch.linalg.matrix_norm(weights, 2).max() < 1.25  # In exact arithmetic it stays below 1.15.
