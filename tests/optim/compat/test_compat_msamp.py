"""MS-AMP's tests, on our adapter."""

import copy
import itertools
import pickle
from functools import partial

import pytest
import torch
from torch import nn

from fused_optim.compat import msamp
from fused_optim.compat.msamp import Dtypes, LinearReplacer, ScalingMeta, ScalingTensor
from tests.support.assertions import (
    assert_close,
    assert_identical,
    compute_relative_error,
    flatten_tensors,
    forbid_synchronization,
)
from tests.support.training import clone_params, make_params, save_and_load, train


def train_model(model, optimizer, x, steps=4):
    for _ in range(steps):
        model(x).sum().backward()
        if hasattr(optimizer, "all_reduce_grads"):
            optimizer.all_reduce_grads(model)
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize(
    ("adapter_class", "torch_class"),
    [
        (msamp.LBAdamWBase, torch.optim.AdamW),
        (msamp.LBAdamW, torch.optim.AdamW),
        (msamp.LBAdam, torch.optim.Adam),
        (msamp.DSAdam, torch.optim.AdamW),
        (partial(msamp.DSAdam, adam_w_mode=False), torch.optim.Adam),
    ],
)
@pytest.mark.parametrize(
    ("exp_avg_dtype", "exp_avg_sq_dtype"),
    [*itertools.product([torch.uint8, torch.float16], repeat=2), (torch.float32,) * 2],
)
def test_update_matches_torch(adapter_class, torch_class, exp_avg_dtype, exp_avg_sq_dtype):
    model = LinearReplacer.replace(nn.Linear(32, 32), Dtypes.kfloat16)
    initial_params = [model.weight.float().clone(), model.bias.detach().clone()]
    exact = clone_params(initial_params, torch.float64)
    settings = {"lr": 0.02, "betas": (0.8, 0.9), "weight_decay": 0.5}
    optimizer = adapter_class(
        [model.weight, model.bias], exp_avg_dtype=exp_avg_dtype, exp_avg_sq_dtype=exp_avg_sq_dtype, **settings
    )
    torch_optimizer = torch_class(exact, **settings)
    # The gradients change in direction and in size, or the moments would not matter.
    for magnitude in (0.1, 0.4, 0.03, 0.1, 0.01, 0.2):
        model(torch.randn(4, 32)).backward(magnitude * torch.randn(4, 32))
        optimizer.all_reduce_grads(model)
        for reference_param, param in zip(exact, (model.weight, model.bias), strict=True):
            reference_param.grad = param.grad.float().double()
        optimizer.step()
        optimizer.zero_grad()
        torch_optimizer.step()
    deltas = [
        flatten_tensors(weights) - flatten_tensors(initial_params)
        for weights in ([model.weight.float(), model.bias], exact)
    ]
    assert compute_relative_error(deltas[:1], deltas[1:]) < (
        0.05 if torch.uint8 in (exp_avg_dtype, exp_avg_sq_dtype) else 0.003
    )


@pytest.mark.parametrize(
    ("exp_avg_dtype", "exp_avg_sq_dtype"), list(itertools.product([torch.uint8, torch.int8, torch.float16], repeat=2))
)
def test_state_dict_and_bit_exact_resume(device, exp_avg_dtype, exp_avg_sq_dtype):
    factory = partial(msamp.LBAdamWBase, exp_avg_dtype=exp_avg_dtype, exp_avg_sq_dtype=exp_avg_sq_dtype)
    x, model = torch.randn(4, 4, device=device), LinearReplacer.replace(nn.Linear(4, 4).to(device))
    optimizer = factory(model.parameters())
    train_model(model, optimizer, x)
    saved = optimizer.state_dict()
    assert list(saved) == ["state", "param_groups"]
    assert {"lr", "betas", "eps", "weight_decay", "amsgrad", "maximize"} <= saved["param_groups"][0].keys()
    for state, p in zip(saved["state"].values(), model.parameters(), strict=True):
        assert list(state) == ["step", "exp_avg", "exp_avg_sq"] and state["step"] == 4
        for (name, moment), dtype in zip(optimizer.moments(p).items(), (exp_avg_dtype, exp_avg_sq_dtype), strict=True):
            assert state[name].dtype == (torch.float16 if dtype == torch.float16 else torch.uint8)
            assert_close([state[name].float()], [moment], rtol=0, atol=0)
    clones = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for clone, checkpoint in zip(clones, (copy.deepcopy(saved), save_and_load(saved)), strict=True):
        resumed = factory(clone.parameters())
        resumed.load_state_dict(checkpoint)
        train_model(clone, resumed, x)
    train_model(model, optimizer, x)
    assert_identical([clone.weight.value for clone in clones], [model.weight.value] * 2)


