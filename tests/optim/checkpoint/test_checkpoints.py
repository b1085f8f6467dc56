import copy
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map

import fused_optim as fo
from fused_optim.checkpoint.saved_groups import FORMAT_VERSION
from fused_optim.compat.apex import optimizers as apex
from tests.support.assertions import assert_close, assert_identical, compute_relative_error
from tests.support.formats import QUANTIZED_VARIANTS
from tests.support.optimizers import OPTIMIZERS
from tests.support.training import (
    clone_params,
    flatten_keys,
    get_params,
    get_saved_state,
    make_params,
    save_and_load,
    take_snapshot,
    train,
)

FIXTURES = sorted((Path(__file__).parents[2] / "data/checkpoints").glob("*.pt"))


def load_into_new_optimizer(optimizer, factory, **options):
    other = factory(clone_params(get_params(optimizer)), **options)
    other.load_state_dict(save_and_load(optimizer.state_dict(), map_location="cpu"))
    return other


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_resume_is_bit_exact_with_masters_and_a_schedule(device, name, dtype):
    options = {"state_format": "int8", "max_grad_norm": 30.0, "percentile_clipping": 50}
    first = OPTIMIZERS[name](make_params([8193, 3], device, dtype), **options)
    schedule = torch.optim.lr_scheduler.ExponentialLR(first, 0.9)
    for step in range(5):
        train(first, [step])
        schedule.step()
    second = load_into_new_optimizer(first, OPTIMIZERS[name], **options)
    assert_identical(take_snapshot(train(second, range(5, 8))), take_snapshot(train(first, range(5, 8))))


@pytest.mark.parametrize(("state_format", "block_wise"), [("fp32", True), *QUANTIZED_VARIANTS])
@pytest.mark.parametrize("reshardable", [True, False])
def test_resume_is_bit_exact_in_every_format(state_format, block_wise, reshardable):
    options = {
        "state_format": state_format,
        "block_wise": block_wise,
        "stochastic_rounding": True,
        "min_quantized_size": 0,
    }
    first = train(fo.FusedAdamW(make_params([(65, 129), (9, 256), (), 0, 32], dtype=torch.bfloat16), **options), 3)
    first.reshardable_state_dict = reshardable
    second = load_into_new_optimizer(first, fo.FusedAdamW, **options)
    first.reshardable_state_dict = False
    assert_identical(take_snapshot(train(second, range(3, 6))), take_snapshot(train(first, range(3, 6))))


@pytest.mark.parametrize("amsgrad", [False, True])
def test_checkpoint_round_trips_through_torch(device, amsgrad):
    reference = train(torch.optim.AdamW(make_params([300, 5], device), lr=0.01, amsgrad=amsgrad), 15)
    torch_optimizer = train(torch.optim.AdamW(make_params([300, 5], device), lr=0.01, amsgrad=amsgrad), 5)
    fused = train(load_into_new_optimizer(torch_optimizer, fo.FusedAdamW), range(5, 10))
    assert list(fused.state[get_params(fused)[0]]) == list(torch_optimizer.state[get_params(torch_optimizer)[0]])
    round_tripped = train(load_into_new_optimizer(fused, torch.optim.AdamW), range(10, 15))
    assert_close(get_params(round_tripped), get_params(reference))


def test_torch_adam_checkpoint_with_bf16_moments_loads():
    torch_optimizer = train(torch.optim.Adam(make_params([300], dtype=torch.bfloat16), weight_decay=0.5), 2)
    fused = load_into_new_optimizer(torch_optimizer, fo.FusedAdam)
    assert fused.param_groups[0]["decoupled_weight_decay"] is False
    assert_identical(
        fused.state[get_params(fused)[0]]["exp_avg"],
        torch_optimizer.state[get_params(torch_optimizer)[0]]["exp_avg"].float(),
    )


def test_torch_sgd_checkpoint_without_step_count_loads():
    torch_optimizer = train(torch.optim.SGD(make_params([9]), lr=0.1, momentum=0.9, dampening=0.5), 2)
    fused = load_into_new_optimizer(torch_optimizer, fo.FusedSGD)
    assert_close(get_params(train(fused, [2])), get_params(train(torch_optimizer, [2])))


@pytest.mark.parametrize("optimizer_class", [fo.FusedAdam, apex.FusedAdam])
def test_apex_checkpoint_layout_loads(optimizer_class):
    """apex counts steps only in the group. The moments here come from torch, which then serves as the reference."""
    torch_optimizer = train(torch.optim.AdamW(make_params([9, 3]), lr=0.01, weight_decay=0), 4)
    state = {
        i: {key: torch_optimizer.state[p][key].clone() for key in ("exp_avg", "exp_avg_sq")}
        for i, p in enumerate(get_params(torch_optimizer))
    }
    group = {
        "lr": 0.01,
        "bias_correction": True,
        "betas": (0.9, 0.999),
        "eps": 1e-8,
        "weight_decay": 0.0,
        "step": 4,
        "params": [0, 1],
    }
    loaded = optimizer_class(clone_params(get_params(torch_optimizer)))
    loaded.load_state_dict({"state": state, "param_groups": [group]})
    assert_close(get_params(train(loaded, [4, 5])), get_params(train(torch_optimizer, [4, 5])))


