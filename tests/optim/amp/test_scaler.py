import copy
import math

import pytest
import torch

import fused_optim as fo
from tests.support.assertions import assert_close, assert_identical
from tests.support.training import get_params, make_params, save_and_load, set_grads, take_snapshot, train

OVERFLOWS = [1, 0, 0, 1, 1, 0, 0, 0, 0]
CLEAN_STEPS = [step for step, overflows in enumerate(OVERFLOWS) if not overflows]


def train_with_scaler(optimizer, scaler, unscale_first=False, steps=range(len(OVERFLOWS))):  # noqa: B008
    scales = []
    for step in steps:
        params = get_params(optimizer)
        set_grads(params, step, rounded_to=torch.float16)
        for p in params:
            p.grad *= scaler.scale(torch.ones((), device=p.device))
        if OVERFLOWS[step]:
            params[-1].grad[-1] = math.inf
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales


def make_scaler(scaler_class, device, **options):
    return scaler_class(device, init_scale=1024.0, growth_interval=2, **options)


@pytest.mark.parametrize("scaler_class", [torch.amp.GradScaler, fo.GradScaler])
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float32, {"capturable": True, "max_grad_norm": 3.0}),
        (torch.float16, {}),
        (torch.float16, {"max_grad_norm": 3.0}),
    ],
    ids=str,
)
def test_scaled_training_matches_unscaled_training_and_torch_scale_sequence(
    device, scaler_class, unscale_first, dtype, options
):
    fused, plain = (fo.FusedAdamW(make_params([300, 5], device, dtype), **options) for _ in range(2))
    if scaler_class is torch.amp.GradScaler and unscale_first and dtype == torch.float16:
        with pytest.raises(ValueError, match="FP16"):
            train_with_scaler(fused, make_scaler(scaler_class, device), unscale_first)
        return
    scales = train_with_scaler(fused, make_scaler(scaler_class, device), unscale_first)
    assert scales == train_with_scaler(
        torch.optim.AdamW(make_params([5], device)), make_scaler(torch.amp.GradScaler, device)
    )
    assert_identical(take_snapshot(fused), take_snapshot(train(plain, CLEAN_STEPS, rounded_to=torch.float16)))


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize(("fused", "dtype"), [(False, torch.float32), (True, torch.float32), (False, torch.float64)])
def test_fused_scaler_matches_torch_scaler_on_a_torch_optimizer(device, unscale_first, fused, dtype):
    first, second = (torch.optim.AdamW(make_params([300, 5], device, dtype), fused=fused) for _ in range(2))
    scales = train_with_scaler(first, make_scaler(fo.GradScaler, device), unscale_first)
    assert scales == train_with_scaler(second, make_scaler(torch.amp.GradScaler, device), unscale_first)
    assert_close(get_params(first), get_params(second), rtol=0, atol=0)


def test_hysteresis_delays_backoff_and_resumes(device):
    optimizer, scaler = fo.FusedAdamW(make_params([5], device)), make_scaler(fo.GradScaler, device, hysteresis=2)
    assert train_with_scaler(optimizer, scaler, steps=range(4)) == [1024, 1024, 2048, 2048]
    resumed = fo.GradScaler(device)
    resumed.load_state_dict(save_and_load(scaler.state_dict()))
    for scaler_copy in (resumed, copy.deepcopy(scaler)):
        assert train_with_scaler(optimizer, scaler_copy, steps=range(4, 7)) == [1024, 1024, 2048]


def test_state_dict_matches_torch_scaler(device):
    fused, baseline = (make_scaler(scaler_class, device) for scaler_class in (fo.GradScaler, torch.amp.GradScaler))
    for scaler in (fused, baseline):
        train_with_scaler(fo.FusedAdamW(make_params([5], device)), scaler, steps=range(2))
    assert fused.state_dict() == baseline.state_dict()


def test_misuse_raises_and_a_disabled_scaler_steps():
    optimizer, scaler = train(fo.FusedAdamW(make_params([5])), 1), fo.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    scaler.step(optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.step(optimizer)
    with pytest.raises(ValueError, match="hysteresis"):
        fo.GradScaler("cpu", hysteresis=0)
    fo.GradScaler("cpu", enabled=False).step(optimizer)
    assert optimizer.state[get_params(optimizer)[0]]["step"] == 3


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        (torch.float32, {"max_grad_norm": 1.0}, False),
        (torch.bfloat16, {}, False),
        (torch.float16, {}, True),
        (torch.float32, {"capturable": True}, True),
    ],
)
def test_step_supports_amp_scaling_only_for_fp16_or_capturable(dtype, options, expected):
    assert fo.FusedAdamW(make_params([5], dtype=dtype), **options)._step_supports_amp_scaling is expected