def test_all_reduce_grads_passes_one_gradient_for_each_model(monkeypatch):
    models, observed = [LinearReplacer.replace(nn.Linear(4, 4)) for _ in range(2)], []
    optimizer = msamp.LBAdamW([p for model in models for p in model.parameters()])
    monkeypatch.setattr(msamp.TensorDist, "all_reduce_avg", observed.append)
    models[1](models[0](torch.randn(4, 4))).sum().backward()
    for model in models:
        optimizer.all_reduce_grads(model)
    assert observed == [[model.weight.grad] for model in models]


def test_amax_window_tracks_the_last_16_steps(device):
    model, history = LinearReplacer.replace(nn.Linear(4, 8).to(device)), []
    optimizer, meta = msamp.LBAdamW(model.parameters()), model.scaling_metas["input"]
    for step in range(102):
        history.append(step % 17)
        output = model(torch.full((2, 4), float(history[-1]), device=device))
        assert meta.amax.max() == max(history[-16:])
        if step >= 16:
            assert 224 < meta.scale * max(history[-17:-1]) <= 448
        output.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    model(torch.full((2, 4), torch.inf, device=device)).sum().backward()
    optimizer.step()
    assert meta.amax_counter == 0 and meta.amax.isfinite().all()


def test_scale_update_causes_no_host_sync(cuda_device):
    metas = [msamp.ScalingMeta(msamp.Dtypes.kfloat8_e4m3, window_size=16) for _ in range(3)]
    for meta, amax in zip(metas, (0.0, 3.0, torch.inf), strict=True):
        meta.observe(torch.tensor(amax, device="cuda"))
    msamp.tensor.advance_windows(metas)
    with forbid_synchronization():
        msamp.tensor.advance_windows(metas)
    assert [(meta.scale.item(), meta.amax_counter.item()) for meta in metas] == [(1, 2), (128, 2), (1, 1)]


def test_all_scales_are_updated_in_one_call(monkeypatch):
    model, calls = LinearReplacer.replace(nn.Sequential(*(nn.Linear(4, 4) for _ in range(5)))), []
    monkeypatch.setattr(msamp.tensor, "_advance_batch", lambda metas: calls.append(len(metas)))
    train_model(model, msamp.LBAdamW(model.parameters()), torch.randn(4, 4), 1)
    assert calls == [10]


def test_fp8_linear_matches_linear_and_accumulates_gradients():
    linear = nn.Linear(64, 32)
    layer, results = LinearReplacer.replace(copy.deepcopy(linear)), []
    for module in (layer, linear):
        x = torch.randn(3, 5, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)
        for _ in range(2):
            (y := module(x)).square().sum().backward()
        results.append([y, x.grad, module.weight.grad.float(), module.bias.grad])
    assert all(0 < compute_relative_error([fused], [exact]) < 0.1 for fused, exact in zip(*results, strict=True))
    assert (layer.weight.qtype, layer.weight.grad.qtype) == (Dtypes.kfloat16, Dtypes.kfloat8_e4m3)
    norm = msamp.clip_grad_norm_(layer.parameters(), 1.0)
    assert_close(
        [norm, torch.cat([p.grad.float().view(-1) for p in layer.parameters()]).norm()],
        [torch.cat([t.view(-1) for t in results[0][2:]]).norm(), torch.ones(())],
        rtol=0.02,
    )
    layer.zero_grad()
    assert layer.weight.grad is None


