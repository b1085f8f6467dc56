"""`step_in_backward` matches the ordinary step bitwise, and frees the gradients."""

import copy
import gc
import pickle
import sys
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_optim as fo
from fused_optim.compat import bitsandbytes as bnb
from fused_optim.step.backward.grad_placeholder import is_placeholder
from perf import memory
from tests.support.assertions import assert_close, assert_identical
from tests.support.backward_models import compute_loss, create_model, train_model
from tests.support.conv_model import INT4_FACTORIES, create_conv_model, train_conv_model
from tests.support.marks import requires_launch_cache
from tests.support.optimizers import OPTIMIZERS
from tests.support.training import make_params, save_and_load, take_snapshot

# Prodigy needs all gradients at once, and test_backward_validation.py asserts that it raises.
FACTORIES = {name: factory for name, factory in OPTIMIZERS.items() if name != "prodigy"} | {
    "adafactor with relative step": fo.FusedAdafactor,
    "normuon": partial(OPTIMIZERS["muon"], normuon=True),
    "bitsandbytes": partial(bnb.optim.AdamW8bit, min_8bit_size=100),
}
STOCHASTIC_ADAMW = partial(
    fo.FusedAdamW, lr=1e-2, stochastic_rounding=True, state_format="int8", min_quantized_size=100
)


def assert_matches_ordinary_step(
    create_optimizer, run_steps=lambda *pair: train_model(*pair, 4), model_factory=create_model, **options
):
    results = []
    for in_backward in (False, True):
        optimizer = create_optimizer((model := model_factory()).parameters())
        optimizer.step_in_backward(in_backward, **{"bucket_bytes": 4000} | options)
        results.append(run_steps(model, optimizer))
    assert_identical(results[1], results[0])


@pytest.mark.parametrize("name", FACTORIES)
def test_every_optimizer_matches_its_ordinary_step(name):
    assert_matches_ordinary_step(FACTORIES[name])


@pytest.mark.parametrize("bucket_bytes", [0, 4000, None])
def test_rounding_noise_does_not_depend_on_the_buckets(device, bucket_bytes):
    assert_matches_ordinary_step(
        STOCHASTIC_ADAMW, model_factory=partial(create_model, device, torch.bfloat16), bucket_bytes=bucket_bytes
    )


@pytest.mark.parametrize(
    "options",
    [
        {"state_format": "fp8_e4m3", "block_wise": False},
        {"state_format": "bf16", "ema_decay": 0.9, "cautious": True, "capturable": True},
        {"percentile_clipping": 5, "max_unorm": 0.1, "adaptive_clipping": 1.04, "skip_nonfinite_tensors": True},
    ],
    ids=lambda options: next(reversed(options)),
)
def test_masters_and_options_match_the_ordinary_step(options):
    create_optimizer = partial(fo.FusedAdamW, min_quantized_size=100, **options)
    assert_matches_ordinary_step(create_optimizer, model_factory=partial(create_model, dtype=torch.bfloat16))


def test_the_result_matches_torch_adamw():
    model, reference = create_model(), create_model()
    fused, torch_optimizer = (
        fo.FusedAdamW(model.parameters(), lr=1e-2),
        torch.optim.AdamW(reference.parameters(), lr=1e-2),
    )
    fused.step_in_backward(bucket_bytes=4000)
    train_model(model, fused, 4)
    for step in range(4):
        compute_loss(reference, step).backward()
        torch_optimizer.step()
        torch_optimizer.zero_grad()
    assert_close(model.parameters(), reference.parameters(), rtol=1e-4, atol=1e-4)


def test_groups_overrides_a_scheduler_and_accumulation(device):
    def create_optimizer(params):
        params = list(params)
        groups = [{"params": params[1::2], "weight_decay": 0.3}, {"params": []}, {"params": params[::2]}]
        optimizer = STOCHASTIC_ADAMW(groups)
        optimizer.override(params[3:5], lr=0.1, betas=(0.5, 0.9))
        return optimizer

    def run_steps(model, optimizer):
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=8)
        return train_model(model, optimizer, 4, micro_batches=2, scheduler=scheduler)

    assert_matches_ordinary_step(create_optimizer, run_steps, partial(create_model, device, torch.bfloat16))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    assert_matches_ordinary_step(
        STOCHASTIC_ADAMW, model_factory=partial(create_model, dtype=torch.bfloat16, reentrant=reentrant), bucket_bytes=0
    )


