"""`cautious`, `cautious_weight_decay`, `ema_decay` and `track_norms`, against torch in fp64."""

import copy
import math
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fused_optim as fo
import mta
from fused_optim.compat import msamp
from fused_optim.compat.apex import optimizers as apex
from fused_optim.compat.bitsandbytes import optim as bnb
from fused_optim.step import program
from tests.support.assertions import assert_close, assert_identical, forbid_synchronization
from tests.support.custom_rules import Factored, GlobalRate, Signum
from tests.support.formats import FLOAT_DTYPES
from tests.support.optimizers import OPTIMIZERS
from tests.support.state_kind_rules import AllStateKinds
from tests.support.training import clone_params, get_params, make_params, save_and_load, set_grads, take_snapshot, train

SHAPES = [(5, 64), (2, 3, 4), (7,), (0,)]
INT8 = {"state_format": "int8", "min_quantized_size": 0}
BOOLEAN_OPTIONS = {"cautious": True, "cautious_weight_decay": True, "track_norms": True}
FACTORIES = OPTIMIZERS | {
    "adafactor with relative step": fo.FusedAdafactor,
    "global_rate": GlobalRate,
    "all_state_kinds": AllStateKinds,
}


def to_fp64(tensors):
    return [each.detach().double() for each in tensors]


@pytest.mark.parametrize(
    "factory", [fo.FusedAdamW, fo.FusedLion, Signum, Factored, GlobalRate], ids=lambda each: each.__name__
)
@pytest.mark.parametrize(("cautious", "cautious_decay"), [(True, False), (False, True), (True, True)])
def test_cautious_options_mask_the_plain_update(factory, cautious, cautious_decay):
    params, lr, decay = make_params(SHAPES[:3]), 0.5, 0.2
    optimizer = factory(params, lr=lr, weight_decay=decay, cautious=cautious, cautious_weight_decay=cautious_decay)
    plain = factory(plain_params := clone_params(params), lr=lr, weight_decay=0)
    for step in range(4):
        plain.load_fp32_weights(before := optimizer.fp32_weights())
        train(plain, [step])
        train(optimizer, [step])
        for old, unmasked, param in zip(to_fp64(before), to_fp64(plain_params), params, strict=True):
            change = old - unmasked
            decayed = old * (change * old >= 0) if cautious_decay else old
            if cautious:
                mask = (change * param.grad > 0).double()
                change = change * mask / mask.mean().clamp(min=1e-3)
            assert_close([param], [old - change - lr * decay * decayed], atol=1e-5)


def test_cautious_handles_tiny_values_and_bounds_its_scale(device):
    (param,) = params = [torch.zeros(4000, device=device)]
    optimizer = fo.FusedSGD(params, lr=1.0, cautious=True, maximize=True)
    param.grad = torch.zeros_like(param)
    param.grad[0] = 1e-30
    optimizer.step()
    assert_close([param], [1e3 * param.grad], atol=0)


def test_lamb_masks_its_decay_before_the_trust_ratio(device):
    params = make_params(SHAPES[:3], device)
    before = to_fp64(params)
    train(fo.FusedLAMB(params, lr=0.1, weight_decay=0.5, eps=0, cautious_weight_decay=True), 1)
    for old, param in zip(before, params, strict=True):
        direction = param.grad.sign() + 0.5 * old * (param.grad * old >= 0)
        assert_close([param], [old - 0.1 * direction * old.norm() / direction.norm()])


