"""The launch cache, which caches validated tensor descriptors between steps."""

import gc
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import fused_optim as fo
import mta
from fused_optim.compat.apex import optimizers as apex
from fused_optim.compat.bitsandbytes import optim as bnb
from mta.runtime.launch import LaunchCache
from tests.support.assertions import assert_identical
from tests.support.marks import requires_launch_cache
from tests.support.optimizers import OPTIMIZERS
from tests.support.training import flatten_keys, get_params, make_params, take_snapshot, train


def clear_caches(optimizer):
    optimizer.step_executor.launch_cache = LaunchCache()
    optimizer.step_executor.partitioner._partition = None


@requires_launch_cache
@pytest.mark.parametrize("optimizer_class", [*OPTIMIZERS.values(), apex.FusedAdam, bnb.AdamW8bit])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.compute_sanitizer
def test_repeated_steps_hit_the_cache_and_match_uncached_steps_bitwise(device, optimizer_class, dtype):
    def run_steps(clears_cache):
        # These need a temporary copy of a channels_last parameter, which disables the cache.
        needs_contiguous = optimizer_class in (OPTIMIZERS["adafactor"], OPTIMIZERS["came"], OPTIMIZERS["muon"])
        needs_contiguous |= bool(getattr(optimizer_class, "shaped_state_names", None))
        memory_format = torch.contiguous_format if needs_contiguous else torch.channels_last
        weight = torch.ones(16, 16, 5, 5, device=device, dtype=dtype).contiguous(memory_format=memory_format)
        options = {} if optimizer_class is bnb.AdamW8bit else {"state_format": "int8", "percentile_clipping": 50}
        optimizer = optimizer_class([*make_params([5000, 0, ()], device, dtype), weight], **options)
        for step in range(4):
            for p in get_params(optimizer):
                p.grad = torch.full_like(p, step - 1.5)
            optimizer.param_groups[0]["lr"] *= 0.5
            if clears_cache:
                clear_caches(optimizer)
            optimizer.step()
        return optimizer

    cached, uncached = run_steps(False), run_steps(True)
    assert (cached.step_executor.launch_cache.hit_count, uncached.step_executor.launch_cache.hit_count) == (3, 0)
    assert_identical(take_snapshot(cached), take_snapshot(uncached))


def test_the_cache_keeps_no_tensor_alive(device):
    optimizer = train(fo.FusedAdamW(make_params([5000, 5000], device, torch.bfloat16), state_format="int8"), 3)
    tensors = [t for p in get_params(optimizer) for t in (p, p.grad)]
    tensors += flatten_keys(optimizer.state_dict()["state"]).values()
    storage_references = [weakref.ref(t.untyped_storage()) for t in tensors]
    gc.disable()  # Reference counting alone must free them.
    try:
        optimizer.state.clear()
        optimizer.param_groups[0]["params"].clear()
        del tensors
        assert [each() for each in storage_references] == len(storage_references) * [None]
    finally:
        gc.enable()


@requires_launch_cache
def test_a_cache_hit_increments_the_version_counters(device):
    optimizer = train(fo.FusedSGD(make_params([3], device)), 2)
    (p,) = get_params(optimizer)
    loss = p.square().sum()
    optimizer.step()
    assert optimizer.step_executor.launch_cache.hit_count == 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@requires_launch_cache
def test_the_cache_hits_while_a_profiler_retains_the_frames_of_earlier_steps(device):
    """A profiler that records call stacks can keep a step's frames alive, and with them its batches."""

    def run_steps(profile):
        optimizer, previous_profile = fo.FusedAdamW(make_params([5000, 3], device), max_grad_norm=1.0), sys.getprofile()
        sys.setprofile(profile)
        try:
            return train(optimizer, 4)
        finally:
            sys.setprofile(previous_profile)

    frames = []
    profiled, unprofiled = run_steps(lambda frame, *_: frames.append(frame)), run_steps(None)
    assert (profiled.step_executor.launch_cache.hit_count, unprofiled.step_executor.launch_cache.hit_count) == (3, 3)
    assert_identical(take_snapshot(profiled), take_snapshot(unprofiled))


