"""The average of `ema_decay` for parameters without gradients, and the averaged model's state dict."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fused_optim as fo
from tests.support.assertions import assert_close, assert_identical, forbid_synchronization
from tests.support.training import get_params, make_params, set_grads, train


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [{}, {"paged": True, "min_quantized_size": 0}], ids=str)
def test_the_average_approaches_a_weight_without_a_gradient_as_in_torch(device, dtype, options):
    params = make_params([9, (4, 5), 3], device, dtype)
    optimizer = fo.FusedAdamW(params, lr=0.1, ema_decay=0.8, max_grad_norm=100.0, **options)
    optimizer.override(params[2], eps=1e-7)
    model = nn.ParameterList(optimizer.fp32_weights())
    (reference := AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))).update_parameters(model)
    for step, idle_indices in enumerate([(), (), (0,), (0, 2), (2,), (), (1, 2), (1, 2)]):
        set_grads(params, step)
        for index in idle_indices:
            params[index].grad = None
        if is_skipped := step == 6:
            params[0].grad[0] = torch.inf
        optimizer.step()
        if not is_skipped:
            reference.update_parameters(nn.ParameterList(optimizer.fp32_weights()))
        assert_close(optimizer.ema_weights(), list(reference.parameters()))


def test_the_average_of_a_skipped_tensor_stands_still():
    optimizer = train(fo.FusedAdamW(params := make_params([5, 5]), ema_decay=0.5, skip_nonfinite_tensors=True), 2)
    before, params[0].grad[0] = optimizer.ema_weights(), torch.nan
    optimizer.step()
    assert list(map(torch.equal, optimizer.ema_weights(), before)) == [True, False]


def test_an_idle_average_moves_once_per_step_in_backward():
    ordinary, in_backward = (fo.FusedSGD(make_params([5, 5]), lr=0.1, ema_decay=0.5) for _ in range(2))
    in_backward.step_in_backward(bucket_bytes=0)
    for optimizer in (ordinary, in_backward):
        for used_count in (2, 1, 1):
            sum(p.square().sum() for p in get_params(optimizer)[:used_count]).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_identical(in_backward.ema_weights(), ordinary.ema_weights())


def test_a_graph_moves_an_idle_average(cuda_device):
    def create_optimizer():
        optimizer = train(fo.FusedAdamW(make_params([9, 9], "cuda"), ema_decay=0.5, capturable=True), 1)
        get_params(optimizer)[0].grad = None
        optimizer.step()
        return optimizer

    eager, captured = create_optimizer(), create_optimizer()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    with forbid_synchronization():
        graph.replay()
        eager.step()
    assert_identical(captured.ema_weights(), eager.ema_weights())


def test_ema_state_dict_has_copies_of_the_averages_and_the_buffers():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    optimizer = train(fo.FusedAdamW(model.parameters(), ema_decay=0.5), 3)
    expected = copy.deepcopy(model)
    for param, average in zip(expected.parameters(), optimizer.ema_weights(), strict=True):
        param.data.copy_(average)
    averaged = optimizer.ema_state_dict(model)
    model(torch.randn(3, 4))
    train(optimizer, 1)
    assert_identical(averaged, expected.state_dict())


@pytest.mark.parametrize("method_name", ["eval", "load_fp32_weights"])
def test_writing_weights_invalidates_the_autocast_cache(method_name):
    model, batch = nn.Linear(4, 4), torch.ones(1, 4)
    (optimizer := fo.FusedAdamWScheduleFree(model.parameters(), lr=1.0)).train()
    arguments = [] if method_name == "eval" else [optimizer.fp32_weights()]
    train(optimizer, 3)
    with torch.autocast("cpu"):
        before = model(batch)
        getattr(optimizer, method_name)(*arguments)
        actual = model(batch)
    with torch.autocast("cpu"):
        assert torch.equal(actual, model(batch)) and not torch.equal(actual, before)


def test_eval_raises_if_a_trainer_has_replaced_the_parameters():
    (optimizer := fo.FusedAdamWScheduleFree(make_params([(3, 3)]))).train()
    optimizer.param_groups[0]["params"] = make_params([9])
    with pytest.raises(ValueError, match=r"DeepSpeed.*eval\(\)"):
        train(optimizer, 2).eval()
