"""skip_zeros, percentile clipping, overrides and paged state."""

import copy

import pytest
import torch

import fused_optim as fo
from tests.support.assertions import assert_close, assert_identical
from tests.support.formats import QUANTIZED_FORMATS
from tests.support.optimizers import OPTIMIZERS
from tests.support.training import (
    clone_params,
    get_params,
    get_saved_state,
    make_params,
    save_and_load,
    set_grads,
    take_snapshot,
    train,
)


def clone_weight_and_moments(optimizer, excluded_names=()):
    (p,) = get_params(optimizer)
    excluded_names = {"p0", *excluded_names}  # Prodigy's p0 is constant.
    moments = {key: value for key, value in optimizer.moments(p).items() if key not in excluded_names}
    return [p.detach().clone(), *optimizer.fp32_weights(), *moments.values()]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("options", [{}, {"stochastic_rounding": True, "state_format": "bf16"}], ids=str)
@pytest.mark.compute_sanitizer
def test_skip_zeros_preserves_weight_and_state(device, name, options):
    optimizer = train(
        OPTIMIZERS[name](
            make_params([(50, 100)], device, torch.bfloat16), skip_zeros=True, weight_decay=0.1, **options
        ),
        3,
    )
    shaped_names = OPTIMIZERS[name].shaped_state_names
    (p,), before = get_params(optimizer), clone_weight_and_moments(optimizer, shaped_names)
    zero_mask = (torch.rand(5000) < 0.3).index_fill(0, torch.arange(256, 1024), True).view(50, 100).to(device)
    for step in range(5):
        set_grads([p], step)
        p.grad[zero_mask] = 0
        optimizer.step()
    for old, new in zip(before, clone_weight_and_moments(optimizer, shaped_names), strict=True):
        assert_identical(new[zero_mask], old[zero_mask])
        assert not torch.equal(new[~zero_mask], old[~zero_mask])
    assert optimizer.state[p]["step"] == 8


@pytest.mark.parametrize("state_format", QUANTIZED_FORMATS)
@pytest.mark.compute_sanitizer
def test_skip_zeros_with_quantized_state(device, state_format):
    optimizer = train(fo.FusedAdamW(make_params([5120], device), skip_zeros=True, state_format=state_format), 3)
    (p,), before = get_params(optimizer), clone_weight_and_moments(optimizer)
    zero_mask = (torch.rand(5120) < 0.5).index_fill(0, torch.arange(1024), True).to(device)
    set_grads([p], 3)
    p.grad[zero_mask] = 0
    optimizer.step()
    after = clone_weight_and_moments(optimizer)
    assert_identical(
        [after[0][zero_mask], *(t[:1024] for t in after)], [before[0][zero_mask], *(t[:1024] for t in before)]
    )
    for old, new in zip(before[2:], after[2:], strict=True):
        rtol, atol_fraction = (0.4, 0.1) if state_format == "int4" else (0.08, 0.02)  # The spacing of adjacent codes.
        assert_close([new[zero_mask]], [old[zero_mask]], rtol=rtol, atol=atol_fraction * old.abs().max().item())


@pytest.mark.parametrize("percentile", [0, 5, 99])
def test_percentile_clipping_matches_its_formula(device, percentile):
    fused, reference = (
        fo.FusedAdamW(make_params([300, 5], device), percentile_clipping=percentile),
        torch.optim.AdamW(make_params([300, 5])),
    )
    histories = [[], []]
    for step in range(130):
        size = 1 + 3 * torch.rand(()).item()
        train(fused, [step], size=size)
        set_grads(get_params(reference), step, size)
        for p, history in zip(get_params(reference), histories, strict=True):
            history += [p.grad.norm()] * (1 if history else 100)
            p.grad *= min(1, sorted(history[-100:])[percentile] / history[-1])
        reference.step()
    assert_close(*([each.state[p]["exp_avg"] for p in get_params(each)] for each in (fused, reference)))


def test_percentile_clipping_ignores_initial_zero_gradients(device):
    optimizer = train(fo.FusedSGD([torch.zeros(9, device=device)], lr=1.0, percentile_clipping=5), 2, size=0)
    (p,) = get_params(train(optimizer, 1))
    assert_close([p], [-p.grad])


