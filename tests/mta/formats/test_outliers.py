"""Elements that share a quantization block with outliers must still get accurate updates."""

from functools import partial

import pytest
import torch

import fused_optim as fo
from tests.support.assertions import compute_relative_error

RULES = {"sgd": partial(fo.FusedSGD, momentum=0.9), "lion": fo.FusedLion, "adam": fo.FusedAdam}
IS_INLIER = torch.arange(4096) % 32 != 7
# The errors of bitsandbytes 0.51 on these gradients, for SGD, Lion and Adam, rounded down.
BITSANDBYTES_ERRORS = {
    10: (0.015, 0.047, 0.038),
    100: (0.031, 0.086, 0.29),
    1000: (0.05, 0.25, 0.76),
    10000: (0.33, 0.72, 0.98),
}


def make_noisy_gradients():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(300, 4096, generator=generator) + 0.3 * torch.randn(4096, generator=generator)


def compute_inlier_error(rule, grads, state_format, device="cpu"):
    displacements = []
    for name, run_device in ((state_format, device), ("fp32", "cpu")):
        p = torch.zeros(4096, device=run_device)
        optimizer = RULES[rule]([p], lr=1.0, state_format=name)
        for p.grad in grads.to(run_device):
            optimizer.step()
        displacements.append(p.cpu()[IS_INLIER])
    return compute_relative_error(displacements[:1], displacements[1:])


@pytest.mark.parametrize("factor", BITSANDBYTES_ERRORS)
@pytest.mark.parametrize("rule", RULES)
def test_int8_inlier_error_is_below_bitsandbytes(rule, factor):
    grads = make_noisy_gradients() * torch.where(IS_INLIER, 1, factor)
    limit = dict(zip(RULES, BITSANDBYTES_ERRORS[factor], strict=True))[rule]
    assert compute_inlier_error(rule, grads, "int8") < min(limit, 0.07)


@pytest.mark.parametrize(("state_format", "limit"), [("int8", 0.07), ("int4", 0.4)])
@pytest.mark.compute_sanitizer
def test_inlier_error_is_bounded_on_every_backend(every_backend, state_format, limit):
    grads = make_noisy_gradients()[:40] * torch.where(IS_INLIER, 1, 1000)
    assert compute_inlier_error("adam", grads, state_format, every_backend) < limit


@pytest.mark.parametrize(("state_format", "limit"), [("int8", 0.07), ("int4", 0.4)])
@pytest.mark.parametrize("factor", [1e3, 1e5, 1e6])
def test_inlier_error_is_bounded_after_a_gradient_spike(state_format, limit, factor):
    grads = make_noisy_gradients()
    grads[20, ~IS_INLIER] *= factor
    assert compute_inlier_error("adam", grads, state_format) < limit


@pytest.mark.parametrize(("state_format", "limit"), [("int8", 0.01), ("int4", 0.15)])
@pytest.mark.parametrize("factor", [0, 1e-8, 1e-30])
def test_inlier_error_is_bounded_with_tiny_columns(state_format, limit, factor):
    grads = make_noisy_gradients() * torch.where(torch.arange(4096) % 4 == 3, factor, 1)
    assert compute_inlier_error("sgd", grads, state_format) < limit
