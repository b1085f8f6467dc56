"""Zero weights, zero betas, subnormals, and gradients whose squares overflow."""

from functools import partial

import pytest
import torch

import fused_optim as fo
from fused_optim.compat.bitsandbytes import optim as bitsandbytes
from tests.support import reference
from tests.support.assertions import assert_close, assert_identical
from tests.support.formats import QUANTIZED_VARIANTS
from tests.support.optimizers import OPTIMIZERS
from tests.support.training import clone_params, get_params, make_params, save_and_load, take_snapshot, train


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "schedule_free"])  # It rejects max_unorm.
def test_max_unorm_does_not_limit_a_tensor_of_zeros(name):
    factory = OPTIMIZERS[name]
    limited, unlimited = (
        train(factory([torch.zeros(3, 100)], max_unorm=each), factory.first_update_step) for each in (0.02, 0)
    )
    assert get_params(unlimited)[0].all()
    if name == "adafactor":  # Its rule updates the weight in place, so max_unorm adds a rounding.
        assert_close(get_params(limited), get_params(unlimited), rtol=2**-22, atol=0)
    else:
        assert_identical(get_params(limited), get_params(unlimited))


def test_max_unorm_applies_once_a_zero_tensor_is_nonzero(device):
    fused = train(fo.FusedAdam([torch.zeros(300, device=device)], lr=0.1, max_unorm=0.5), 5)
    exact = train(reference.Adam([torch.zeros(300).double()], lr=0.1, max_unorm=0.5), 5)
    assert_close(get_params(fused), get_params(exact))


def test_a_subclass_can_disable_a_common_option(device):
    class Unlimited(bitsandbytes.LAMB):
        def rule_settings(self, settings):
            return super().rule_settings(settings) | {"max_unorm": 0}

    fused, plain = (
        train(optimizer_class(make_params([9], device)), 2) for optimizer_class in (Unlimited, bitsandbytes.Adam)
    )
    assert_identical(get_params(fused), get_params(plain))


@pytest.mark.parametrize(
    ("optimizer_class", "exact", "settings"),
    [
        (fo.FusedLion, reference.Lion, {"betas": (0.0, 0.99)}),
        (fo.FusedLion, reference.Lion, {"betas": (0.9, 0.0)}),
        (fo.FusedAdam, reference.Adam, {"betas": (0.0, 0.0), "eps": 1e-30}),
    ],
)
def test_a_beta_of_zero_discards_the_old_moment(every_backend, optimizer_class, exact, settings):
    fused = optimizer_class(params := make_params([9], every_backend), lr=0.01, **settings)
    fp64_reference = exact(clone_params(params, torch.float64, "cpu"), lr=0.01, **settings)
    for optimizer in (fused, fp64_reference):
        train(train(optimizer, 1), 5, size=0)
    assert_close(params, get_params(fp64_reference))


def train_with_spike(factory, device, size, spike_index=5):
    """Returns an optimizer after four steps, of which the second had the gradient `size` at `spike_index`."""
    optimizer = factory([p := torch.zeros(4100, device=device)], lr=1e-3)
    for step in range(4):
        p.grad = torch.ones_like(p)
        p.grad[spike_index] = size if step == 1 else 1
        optimizer.step()
    return optimizer


@pytest.mark.parametrize("size", [1e21, 1e30])
@pytest.mark.parametrize("spike_index", [5, 4099])
def test_dynamic8_preserves_an_infinite_second_moment_as_torch_does(every_backend, size, spike_index):
    fused, reference = (
        train_with_spike(partial(optimizer_class, weight_decay=0), param_device, size, spike_index)
        for optimizer_class, param_device in ((bitsandbytes.AdamW8bit, every_backend), (torch.optim.AdamW, "cpu"))
    )
    (p,), (expected,) = get_params(fused), get_params(reference)
    assert p[spike_index].item() == pytest.approx(expected[spike_index].item(), rel=1e-4)
    assert p.abs().max() < 0.0041
    second = fused.moments(p)["exp_avg_sq"].cpu()
    torch.testing.assert_close(second, reference.state[expected]["exp_avg_sq"], rtol=0.02, atol=0)


@pytest.mark.parametrize(("state_format", "block_wise"), QUANTIZED_VARIANTS)
@pytest.mark.parametrize(
    "optimizer_class",
    [fo.FusedAdam, partial(fo.FusedAdam, amsgrad=True), fo.FusedAdagrad],
    ids=["adam", "amsgrad", "adagrad"],
)
def test_no_format_turns_an_overflow_into_a_large_update(state_format, block_wise, optimizer_class):
    optimizer = train_with_spike(
        partial(optimizer_class, state_format=state_format, block_wise=block_wise), "cpu", 1e21
    )
    assert get_params(optimizer)[0].abs().max() < 0.005


def test_per_tensor_dynamic8_resets_an_element_that_overflows(every_backend):
    optimizer = train_with_spike(partial(bitsandbytes.AdamW8bit, block_wise=False), every_backend, 1e21)
    (p,) = get_params(optimizer)
    assert p.abs().max() < 0.005
    assert optimizer.moments(p)["exp_avg_sq"][5].item() == pytest.approx(1 - 0.999**2, rel=0.05)


@pytest.mark.parametrize("optimizer_class", [bitsandbytes.AdamW8bit, partial(fo.FusedAdamW, state_format="dynamic8")])
def test_an_infinite_dynamic8_moment_survives_a_checkpoint(optimizer_class):
    first = train_with_spike(optimizer_class, "cpu", 1e21)
    second = optimizer_class(clone_params(get_params(first)))
    second.load_state_dict(save_and_load(first.state_dict()))
    assert second.moments(get_params(second)[0])["exp_avg_sq"].isinf().nonzero().tolist() == [[5]]
    assert_identical(take_snapshot(train(second, 2)), take_snapshot(train(first, 2)))


def test_a_cpu_step_flushes_subnormals_and_restores_the_floating_point_mode():
    weight = torch.ones(300)
    weight.grad = torch.full((300,), 1e-19)
    optimizer = fo.FusedAdamW([weight], betas=(0.5, 0.5))
    optimizer.step()
    assert not optimizer.state[weight]["exp_avg_sq"].view(torch.int32).any()
    assert (0.5 * weight.grad.square()).view(torch.int32).all()