def test_a_rule_setting_can_shadow_an_option():
    class Smoothed(fo.FusedOptimizer):
        state_kinds = {"mean": "signed"}

        @staticmethod
        def rule(grad, param, state, *, ema_decay=0.9):
            return state.mean.lerp_(grad, 1 - ema_decay)

    optimizer = train(Smoothed(params := make_params([3])), 1)
    assert optimizer.state[params[0]].keys() == {"step", "mean"}
    with pytest.raises(ValueError, match="keeps no average"):
        optimizer.ema_weights()


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (partial(fo.FusedSGD, weight_decay=0.1, cautious_weight_decay=True), "needs decoupled weight decay"),
        (partial(fo.FusedLAMB, adam_w_mode=False, cautious_weight_decay=True), "needs decoupled weight decay"),
        (partial(fo.FusedLARS, weight_decay=0.1, cautious_weight_decay=True), "applies weight_decay itself"),
        *(
            (partial(factory, weight_decay=0.1, cautious_weight_decay=True), "applies weight_decay itself")
            for factory in (fo.FusedNovoGrad, fo.FusedAdamWScheduleFree)
        ),
        (partial(fo.FusedAdamWScheduleFree, cautious=True), "not of its .weight. state"),
        (partial(fo.FusedAdamW, cautious="yes"), "True or False"),
        *((partial(fo.FusedAdamW, ema_decay=value), "ema_decay") for value in (-0.1, 1.5, math.nan, True, "0.9")),
    ],
)
def test_an_unsupported_option_raises(factory, message):
    with pytest.raises((TypeError, ValueError, mta.RuleError), match=message):
        factory(make_params([3]))


def test_unsupported_decay_enabled_later_raises():
    optimizer = train(fo.FusedSGD(make_params([3]), cautious_weight_decay=True), 1)
    optimizer.param_groups[0]["weight_decay"] = 0.1
    with pytest.raises(ValueError, match="needs decoupled weight decay"):
        optimizer.step()


@pytest.mark.parametrize("name", FACTORIES)
def test_ema_and_norms_track_the_masters_without_changing_the_step(name):
    check_ema_and_norms(partial(FACTORIES[name], max_grad_norm=1.0, **INT8), "cpu", torch.bfloat16)


