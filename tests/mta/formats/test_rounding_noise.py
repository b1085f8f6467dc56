"""Stochastic rounding of weights, also across optimizer instances."""

import pytest
import torch

import fused_optim as fo
import mta
from tests.support.assertions import assert_identical
from tests.support.training import get_params, make_params, set_grads, take_snapshot, train


@pytest.mark.parametrize(("dtype", "lr"), [(torch.bfloat16, 1e-4), (torch.float16, 1.25e-5)])
@pytest.mark.parametrize("gradient_noise", [0, 0.1])
@pytest.mark.parametrize("optimizer_class", [fo.FusedAdam, fo.FusedLion, fo.FusedSGD])
def test_a_new_optimizer_does_not_repeat_the_noise(dtype, lr, gradient_noise, optimizer_class):
    """Each step moves a weight by 1/39 of an ulp. Repeated noise would always move some, and never the rest."""
    param, fp32_param = torch.ones(1024, dtype=dtype), torch.ones(1024)
    for _ in range(200):
        optimizers = [optimizer_class([p], lr=lr, stochastic_rounding=True) for p in (param, fp32_param)]
        for _ in range(2):
            param.grad = (1 + gradient_noise * torch.randn(1024)).to(dtype)
            fp32_param.grad = param.grad.float()
            for optimizer in optimizers:
                optimizer.step()
    ulp = torch.finfo(dtype).eps / 2
    errors = (param.float() - fp32_param) / ulp
    expected_deviation = (400 * lr / ulp) ** 0.5
    assert errors.square().mean().sqrt() < 1.2 * expected_deviation
    assert errors.mean().abs() < 0.3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_backend_generates_the_same_noise(every_backend, dtype):
    def train_on(device):
        params = [torch.ones(size, device=device, dtype=dtype) for size in (40_003, 5)]
        # All of this step's arithmetic is exact, so only the noise could differ.
        return get_params(
            train(fo.FusedSGD(params, lr=2**-9, stochastic_rounding=True), 3, rounded_to=torch.float8_e4m3fn)
        )

    actual = train_on(every_backend)
    mta.set_instruction_set("baseline")
    assert_identical(actual, train_on("cpu"))


def test_a_loss_scale_does_not_change_the_noise():
    scaled, unscaled = (
        fo.FusedAdamW(make_params([3000], dtype=torch.bfloat16), stochastic_rounding=True) for _ in "ab"
    )
    scaler = fo.GradScaler("cpu", init_scale=64.0)
    scaler.scale(torch.ones(()))
    set_grads(get_params(scaled), 0, 64.0)
    scaler.step(scaled)
    assert_identical(take_snapshot(scaled), take_snapshot(train(unscaled, 1)))


def test_the_noise_of_moments_does_not_depend_on_the_weights():
    first, second = (make_params([5000], dtype=torch.bfloat16, seed=seed) for seed in range(2))
    runs = [train(fo.FusedAdam(params, state_format="int8", stochastic_rounding=True), 5) for params in (first, second)]
    assert_identical(*(take_snapshot(optimizer)[1] for optimizer in runs))