@pytest.mark.parametrize(("state_format", "block_wise"), QUANTIZED_VARIANTS)
def test_loading_converts_between_fp32_and_quantized_state(state_format, block_wise):
    torch_optimizer = train(torch.optim.AdamW(make_params([5000])), 5)
    quantized = load_into_new_optimizer(
        torch_optimizer, fo.FusedAdamW, state_format=state_format, block_wise=block_wise
    )
    moments = quantized.moments(get_params(quantized)[0])
    for name, values in moments.items():
        assert compute_relative_error([values], [torch_optimizer.state[get_params(torch_optimizer)[0]][name]]) < {
            "fp8_e5m2": 0.06,
            "fp16": 3e-4,
            "bf16": 2e-3,
            "int4": 0.13,
        }.get(state_format, 0.03)
    assert all(t.itemsize <= 2 for t in get_saved_state(quantized).values() if t.numel() == 5000)
    dequantized = load_into_new_optimizer(quantized, fo.FusedAdamW)
    assert_identical(dequantized.state[get_params(dequantized)[0]], {"step": torch.tensor(5.0), **moments})


def test_contiguous_checkpoint_loads_into_either_memory_format(device):
    p = torch.randn(16, 16, 5, 5, device=device).contiguous(memory_format=torch.channels_last)
    first = train(fo.FusedAdamW([p], state_format="int8"), 3)
    saved, expected = copy.deepcopy(first.state_dict()), first.moments(p)
    saved["state"][0] = tree_map(torch.Tensor.contiguous, saved["state"][0])
    for q in (p.clone(), p.contiguous()):
        second = fo.FusedAdamW([q], state_format="int8")
        second.load_state_dict(saved)
        for name, values in second.moments(q).items():
            code_step = 0.0142 * expected[name].abs().max() if name == "exp_avg" else 0.08 * expected[name]
            assert (values - expected[name]).abs().le(code_step * q.is_contiguous()).all()


def test_loading_shares_no_memory_and_runs_the_users_hooks():
    first = train(fo.FusedAdamW(make_params([5000], dtype=torch.bfloat16), state_format="int8"), 2)
    second, observed = fo.FusedAdamW(clone_params(get_params(first)), state_format="int8"), []
    first.register_state_dict_post_hook(lambda _, saved: observed.append(saved["param_groups"][0]["format_version"]))
    second.register_load_state_dict_pre_hook(lambda _, saved: observed.append(len(saved["state"])))
    second.register_load_state_dict_post_hook(lambda optimizer: observed.append(len(optimizer.state)))
    second.load_state_dict(first.state_dict())
    assert observed == [FORMAT_VERSION, 1, 1]
    before = take_snapshot(first)
    train(second, 1)
    assert_identical(take_snapshot(first), before)


def test_loading_its_own_state_takes_no_more_memory():
    optimizer = train(fo.FusedAdamW(make_params([(64, 64)], dtype=torch.bfloat16), state_format=("int8", "fp32")), 1)
    before = get_saved_state(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    after = get_saved_state(optimizer)
    for key in ("step", "exp_avg.int8", "exp_avg_sq", "master_remainder"):
        assert after[key].untyped_storage() is before[key].untyped_storage()


def _make_entry_editor(key, change):
    def edit_entry(saved):
        outer, _, inner = key.rpartition(".")
        entries = saved["state"][1].setdefault(outer, {}) if outer else saved["state"][1]
        entries[inner] = change(entries.get(inner))

    return edit_entry


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda saved: saved["param_groups"][0].update(format_version=5), "format version 5"),
        (lambda saved: saved["param_groups"][0].update(lr="fast"), "lr"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), "has 1 parameters"),
        (lambda saved: saved["param_groups"].append({}), "has 2 groups"),
        (lambda saved: saved.pop("state"), "'state' and 'param_groups'"),
        (lambda saved: saved["state"].update({7: {}}), "state for 7"),
        (lambda saved: saved["state"].update({1: [1]}), r"state\[1\] is a list"),
        (lambda saved: saved["state"][1]["exp_avg"].pop("int8_scales"), "lacks its scales"),
        (lambda saved: saved["state"][1]["exp_avg_sq"].pop("int8"), "lacks 'exp_avg_sq'"),
        (lambda saved: saved["state"][1].pop("step"), "lacks 'step'"),
        (_make_entry_editor("step", lambda _: torch.tensor(-1.0)), "step"),
        (_make_entry_editor("exp_avg.int8", lambda t: t[1:]), r"exp_avg.int8.*\(4999,\)"),
        (_make_entry_editor("exp_avg.int8", lambda t: t.bfloat16() + 0.5), "exp_avg.int8.*bfloat16"),
        (_make_entry_editor("exp_avg.int8_scales", lambda t: t[1:]), "156 scales"),
        (_make_entry_editor("exp_avg.int8_scales", lambda t: t * torch.nan), "corrupt"),
        (_make_entry_editor("master_remainder", lambda t: t.float() / 3), "master_remainder.*float32"),
        (_make_entry_editor("max_exp_avg_sq.int8_scales", lambda _: torch.ones(79)), "not their codes"),
        (_make_entry_editor("exp_avg.int3", lambda _: torch.ones(())), r"\['exp_avg'\] has the key 'int3'"),
        (_make_entry_editor("momentum_buffer.int8", lambda _: torch.ones(5000)), "another kind of optimizer"),
        (_make_entry_editor("mu_product", lambda _: torch.ones(())), "another kind of optimizer"),
        (lambda saved: saved["param_groups"][0].update(overrides=((2, {"lr": 1.0}),)), r"positions \[2\]"),
        (_make_entry_editor("exp_avg.block_order", lambda _: 5), "block_order"),
        (_make_entry_editor("exp_avg.block_order", lambda t: t + 1), "block_order"),
        (_make_entry_editor("exp_avg_sq.int8_scales", lambda t: t.bfloat16()), "exp_avg_sq.int8_scales.*bfloat16"),
        (_make_entry_editor("momentum_buffer", lambda _: torch.ones(5000)), "another kind of optimizer"),
    ],
)
def test_invalid_checkpoint_is_rejected_and_changes_nothing(corrupt, message):
    optimizer = train(fo.FusedAdamW(make_params([5000, 5000], dtype=torch.bfloat16), state_format="int8"), 1)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0]["eps"] = 0.5
    corrupt(saved)
    before = take_snapshot(train(optimizer, 1))
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.load_state_dict(saved)
    assert_identical(take_snapshot(optimizer), before)
    assert optimizer.param_groups[0]["eps"] == 1e-8


