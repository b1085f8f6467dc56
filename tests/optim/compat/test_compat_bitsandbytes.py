"""bitsandbytes' test protocols, on our adapter."""

import copy
import itertools
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import fused_optim as fo
from fused_optim.checkpoint.foreign.bitsandbytes import NESTED_KEY
from fused_optim.compat.bitsandbytes import functional, optim
from tests.support import reference
from tests.support.assertions import assert_close, assert_identical, compute_relative_error
from tests.support.formats import FLOAT_DTYPES
from tests.support.training import clone_params, get_params, make_params, save_and_load, set_grads, train


class ClippedSgd(reference.ReferenceOptimizer):
    DEFAULTS = {"lr": 0.01, "momentum": 0.9}

    def update(self, p, g, state, lr, momentum):
        state["momentum_buffer"] = m = momentum * state.get("momentum_buffer", 0) + g
        p -= lr * m * min(1, 0.02 * p.norm() / m.norm())


# The family, its arguments, the reference, and the reference's names for state1 and state2.
FAMILIES = {
    "Adam": ((), torch.optim.Adam, ["exp_avg", "exp_avg_sq"]),
    "PagedAdam": ((), torch.optim.Adam, ["exp_avg", "exp_avg_sq"]),
    "PagedAdamW": ((), torch.optim.AdamW, ["exp_avg", "exp_avg_sq"]),
    "Lion": ((), reference.Lion, ["exp_avg"]),
    "PagedLion": ((), reference.Lion, ["exp_avg"]),
    "SGD": ((0.01, 0.9), partial(torch.optim.SGD, lr=0.01, momentum=0.9), ["momentum_buffer"]),
    "RMSprop": ((0.01, 0.9), partial(torch.optim.RMSprop, lr=0.01, alpha=0.9), ["square_avg"]),
    "LARS": ((0.01, 0.9), ClippedSgd, ["momentum_buffer"]),
}


@pytest.fixture(autouse=True)
def manager():
    yield optim.GlobalOptimManager.get_instance()
    optim.GlobalOptimManager.get_instance().initialize()


def count_mismatches(actual, expected, atol, rtol):
    return int((~torch.isclose(actual.float(), expected.float(), rtol=rtol, atol=atol)).sum())


def reload_optimizer(optimizer, factory):
    other = factory(get_params(optimizer))
    other.load_state_dict(save_and_load(optimizer.state_dict()))
    assert_identical(*(opt.state[get_params(opt)[0]] for opt in (other, optimizer)))
    return other


def iter_steps_with_reference(name, suffix, dtype, columns, steps, reload_every, **options):
    arguments, make_reference, keys = FAMILIES[name]
    if name == "LARS" and options.get("block_wise"):  # By default, max_unorm does not apply to block-wise state.
        make_reference = FAMILIES["SGD"][1]
    p = (0.1 * torch.randn(1024, columns)).to(dtype)
    fp32_param = p.float().clone()

    def make_optimizer(params):
        return getattr(optim, name + suffix)(params, *arguments, **options)

    fused, torch_optimizer = make_optimizer([p]), make_reference([fp32_param])
    for step in range(1, steps + 1):
        p.grad = (0.01 * torch.randn(p.shape)).to(dtype)
        fp32_param.grad = p.grad.float()
        fused.step()
        torch_optimizer.step()
        yield p, fp32_param, fused.state[p], [torch_optimizer.state[fp32_param][key] for key in keys]
        if step % reload_every == 0:
            fused = reload_optimizer(fused, make_optimizer)


CASES = list(itertools.product(FAMILIES, FLOAT_DTYPES, [1, 32, 1024, 4097]))


@pytest.fixture
def is_full_protocol(request, name, columns):
    """By default only Lion runs a large shape: what those test depends on neither the rule nor paging."""
    if columns <= 32 or request.config.getoption("--exhaustive"):
        return True
    if (name, columns) != ("Lion", 1024):
        pytest.skip("needs --exhaustive")
    return False


@pytest.mark.usefixtures("is_full_protocol")
@pytest.mark.parametrize(("name", "dtype", "columns"), CASES)
def test_32_bit_protocol(name, dtype, columns):
    atol, rtol = {torch.float32: (1e-6, 1e-5), torch.float16: (1e-4, 1e-3), torch.bfloat16: (1e-3, 1e-2)}[dtype]
    for p, fp32_param, state, moments in iter_steps_with_reference(name, "", dtype, columns, 20, 4):
        for state_index, moment in enumerate(moments, 1):
            assert count_mismatches(state[f"state{state_index}"], moment, 1e-6, 1e-5) == 0
        assert count_mismatches(p, fp32_param, atol, rtol) <= 10
        assert name != "LARS" or state["unorm_vec"] > 0
        if dtype != torch.float32:
            fp32_param.copy_(p.copy_(fp32_param))