def test_a_weight_shared_by_reentrant_checkpoints_is_updated_once():
    def run_steps(in_backward, defers):
        optimizer = fo.FusedAdamW((model := create_model()).parameters())
        optimizer.step_in_backward(in_backward, defer=model.blocks[0].parameters() if defers else ())
        x = model.embedding(torch.arange(4))
        for _ in range(2):
            x = checkpoint(model.blocks[0], x, use_reentrant=True)
        x.sum().backward()
        optimizer.step()
        return take_snapshot(optimizer)

    for defers in (False, True):
        assert_identical(run_steps(True, defers), run_steps(False, False))


def multiply_offloaded(hidden, weight):
    with torch.autograd.graph.save_on_cpu():
        return hidden @ weight.detach()


class MultiplyByAttribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.weight = weight
        return hidden @ weight

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.weight.T, None


USES_WITHOUT_GRADIENT = {
    "detach": lambda hidden, weight: hidden @ weight.detach(),
    "data": lambda hidden, weight: hidden @ weight.data.T,
    "save_on_cpu": multiply_offloaded,
    "context attribute": lambda hidden, weight: MultiplyByAttribute.apply(hidden, weight.data),
    "checkpoint": lambda hidden, weight: checkpoint(lambda x: x * (x @ weight > 0), hidden, use_reentrant=False),
    "reentrant": lambda hidden, weight: checkpoint(lambda x: x @ weight.detach(), hidden, use_reentrant=True),
}


@pytest.mark.parametrize("use", USES_WITHOUT_GRADIENT)
def test_a_weight_that_backward_reads_again_is_updated_last(device, use):
    def run_steps(model, optimizer):
        for step in range(4):
            hidden = model[0](torch.eye(8, device=device))
            hidden = USES_WITHOUT_GRADIENT[use](hidden, model[1].weight) if step % 2 == 0 else hidden
            model[1](hidden).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return take_snapshot(optimizer)

    def create_layers():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(device)

    assert_matches_ordinary_step(partial(fo.FusedAdamW, lr=0.1), run_steps, create_layers, bucket_bytes=0)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_checkpoints_and_a_kept_state_dict_delay_no_matrix(reentrant):
    optimizer = fo.FusedAdamW((model := create_model(reentrant=reentrant)).parameters())
    optimizer.step_in_backward(bucket_bytes=0)
    kept = model.state_dict()
    compute_loss(model, 0).backward(retain_graph=True)
    assert all(is_placeholder(block[index].weight.grad) for block in model.blocks for index in (0, 2)) and kept


@pytest.mark.parametrize("scope", ["blocks", "checkpointed blocks", "iteration"])
def test_torch_compile(scope):
    def run_steps(model, optimizer):
        def run_iteration(tokens):
            model(tokens).backward()
            optimizer.step()
            optimizer.zero_grad()

        torch.compiler.reset()
        model.reentrant = False if scope == "checkpointed blocks" else None
        for block in model.blocks if "blocks" in scope else ():
            block.compile(backend="aot_eager")
        iterate = torch.compile(run_iteration, backend="aot_eager") if scope == "iteration" else run_iteration
        for step in range(3):
            iterate(torch.arange(6) + step)
        return take_snapshot(optimizer)

    assert_matches_ordinary_step(fo.FusedAdamW, run_steps)


def test_parameters_can_be_unfrozen_added_removed_or_cast():
    def run_steps(model, optimizer):
        train_model(model, optimizer, 2)
        model.blocks[1][0].bias.requires_grad_()
        optimizer.add_param_group({"params": [model.embedding.weight]})
        train_model(model, optimizer, 2)
        removed_param = optimizer.param_groups[0]["params"].pop(0)
        del optimizer.state[removed_param]
        model.bfloat16()
        return train_model(model, optimizer, 2), removed_param.detach(), removed_param.grad

    assert_matches_ordinary_step(lambda params: STOCHASTIC_ADAMW(list(params)[1:]), run_steps)


def test_closures_checkpoints_and_disabling():
    model_factory = partial(create_model, dtype=torch.bfloat16)
    expected = train_model(model := model_factory(), STOCHASTIC_ADAMW(model.parameters()), 6)
    first = STOCHASTIC_ADAMW((model := model_factory()).parameters())
    first.step_in_backward(bucket_bytes=0)
    for step in range(2):
        first.step(lambda step=step: compute_loss(model, step).backward())
    assert not copy.deepcopy(first).steps_in_backward and not pickle.loads(pickle.dumps(first)).steps_in_backward
    first.step_in_backward(False)
    second = STOCHASTIC_ADAMW(model.parameters())
    second.step_in_backward()
    second.load_state_dict(save_and_load(first.state_dict()))
    train_model(model, second, range(2, 4))
    second.step_in_backward(False)
    assert_identical(train_model(model, second, range(4, 6)), expected)


