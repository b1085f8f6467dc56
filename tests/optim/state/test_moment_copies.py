"""Every way to move or copy a moment keeps it compressed, and the run continues bit for bit."""

import copy
from functools import partial

import pytest
import torch

import fused_optim as fo
from tests.support.assertions import assert_identical
from tests.support.training import get_params, make_params, take_snapshot, train

SETUPS = {
    "int8": partial(fo.FusedAdamW, state_format="int8"),
    "int4": partial(fo.FusedAdamW, state_format="int4"),
    "per tensor": partial(fo.FusedAdamW, state_format="int8", block_wise=False),
    "variance": partial(fo.FusedRMSprop, state_format="int8", centered=True),
    "bf16 variance": partial(fo.FusedRMSprop, state_format="bf16", centered=True),
}
COPIES = {
    "to": lambda moment: moment.to(moment.device, copy=True),
    "cpu": lambda moment: moment.to("cpu", copy=True).to(moment.device),
    "clone": lambda moment: moment.detach().clone(),
    "contiguous clone": lambda moment: moment.clone(memory_format=torch.contiguous_format),
    "deepcopy": copy.deepcopy,
}


def train_pair(setup, device="cpu"):
    edited, expected = (train(SETUPS[setup](make_params([(70, 70)], device)), 3) for _ in range(2))
    return edited, edited.state[get_params(edited)[0]], expected


def assert_continues_identically(edited, expected):
    assert_identical(take_snapshot(edited), take_snapshot(expected))
    assert_identical(take_snapshot(train(edited, [3, 4])), take_snapshot(train(expected, [3, 4])))
    assert_identical(*(list(each.state.values()) for each in (edited, expected)))


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("name", COPIES)
@pytest.mark.parametrize("keys", [slice(None), slice(-1, None), slice(1, 2)], ids=["all", "last", "first"])
def test_a_copy_replaces_the_moment(setup, name, keys):
    edited, state, expected = train_pair(setup)
    for key in list(state)[keys]:
        state[key] = COPIES[name](state[key])
    assert_continues_identically(edited, expected)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("order", [list, reversed])
def test_copying_a_snapshot_back_restores_the_moments(setup, order):
    edited, state, expected = train_pair(setup)
    (param,) = get_params(edited)
    weight, snapshot = param.detach().clone(), {key: value.clone() for key, value in state.items()}
    train(edited, [7])
    param.data.copy_(weight)
    for key in order(snapshot):
        state[key].copy_(snapshot[key])
    assert_continues_identically(edited, expected)


@pytest.mark.parametrize("setup", SETUPS)
def test_computing_with_a_copy_is_exact_and_leaves_the_moment(setup):
    edited, state, expected = train_pair(setup)
    for key, values in edited.moments(get_params(edited)[0]).items():
        offset = torch.randn_like(values)
        assert_identical(state[key].clone().float().add_(offset), values + offset)
    assert_continues_identically(edited, expected)


def test_a_pinned_copy_replaces_the_moment(cuda_device):
    edited, state, expected = train_pair("int8", "cuda")
    state["exp_avg"] = state["exp_avg"].cpu().pin_memory()
    assert state["exp_avg"].is_pinned()
    state["exp_avg"] = state["exp_avg"].to("cuda", non_blocking=True)
    assert_continues_identically(edited, expected)


@pytest.mark.parametrize("make_backup", [lambda moment: moment.to("cpu", copy=True), lambda moment: moment.cpu() * 1])
@pytest.mark.parametrize("setup", ["int8", "per tensor", "variance"])
def test_storage_is_freed_and_refilled(device, setup, make_backup):
    edited, state, expected = train_pair(setup, device)
    moments = [value for key, value in state.items() if key != "step"]
    backups = [(make_backup(moment), moment.untyped_storage().nbytes()) for moment in moments]
    allocated = device == "cuda" and torch.cuda.memory_allocated()
    for moment in moments:
        moment.untyped_storage().resize_(0)
    assert device == "cpu" or allocated - torch.cuda.memory_allocated() >= 2 * 70 * 70
    for moment, (backup, byte_count) in zip(moments, backups, strict=True):
        moment.untyped_storage().resize_(byte_count)
        moment.copy_(backup)
    assert_continues_identically(edited, expected)
