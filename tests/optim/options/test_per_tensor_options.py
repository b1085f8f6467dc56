"""`adaptive_clipping` and `skip_nonfinite_tensors`, against torch.optim with explicit clipping and skipping."""

import math

import pytest
import torch

import fused_optim as fo
from fused_optim.compat.apex.optimizers import FusedAdam as ApexAdam
from tests.support.assertions import assert_close, assert_identical
from tests.support.backward_models import compute_loss, create_model
from tests.support.optimizers import OPTIMIZERS
from tests.support.training import clone_params, make_params, save_and_load, set_grads, take_snapshot, train

SHAPES = [(7,), (70, 65), (3, 5)]


def test_adaptive_clipping_matches_its_formula(device):
    params = make_params(SHAPES, device)
    reference_params = clone_params(params, torch.float64, "cpu")
    fused = fo.FusedSGD(params, lr=0.01, momentum=0.5, adaptive_clipping=1.04)
    torch_optimizer, running_norms, clipped_steps = (
        torch.optim.SGD(reference_params, lr=0.01, momentum=0.5),
        [0.0] * len(params),
        set(),
    )
    for step in range(1, 112):
        size = {1: 0, 50: 10, 103: 1000, 105: 0, 107: 0.1}.get(step, 1)
        set_grads(params, step, size)
        set_grads(reference_params, step, size)
        for index, param in enumerate(reference_params):
            norm = float(param.grad.norm())
            if step > 100 and norm > 1.04 * running_norms[index]:
                param.grad *= 1.04 * running_norms[index] / norm
                norm = 1.04 * running_norms[index]
                clipped_steps.add(step)
            if norm:
                running_norms[index] += (norm - running_norms[index]) / min(step, 100) if running_norms[index] else norm
        fused.step()
        torch_optimizer.step()
    assert 103 in clipped_steps
    assert_close(params, reference_params, atol=1e-5)
    assert [float(fused.state[p]["usual_grad_norm"]) for p in params] == pytest.approx(running_norms, rel=1e-5)


@pytest.mark.parametrize("optimizer_class", [fo.FusedAdamW, ApexAdam])
def test_the_running_grad_norm_is_saved_and_can_be_enabled_later(optimizer_class):
    optimizer = train(optimizer_class(make_params(SHAPES)), 101)
    optimizer.param_groups[0]["adaptive_clipping"] = 1.04
    train(optimizer, 2)
    resumed = optimizer_class(clone_params(optimizer.param_groups[0]["params"]))
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    assert_identical(take_snapshot(train(resumed, 2, size=50)), take_snapshot(train(optimizer, 2, size=50)))
    assert float(resumed.state_dict()["state"][1]["usual_grad_norm"]) == pytest.approx(math.sqrt(70 * 65), rel=0.05)


def test_adaptive_clipping_uses_unscaled_gradients():
    scaled, plain = (fo.FusedAdamW(make_params(SHAPES), adaptive_clipping=1.1) for _ in range(2))
    set_grads(scaled.param_groups[0]["params"], 0, size=8)
    scaled.take_step(None, {"grad_scale": 1 / 8})
    assert_identical(take_snapshot(scaled), take_snapshot(train(plain, 1)))


def assert_skipping_equals_a_missing_gradient(factory, device, dtype=torch.float32):
    params, expected = make_params(SHAPES, device, dtype), make_params(SHAPES, device, dtype)
    skipping, plain = factory(params, skip_nonfinite_tensors=True), factory(expected)
    for step, (index, invalid_value) in enumerate([(None, 0), (1, math.nan), (2, -math.inf), (None, 0)]):
        set_grads(params, step)
        set_grads(expected, step)
        if index is not None:
            params[index].grad[-1, -1], expected[index].grad = invalid_value, None
        skipping.step()
        plain.step()
        assert list(map(id, skipping.skipped_params())) == ([] if index is None else [id(params[index])])
        assert_identical(take_snapshot(skipping), take_snapshot(plain))
    assert plain.skipped_params() == []


def test_skip_nonfinite_tensors_with_masters_and_quantized_state(device):
    def create_optimizer(params, **options):
        return fo.FusedAdamW(params, state_format="int8", adaptive_clipping=1.1, **options)

    assert_skipping_equals_a_missing_gradient(create_optimizer, device, torch.bfloat16)


@pytest.mark.parametrize("factory", [OPTIMIZERS["lars"], OPTIMIZERS["novograd"], fo.FusedAdafactor, OPTIMIZERS["muon"]])
def test_skip_nonfinite_tensors_with_multi_pass_rules(factory):
    assert_skipping_equals_a_missing_gradient(factory, "cpu")


def test_skip_nonfinite_tensors_as_an_override_in_backward():
    optimizer = fo.FusedAdamW((model := create_model()).parameters(), track_norms=True)
    optimizer.override(bias := model.blocks[0][0].bias, skip_nonfinite_tensors=True)
    optimizer.step_in_backward(bucket_bytes=4000)
    bias.register_hook(lambda grad: grad * math.nan)
    compute_loss(model, 0).backward()
    optimizer.step()
    assert list(map(id, optimizer.skipped_params())) == [id(bias)]
    assert all(param.isfinite().all() for param in model.parameters())
    norms = optimizer.param_norms()
    assert [bool(update == 0) for update in norms.update] == [param is bias for param in norms.params]


def test_invalid_settings_raise():
    params = make_params(SHAPES)
    for invalid_value in (1.0, -2, math.nan, True, "1.1"):
        with pytest.raises((TypeError, ValueError), match="adaptive_clipping"):
            fo.FusedAdamW(params, adaptive_clipping=invalid_value)
    with pytest.raises(ValueError, match="skip_nonfinite=True"):
        fo.FusedProdigy(params, skip_nonfinite_tensors=True)
