"""Checkpoints that other code converts, whose loading is interrupted, or that are corrupt load exactly or raise."""

import copy
import gc
import itertools
import json
import subprocess
import sys
from functools import partial

import pytest
import torch

import fused_optim as fo
from fused_optim.compat.apex import optimizers as apex
from fused_optim.compat.bitsandbytes import optim as bnb
from tests.support.assertions import assert_close, assert_identical, compute_relative_error
from tests.support.optimizers import OPTIMIZERS
from tests.support.training import (
    clone_params,
    flatten_keys,
    get_params,
    make_params,
    save_and_load,
    set_grads,
    take_snapshot,
    train,
)


def load_into_new_optimizer(optimizer_class, source, saved, **options):
    params = [p.detach().clone().requires_grad_() for p in get_params(source)]
    optimizer = optimizer_class(params, **options)
    optimizer.load_state_dict(saved)
    return optimizer


def make_channels_last_tensor(dtype=torch.float32):
    return torch.randn(16, 16, 5, 5).to(dtype).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("state_format", fo.STATE_FORMATS)
@pytest.mark.parametrize("name", ["adam", "rmsprop", "novograd"])
def test_safetensors_with_json_groups(name, state_format):
    safetensors = pytest.importorskip("safetensors.torch")
    options = {"state_format": state_format, "percentile_clipping": 50}
    first = OPTIMIZERS[name]([make_channels_last_tensor(torch.bfloat16), *make_params([(), 5000])], **options)
    first.override(get_params(first)[1], lr=0.5)
    saved = train(first, 3).state_dict()
    flat = {key: value.contiguous() for key, value in flatten_keys(saved["state"]).items()}
    state = {}
    for name_in_file, value in safetensors.load(safetensors.save(flat)).items():
        index, key = name_in_file.split(".", 1)
        state.setdefault(int(index), {})[key] = value
    groups = json.loads(json.dumps(saved["param_groups"]))
    second = load_into_new_optimizer(OPTIMIZERS[name], first, {"state": state, "param_groups": groups}, **options)
    assert_identical(take_snapshot(train(second, [3])), take_snapshot(train(first, [3])))


def round_trip_through_torch(optimizer):
    return load_into_new_optimizer(torch.optim.AdamW, optimizer, save_and_load(optimizer.state_dict())).state_dict()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_masters_and_moments_survive_torch_dtype_cast(dtype):
    first = train(fo.FusedAdamW(make_params([5000], dtype=dtype)), 5)
    second = load_into_new_optimizer(fo.FusedAdamW, first, round_trip_through_torch(first))
    expected_weights = first.fp32_weights() if dtype == torch.bfloat16 else [p.float() for p in get_params(first)]
    assert_identical(second.fp32_weights(), expected_weights)
    cast = {name: values.to(dtype).float() for name, values in first.moments(get_params(first)[0]).items()}
    assert_identical(second.moments(get_params(second)[0]), cast)