@pytest.mark.parametrize("has_override", [False, True])
def test_python_call_count_of_a_repeated_step_is_independent_of_the_group_count(has_override):
    def count_profile_events(param_count):
        params = make_params([8] * param_count)
        optimizer = fo.FusedAdamW([{"params": [p], "weight_decay": 0.01 * i} for i, p in enumerate(params)])
        if has_override:
            optimizer.override(params[::2], eps=1e-3)
        train(optimizer, 3)
        for group in optimizer.param_groups:
            group["lr"] *= 0.5
        events = []
        sys.setprofile(lambda *event: events.append(event[1]))
        optimizer.step()
        sys.setprofile(None)
        return len(events)

    assert count_profile_events(2) == count_profile_events(40)


@pytest.mark.parametrize(
    "edit",
    [
        lambda optimizer: optimizer.param_groups[1].update(lr=0.5),
        lambda optimizer: optimizer.param_groups[1].update(betas=(0.5, 0.25)),
        lambda optimizer: optimizer.param_groups[0].update(adam_w_mode=False),
        lambda optimizer: optimizer.param_groups.reverse(),
        lambda optimizer: optimizer.param_groups.pop(),
        lambda optimizer: optimizer.param_groups[0]["params"].reverse(),
        lambda optimizer: optimizer.param_groups[1]["params"].append(optimizer.param_groups[0]["params"].pop()),
        lambda optimizer: optimizer.override(get_params(optimizer)[0], lr=0.25),
        lambda optimizer: optimizer.override(get_params(optimizer)[1], eps=1.0),
        lambda optimizer: optimizer.override(get_params(optimizer)),
        lambda optimizer: setattr(optimizer, "max_grad_norm", 0.01),
    ],
)
@pytest.mark.parametrize("has_override", [False, True])
def test_an_edit_to_the_groups_takes_effect_in_the_next_step(edit, has_override):
    def run_steps(clears_cache):
        params = make_params([8] * 4)
        optimizer = fo.FusedAdam([{"params": params[:2], "weight_decay": 0.5}, {"params": params[2:], "lr": 0.1}])
        if has_override:
            optimizer.override(params[0], lr=0.01)
        edit(train(optimizer, 3))
        if clears_cache:
            clear_caches(optimizer)
        train(optimizer, 1)
        return params

    assert_identical(run_steps(False), run_steps(True))


def test_a_cached_step_runs_hooks_and_emits_a_profiler_event():
    optimizer, called_hooks = train(fo.FusedAdamW(make_params([8])), 2), []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert "Optimizer.step#FusedAdamW.step" in [event.name for event in profile.events()]
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        with register(lambda *_, name=register.__name__: called_hooks.append(name)):
            optimizer.step()
    assert len(set(called_hooks)) == len(called_hooks) == 4


@mta.kernel
def add_in_place(target, source):
    target.add_(source)


def _swap_data(lists):
    lists[0][3].data = torch.full_like(lists[0][3], 7)


def _move_storage(lists):
    storage = lists[1][2].untyped_storage()
    size = storage.nbytes()
    storage.resize_(0), storage.resize_(4 * size)
    lists[1][2].fill_(5)


def _change_dtype(lists):
    lists[0][1].data = lists[0][1].bfloat16()