def test_initialize_replaces_eligible_layers_and_loads_a_plain_state_dict():
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[2].use_fp32_linear, model[3].weight = True, model[0].weight
    plain = copy.deepcopy(model)
    model, optimizer = msamp.initialize(model, torch.optim.AdamW(model.parameters(), lr=0.5), "O2")
    assert [type(layer) for layer in model[1:]] == [msamp.FP8Linear, nn.Linear, nn.Linear]
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["params"][1] is model[1].weight) == (0.5, True)
    nn.init.normal_(plain[1].weight, std=100)
    model.load_state_dict(plain.state_dict())
    assert_close(model.float().state_dict().values(), plain.state_dict().values(), rtol=2**-11)
    assert model[1].weight.dtype == torch.float16


def test_scaling_tensor_casts_and_arithmetic_preserve_values():
    x = torch.tensor([-3.0, 0.0, 0.5])
    fp8_tensor = x.cast(Dtypes.kfloat8_e4m3)
    assert (fp8_tensor.dtype, fp8_tensor.shape, fp8_tensor.meta.scale.item(), fp8_tensor.meta.amax.tolist()) == (
        torch.uint8,
        (3,),
        128,
        [3],
    )
    assert_identical(
        [fp8_tensor.float(), fp8_tensor.abs().half(), fp8_tensor.cast(Dtypes.kfloat8_e5m2).bfloat16()],
        [x, x.abs().half(), x.bfloat16()],
    )
    doubled = fp8_tensor.clone().mul_(4).div_(2)
    assert_identical([doubled.value, doubled.float(), fp8_tensor.float()], [fp8_tensor.value, 2 * x, x])
    assert x.cast(Dtypes.kbfloat16).meta.scale == 1
    assert not fp8_tensor.has_inf_or_nan() and (x / 0).cast(Dtypes.kfloat8_e4m3).has_inf_or_nan()
    for invalid_call in (
        lambda: ScalingTensor(x, ScalingMeta(Dtypes.kfloat16)),
        lambda: msamp.LBAdamW([x], exp_avg_dtype=torch.int16),
    ):
        with pytest.raises(TypeError):
            invalid_call()


def test_scaled_weights_are_read_and_set_by_their_values():
    layer = LinearReplacer.replace(original := nn.Linear(16, 16))
    optimizer = msamp.LBAdamW(layer.parameters())
    assert_close(optimizer.fp32_weights(), original.parameters(), rtol=1e-3)
    optimizer.load_fp32_weights([3 * original.weight], [layer.weight])
    layer.load_state_dict(layer.state_dict(), assign=True)
    assert_close([layer.weight.float()], [3 * original.weight], rtol=1e-3)


def test_transformer_fast_path_does_not_bypass_the_scales():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 16)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    expected = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        actual = LinearReplacer.replace(model)(x, src_key_padding_mask=padding)
    assert compute_relative_error([actual], [expected]) < 0.05


def test_format_unknown_to_msamp_round_trips():
    source, target = (msamp.LBAdamW(make_params([300]), state_format="int8") for _ in range(2))
    target.load_state_dict(save_and_load(train(source, 2).state_dict()))
    assert_identical(target.state_dict(), source.state_dict())


def test_ops_on_raw_scaled_values_are_rejected():
    layer = LinearReplacer.replace(nn.Linear(16, 16))
    before = layer.weight.float()
    for misuse in (nn.init.normal_, torch.norm, torch.detach, lambda w: w.data, lambda w: w.T, lambda w: w.to(float)):
        with pytest.raises(TypeError, match="scaled numbers"):
            misuse(layer.weight)
    layer(torch.randn(2, 16)).sum().backward()
    layer.zero_grad(set_to_none=False)
    assert torch.equal(layer.weight.float(), before) and not layer.weight.grad.float().any()
    assert "ScalingParameter" in repr(layer.weight)
