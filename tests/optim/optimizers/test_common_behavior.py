"""Behavior that every optimizer shares: master weights, skipped steps, empty tensors and complex parameters."""

import math
from functools import partial

import pytest
import torch

import fused_optim as fo
from tests.support.assertions import assert_close, assert_identical
from tests.support.optimizers import NAMES_WITHOUT_SHAPED_STATE, OPTIMIZERS
from tests.support.reference_cases import SETTINGS, SHAPES, train_on_quadratic
from tests.support.training import (
    clone_params,
    get_params,
    make_params,
    save_and_load,
    set_grads,
    take_full_snapshot,
    train,
)

FACTORIES = OPTIMIZERS | {"adafactor with relative step": partial(fo.FusedAdafactor, **SETTINGS["Adafactor"][0])}


@pytest.mark.parametrize("name", FACTORIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_master_weights_match_fp32_weights(name, dtype):
    initial = make_params(SHAPES, dtype=dtype)
    half_precision, fp32 = (
        train(FACTORIES[name](clone_params(initial, each)), 8, rounded_to=dtype) for each in (dtype, torch.float32)
    )
    assert_close(half_precision.fp32_weights(), get_params(fp32), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", FACTORIES)
def test_a_skipped_first_step_has_no_effect(name):
    skipping, plain = (FACTORIES[name](make_params(SHAPES), skip_nonfinite=True) for _ in range(2))
    train(skipping, 1, size=math.inf)
    assert_identical(*(take_full_snapshot(train_on_quadratic(each, range(4))) for each in (skipping, plain)))


@pytest.mark.parametrize("name", FACTORIES)
def test_zero_gradients_and_empty_tensors_keep_weights_finite(name):
    params = make_params([(6, 5), (7,), (0, 3), (3, 0), ()])
    optimizer = train(FACTORIES[name](params), 2, size=0)
    for step in range(8):
        set_grads(params, step, 1e6)
        params[0].grad[2] = params[0].grad[:, 3] = params[1].grad[4] = 0
        optimizer.step()
    assert all(p.isfinite().all() for p in params)
    optimizer.load_state_dict(save_and_load(optimizer.state_dict()))


@pytest.mark.parametrize("name", FACTORIES)
def test_weights_loaded_before_the_first_step_are_the_initial_weights(name):
    initial = make_params(SHAPES, dtype=torch.bfloat16)
    late = FACTORIES[name](make_params(SHAPES, dtype=torch.bfloat16, seed=1))
    late.load_fp32_weights(initial)
    assert_identical(
        *(train_on_quadratic(each, range(4)).fp32_weights() for each in (late, FACTORIES[name](clone_params(initial))))
    )


@pytest.mark.parametrize(
    "name", [name for name in NAMES_WITHOUT_SHAPED_STATE if name not in ("adafactor", "came", "muon")]
)
def test_a_complex_weight_is_a_pair_of_real_ones(name):
    complex_weight = torch.randn(9, 5, dtype=torch.complex64)
    real_weight = torch.view_as_real(complex_weight).clone()
    optimizers = [FACTORIES[name]([each]) for each in (complex_weight, real_weight)]
    for step in range(7):
        set_grads([complex_weight], step)
        real_weight.grad = torch.view_as_real(complex_weight.grad)
        for optimizer in optimizers:
            optimizer.step()
    for optimizer in optimizers:
        getattr(optimizer, "eval", lambda: None)()
    assert_close([complex_weight], [real_weight])