@requires_launch_cache
@pytest.mark.parametrize(
    "edit",
    [
        _swap_data,
        _move_storage,
        _change_dtype,
        lambda lists: lists[1][4].t_(),
        lambda lists: lists[0].insert(1, lists[0].pop()),
        lambda lists: lists[1].__setitem__(2, torch._neg_view(lists[1][2])),
        lambda lists: [each.pop() for each in lists],
    ],
)
def test_an_op_hits_the_cache_until_a_tensor_changes(device, edit):
    lists = [[torch.randint(9, (4, 4), device=device).float() for _ in range(6)] for _ in range(2)]
    signature = add_in_place.specialize().signature
    for _ in range(3):
        hit_count, version = signature.hit_count, lists[0][0]._version
        mta.multi_tensor_applier(add_in_place, None, lists)
    assert signature.hit_count == hit_count + 1
    assert lists[0][0]._version > version
    edit(lists)
    expected = [(target + source).to(target.dtype) for target, source in zip(*lists, strict=True)]
    mta.multi_tensor_applier(add_in_place, None, lists)
    assert_identical(lists[0], expected)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda lists: lists[0][3].untyped_storage().resize_(0), "freed"),
        (lambda lists: lists[0].__setitem__(3, lists[0][2]), "shares memory"),
        (lambda lists: lists[1][3].resize_(5), "5 elements"),
    ],
)
def test_an_op_with_a_cache_entry_rejects_invalid_lists(edit, message):
    lists = [[torch.ones(4) for _ in range(6)] for _ in range(2)]
    for _ in range(3):
        mta.multi_tensor_applier(add_in_place, None, lists)
    edit(lists)
    with pytest.raises(ValueError, match=message):
        mta.multi_tensor_applier(add_in_place, None, lists)
    assert lists[0][0].eq(4).all()


# The extension reads the version and the variable on import, so each case needs its own process. They are forked from
# one parent, which imports torch only once.
SWITCH_SCRIPT = """
import ast, multiprocessing, os, sys
import torch, torch._dynamo

def run_case(index, version, variable):
    torch.__version__ = type(torch.__version__)(version)
    os.environ.pop("MTA_DISABLE_LAUNCH_CACHE", None)
    if variable is not None:
        os.environ["MTA_DISABLE_LAUNCH_CACHE"] = variable
    import fused_optim as fo, mta
    from tests.support.training import make_params
    from tests.support.training import take_snapshot
    from tests.support.training import train

    @mta.kernel
    def add_in_place(target, source):
        target.add_(source)

    params = make_params([5000, (3, 4)], dtype=torch.bfloat16)
    optimizer = train(fo.FusedAdamW(params, state_format="int8", max_grad_norm=1.0), 4)
    lists = [make_params([7] * 5, seed=seed) for seed in (1, 2)]
    for _ in range(4):
        mta.multi_tensor_applier(add_in_place, None, lists)
    hit_counts = optimizer.step_executor.launch_cache.hit_count, add_in_place.specialize().signature.hit_count
    outputs = take_snapshot(optimizer), lists[0]
    torch.save((mta.is_launch_cache_enabled(), hit_counts, outputs), f"{sys.argv[1]}/{index}.pt")

for index, case in enumerate(ast.literal_eval(sys.argv[2])):
    process = multiprocessing.get_context("fork").Process(target=run_case, args=(index, *case))
    process.start()
    process.join()
    assert process.exitcode == 0, case
"""


def test_an_untested_release_or_the_variable_disables_the_cache_without_changing_results(tmp_path):
    expected_by_case = {
        ("2.11.0", None): True,
        ("2.16.1+cu130", "0"): True,
        ("2.16.0", "1"): False,
        ("2.10.0", None): False,
        ("2.17.0.dev20270101", None): False,
        ("3.12.0", None): False,
    }
    command = [sys.executable, "-c", SWITCH_SCRIPT, tmp_path, repr(list(expected_by_case))]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True)
    results = [torch.load(tmp_path / f"{index}.pt") for index in range(len(expected_by_case))]
    *_, cached_outputs = results[0]
    for (case, expected), (is_enabled, hit_counts, outputs) in zip(expected_by_case.items(), results, strict=True):
        assert is_enabled == expected, case
        assert hit_counts == ((3, 2) if expected else (0, 0)), case
        assert_identical(outputs, cached_outputs)
