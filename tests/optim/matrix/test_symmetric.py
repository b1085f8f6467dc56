"""`symmetric_matmul`, except for its Triton kernel."""

import sys
from unittest import mock

import pytest
import torch

import fused_optim as fo
from fused_optim.matrix import symmetric
from tests.support.assertions import compute_relative_error

SHAPES = [
    (5, 9),
    (2, 3, 7, 4),
    (0, 4, 4),
    (2, 0, 3),
    (2, 4, 0),
    (3, 128, 512),
    (2, 517, 257),
    (770, 130),
    (1, 1029, 128),
]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_product_matches_fp64(device, shape, is_transposed):
    a = torch.randn(shape, device=device)
    a = a.mT.contiguous().mT if is_transposed else a
    b = a.mT * torch.rand(shape[-1], 1, device=device)
    add = torch.randn(*shape[:-1], shape[-2], device=device)
    add = add + add.mT
    product = a.double() @ b.double()
    for options, expected in (
        ({}, product),
        ({"alpha": -0.5}, -0.5 * product),
        ({"add": add, "alpha": 2, "beta": torch.tensor(0.25)}, 2 * product + 0.25 * add),
        ({"add": add * torch.nan, "beta": 0}, product),
    ):
        torch.testing.assert_close(fo.symmetric_matmul(a, b, **options), expected.float(), rtol=1e-5, atol=3e-4)


def test_block_rows_take_fewer_multiplications():
    a = torch.randn(768, 256)
    with mock.patch.object(torch, "bmm", wraps=torch.bmm) as bmm:
        fo.symmetric_matmul(a, a.mT)
    multiplication_count = sum(call.args[0].numel() * call.args[1].shape[2] for call in bmm.call_args_list)
    assert 0.5 < multiplication_count / (768 * a.numel()) < 0.6


def test_autograd_and_autocast_see_an_ordinary_product():
    a, b, weights = torch.randn(512, 256, requires_grad=True), torch.randn(256, 512), torch.randn(512, 512)
    with torch.no_grad():
        b.copy_(a.mT)
    (actual,) = torch.autograd.grad(fo.symmetric_matmul(a, b), a, weights)
    assert compute_relative_error([actual], [weights @ b.mT]) < 1e-6
    with torch.autocast("cpu"):
        assert fo.symmetric_matmul(b.mT, b).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("a", "b", "add", "error", "message"),
    [
        (torch.ones(3), torch.ones(3), None, ValueError, "at least 2 dimensions"),
        (torch.ones(2, 3), torch.ones(2, 3), None, ValueError, r"b must have shape \(3, 2\), not \(2, 3\)"),
        (torch.ones(4, 2, 3), torch.ones(4, 3, 2), torch.ones(2, 2), ValueError, r"add must have shape \(4, 2, 2\)"),
        (torch.ones(2, 3), torch.ones(3, 2).double(), None, TypeError, "b is torch.float64"),
        (torch.ones(2, 3), torch.ones(3, 2), 1.0, TypeError, "add must be a tensor"),
    ],
)
def test_invalid_operands_are_named(a, b, add, error, message):
    with pytest.raises(error, match=message):
        fo.symmetric_matmul(a, b, add=add)


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((12, 768, 768), torch.bfloat16, True),
        ((1, 4096, 14336), torch.float16, True),
        ((12, 768, 768), torch.float32, False),
        ((2, 768, 3072), torch.bfloat16, False),
        ((256, 512, 2048), torch.bfloat16, False),
        ((8, 4096, 64), torch.bfloat16, False),
    ],
)
def test_triton_is_selected_by_shape_and_dtype(shape, dtype, expected, monkeypatch):
    monkeypatch.setattr(symmetric, "_supports_triton", lambda device: True)
    assert symmetric.uses_triton(shape, dtype, torch.device("cuda")) == expected
    assert not symmetric.uses_triton(shape, dtype, torch.device("cpu"))


def test_triton_needs_sm_90_and_a_working_installation(monkeypatch):
    supports_triton = symmetric._probe_triton
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    assert not supports_triton(torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    with pytest.warns(UserWarning, match="Triton fails"):
        assert not supports_triton(torch.device("cuda"))