def test_reports_cover_all_buckets():
    def run_steps(model, optimizer):
        train_model(model, optimizer, 2)
        norms, param_indices = optimizer.param_norms(), {p: index for index, p in enumerate(model.parameters())}
        return {
            param_indices[p]: [each[report_index] for each in norms[1:]] for report_index, p in enumerate(norms.params)
        }

    assert_matches_ordinary_step(partial(fo.FusedAdamW, track_norms=True), run_steps)
    assert_matches_ordinary_step(
        OPTIMIZERS["schedule_free"],
        lambda model, opt: (train_model(model, opt, 2), opt.param_groups[0]["scheduled_lr"]),
    )


def test_gradients_are_freed_while_backward_runs(device):
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(9))).to(device)
    grads, live_counts = [], []

    def record_gradient(param):
        grads.append(weakref.ref(param.grad.untyped_storage()))
        live_counts.append(sum(each() is not None for each in grads))

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(record_gradient)
    model[4].weight.requires_grad_(False)
    optimizer = fo.FusedAdamW(model.parameters())
    optimizer.step_in_backward(bucket_bytes=2 * 16 * 16 * 4)
    model[4].weight.requires_grad_()
    for _ in range(2):
        model(torch.ones(2, 16, device=device)).sum().backward()
        assert not any(each() for each in grads)
        optimizer.step()
        assert all(param.grad is None for param in model.parameters())
    assert live_counts == [1, 2, 1, 2, 1, 2, 1, 2, 1] * 2


@requires_launch_cache
def test_buckets_hit_their_launch_caches_and_run_no_python_for_other_parameters():
    def count_calls_of_three_buckets(unused_count):
        params = make_params([(4,)] * (5 + unused_count))
        optimizer = fo.FusedAdamW([{"params": [param]} for param in params])
        optimizer.step_in_backward(bucket_bytes=0)
        counts = {}
        for used_count in (5, 5, 5, 2):
            loss, events = sum(param.sum() for param in params[:used_count]), []
            sys.setprofile(lambda *_, events=events: events.append(None))
            loss.backward()
            sys.setprofile(None)
            optimizer.step()
            counts[used_count] = len(events)
        subsets = optimizer._bucket_scheduler.index.subsets.values()
        assert sum(subset.launch_cache.hit_count for subset in subsets) == 5 + 5 + 2
        return counts[5] - counts[2]

    gc.collect()
    assert count_calls_of_three_buckets(0) == count_calls_of_three_buckets(50)


def test_a_deleted_optimizer_removes_its_hooks():
    optimizer = fo.FusedAdamW((model := create_model()).parameters())
    optimizer.step_in_backward()
    train_model(model, optimizer, 1)
    before = copy.deepcopy(model.state_dict())
    del optimizer
    compute_loss(model, 0).backward()
    assert_identical(dict(model.state_dict()), dict(before))
    assert not model.head.weight._post_accumulate_grad_hooks


def test_a_bucket_runs_on_the_stream_that_produced_its_gradients(cuda_device):
    def run_steps(model, optimizer):
        side_stream = torch.cuda.Stream()
        for step in range(2):
            side_stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side_stream):
                loss = compute_loss(model, step)
            torch.cuda.current_stream().wait_stream(side_stream)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return take_snapshot(optimizer)

    assert_matches_ordinary_step(fo.FusedAdamW, run_steps, partial(create_model, "cuda"))


def test_the_memory_benchmark_runs():
    result = memory.measure_memory(memory.SETUPS["ours, bf16, stochastic, int8, in backward"], 32, 2, "cpu", 1)
    assert result["parameters"] == 2 * (2 * 32 * 128 + 128 + 32)


@pytest.mark.parametrize("name", INT4_FACTORIES)
def test_int4_with_checkpoints_matches_ordinary_steps_bitwise(name):
    model, other = (create_conv_model().to(torch.bfloat16, memory_format=torch.channels_last) for _ in range(2))
    train_conv_model(model, ordinary := INT4_FACTORIES[name](model), range(4))
    saved = None
    for steps in (range(2), range(2, 4)):
        optimizer = INT4_FACTORIES[name](other, paged=True)
        optimizer.step_in_backward(bucket_bytes=500)
        if saved:
            optimizer.load_state_dict(saved)
        train_conv_model(other, optimizer, steps)
        optimizer.step_in_backward(False)
        saved = save_and_load(optimizer.state_dict())
    assert_identical(take_snapshot(optimizer), take_snapshot(ordinary))
