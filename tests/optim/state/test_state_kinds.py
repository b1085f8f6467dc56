"""The initialization, update and validation of every state kind in one process."""

import math

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import fused_optim as fo
from tests.support.assertions import assert_close, assert_identical, forbid_synchronization
from tests.support.custom_rules import Factored, GlobalRate, ManyMoments
from tests.support.state_kind_rules import (
    AllStateKinds,
    GlobalCounter,
    create_two_group_optimizer,
    take_snapshot_with_rate,
)
from tests.support.training import clone_params, get_params, make_params, save_and_load, set_grads, take_snapshot, train

SHAPES = [(5, 64), (2, 3, 4), (7,)]

INT8 = {"state_format": "int8", "min_quantized_size": 0}


def test_a_new_group_and_a_scheduler_preserve_global_state():
    params = make_params(SHAPES)
    optimizer = GlobalCounter(params[:1])
    scheduler = torch.optim.lr_scheduler.StepLR(train(optimizer, 2), 1, 0.5)
    optimizer.add_param_group({"params": params[1:]})
    train(optimizer, 1)
    scheduler.step()
    assert [(group["count"], group["lr"]) for group in optimizer.param_groups] == 2 * [(3, 0.005)]
    optimizer.param_groups[0]["count"] = 10
    assert train(optimizer, 1).param_groups[1]["count"] == 11


def test_a_skipped_step_changes_no_state_kind(device):
    optimizer = train(create_two_group_optimizer(make_params(SHAPES, device), skip_nonfinite=True), 1)
    before = take_snapshot_with_rate(optimizer)
    assert_identical(take_snapshot_with_rate(train(optimizer, 1, size=math.inf)), before)


def test_graph_replay_updates_every_state_kind(cuda_device):
    eager, captured = (
        train(create_two_group_optimizer(make_params(SHAPES, cuda_device), capturable=True), 1) for _ in range(2)
    )
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    for _ in range(3):
        graph.replay()
        with forbid_synchronization():
            eager.step()
    assert_identical(take_snapshot_with_rate(captured), take_snapshot_with_rate(eager))


@pytest.mark.parametrize("optimizer_class", [AllStateKinds, GlobalRate])
@pytest.mark.parametrize("devices", [("cuda", "cpu", "cuda"), ("cpu", "cuda:0", "cuda:1")], ids=str)
def test_parameters_on_several_devices_match_one_device(optimizer_class, devices, cuda_device):
    if "cuda:1" in devices and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    params = make_params(SHAPES)
    multi_device_params = [
        clone_params([param], device=device)[0] for param, device in zip(params, devices, strict=True)
    ]
    optimizers = [optimizer_class(each, max_grad_norm=1.0) for each in (multi_device_params, params)]
    for optimizer in optimizers:
        for step in range(4):
            set_grads(get_params(optimizer), step)
            if step == 2:  # The first parameter with a gradient is now on another device.
                get_params(optimizer)[0].grad = None
            optimizer.step()
    assert_close(*([*get_params(each), each.param_groups[0]["rate"]] for each in optimizers))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("skips_first_step", [False, True])
def test_weight_state_is_initialized_from_the_master_and_stays_exact(dtype, skips_first_step, device):
    optimizer = ManyMoments(make_params(SHAPES, device, dtype), skip_nonfinite=True, **INT8)
    if skips_first_step:
        train(optimizer, 1, size=math.inf)
    values = [each.detach() for each in make_params(SHAPES, device, seed=1)]
    optimizer.load_fp32_weights(values)
    train(optimizer, 2).load_fp32_weights([2 * each for each in values])
    assert_identical([state["start"] for state in optimizer.state_dict()["state"].values()], values)


@pytest.mark.parametrize("rolls_back", [False, True])
def test_state_allocated_before_loading_the_model_starts_from_the_loaded_weights(rolls_back):
    model, values = nn.ParameterList(make_params(SHAPES)), make_params(SHAPES, seed=1)
    optimizer = ManyMoments(model.parameters())
    get_optimizer_state_dict(model, optimizer)
    if rolls_back:
        saved = save_and_load(optimizer.state_dict())
        train(optimizer, 1).load_state_dict(saved)
    model.load_state_dict(nn.ParameterList(values).state_dict())
    assert_identical(take_snapshot(train(optimizer, 2)), take_snapshot(train(ManyMoments(values), 2)))


@pytest.mark.parametrize(
    "declared_kinds",
    [
        {"m": "signed", "m_int8": "signed"},
        {"m": "signed", "m_fp16_scales": "row"},
        {"state1": "signed"},
        {"weight_decay": "optimizer"},
    ],
    ids=str,
)
def test_an_ambiguous_state_key_raises(declared_kinds):
    class Ambiguous(fo.FusedOptimizer):
        state_kinds, rule = declared_kinds, staticmethod(lambda grad, param, state: grad)

    with pytest.raises(ValueError, match=f"cannot have the name '{list(declared_kinds)[-1]}'"):
        Ambiguous(make_params([3]))


@pytest.mark.parametrize(
    ("optimizer_class", "message"), [(Factored, "flat buffers"), (GlobalCounter, "one flat buffer at a time")]
)
def test_a_flat_buffer_raises(optimizer_class, message):
    optimizer = optimizer_class(make_params(SHAPES))
    optimizer.param_groups[0]["params"] = make_params([351])
    with pytest.raises(ValueError, match=message):
        train(optimizer, 1)
