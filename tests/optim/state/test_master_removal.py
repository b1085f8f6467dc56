"""A parameter that stops needing a master weight between two steps."""

import pytest
import torch

import fused_optim as fo
from fused_optim.compat import transformer_engine
from tests.support.assertions import assert_identical
from tests.support.conv_model import INT4
from tests.support.training import clone_params, make_params, save_and_load, take_snapshot, train


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("change", [None, {"master_weights": False}, {"stochastic_rounding": True}], ids=str)
def test_a_step_frees_a_master_that_is_no_longer_used(device, dtype, change):
    (param,) = make_params([(9, 8)], device, dtype)
    optimizer = train(fo.FusedAdamW([param], **INT4), 2)
    if change:
        optimizer.param_groups[0].update(change)
    else:
        param.data, param.grad = param.data.float(), None
    resumed = fo.FusedAdamW(clone_params([param]), **INT4, **change or {})
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    train(optimizer, [2]), train(resumed, [2])
    assert optimizer.state[param].keys() == {"step", "exp_avg", "exp_avg_sq"}
    assert_identical(take_snapshot(optimizer), take_snapshot(resumed))


def test_a_weight_cast_to_fp32_becomes_its_own_master_param():
    (param,) = make_params([(9, 8)], dtype=torch.float16)
    optimizer = train(transformer_engine.FusedAdam([param], master_weights=True), 2)
    param.data, param.grad = param.data.float(), None
    assert train(optimizer, 1).state[param]["master_param"].data_ptr() == param.data_ptr()
