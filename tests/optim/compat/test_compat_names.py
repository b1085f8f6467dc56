"""Minor APIs of ColossalAI, bitsandbytes, MS-AMP and torch that those libraries' test suites use."""

import multiprocessing
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fused_optim as fo
from fused_optim.compat import colossalai, deepspeed, msamp
from fused_optim.compat.bitsandbytes import optim
from tests.support.assertions import assert_close, assert_identical, compute_relative_error
from tests.support.training import clone_params, make_params, set_grads, train


@pytest.mark.parametrize("torch_class", [torch.optim.Adam, torch.optim.AdamW])
def test_colossalai_cpu_adam_and_its_kernel_match_torch(torch_class):
    is_adamw, params = torch_class is torch.optim.AdamW, make_params([(70,)])
    kernel_params, expected = clone_params(params), clone_params(params)
    train(torch_class(expected, lr=0.1, weight_decay=0.1), 3)
    optimizer = colossalai.CPUAdam(params, lr=0.1, weight_decay=0.1, adamw_mode=is_adamw)
    kernel = colossalai.CPUAdamLoader().load().CPUAdamOptimizer(1.0, 0.5, 0.5, 1.0, 0, is_adamw)
    moments = torch.zeros(2, 70)
    for step in range(3):
        set_grads(params, step, size=8)
        optimizer.step(div_scale=8)
        kernel.step(step + 1, 0.1, 0.9, 0.999, 1e-8, 0.1, True, kernel_params[0].data, params[0].grad, *moments, 8)
    assert_close(params, expected)
    assert_close(kernel_params, expected)
    assert issubclass(colossalai.HybridAdam, colossalai.CPUAdam)


def test_bitsandbytes_args_exposes_the_settings():
    args = optim.AdamW8bit(make_params([(8,)]), min_8bit_size=100, percentile_clipping=5).args
    assert (args.optim_bits, args.min_8bit_size, args.percentile_clipping, args.max_unorm) == (8, 100, 5, 0)
    assert args.block_wise and not args.skip_zeros and not hasattr(args, "lr")
    assert optim.PagedAdamW32bit(make_params([(8,)])).args.optim_bits == 32
    assert optim.Lion(make_params([(8,)]), args=SimpleNamespace(optim_bits=8)).args.optim_bits == 8


def test_assigning_to_bitsandbytes_args_takes_effect():
    edited, constructed = optim.Adam(make_params([(300,)])), optim.Adam8bit(make_params([(300,)]), min_8bit_size=100)
    edited.args.optim_bits, edited.args.min_8bit_size = 8, 100
    for name, value in (("optim_bits", 4), ("max_unorm", -1.0), ("lr", 0.1)):
        with pytest.raises((ValueError, AttributeError), match=name):
            setattr(edited.args, name, value)
    assert_identical(train(edited, 2).state_dict(), train(constructed, 2).state_dict())
    assert edited.state_dict()["param_groups"][0]["state_format"] == "dynamic8"


@pytest.mark.parametrize("adam_w_mode", [True, False])
def test_msamp_initialize_accepts_deepspeed_fused_adam(adam_w_mode):
    model = nn.Linear(8, 8)
    settings = {"lr": 0.1, "betas": (0.8, 0.9), "weight_decay": 0.5}
    torch_optimizer = (torch.optim.AdamW if adam_w_mode else torch.optim.Adam)(
        expected := clone_params(model.parameters()), **settings
    )
    deepspeed_optimizer = deepspeed.FusedAdam(
        model.parameters(), adam_w_mode=adam_w_mode, max_grad_norm=100, **settings
    )
    deepspeed_optimizer.override(model.weight, track_norms=True)
    model, optimizer = msamp.initialize(model, deepspeed_optimizer, "O1")
    assert type(optimizer) is msamp.DSAdam and optimizer.defaults.items() >= settings.items()
    for step in range(3):
        set_grads([model.weight, model.bias], step)
        expected[0].grad, expected[1].grad = model.weight.grad.float(), model.bias.grad
        optimizer.step()
        torch_optimizer.step()
    assert compute_relative_error([model.weight.float()], expected[:1]) < 2**-10  # The weight is stored in 16 bits.
    assert_close([model.bias], expected[1:])
    assert optimizer.grad_norm > 0 and optimizer.param_norms().params[0] is model.weight


def test_msamp_initialize_selects_the_format_and_rejects_other_optimizers():
    model = nn.Sequential(nn.Linear(8, 8))
    with pytest.raises(ValueError, match="not SGD"):
        msamp.initialize(model, torch.optim.SGD(model.parameters()))
    assert type(model[0]) is nn.Linear
    (group,) = msamp.initialize(model, deepspeed.FusedAdam(model.parameters()), "O2")[1].param_groups
    assert (group["state_format"], group["block_wise"], group["min_quantized_size"]) == (("fp8_e4m3", "fp16"), False, 0)


def test_a_scaling_tensor_has_a_size():
    fp8_tensor = torch.ones(2, 3).cast(msamp.Dtypes.kfloat8_e4m3)
    assert (fp8_tensor.size(), fp8_tensor.size(-1)) == (torch.Size((2, 3)), 3)


@pytest.mark.parametrize("has_bias", [True, False])
def test_linear_replacer_keeps_custom_attributes(has_bias):
    linear = nn.Linear(4, 4, bias=has_bias)
    linear.tag, linear.weight.tag, linear.gain, linear.after = 1, 2, nn.Parameter(torch.ones(1)), nn.Tanh()
    linear.register_buffer("mask", torch.ones(4))
    linear.register_buffer("scratch", torch.ones(4), persistent=False)
    replaced = msamp.LinearReplacer.replace(linear)
    for layer in (replaced, pickle.loads(pickle.dumps(replaced))):
        assert (type(layer), layer.tag, layer.weight.tag, type(layer.after)) == (msamp.FP8Linear, 1, 2, nn.Tanh)
        assert list(layer.state_dict()) == list(linear.state_dict())
    assert replaced.bias is linear.bias and replaced.gain is linear.gain and replaced.scratch is linear.scratch


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("dtype", "state_format"), [(torch.float32, "fp32"), (torch.bfloat16, "int8")])
def test_another_process_trains_the_shared_state_of_adagrad(dtype, state_format):
    options = {"initial_accumulator_value": 0.5, "state_format": state_format}
    shared, reference = (fo.FusedAdagrad(make_params([(5000,)], dtype=dtype), **options) for _ in range(2))
    (param,), (reference_param,) = (optimizer.param_groups[0]["params"] for optimizer in (shared, reference))
    param.share_memory_()
    shared.share_memory()
    child = multiprocessing.get_context("fork").Process(target=train, args=(shared, 2))
    child.start()
    child.join()
    train(reference, 2)
    assert_identical(
        [shared.fp32_weights(), shared.moments(param)], [reference.fp32_weights(), reference.moments(reference_param)]
    )