def get_version_3_entries(state):
    entries = {key: value for key, value in flatten_keys(state).items() if not key.endswith("block_order")}
    return {key.replace("square_avg.grad", "grad").replace(".", "_"): value for key, value in entries.items()}


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_released_checkpoints_load_without_loss(device, path):
    """These files never change. Each holds a checkpoint, its decoded values, and the weights one step later."""
    fixture = torch.load(path, weights_only=True)
    params = [p.to(device) for p in fixture["params"]]
    optimizer = getattr(fo, fixture["class"])(params, **fixture["options"])
    optimizer.load_state_dict(fixture["checkpoint"])
    state, expected = optimizer.state_dict()["state"], fixture["checkpoint"]["state"]
    assert [each.keys() for each in state.values()] == [optimizer.state[p].keys() for p in params]
    if not path.stem.startswith(f"v{FORMAT_VERSION}"):  # The moment check below covers block_order.
        state, expected = (list(map(get_version_3_entries, each.values())) for each in (state, expected))
    assert_identical(state, expected)
    assert_identical(optimizer.fp32_weights(), fixture["weights"])
    for p, moments, grad in zip(params, fixture["moments"], fixture["grads"], strict=True):
        assert_close(optimizer.moments(p).values(), moments.values(), rtol=1e-6, atol=0)
        p.grad = grad.to(device)
    optimizer.step()
    assert_close(optimizer.fp32_weights(), fixture["next_weights"], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", ["v3_int8", "v2_per_tensor", "v4_int4", "v4_variance_and_overrides"])
@pytest.mark.parametrize("state_format", [None, "fp32"])
def test_a_saved_state_that_is_assigned_to_the_optimizer_continues(name, state_format):
    fixture = torch.load(FIXTURES[0].with_stem(name))
    options = fixture["options"] | ({"state_format": state_format} if state_format else {})
    loaded, assigned = (getattr(fo, fixture["class"])(copy.deepcopy(fixture["params"]), **options) for _ in range(2))
    for optimizer in (loaded, assigned):
        optimizer.load_state_dict(fixture["checkpoint"])
    assigned.state.update(zip(get_params(assigned), fixture["checkpoint"]["state"].values(), strict=True))
    assert_identical(take_snapshot(train(assigned, 1)), take_snapshot(train(loaded, 1)))


def test_a_pickled_optimizer_with_the_keys_of_version_3_continues():
    first = train(fo.FusedAdamW(make_params([5000]), state_format="int8"), 2)
    attributes, second = copy.deepcopy(first.__getstate__()), object.__new__(fo.FusedAdamW)
    attributes["state"].update({p: get_version_3_entries(state) for p, state in attributes["state"].items()})
    second.__setstate__(attributes)
    assert_identical(take_snapshot(train(second, 1)), take_snapshot(train(first, 1)))


def test_every_format_has_a_released_checkpoint():
    assert {path.stem for path in FIXTURES} >= {
        f"v{version}_{name}"
        for name in fo.STATE_FORMATS
        for version in range(3 if name == "int4" else 1, FORMAT_VERSION + 1)
    }


def test_state_that_is_loaded_in_inference_mode_can_be_written_outside_it(device):
    optimizer = train(fo.FusedAdamW(make_params([5], device, torch.bfloat16)), 1)
    saved = save_and_load(optimizer.state_dict())
    with torch.inference_mode():
        optimizer.load_state_dict(saved)
    optimizer.load_fp32_weights(values := [torch.randn(5)])
    assert_identical(optimizer.fp32_weights(), values)
