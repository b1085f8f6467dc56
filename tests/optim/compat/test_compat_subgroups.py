"""DeepSpeedCPUAdam's `step_subgroup` and `rollback_subgroup`."""

import copy
import math

import pytest
import torch

from fused_optim.compat.deepspeed import DeepSpeedCPUAdam
from tests.support.assertions import assert_close, assert_identical, compute_relative_error
from tests.support.training import clone_params, make_params, save_and_load, set_grads

SETTINGS = {"lr": 0.1, "weight_decay": 0.1, "betas": (0.8, 0.9)}


def step_like_superoffload(optimizer, subgroup_id, weight, method="step_subgroup"):
    """Like SuperOffload, wraps `weight` in a new parameter for each call, and leaves the group empty."""
    param = torch.nn.Parameter(weight.detach())
    param.grad = weight.grad
    optimizer.param_groups[0]["params"] = [param]
    getattr(optimizer, method)(subgroup_id)
    optimizer.param_groups[0]["params"] = []


def test_each_subgroup_matches_torch_adamw():
    weights = make_params([(100,), (100,), (7,)])
    torch_optimizer = torch.optim.AdamW(expected := clone_params(weights), **SETTINGS)
    optimizer = DeepSpeedCPUAdam([torch.zeros(1)], **SETTINGS)
    for step, subgroup_ids in enumerate([(0, 1, 2), (1,), (2, 1)]):
        set_grads(weights, step)
        for subgroup_id, reference_param in enumerate(expected):
            reference_param.grad = weights[subgroup_id].grad if subgroup_id in subgroup_ids else None
        torch_optimizer.step()
        for subgroup_id in subgroup_ids:
            step_like_superoffload(optimizer, subgroup_id, weights[subgroup_id])
    assert_close(weights, expected)
    assert {subgroup_id: state["step"] for subgroup_id, state in optimizer.state.items()} == {0: 1, 1: 3, 2: 2}
    assert_close([optimizer.state[1]["exp_avg_sq"]], [torch_optimizer.state[expected[1]]["exp_avg_sq"]])


@pytest.mark.parametrize(
    ("dtype", "options", "tolerance"),
    [
        (torch.float32, {}, 1e-5),
        (torch.float32, {"adamw_mode": False, "maximize": True}, 1e-5),
        (torch.float32, {"bias_correction": False}, 1e-5),
        (torch.bfloat16, {"master_weights": True}, 1e-5),
        (torch.float16, {}, 2**-9),
    ],
)
def test_rollbacks_restore_earlier_steps(dtype, options, tolerance):
    optimizer = DeepSpeedCPUAdam(params := make_params([(500,)], dtype=dtype), **SETTINGS, **options)
    history = []
    for step in range(3):
        set_grads(params, step)
        optimizer.step_subgroup(4)
        history.append([params[0].detach().clone(), *copy.deepcopy(list(optimizer.state[4].values()))[1:3]])
    for step in (2, 1):
        set_grads(params, step)
        optimizer.rollback_subgroup(4)
        state = optimizer.state[4]
        assert state["step"] == step
        for actual, expected in zip((*params, state["exp_avg"], state["exp_avg_sq"]), history[step - 1], strict=True):
            assert compute_relative_error([actual], [expected]) < tolerance


def test_rolling_back_the_first_step_zeroes_the_state():
    optimizer = DeepSpeedCPUAdam(params := make_params([(500,)]), **SETTINGS)
    initial_params = clone_params(params)
    with pytest.raises(RuntimeError, match="Cannot rollback optimizer state for sub_group_id 0"):
        optimizer.rollback_subgroup(0)
    set_grads(params, 0)
    optimizer.step_subgroup(0)
    optimizer.rollback_subgroup(0)
    assert_close(params, initial_params)
    assert not any(value.any() for value in optimizer.state[0].values())
    with pytest.raises(RuntimeError, match="Cannot rollback sub_group_id 0: step count is 0"):
        optimizer.rollback_subgroup(0)


@pytest.mark.parametrize(
    ("options", "magnitude", "message"),
    [({"amsgrad": True}, 1, "amsgrad=True"), ({"max_grad_norm": 1}, 1, "max_grad_norm=1"), ({}, math.inf, "finite")],
)
def test_irreversible_step_raises_and_changes_nothing(options, magnitude, message):
    optimizer = DeepSpeedCPUAdam(params := make_params([(9,)]), **options)
    set_grads(params, 0, magnitude)
    optimizer.step_subgroup(0)
    before = copy.deepcopy([params, dict(optimizer.state)])
    with pytest.raises((ValueError, RuntimeError), match=message):
        optimizer.rollback_subgroup(0)
    assert_identical([params, dict(optimizer.state)], before)


def test_two_parameters_cannot_share_a_subgroup():
    optimizer = DeepSpeedCPUAdam(params := make_params([(9,), (9,)]))
    set_grads(params, 0)
    with pytest.raises(ValueError, match="2 have a gradient"):
        optimizer.step_subgroup(0)
    assert not optimizer.state


@pytest.mark.parametrize("state_format", ["fp32", "int8"])
def test_a_checkpoint_keeps_subgroups_apart_from_parameters(state_format):
    def run_steps(optimizer, step):
        set_grads(optimizer.param_groups[0]["params"], step)
        optimizer.step()
        optimizer.step_subgroup(0)
        optimizer.step_subgroup(0)

    optimizer = DeepSpeedCPUAdam(params := make_params([(5000,)]), state_format=state_format)
    run_steps(optimizer, 0)
    resumed = DeepSpeedCPUAdam(copies := clone_params(params), state_format=state_format)
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    run_steps(optimizer, 1)
    run_steps(resumed, 1)
    assert (resumed.state[copies[0]]["step"], resumed.state[0]["step"]) == (2, 4)
    assert_identical(copies, params)