def test_overrides_equal_separate_groups_and_survive_a_checkpoint(device):
    params = make_params([4096] * 4, device)
    changes = [{}, {"state_format": "fp32", "lr": 0.1}, {"max_unorm": 0.01, "betas": (0.5, 0.6)}, {}]
    grouped = fo.FusedAdamW(
        [{"params": [p], **change} for p, change in zip(clone_params(params), changes, strict=True)],
        state_format="int8",
    )
    fused = fo.FusedAdamW(params, state_format="int8")
    fused.override(params[2], **changes[2])
    fused.override(params[1:2], state_format="fp32")
    fused.override(params[1], lr=0.1)
    assert_identical(take_snapshot(train(fused, 3)), take_snapshot(train(grouped, 3)))
    resumed = fo.FusedAdamW(params, state_format="int8")
    resumed.load_state_dict(save_and_load(fused.state_dict()))
    assert_identical(take_snapshot(train(resumed, 2)), take_snapshot(train(grouped, 2)))


@pytest.mark.parametrize("state_format", ["fp32", "int8"])
def test_paged_state_matches_device_state_and_stays_pinned(cuda_device, state_format):
    def create_optimizer(params, paged):
        return fo.FusedAdamW(params, paged=paged, state_format=state_format)

    def get_state_locations(optimizer):
        full_size_tensors = [t for t in get_saved_state(optimizer).values() if t.shape[:2] == (96, 96)]
        return ["pinned" if t.is_cpu and t.is_pinned() else t.device.type for t in full_size_tensors]

    paged, plain = (
        train(create_optimizer(make_params([(96, 96), 5], cuda_device, torch.bfloat16), each), 2)
        for each in (True, False)
    )
    resumed = create_optimizer(get_params(paged), True)
    resumed.load_state_dict(save_and_load(paged.state_dict(), map_location=cuda_device))
    assert_identical(take_snapshot(train(resumed, 2)), take_snapshot(train(plain, 2)))
    assert [get_state_locations(each) for each in (paged, resumed, plain)] == [
        3 * ["pinned"],
        3 * ["pinned"],
        3 * ["cuda"],
    ]


def test_paged_state_of_a_cpu_parameter_is_not_pinned():
    optimizer = train(fo.FusedAdamW(make_params([(96, 96)]), paged=True), 1)
    assert [t.is_pinned() for t in optimizer.state[get_params(optimizer)[0]].values()] == [False] * 3


def test_overrides_follow_their_parameter(device):
    params = make_params([5, 5], device)
    optimizer, before = fo.FusedAdamW(params), clone_params(params)
    optimizer.override(params[0], lr=0.0)
    optimizer.param_groups[0]["params"].reverse()
    train(optimizer, 1)
    assert torch.equal(params[0], before[0]) and not torch.equal(params[1], before[1])
    assert optimizer.state_dict()["param_groups"][0]["overrides"] == '[[1, {"lr": 0.0}]]'
    clone = copy.deepcopy(optimizer)
    assert_identical(take_snapshot(train(clone, 1)), take_snapshot(train(optimizer, 1)))


def test_an_overridden_lr_applies_in_a_group_with_zero_lr(device):
    params = make_params([5, 5], device)
    optimizer, before = fo.FusedSGD(params, lr=0.0), clone_params(params)
    optimizer.override(params[0], lr=1.0)
    train(optimizer, 1)
    assert_close(params, [before[0] - params[0].grad, before[1]])


def test_settings_that_change_in_place_take_effect(device):
    def run_steps(change, **settings):
        optimizer = train(fo.FusedSGD(make_params([5], device), **settings), 2)
        change(optimizer.param_groups[0])
        return take_snapshot(train(optimizer, 2))

    assert_identical(
        run_steps(lambda group: group["momentum"].fill_(0.5), momentum=torch.zeros(())),
        run_steps(lambda group: group.update(momentum=0.5)),
    )
    formats = {"momentum": 0.5, "min_quantized_size": 0}
    assert_identical(
        run_steps(lambda group: group["state_format"].__setitem__(0, "int8"), state_format=["fp32"], **formats),
        run_steps(lambda group: group.update(state_format="int8"), **formats),
    )


def test_an_override_of_a_replaced_parameter_raises_until_removed():
    params = make_params([5])
    optimizer = fo.FusedSGD(params, lr=1.0)
    optimizer.override(params, lr=0.0)
    optimizer.param_groups[0]["params"] = clone_params(params)
    with pytest.raises(ValueError, match="no longer in any group"):
        train(optimizer, 1)
    optimizer.override(params)
    (p,) = get_params(train(optimizer, 1))
    assert_close([p], [params[0] - p.grad])
