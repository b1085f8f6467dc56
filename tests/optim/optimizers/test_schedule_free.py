"""The train and eval modes of FusedAdamWScheduleFree."""

import pytest
import torch

import fused_optim as fo
from tests.support import reference
from tests.support.assertions import assert_close, assert_identical
from tests.support.reference_cases import SETTINGS, SHAPES, create_fused_optimizer
from tests.support.training import clone_params, get_params, make_params, save_and_load, take_full_snapshot, train


def test_schedule_free_steps_only_in_train_mode():
    optimizer = fo.FusedAdamWScheduleFree(make_params([5]))
    with pytest.raises(RuntimeError, match=r"train\(\)"):
        train(optimizer, 1)
    optimizer.train()
    optimizer.add_param_group({"params": make_params([3]), "lr": 0.5, "warmup_steps": 8})
    train(optimizer, 2)
    assert [float(group["scheduled_lr"]) for group in optimizer.param_groups] == pytest.approx([0.0025, 0.125])
    optimizer.eval()
    before = take_full_snapshot(optimizer)
    optimizer.eval()
    with pytest.raises(RuntimeError, match="eval mode"):
        optimizer.step()
    assert_identical(take_full_snapshot(optimizer), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_schedule_free_mode_changes_update_the_masters(dtype, device):
    initial = make_params([(67, 65), (9,)], device, dtype)
    half_precision, fp32 = (
        create_fused_optimizer("AdamWScheduleFree", clone_params(initial, each), paged=True)
        for each in (dtype, torch.float32)
    )
    for optimizer in (half_precision, fp32):
        optimizer.override(get_params(optimizer)[1], betas=(0.5, 0.9))
    for steps in (range(3), range(3, 6)):
        for optimizer in (half_precision, fp32):
            optimizer.train()
            train(optimizer, steps, rounded_to=dtype).eval()
        assert_close(half_precision.fp32_weights(), get_params(fp32), rtol=1e-6, atol=1e-7)
    exact = reference.AdamWScheduleFree(
        clone_params(initial[1:], torch.float64, "cpu"), **SETTINGS["AdamWScheduleFree"][0]
    )
    exact.param_groups[0] |= {"betas": (0.5, 0.9), "params": [torch.zeros(67, 65), *get_params(exact)]}
    train(exact, 6, rounded_to=dtype).eval()
    assert_close(half_precision.fp32_weights()[1:], get_params(exact)[1:])


def test_schedule_free_resumes_exactly_from_eval_mode():
    source = train(create_fused_optimizer("AdamWScheduleFree", make_params(SHAPES, dtype=torch.bfloat16)), 5)
    source.eval()
    loaded = create_fused_optimizer("AdamWScheduleFree", clone_params(get_params(source)))
    loaded.load_state_dict(save_and_load(source.state_dict()))
    for optimizer in (source, loaded):
        optimizer.train()
        train(optimizer, range(5, 8))
    assert_identical(take_full_snapshot(loaded), take_full_snapshot(source))


def test_schedule_free_cannot_change_mode_inside_use_ema():
    optimizer = train(create_fused_optimizer("AdamWScheduleFree", make_params([5]), ema_decay=0.5), 3)
    before = take_full_snapshot(optimizer)
    with pytest.raises(RuntimeError, match="use_ema"), optimizer.use_ema():
        optimizer.eval()
    assert_identical(take_full_snapshot(optimizer), before)
    optimizer.eval()