@pytest.mark.parametrize("state_format", ["int8", "fp8_e4m3", "fp16", "dynamic8"])
@pytest.mark.parametrize("block_wise", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_codes_cast_by_torch_load_correctly_or_are_rejected(state_format, block_wise, dtype):
    options = {"state_format": state_format, "block_wise": block_wise}
    first = train(fo.FusedAdamW([make_channels_last_tensor(dtype)], **options), 5)
    if dtype == torch.float16 or (dtype == torch.bfloat16 and (state_format == "int8" or not block_wise)):
        with pytest.raises(TypeError, match="casts them"):
            load_into_new_optimizer(fo.FusedAdamW, first, round_trip_through_torch(first), **options)
        return
    second = load_into_new_optimizer(fo.FusedAdamW, first, round_trip_through_torch(first), **options)
    expected = first.moments(get_params(first)[0])
    assert_close(second.moments(get_params(second)[0]).values(), expected.values(), 2**-8 * (dtype.itemsize == 2), 0)


@pytest.mark.parametrize("optimizer_class", [fo.FusedAdamW, apex.FusedAdam])
def test_base_class_load_state_dict_does_not_cast_state(optimizer_class):
    options = {"state_format": "int8", "master_weights": True}
    first = train(optimizer_class(make_params([5000], dtype=torch.bfloat16), **options), 3)
    second = optimizer_class(clone_params(get_params(first)), **options)
    torch.optim.Optimizer.load_state_dict(second, save_and_load(first.state_dict()))
    assert_identical(take_snapshot(train(second, [3])), take_snapshot(train(first, [3])))


def test_an_unused_moment_survives_a_change_of_memory_format():
    p = torch.randn(16, 16, 5, 5)
    first = train(fo.FusedAdamW([p], state_format="int8", amsgrad=True), 3)
    first.param_groups[0]["amsgrad"] = False
    p.data = p.data.contiguous(memory_format=torch.channels_last)
    for step in (3, 4):  # The second time, the optimizer that saves is one that has loaded.
        expected = train(first, [step]).moments(get_params(first)[0])
        first = load_into_new_optimizer(fo.FusedAdamW, first, save_and_load(first.state_dict()), state_format="int8")
        assert len(expected) == 3
        assert_identical(first.moments(get_params(first)[0]), expected)


@pytest.mark.parametrize(
    ("optimizer_class", "enabled_option", "key"),
    [
        (fo.FusedSGD, {"momentum": 0.9}, "momentum_buffer"),
        (fo.FusedLARS, {"momentum": 0.9}, "momentum_buffer"),
        (fo.FusedRMSprop, {"momentum": 0.9}, "momentum_buffer"),
        (fo.FusedRMSprop, {"centered": True}, "grad_avg"),
        (fo.FusedAdamW, {"amsgrad": True}, "max_exp_avg_sq"),
    ],
)
def test_checkpoint_must_contain_the_moments_that_its_options_enable(optimizer_class, enabled_option, key):
    first = train(optimizer_class(make_params([9]), **dict.fromkeys(enabled_option, 0)), 2)
    first.param_groups[0].update(enabled_option)
    saved = save_and_load(first.state_dict())
    second = load_into_new_optimizer(optimizer_class, first, saved)
    assert_identical(take_snapshot(train(second, [2])), take_snapshot(train(first, [2])))
    del saved["state"][0][key]
    with pytest.raises(ValueError, match=f"lacks '{key}'"):
        load_into_new_optimizer(optimizer_class, first, saved)
    saved["param_groups"][0]["format_version"] = 1  # That version saved such state itself.
    assert not load_into_new_optimizer(optimizer_class, first, saved).state_dict()["state"][0][key].any()


@pytest.mark.parametrize("size", [9, 5000])
@pytest.mark.parametrize(
    ("optimizer_class", "options", "key", "code", "message"),
    [
        (fo.FusedAdamW, {}, "exp_avg", torch.nan, "NaN"),
        (fo.FusedAdamW, {}, "exp_avg", -torch.inf, "infinity"),
        (fo.FusedAdamW, {}, "exp_avg_sq", -1e-20, "a negative value"),
        (fo.FusedAdamW, {"ema_decay": 0.5}, "ema", torch.inf, "infinity"),
        (fo.FusedAdamW, {"state_format": "bf16"}, "exp_avg_sq", torch.nan, "NaN"),
        (fo.FusedAdamW, {"state_format": "bf16"}, "exp_avg_sq", -1, "a negative value"),
        (fo.FusedAdamW, {"state_format": "int8", "min_quantized_size": 0}, "exp_avg.int8", -128, "NaN"),
        (fo.FusedNovoGrad, {}, "grad_norm_avg", torch.nan, "NaN"),
    ],
)
def test_invalid_value_raises_an_error_that_names_the_key(device, optimizer_class, options, key, code, message, size):
    first = train(optimizer_class(make_params([size], device), **options), 2)
    saved = save_and_load(first.state_dict())
    flatten_keys(saved["state"][0])[key].view(-1)[-1] = code
    with pytest.raises(ValueError, match=f"state.0. is corrupt: its '{key.partition('.')[0]}' holds {message}"):
        load_into_new_optimizer(optimizer_class, first, saved, **options)


@pytest.mark.parametrize(
    "damage",
    [
        {"lr": torch.nan},
        {"lr": torch.inf},
        {"lr": torch.tensor(torch.nan)},
        {"betas": (0.9, torch.nan)},
        {"weight_decay": torch.nan},
        {"overrides": '[[0, {"lr": NaN}]]'},
    ],
    ids=str,
)
def test_nan_in_a_saved_setting_raises(damage):
    first = train(fo.FusedAdamW(make_params([9])), 1)
    (saved := first.state_dict())["param_groups"][0].update(damage)
    with pytest.raises(ValueError, match=r"param_groups\[0\] is corrupt: its '(lr|betas|weight_decay)'"):
        load_into_new_optimizer(fo.FusedAdamW, first, saved)


@pytest.mark.parametrize(
    "options",
    [{"ema_decay": 0.9}, {"cautious": True}, {"adaptive_clipping": 1.04}, {"max_unorm": 0.001}, {"skip_zeros": True}],
    ids=str,
)
def test_a_checkpoint_does_not_turn_an_option_off(options):
    first = train(fo.FusedAdamW(make_params([9, 9]), lr=0.5), 2)
    first.override(get_params(first)[1], **{key: first.defaults[key] for key in options})
    second = fo.FusedAdamW(clone_params(get_params(first)), **options)
    second.override(get_params(second)[1], **options)
    second.load_state_dict(first.state_dict())
    first.param_groups[0].update(options)
    first.override(get_params(first)[1], **options)
    assert_identical(train(second, [2, 3]).state_dict(), train(first, [2, 3]).state_dict())


@pytest.mark.parametrize("state_format", ["int8", "int4", "fp16"])
@pytest.mark.parametrize(
    ("optimizer_class", "torch_class", "options"),
    [
        (fo.FusedSGD, torch.optim.SGD, {"momentum": 0.9}),
        (fo.FusedMuon, torch.optim.Muon, {}),
        (fo.FusedAdamW, torch.optim.AdamW, {}),
        (fo.FusedRMSprop, torch.optim.RMSprop, {"centered": True}),
    ],
)
def test_torch_cannot_step_with_quantized_moments(optimizer_class, torch_class, options, state_format):
    first = train(optimizer_class(make_params([(64, 64)]), state_format=state_format, **options), 1)
    second = load_into_new_optimizer(torch_class, first, first.state_dict(), **options)
    with pytest.raises((AttributeError, TypeError), match="dict"):
        train(second, 1)


@pytest.mark.parametrize("gradient", [1e25, torch.nan])
def test_a_run_that_has_overflowed_loads_its_own_checkpoint(gradient):
    first = train(fo.FusedAdamW(make_params([9])), 1)
    get_params(first)[0].grad[0] = gradient
    first.step()
    assert not first.state_dict()["state"][0]["exp_avg_sq"].isfinite().all()
    assert_identical(
        take_snapshot(load_into_new_optimizer(fo.FusedAdamW, first, first.state_dict())), take_snapshot(first)
    )


def run_with_interrupt(line_index, action):
    """Runs `action`, and raises KeyboardInterrupt at executed line `line_index`. Returns False if it finishes first."""
    lines = iter(range(line_index, -1, -1))

    def trace_line(frame, event, _):
        if event == "line" and frame.f_code.co_name != "__exit__" and next(lines, None) == 0:
            raise KeyboardInterrupt
        return trace_line if "optim" in frame.f_code.co_filename else None

    before = sys.gettrace()
    sys.settrace(trace_line)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.parametrize("optimizer_class", [fo.FusedAdamW, apex.FusedAdam])
def test_interrupted_load_is_atomic(optimizer_class):
    def serialize_state(optimizer):
        saved = optimizer.state_dict()
        return repr([saved["param_groups"], [{k: v.tolist() for k, v in s.items()} for s in saved["state"].values()]])

    source, target = (
        train(optimizer_class(make_params([3, 2]), lr=0.5), 2),
        train(optimizer_class(make_params([3, 2])), [7]),
    )
    source.override(get_params(source)[0], eps=0.25)
    saved, observed = source.state_dict(), set()
    for count in itertools.count(step=3):
        interrupted = copy.deepcopy(target)
        if not run_with_interrupt(count, partial(interrupted.load_state_dict, saved)):
            break
        observed.add(serialize_state(interrupted))
    assert observed == {serialize_state(target), serialize_state(source)}


@pytest.mark.parametrize("optimizer_class", [fo.FusedAdamW, apex.FusedAdam])
def test_interrupted_state_conversion_preserves_moments(optimizer_class):
    initial = train(optimizer_class(make_params([64]), min_quantized_size=0), 2)
    initial.param_groups[0]["state_format"] = "int8"
    expected, count = initial.moments(get_params(initial)[0]), 0
    while True:
        interrupted = copy.deepcopy(initial)
        (p,) = get_params(interrupted)
        if not run_with_interrupt(count, interrupted.step) or not torch.equal(p, get_params(initial)[0]):
            break
        assert interrupted.moments(p).keys() == expected.keys()
        assert compute_relative_error(interrupted.moments(p).values(), expected.values()) < 0.02
        count += 1
    assert count > 100


PEAK_MEMORY_SCRIPT = """
import re, sys, torch, fused_optim
def read_kilobytes(name): return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
def make_optimizer(size):
    params = [torch.zeros(size) for _ in range(16)]
    for p in params: p.grad = torch.ones(size)
    return eval(sys.argv[1])(params)
def resume(optimizer, path):
    optimizer.load_state_dict(torch.load(path))
    optimizer.step()
for size in (8, 2**19):
    saver = make_optimizer(size); saver.step(); torch.save(saver.state_dict(), sys.argv[2]); del saver
    optimizer = make_optimizer(size)
    open("/proc/self/clear_refs", "w").write("5")
    before = read_kilobytes("VmRSS")
    resume(optimizer, sys.argv[2])
print(read_kilobytes("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_resume_does_not_duplicate_state_in_host_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # So that freed tensors are returned to the OS immediately.
    fused_peak, torch_peak = (
        int(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, optimizer_class, tmp_path / "saved.pt"]))
        for optimizer_class in ("fused_optim.FusedAdamW", "torch.optim.AdamW")
    )
    assert 64 * 1024 <= fused_peak <= torch_peak


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("state_format", ["fp32", "int8"])
def test_resume_does_not_duplicate_state_in_device_memory(cuda_device, dtype, state_format):
    first = train(fo.FusedAdamW(make_params(8 * [2**15], "cuda", dtype), state_format=state_format), 1)
    second = fo.FusedAdamW(clone_params(get_params(first)), state_format=state_format)
    set_grads(get_params(second), 1)
    before, saved = torch.cuda.memory_allocated(), save_and_load(first.state_dict())
    size = torch.cuda.memory_allocated() - before
    torch.cuda.reset_peak_memory_stats()
    second.load_state_dict(saved)
    del saved
    second.step()
    assert torch.cuda.max_memory_allocated() - before < 1.07 * size  # The block scales are copied.
    assert_identical(take_snapshot(second), take_snapshot(train(first, [1])))


@pytest.mark.parametrize("state_format", ["fp32", "int8"])
@pytest.mark.parametrize("source", ["file", "live, steps first", "live, steps last"])
def test_memory_that_was_shared_on_a_gpu_is_freed_after_the_copy(cuda_device, source, state_format):
    def make_trained_optimizer():
        return train(fo.FusedAdamW(make_params(2 * [2**15], "cuda"), state_format=state_format), 2)

    first, second = make_trained_optimizer(), make_trained_optimizer()
    gc.collect()
    before = torch.cuda.memory_allocated()
    saved = save_and_load(first.state_dict()) if source == "file" else first.state_dict()
    second.load_state_dict(saved)
    for optimizer in (second, first) if source == "live, steps last" else (first, second):
        optimizer.step()
    del saved
    gc.collect()
    assert torch.cuda.memory_allocated() == before
    assert_identical(take_snapshot(second), take_snapshot(first))


def test_loading_twice_copies_no_moment(device):
    first = train(fo.FusedAdamW(make_params([5000], device)), 2)
    saved = save_and_load(first.state_dict())
    before = saved["state"][0]["exp_avg"].clone()
    second = fo.FusedAdamW(clone_params(get_params(first)))
    for _ in range(2):
        second.load_state_dict(saved)
    moments = second.state[get_params(second)[0]]["exp_avg"], saved["state"][0]["exp_avg"]
    assert len(set(map(torch._C._data_address, moments))) == 1
    assert_identical(take_snapshot(train(second, [2])), take_snapshot(train(first, [2])))
    assert torch.equal(saved["state"][0]["exp_avg"], before)


@pytest.mark.parametrize("source", ["live", "file", "mapped file"])
def test_optimizers_that_load_one_checkpoint_are_independent(device, source, tmp_path):
    first = train(fo.FusedAdamW(make_params([5000], device, torch.bfloat16), state_format=("int8", "fp32")), 2)
    torch.save(first.state_dict(), tmp_path / "saved.pt")
    saved = first.state_dict() if source == "live" else torch.load(tmp_path / "saved.pt", mmap=source != "file")
    second, third = (
        load_into_new_optimizer(fo.FusedAdamW, first, saved, state_format=("int8", "fp32")) for _ in range(2)
    )
    train(second, [2])
    second.state[get_params(second)[0]]["exp_avg_sq"].zero_()
    assert_identical(saved, torch.load(tmp_path / "saved.pt"))
    fourth = load_into_new_optimizer(fo.FusedAdamW, first, saved, state_format=("int8", "fp32"))
    train(first, [2])
    for value in flatten_keys(saved["state"]).values() if source != "live" else ():
        value.zero_()
    assert_identical(take_snapshot(train(third, [2])), take_snapshot(first))
    assert_identical(take_snapshot(train(fourth, [2])), take_snapshot(first))


def test_a_graph_cannot_write_into_an_optimizer_that_loaded_its_state(cuda_device):
    first = train(fo.FusedAdamW(make_params([9], "cuda"), capturable=True), 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        first.step()
    second, before = load_into_new_optimizer(fo.FusedAdamW, first, first.state_dict()), take_snapshot(first)
    graph.replay()
    assert_identical(take_snapshot(second), before)


@pytest.mark.parametrize("bits", [8, 32])
def test_bitsandbytes_rmsprop_checkpoint_loads_into_fused_rmsprop(bits):
    first = train(bnb.RMSprop(make_params([5000]), alpha=0.8, momentum=0.7, optim_bits=bits), 3)
    second = load_into_new_optimizer(fo.FusedRMSprop, first, save_and_load(first.state_dict()))
    assert (second.param_groups[0]["alpha"], second.param_groups[0]["momentum"]) == (0.8, 0.7)
    assert_identical(second.moments(get_params(second)[0]), first.moments(get_params(first)[0]))
    for other in (bnb.Adam, bnb.Lion):
        with pytest.raises(ValueError, match="another kind of optimizer"):
            load_into_new_optimizer(
                fo.FusedRMSprop, first, train(other(make_params([5000]), optim_bits=bits), 1).state_dict()
            )


@pytest.mark.parametrize("method_name", ["override", "fp32_weights", "moments", "load_fp32_weights"])
def test_a_call_for_one_parameter_does_not_visit_the_others(method_name):
    def count_executed_lines(param_count):
        optimizer = train(fo.FusedAdamW(make_params(param_count * [2], dtype=torch.bfloat16)), 1)
        optimizer.override(get_params(optimizer), eps=0.1)
        p, lines = get_params(optimizer)[-1], []
        arguments, options = (
            ([[p.float()], [p]] if "load" in method_name else [p]),
            {"lr": 1} if method_name == "override" else {},
        )
        getattr(optimizer, method_name)(*arguments, **options)
        sys.settrace(trace := lambda *_: lines.append(None) or trace)
        getattr(optimizer, method_name)(*arguments, **options)
        sys.settrace(None)
        return len(lines)

    assert count_executed_lines(300) == count_executed_lines(3) > 0


def test_fp32_weights_preserve_frozen_parameters_of_other_dtypes():
    packed = torch.nn.Parameter(torch.arange(8, dtype=torch.uint8), requires_grad=False)
    optimizer = fo.FusedAdamW([packed, torch.ones(2, dtype=torch.float64), *make_params([3], dtype=torch.bfloat16)])
    values = optimizer.fp32_weights()
    assert_identical(values[:2], [packed.data, torch.ones(2, dtype=torch.float64)])
    optimizer.load_fp32_weights(values := [value + 1 for value in values])
    assert_identical(optimizer.fp32_weights(), values)


def test_errors_include_parameter_names():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    optimizer = train(fo.FusedAdamW(model.named_parameters()), 1)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][2]["exp_avg"] = optimizer.state[model[1].weight]["exp_avg"] = torch.zeros(7)
    for action in (optimizer.step, lambda: optimizer.load_state_dict(saved)):
        with pytest.raises(ValueError, match=r"has shape \(7,\).*'1\.weight'"):
            action()
    model[0].bias.data = model[0].bias.data.double()
    with pytest.raises(TypeError, match=r"float64.*'0\.bias'"):
        optimizer.step()


@pytest.mark.parametrize("side", ["saver", "loader"])
@pytest.mark.parametrize("from_file", [False, True])
def test_state_can_be_offloaded_by_freeing_its_storage_right_after_loading(device, side, from_file):
    first = train(fo.FusedAdamW(make_params([5000], device)), 2)
    saved = save_and_load(first.state_dict()) if from_file else first.state_dict()
    second = load_into_new_optimizer(fo.FusedAdamW, first, saved)
    moment = next(iter((first if side == "saver" else second).state.values()))["exp_avg"]
    values = moment.to("cpu", copy=True)
    moment.untyped_storage().resize_(0)
    moment.untyped_storage().resize_(values.nbytes)
    moment.copy_(values)
    assert_identical(take_snapshot(train(second, [2])), take_snapshot(train(first, [2])))


@pytest.mark.parametrize("state_format", ["fp32", "int8"])
def test_a_checkpoint_that_was_read_in_inference_mode_loads_more_than_once(state_format):
    first = train(fo.FusedAdamW(make_params([5000], dtype=torch.bfloat16), state_format=state_format), 2)
    with torch.inference_mode():
        saved = save_and_load(first.state_dict())
    others = [load_into_new_optimizer(fo.FusedAdamW, first, saved, state_format=state_format) for _ in range(2)]
    train(first, [2])
    for other in others:
        assert_identical(take_snapshot(train(other, [2])), take_snapshot(first))


def test_custom_state_entries_are_copied_to_the_parameter_device(device):
    first = train(fo.FusedAdamW(make_params([9], device)), 1)
    next(iter(first.state.values())).update(slow=torch.ones(9, device=device), log=[torch.ones(2, device=device)])
    saved = save_and_load(first.state_dict(), map_location="cpu")
    (state,) = load_into_new_optimizer(fo.FusedAdamW, first, saved).state.values()
    assert state["slow"].device.type == state["log"][0].device.type == device
    state["log"].append(state["log"][0].zero_())
    assert_identical(saved["state"][0]["log"], [torch.ones(2)])


def test_checkpoint_without_momentum_buffer_is_rejected():
    first = train(fo.FusedSGD(make_params([9]), momentum=0.9), 2)
    saved = save_and_load(first.state_dict())
    del saved["state"][0]["momentum_buffer"]
    with pytest.raises(ValueError, match="lacks 'momentum_buffer'"):
        load_into_new_optimizer(fo.FusedSGD, first, saved)