@pytest.mark.parametrize(
    ("name", "dtype", "columns"), [case for case in CASES if case[2] > 1 and not case[0].startswith("Paged")]
)
@pytest.mark.parametrize("block_wise", [True, False])
def test_8_bit_protocol(name, dtype, columns, block_wise, is_full_protocol):
    mean_absolute, mean_relative = (1.5e-4, 1.6e-3) if dtype == torch.bfloat16 else (6e-5, 6e-4)
    steps = 50 if is_full_protocol else 10
    for p, fp32_param, state, moments in iter_steps_with_reference(
        name, "8bit", dtype, columns, steps, 10, block_wise=block_wise
    ):
        assert count_mismatches(p, fp32_param, *((1e-3, 1e-2) if dtype == torch.bfloat16 else (1e-5, 1e-3))) <= 2 * (
            name == "Lion"
        )
        difference = (p - fp32_param).abs()
        assert difference.mean() < mean_absolute
        assert (difference / (fp32_param.abs() + 1e-9)).mean() < mean_relative
        for state_index, moment in enumerate(moments, 1):
            codes, table = state[f"state{state_index}"], state[f"qmap{state_index}"]
            if block_wise:
                decoded = functional.dequantize_blockwise(
                    codes, absmax=state[f"absmax{state_index}"], code=table, blocksize=256
                )
            else:
                decoded = functional.dequantize(codes, absmax=state[f"max{state_index}"], code=table)
            # Rounding moves a value by at most one quantization step, and the largest step is 1/64 of the maximum.
            assert count_mismatches(decoded, moment, moment.abs().max().item() / 64, 0) == 0
            assert compute_relative_error([decoded], [moment]) < 0.04
            moment.copy_(decoded)
        fp32_param.copy_(p.copy_(fp32_param))


@pytest.mark.parametrize("bits", [32, 8])
def test_percentile_protocol(bits):
    p = 0.1 * torch.randn(1024, 32)
    q, history = p.clone(), torch.zeros(100)
    factory = partial(optim.Adam, optim_bits=bits, percentile_clipping=5)
    clipping, plain = factory([p]), optim.Adam([q], optim_bits=bits)
    for step in range(1, 51):
        p.grad = 0.1 * torch.randn(p.shape) + 0.01 * step
        _, _, scale = functional.percentile_clipping(p.grad, history, step, 5)
        q.grad = p.grad * scale
        clipping.step()
        plain.step()
        assert count_mismatches(p, q, *((1e-5, 1.3e-6) if bits == 32 else (1e-4, 1e-3))) == 0
        assert_close([clipping.state[p]["gnorm_vec"]], [history])
        for key in ("state1", "state2"):
            assert (
                count_mismatches(
                    clipping.state[p][key], plain.state[q][key], *((5e-5, 1e-4) if bits == 32 else (2, 1e-3))
                )
                == 0
            )
            plain.state[q][key].copy_(clipping.state[p][key])
        clipping = reload_optimizer(clipping, factory) if step % 10 == 0 else clipping
    assert scale < 0.5


def test_overrides_protocol(manager, device):
    originals = [0.1 * torch.randn(32, 256) for _ in range(3)]
    manager.override_config(originals[2], "optim_bits", 8)
    manager.override_config([originals[1]], key_value_dict={"skip_zeros": True})
    manager.register_parameters(originals)
    params = [p.to(device, copy=True) for p in originals]
    optimizer, zero_mask = optim.Adam(params), (torch.rand(32, 256) < 0.1).to(device)
    for step in range(50):
        for p in params:
            p.grad = (0.1 * torch.randn(p.shape, device=device) + 0.001) * (~zero_mask if step > 40 else 1)
        before = copy.deepcopy([[p, optimizer.state[p]] for p in params[:2]])
        optimizer.step()
        if step > 40:
            assert_identical(params[1][zero_mask], before[1][0][zero_mask])
            for key in ("state1", "state2"):
                assert_identical(optimizer.state[params[1]][key][zero_mask], before[1][1][key][zero_mask])
                assert optimizer.state[params[0]][key][zero_mask].ne(before[0][1][key][zero_mask]).all()
    assert [optimizer.state[p]["state1"].dtype for p in params] == [torch.float32, torch.float32, torch.uint8]