@pytest.mark.parametrize("options", [{}, {"skip_zeros": True}, {"paged": True, "min_quantized_size": 0}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_ema_and_norms_on_each_device(options, dtype, device):
    check_ema_and_norms(partial(fo.FusedAdamW, lr=0.1, **options), device, dtype)


def check_ema_and_norms(factory, device, dtype):
    optimizer = factory(params := make_params(SHAPES, device, dtype), ema_decay=0.9, track_norms=True)
    plain, masters = factory(clone_params(params)), nn.ParameterList(to_fp64(params))
    averaged = AveragedModel(masters, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    averaged.update_parameters(masters)
    for step in range(4):
        for each in (optimizer, plain):
            set_grads(get_params(each), step)
            get_params(each)[0].grad.mul_(step != 2)
            each.step()
        new, norms = to_fp64(optimizer.fp32_weights()), optimizer.param_norms()
        assert list(map(id, norms.params)) == list(map(id, params))
        changes = [after - before for after, before in zip(new, masters, strict=True)]
        for actual, tensors in zip(norms[1:], (to_fp64(p.grad for p in params), changes, new), strict=True):
            assert_close([actual], [each.norm() for each in tensors], atol=0)
        masters = nn.ParameterList(new)
        averaged.update_parameters(masters)
    assert_close(optimizer.ema_weights(), averaged.parameters())
    assert_identical(optimizer.fp32_weights(), plain.fp32_weights())
    assert plain.param_norms() is None


def test_scheduling_ema_decay_does_not_retrace():
    optimizer = train(fo.FusedAdamW(make_params(SHAPES), lr=0.1, ema_decay=0.5), 1)
    with mock.patch.object(program, "_trace_step", side_effect=AssertionError):
        for step, decay in enumerate((0, 0.25, torch.tensor(0.75), 1, 0.0)):
            optimizer.param_groups[0]["ema_decay"], before = decay, to_fp64(optimizer.ema_weights())
            weights = train(optimizer, [step]).fp32_weights()
            expected = [new.lerp(old, float(decay)) for new, old in zip(to_fp64(weights), before, strict=True)]
            assert_close(optimizer.ema_weights(), expected)
    assert_identical(optimizer.ema_weights(), weights)


@pytest.mark.parametrize("skip_nonfinite", [True, False])
def test_a_skipped_step_preserves_the_ema_and_reports_the_nonfinite_gradient(skip_nonfinite, device):
    params = make_params(SHAPES[:3], device)
    optimizer = train(fo.FusedAdamW(params, ema_decay=0.5, track_norms=True, skip_nonfinite=skip_nonfinite), 1)
    before = take_snapshot(optimizer)
    params[1].grad[0] = math.inf
    optimizer.take_step(None, {} if skip_nonfinite else {"found_inf": torch.ones((), device=device)})
    assert_identical(take_snapshot(optimizer), before)
    norms = optimizer.param_norms()
    assert norms.grad.isfinite().tolist() == [skip_nonfinite, False, skip_nonfinite]
    assert norms.update.tolist() == [0, 0, 0] and norms.weight.isnan().all()


def test_the_tracked_grad_norm_is_unscaled_but_not_clipped():
    optimizer = fo.FusedSGD([param := torch.ones(4, requires_grad=True)], lr=1.0, max_grad_norm=0.5, track_norms=True)
    scaler = fo.GradScaler("cpu", init_scale=8.0)
    scaler.scale(param.sum()).backward()
    scaler.step(optimizer)
    assert_close(optimizer.param_norms()[1:], torch.tensor([2.0, 0.5, 1.5]))


def test_param_norms_cover_tracked_parameters_with_gradients_on_all_devices(cuda_device):
    devices = ["cpu", "cuda", "cpu", "cuda", "cuda", "cpu"]
    params = [make_params([3 + index], param_device)[0] for index, param_device in enumerate(devices)]
    optimizer = fo.FusedAdamW([{"params": params[:4], "track_norms": True}, {"params": params[4:]}], max_grad_norm=1.0)
    optimizer.override(params[1], track_norms=False)
    optimizer.override(params[4], track_norms=True)
    set_grads(params[1:], 0)
    optimizer.step()
    with forbid_synchronization():
        norms = optimizer.param_norms()
    assert sorted(map(len, norms.params)) == [5, 6, 7]
    assert_close([norms.grad], [param.grad.norm() for param in norms.params])
    optimizer.zero_grad()
    optimizer.step()
    assert optimizer.param_norms().params == []


@pytest.mark.parametrize("clips", [False, True])
def test_ema_and_norms_add_no_pass(clips):
    def count_loop_passes(**options):
        optimizer = fo.FusedAdamW(make_params([3]), **options)
        schedule = optimizer.step_executor.partitioner.get_partition(
            optimizer, measures_norm=clips
        ).step_schedule.schedule
        return sum(not each.iteration_domain.is_scalar for each in schedule.passes)

    assert (
        count_loop_passes(ema_decay=0.9, track_norms=True, cautious_weight_decay=True)
        == count_loop_passes()
        == 1 + clips
    )


def test_graph_replay_with_all_options_does_not_synchronize(cuda_device):
    decay = torch.tensor(0.5, device=cuda_device)
    factory = partial(fo.FusedAdamW, capturable=True, ema_decay=decay, **BOOLEAN_OPTIONS)
    eager, captured = (train(factory(make_params(SHAPES, cuda_device)), 1) for _ in range(2))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    for value in (0.6, 0.7):
        decay.fill_(value)
        with forbid_synchronization():
            with captured.use_ema():
                pass
            graph.replay()
            eager.step()
            norms = [each.param_norms()[1:] for each in (eager, captured)]
        assert_identical(*norms)
    assert_identical(take_snapshot(captured), take_snapshot(eager))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("options", [{}, {"master_weights": False}, {"paged": True, **INT8}], ids=str)
def test_use_ema_swaps_and_restores_weights_exactly(dtype, options, device):
    params = make_params(SHAPES, device, dtype)
    optimizer = fo.FusedAdamW([{"params": params[1:], "ema_decay": 0.9}, {"params": params[:1]}], lr=0.1, **options)
    before, ema_weights = take_snapshot(train(optimizer, 3)), optimizer.ema_weights()
    assert_identical(ema_weights[-1:], optimizer.fp32_weights(params[:1]))
    saved = optimizer.state_dict()
    with pytest.raises(KeyError), torch.inference_mode(), optimizer.use_ema():
        with optimizer.use_ema():
            assert_close(get_params(optimizer), ema_weights, rtol=torch.finfo(dtype).eps / 2, atol=1e-7)
        if options.get("master_weights", True):
            assert_identical(optimizer.fp32_weights(), ema_weights)
        for forbidden_call in (
            optimizer.step,
            optimizer.state_dict,
            partial(copy.deepcopy, optimizer),
            partial(optimizer.load_state_dict, saved),
            partial(optimizer.load_fp32_weights, ema_weights),
        ):
            with pytest.raises(RuntimeError, match="inside `with optimizer"):
                forbidden_call()
        raise KeyError
    assert_identical(take_snapshot(optimizer), before)
    optimizer.step()


def test_use_ema_invalidates_the_autocast_cache():
    model, x = nn.Linear(4, 4), torch.ones(1, 4)
    optimizer = train(fo.FusedSGD(model.parameters(), lr=1.0, ema_decay=0.9), 1)
    with torch.autocast("cpu"):
        before = model(x)
        with optimizer.use_ema():
            assert not torch.equal(model(x), before)
        assert torch.equal(model(x), before)


def test_ema_raises_without_ema_decay_or_with_substituted_weights():
    with pytest.raises(ValueError, match="keeps no average"):
        fo.FusedAdamW(make_params(SHAPES)).ema_weights()
    optimizer = fo.FusedAdamW(make_params(SHAPES), ema_decay=0.9)
    optimizer.param_groups[0]["params"] = make_params([351])
    with pytest.raises(ValueError, match="DeepSpeed"), train(optimizer, 1).use_ema():
        pass
    model = msamp.LinearReplacer.replace(nn.Linear(4, 4))
    model(torch.ones(2, 4)).sum().backward()
    with pytest.raises(ValueError, match="scaled weights"):
        msamp.LBAdamW(model.parameters(), ema_decay=0.9).step()


@pytest.mark.parametrize(
    "factory",
    [
        partial(fo.FusedAdamW, **INT8),
        partial(fo.FusedRMSprop, centered=True, **INT8),
        partial(bnb.AdamW8bit, min_8bit_size=0, master_weights=True),
        partial(bnb.Lion8bit, min_8bit_size=0),
        partial(apex.FusedSGD, lr=0.1),
        apex.FusedLAMB,
        msamp.LBAdamW,
    ],
)
def test_the_ema_is_saved_and_resumes_exactly(factory):
    optimizer = train(factory(make_params(SHAPES[:3], dtype=torch.bfloat16), ema_decay=0.9, cautious=True), 2)
    resumed, clone = factory(clone_params(get_params(optimizer)), track_norms=True), copy.deepcopy(optimizer)
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    for each in (optimizer, resumed, clone):
        train(each, [2, 3])
    assert_identical(resumed.ema_weights(), optimizer.ema_weights())
    assert_identical(clone.ema_weights(), optimizer.ema_weights())
    assert resumed.param_norms()
    assert not torch.equal(resumed.ema_weights()[0], resumed.fp32_weights()[0])


def test_a_checkpoint_with_a_missing_ema_raises():
    optimizer = train(fo.FusedAdamW(make_params(SHAPES), ema_decay=0.9), 1)
    saved = save_and_load(optimizer.state_dict())
    del saved["state"][1]["ema"]
    with pytest.raises(ValueError, match="lacks 'ema'"):
        optimizer.load_state_dict(saved)


def test_after_loading_a_checkpoint_without_ema_it_starts_from_the_loaded_model():
    reference = train(torch.optim.AdamW(trained := make_params(SHAPES)), 2)
    optimizer = fo.FusedAdamW(params := make_params(SHAPES, seed=1), ema_decay=1.0)
    optimizer.load_state_dict(reference.state_dict())
    nn.ParameterList(params).load_state_dict(nn.ParameterList(trained).state_dict())
    assert_identical(train(optimizer, 1).ema_weights(), [each.detach() for each in trained])
