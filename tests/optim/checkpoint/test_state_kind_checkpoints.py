"""Saving, loading and copying every state kind in one process."""

import copy
import math
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import fused_optim as fo
from tests.support.assertions import assert_identical
from tests.support.custom_rules import Factored, Transcendental
from tests.support.optimizers import OPTIMIZERS
from tests.support.state_kind_rules import create_two_group_optimizer, take_snapshot_with_rate
from tests.support.training import (
    ForwardingWrapper,
    clone_params,
    get_params,
    make_params,
    save_and_load,
    take_snapshot,
    train,
)

SHAPES = [(5, 64), (2, 3, 4), (7,)]

INT8 = {"state_format": "int8", "min_quantized_size": 0}


def load_into_new_optimizer(optimizer, convert=save_and_load):
    resumed = create_two_group_optimizer(clone_params(get_params(optimizer)), **INT8)
    resumed.load_state_dict(convert(optimizer.state_dict()))
    return resumed


def convert_rate_to_float(saved):
    return saved | {"param_groups": [group | {"rate": float(group["rate"])} for group in saved["param_groups"]]}


@pytest.mark.parametrize(
    "copy_optimizer",
    [
        load_into_new_optimizer,
        partial(load_into_new_optimizer, convert=lambda saved: saved),
        partial(load_into_new_optimizer, convert=convert_rate_to_float),
        copy.deepcopy,
        lambda optimizer: pickle.loads(pickle.dumps(optimizer)),
    ],
    ids=["file", "memory", "number", "deepcopy", "pickle"],
)
def test_a_copy_continues_exactly_and_independently(copy_optimizer, device):
    optimizer = train(create_two_group_optimizer(make_params(SHAPES, device, torch.bfloat16), **INT8), 2)
    clone, before = copy_optimizer(optimizer), take_snapshot_with_rate(optimizer)
    assert clone.param_groups[0]["rate"] is clone.param_groups[1]["rate"]
    train(clone, [2, 3])
    assert_identical(take_snapshot_with_rate(optimizer), before)
    assert_identical(take_snapshot_with_rate(clone), take_snapshot_with_rate(train(optimizer, [2, 3])))


def test_a_state_dict_aliases_the_live_state_as_in_torch():
    optimizer = train(create_two_group_optimizer(make_params(SHAPES)), 1)
    saved = optimizer.state_dict()
    before = take_snapshot_with_rate(train(optimizer, [1]))
    optimizer.load_state_dict(saved)
    assert_identical(take_snapshot_with_rate(optimizer), before)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda saved: [group.pop("rate") for group in saved["param_groups"]], "groups lack 'rate'"),
        (lambda saved: saved["param_groups"][0].update(rate=math.nan), "'rate' is NaN"),
        (lambda saved: saved["param_groups"][0].update(rate="1"), "expected a number"),
        (lambda saved: saved["state"][0].pop("exp_avg"), "lacks 'exp_avg'"),
        (lambda saved: saved["state"][0].pop("slow_m"), "lacks 'slow_m'"),
        (lambda saved: saved["state"][0].pop("momentum_buffer"), "lacks 'momentum_buffer'"),
        (lambda saved: saved["state"][1].update(exp_avg=torch.ones(3, 2)), r"has shape \(3, 2\); expected \(2, 3\)"),
        (lambda saved: saved["state"][0]["exp_avg_sq"].fill_(math.nan), "'exp_avg_sq' holds NaN"),
    ],
)
def test_a_corrupt_checkpoint_raises_and_changes_nothing(corrupt, message):
    optimizer = train(create_two_group_optimizer(make_params(SHAPES)), 1)
    saved = save_and_load(optimizer.state_dict())
    corrupt(saved)
    before = take_snapshot_with_rate(train(optimizer, [1]))
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.load_state_dict(saved)
    assert_identical(take_snapshot_with_rate(optimizer), before)


def test_factored_state_loads_with_keepdim_shapes():
    optimizer = train(Factored(make_params(SHAPES[:2])), 1)
    saved, before = save_and_load(optimizer.state_dict()), take_snapshot(optimizer)
    for state in saved["state"].values():
        state.update(rows=state["rows"].unsqueeze(-1), columns=state["columns"].unsqueeze(-2))
    optimizer.load_state_dict(saved)
    assert_identical(take_snapshot(optimizer), before)


class OpaqueWrapper(torch.optim.Optimizer):
    """Exposes only the torch.optim.Optimizer interface, as Accelerate's wrapper does."""

    def __init__(self, optimizer):
        self.optimizer, self.step = optimizer, optimizer.step
        self.state_dict, self.load_state_dict = optimizer.state_dict, optimizer.load_state_dict

    state = property(lambda self: self.optimizer.state)
    param_groups = property(lambda self: self.optimizer.param_groups)


@pytest.mark.parametrize("wrap", [ForwardingWrapper, OpaqueWrapper])
def test_allocating_state_for_a_distributed_checkpoint_is_not_a_step(wrap):
    model = nn.ParameterList(make_params(SHAPES))
    optimizer, reference = create_two_group_optimizer(list(model)), create_two_group_optimizer(clone_params(model))
    set_optimizer_state_dict(model, [wrap(optimizer)], get_optimizer_state_dict(model, [wrap(optimizer)]))
    assert_identical(take_snapshot_with_rate(train(optimizer, 2)), take_snapshot_with_rate(train(reference, 2)))


def test_saved_state_assigned_to_the_optimizer_must_be_complete():
    optimizer = train(fo.FusedAdamW(params := make_params(SHAPES[:1]), **INT8), 1)
    saved = save_and_load(optimizer.state_dict())["state"][0]
    optimizer.state[params[0]] = {key: value for key, value in saved.items() if not key.startswith("exp_avg_sq")}
    with pytest.raises(ValueError, match="lacks 'exp_avg_sq'"):
        optimizer.step()


@pytest.mark.parametrize(
    "factory",
    [
        fo.FusedRAdam,
        fo.FusedAdafactor,
        Transcendental,
        OPTIMIZERS["schedule_free"],
        partial(fo.FusedAdagrad, lr_decay=0.1),
    ],
    ids=["radam", "adafactor", "custom", "schedule_free", "adagrad"],
)
def test_a_checkpoint_without_a_step_count_that_the_rule_reads_raises(factory):
    optimizer = train(factory(make_params([(9, 8)])), 2)
    before, saved = take_snapshot(optimizer), save_and_load(optimizer.state_dict())
    del saved["state"][0]["step"]
    with pytest.raises(ValueError, match="lacks 'step'"):
        optimizer.load_state_dict(saved)
    assert_identical(take_snapshot(optimizer), before)