@pytest.mark.parametrize("override_time", ["before", "after", "module", "late"])
def test_override_applies_in_any_call_order_and_after_loading(manager, override_time):
    modules = [torch.nn.Embedding(64, 128) for _ in range(2)]
    params = [module.weight for module in modules]
    if override_time == "before":
        manager.override_config(params[0], "optim_bits", 32)
    manager.register_parameters([{"params": params}])
    optimizer = optim.Adam8bit(params)
    if override_time == "late":
        train(optimizer, 1)
    if override_time == "module":
        manager.register_module_override(modules[0], "weight", {"optim_bits": 32})
    elif override_time != "before":
        manager.override_config(params[0], "optim_bits", 32)
    optimizer = reload_optimizer(train(optimizer, 1), optim.Adam8bit)
    assert [optimizer.state[p]["state1"].dtype for p in params] == [torch.float32, torch.uint8]
    with pytest.raises(RuntimeError):
        optim.GlobalOptimManager()


@pytest.mark.parametrize(
    ("name", "base", "changes"),
    [
        (
            "LAMB",
            {"weight_decay": 0.1, "max_unorm": 0.5},
            [{"bias_correction": False}, {"adam_w_mode": False}, {"max_unorm": 0.1}],
        ),
        ("LAMB8bit", {}, [{"max_unorm": 0.1}, {"block_wise": False}, {"min_8bit_size": 10**6}]),
        ("SGD", {"lr": 0.1, "momentum": 0.9}, [{"dampening": 0.5}, {"nesterov": True}]),
        ("RMSprop8bit", {}, [{"momentum": 0.5}, {"alpha": 0.5}]),
        ("Adam", {}, [{"betas": "(0.5, 0.9)"}, {"args": SimpleNamespace(optim_bits=8)}]),
    ],
)
def test_no_option_is_ignored(name, base, changes):
    def train_and_reload(change):
        factory = partial(getattr(optim, name), **base | change)
        return get_params(train(reload_optimizer(train(factory(make_params([5000])), 2), factory), [2]))[0]

    assert not any(torch.equal(train_and_reload(change), train_and_reload({})) for change in changes)


@pytest.mark.parametrize(
    "factory",
    [
        partial(optim.LAMB8bit, lr=0.01),
        partial(optim.PagedLAMB8bit, lr=0.01),
        partial(optim.LAMB, lr=0.01, optim_bits=8),
        partial(optim.LARS8bit, lr=1.0, momentum=0.9),
    ],
)
@pytest.mark.parametrize("rank", [8, 64], ids=["fp32 state", "8-bit state"])
def test_zero_initialized_lora_adapter_trains(factory, rank):
    down, up = (torch.randn(rank, 64) / 8).requires_grad_(), torch.zeros(64, rank, requires_grad=True)
    target, optimizer = torch.randn(64, 4) @ torch.randn(4, 64) / 2, factory([down, up])
    for _ in range(150):
        optimizer.zero_grad()
        (loss := (up @ down - target).square().mean()).backward()
        optimizer.step()
    assert loss < 0.01 * target.square().mean()


@pytest.mark.parametrize("name", [name for name in optim.__all__ if name.endswith("bit") and "Paged" not in name])
def test_zero_tensor_is_updated_by_default(device, name):
    params = [torch.zeros(size, device=device) for size in (9, 4096)]
    train(getattr(optim, name)(params, lr=0.01, **{"momentum": 0.9} if "SGD" in name or "LARS" in name else {}), 1)
    assert all(p.abs().mean() > 1e-3 for p in params)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Adagrad8bit", {"optim_bits": 32}),
        ("PagedAdagrad8bit", {"optim_bits": 32}),
        ("Adam8bit", {"optim_bits": 16}),
        ("Lion8bit", {"optim_bits": 32}),
        ("Lion32bit", {"optim_bits": 8}),
        ("PagedAdamW", {"is_paged": False}),
        ("PagedLion8bit", {"paged": False}),
    ],
)
def test_argument_that_contradicts_the_class_is_rejected(name, arguments):
    with pytest.raises(ValueError, match=f"{name} always has"):
        getattr(optim, name)(make_params([5]), **arguments)


def test_unsupported_arguments_are_rejected():
    params = make_params([5])
    for factory in (
        partial(optim.Adam, amsgrad=True),
        partial(optim.Adam, optim_bits=4),
        partial(optim.Adam, state_format="int8"),
        partial(optim.SGD, lr=0.1),
        partial(optim.RMSprop, centered=True),
        partial(optim.Adagrad, lr_decay=0.1),
    ):
        with pytest.raises((ValueError, NotImplementedError)):
            factory(params)


def test_dynamic_maps_have_the_expected_values():
    signed, unsigned = functional.create_dynamic_map(), functional.create_dynamic_map(signed=False)
    assert_close(
        [signed[[0, 127, 128, 254, 255]]], [torch.tensor([-0.99296874, 0, 5.5e-7, 0.99296874, 1])], rtol=2e-7, atol=0
    )
    assert_close(
        [unsigned[[0, 1, 128, 254, 255]]], [torch.tensor([0, 3.25e-7, 0.11054687, 0.99648440, 1])], rtol=2e-7, atol=0
    )
    (p,) = make_params([4096])
    state = train(optim.Adam8bit([p]), 1).state[p]
    assert_close([state["qmap1"], state["qmap2"]], [signed, unsigned], rtol=3e-7, atol=0)
    assert signed.diff().gt(0).all() and unsigned.diff().gt(0).all()


@pytest.mark.parametrize("nested", [False, True])
def test_functional_rounds_to_the_nearest_entry(nested):
    values = torch.randn(50, 70).half()
    codes, state = functional.quantize_blockwise(values, blocksize=64, nested=nested)
    scaled = values.view(-1)[:64].float() / values.view(-1)[:64].abs().max()
    assert torch.equal(codes.view(-1)[:64].long(), (scaled[:, None] - state.code).abs().argmin(1))
    decoded = functional.dequantize_blockwise(codes, state)
    assert (decoded.dtype, decoded.shape) == (values.dtype, values.shape)
    assert_close([decoded, functional.dequantize(*functional.quantize(values))], [values] * 2, rtol=0, atol=0.04)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("blocksize", "table"), [(256, None), (2048, None), (2048, torch.linspace(0, 1, 256))])
@pytest.mark.parametrize(
    "optimizer_class", [optim.AdamW8bit, partial(fo.FusedAdamW, state_format="dynamic8"), fo.FusedAdamW]
)
def test_flat_and_nested_checkpoints_load(nested, blocksize, table, optimizer_class):
    (p,), tensors, expected = make_params([(50, 101)]), {}, []
    for state_index, values, code in (
        (1, p.data, None),
        (2, p.data**2, functional.create_dynamic_map(False) if table is None else table),
    ):
        codes, state = functional.quantize_blockwise(values, code, blocksize=blocksize)
        tensors |= {
            f"state{state_index}": codes,
            f"qmap{state_index}": state.code,
            f"absmax{state_index}": state.absmax,
        }
        expected.append(functional.dequantize_blockwise(codes, state))
    group = {"lr": 0.5, "betas": (0.8, 0.9), "eps": 1e-8, "weight_decay": 0, "params": [0]}
    optimizer = optimizer_class([p])
    optimizer.load_state_dict(
        {"state": {0: {"step": 7, **({NESTED_KEY: tensors} if nested else tensors)}}, "param_groups": [group]}
    )
    is_requantized = table is not None and optimizer_class is not fo.FusedAdamW
    assert_close(
        optimizer.moments(p).values(), expected, rtol=1e-6, atol=0.004 * expected[1].max().item() * is_requantized
    )
    assert (optimizer.state[p]["step"], optimizer.param_groups[0]["lr"]) == (7, 0.5)


def test_channels_last_state_is_saved_row_major():
    p = torch.randn(16, 16, 5, 5).contiguous(memory_format=torch.channels_last)
    optimizer = optim.Lion8bit([p])
    set_grads([p], 0)
    optimizer.step()
    saved = optimizer.state_dict()["state"][0][NESTED_KEY]
    decoded = functional.dequantize_blockwise(
        saved["state1"], absmax=saved["absmax1"], code=saved["qmap1"], blocksize=256
    )
    assert_close([decoded], [0.01 * p.grad], rtol=0, atol=7e-4)
    with pytest.raises(ValueError, match="another kind of optimizer"):
        fo.FusedAdamW(clone_params([p])).load_state_dict(optimizer.state_dict())


def test_functional_percentile_clipping_matches_the_optimizer_after_zero_gradients():
    p, history = torch.zeros(9), torch.zeros(100)
    optimizer, factors = optim.Adam([p], percentile_clipping=5), []
    for step, magnitude in enumerate([0.0, 0.0, 1.0, 4.0], 1):
        p.grad = torch.full_like(p, magnitude)
        factors.append(functional.percentile_clipping(p.grad, history, step, 5)[2].item())
        optimizer.step()
        assert_close([history], [optimizer.state[p]["gnorm_vec"]])
    assert factors == [1, 1, 1, 0.25]
