"""A custom rule supports every optimizer feature without additional code."""

import contextlib
import copy
import importlib
import os
import pickle
import subprocess
import sys
from unittest import mock

import pytest
import torch

import fused_optim as fo
import mta
from tests.project.test_docs import extract_snippets
from tests.support.assertions import assert_close, assert_identical, compute_relative_error, forbid_synchronization
from tests.support.custom_rules import Factored, GlobalRate, ManyMoments, Signum, Transcendental
from tests.support.eager_optimizer import EagerOptimizer
from tests.support.extension_build import ROOT
from tests.support.formats import QUANTIZED_VARIANTS
from tests.support.training import (
    clone_params,
    get_params,
    get_saved_state,
    make_params,
    save_and_load,
    take_snapshot,
    train,
)

RULES = [Signum, Transcendental, ManyMoments, Factored, GlobalRate]
SHAPES = [(67, 131), (5,), (3, 4, 9), (), (1, 1)]
INT8_CLIPPING_OPTIONS = {"state_format": "int8", "max_grad_norm": 1.0, "weight_decay": 0.1}


def create_eager_reference(optimizer_class, params, **settings):
    return EagerOptimizer(clone_params(params, torch.float64, "cpu"), optimizer_class, **settings)


def assert_updates_match(optimizer, reference, steps=4, tolerance=1e-4, **gradients):
    """Compares the updates, because the magnitude of the weights would hide an error."""
    initial = clone_params(get_params(reference))
    train(optimizer, steps, **gradients), train(reference, steps, **gradients)

    def compute_updates(weights):
        return [new.cpu().double() - old for new, old in zip(weights, initial, strict=True)]

    assert (
        compute_relative_error(compute_updates(optimizer.fp32_weights()), compute_updates(get_params(reference)))
        < tolerance
    )


@pytest.mark.parametrize("optimizer_class", RULES)
def test_fused_step_matches_the_eager_rule(optimizer_class, every_backend):
    params, settings = make_params(SHAPES, every_backend), {"lr": 0.1, "weight_decay": 0.1, "max_grad_norm": 30.0}
    assert_updates_match(
        optimizer_class(params, maximize=True, **settings),
        create_eager_reference(optimizer_class, params, maximize=True, **settings),
    )


BUILT_IN_CASES = [
    (fo.FusedAdam, "decoupled", {"amsgrad": True}),
    (fo.FusedLion, "decoupled", {}),
    (fo.FusedSGD, "coupled", {"momentum": 0.9, "dampening": 0.1}),
    (fo.FusedRMSprop, "coupled", {"momentum": 0.9, "centered": True}),
    (fo.FusedAdagrad, "coupled", {"initial_accumulator_value": 0.1, "lr_decay": 0.1}),
    (fo.FusedLAMB, "own", {"use_nvlamb": False}),
    (fo.FusedLARS, "own", {"trust_coefficient": 0.1}),
    (fo.FusedNovoGrad, "own", {"bias_correction": True}),
    (fo.FusedAdadelta, "coupled", {}),
    (fo.FusedAdafactor, "decoupled", {"relative_step": False, "beta1": 0.9}),
    (fo.FusedAdamax, "coupled", {}),
    (fo.FusedAdEMAMix, "decoupled", {"t_alpha": 3, "t_beta3": 5}),
    (fo.FusedNAdam, "coupled", {}),
    (fo.FusedProdigy, "decoupled", {"d0": 0.1}),
    (fo.FusedRAdam, "coupled", {}),
    (fo.FusedAdamWScheduleFree, "own", {"warmup_steps": 2}),
    (fo.FusedStableAdamW, "decoupled", {}),
]
# These rules call `torch.where` on the step count, which must therefore be a tensor.
TENSOR_STEP_CLASSES = (fo.FusedRAdam, fo.FusedAdamWScheduleFree)


@pytest.mark.parametrize(("optimizer_class", "decay", "settings"), BUILT_IN_CASES)
def test_built_in_rules_match_their_eager_execution(optimizer_class, decay, settings):
    params, settings = make_params(SHAPES), {"lr": 0.1, "weight_decay": 0.1} | settings
    step = torch.zeros((), dtype=torch.float64) if optimizer_class in TENSOR_STEP_CLASSES else 0.0
    optimizer = optimizer_class(params, **settings)
    getattr(optimizer, "train", lambda: None)()
    assert_updates_match(optimizer, create_eager_reference(optimizer_class, params, decay=decay, step=step, **settings))


@pytest.mark.parametrize(("state_format", "block_wise"), QUANTIZED_VARIANTS)
def test_quantized_state_matches_the_eager_rule(state_format, block_wise):
    params = make_params([(67, 131)])
    optimizer = ManyMoments(params, state_format=state_format, block_wise=block_wise)
    tolerance = {"fp16": 2e-3, "bf16": 1e-2, "fp8_e5m2": 0.2, "int4": 0.3}.get(state_format, 0.1)
    initial = params[0].detach().clone()
    assert_updates_match(optimizer, create_eager_reference(ManyMoments, params), tolerance=tolerance)
    saved = get_saved_state(optimizer)
    assert torch.equal(saved.pop("start"), initial)
    assert sum(each.nbytes for each in saved.values()) < 5 * 2.2 * params[0].numel()


@pytest.mark.parametrize("optimizer_class", RULES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_master_weights_match_the_eager_rule(optimizer_class, dtype):
    params = make_params(SHAPES, dtype=dtype)
    assert_updates_match(
        optimizer_class(params, lr=0.5), create_eager_reference(optimizer_class, params, lr=0.5), rounded_to=dtype
    )


@pytest.mark.parametrize("optimizer_class", RULES)
def test_a_skipped_step_changes_nothing(optimizer_class, device):
    optimizer = train(optimizer_class(make_params(SHAPES, device), max_grad_norm=30.0, weight_decay=0.1), 2)
    before = copy.deepcopy([take_snapshot(optimizer), optimizer.state_dict()["param_groups"]])
    get_params(optimizer)[1].grad[3] = torch.inf
    optimizer.step()
    assert optimizer.step_skipped
    assert_identical([take_snapshot(optimizer), optimizer.state_dict()["param_groups"]], before)


@pytest.mark.parametrize("optimizer_class", [ManyMoments, Factored, GlobalRate])
def test_graph_replay_equals_eager_steps(optimizer_class, cuda_device):
    def run_steps(is_captured):
        optimizer = train(
            optimizer_class(make_params(SHAPES[:2], "cuda", torch.bfloat16), capturable=True, **INT8_CLIPPING_OPTIONS),
            1,
        )
        if is_captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
        for _ in range(3):
            for param in get_params(optimizer):
                param.grad.copy_(param.grad.roll(1))
            optimizer.param_groups[0]["lr"].mul_(0.9)
            with forbid_synchronization():
                graph.replay() if is_captured else optimizer.step()
        return take_snapshot(optimizer)

    assert_identical(run_steps(True), run_steps(False))


@pytest.mark.parametrize("optimizer_class", RULES)
@pytest.mark.parametrize("method", ["checkpoint", "pickle", "deepcopy"])
def test_resuming_is_bit_exact(optimizer_class, method):
    first = train(optimizer_class(make_params(SHAPES, dtype=torch.bfloat16), **INT8_CLIPPING_OPTIONS), 3)
    if method == "checkpoint":
        second = optimizer_class(clone_params(get_params(first)), **INT8_CLIPPING_OPTIONS)
        second.load_state_dict(save_and_load(first.state_dict()))
    else:
        second = pickle.loads(pickle.dumps(first)) if method == "pickle" else copy.deepcopy(first)
    assert_identical(take_snapshot(train(second, range(3, 6))), take_snapshot(train(first, range(3, 6))))


class Coupled(Transcendental):
    decouples_weight_decay = False


class DecaysMatrices(fo.FusedOptimizer):
    @staticmethod
    def rule(grad, param, state, *, weight_decay=0.0):
        return grad + weight_decay * param.sign() if grad.dim() >= 2 else grad


class DefaultDecayOnly(fo.FusedOptimizer):
    @staticmethod
    def rule(grad, param, state, *, weight_decay=0.5):
        return grad.tanh()


@pytest.mark.parametrize(
    ("optimizer_class", "options", "decay"),
    [
        (Coupled, {}, "coupled"),
        (Coupled, {"decoupled_weight_decay": True}, "decoupled"),
        (GlobalRate, {"decoupled_weight_decay": False}, "coupled"),
        (DecaysMatrices, {}, "own"),
        (DefaultDecayOnly, {}, "decoupled"),
    ],
)
def test_weight_decay_modes_match_the_eager_rule(optimizer_class, options, decay):
    params, settings = make_params(SHAPES), {"lr": 0.1, "weight_decay": 0.3}
    assert_updates_match(
        optimizer_class(params, **settings, **options),
        create_eager_reference(optimizer_class, params, decay=decay, **settings),
    )


def test_an_override_applies_to_one_parameter():
    params = make_params(3 * [(67, 131)])
    with_override, without_override = (
        create_eager_reference(Transcendental, params, power=0.7, lr=0.3),
        create_eager_reference(Transcendental, params),
    )
    optimizer = Transcendental(params)
    optimizer.override(params[1], power=0.7, lr=0.3)
    for each in (optimizer, with_override, without_override):
        train(each, 3)
    assert_close(
        params,
        [get_params(without_override)[0], get_params(with_override)[1], get_params(without_override)[2]],
        atol=1e-5,
    )


def test_global_sums_span_groups():
    params = make_params(SHAPES)
    groups = [{"params": params[:2]}, {"params": params[2:], "state_format": "bf16"}]
    assert_updates_match(GlobalRate(groups), create_eager_reference(GlobalRate, params))


@pytest.mark.parametrize("optimizer_class", RULES)
def test_channels_last_parameters_match_the_eager_rule(optimizer_class):
    params = [p.detach().contiguous(memory_format=torch.channels_last) for p in make_params([(6, 5, 4, 3)])]
    assert_updates_match(optimizer_class(params, lr=0.1), create_eager_reference(optimizer_class, params, lr=0.1))


@pytest.mark.parametrize("optimizer_class", [Signum, Transcendental, ManyMoments, GlobalRate])
def test_complex_parameters_are_pairs_of_reals(optimizer_class):
    param = torch.randn(9, 7, dtype=torch.complex64)
    reference, optimizer = (
        create_eager_reference(optimizer_class, [torch.view_as_real(param)], lr=0.1),
        optimizer_class([param], lr=0.1),
    )
    for _ in range(3):
        param.grad = torch.randn_like(param)
        get_params(reference)[0].grad = torch.view_as_real(param.grad).double()
        optimizer.step(), reference.step()
    assert_close([param], get_params(reference))


def test_row_reductions_reject_complex_parameters_and_vectors():
    class SubtractsColumnMean(fo.FusedOptimizer):
        @staticmethod
        def rule(grad, param, state):
            return grad - grad.mean(-2, keepdim=True)

    with pytest.raises(ValueError, match="need two dimensions"):
        train(SubtractsColumnMean(make_params([5])), 1)
    with pytest.raises((TypeError, ValueError), match="complex"):
        train(Factored([torch.randn(9, 7, dtype=torch.complex64)]), 1)


@pytest.mark.parametrize("optimizer_class", RULES)
def test_empty_parameters_change_nothing(optimizer_class, device):
    def run_steps(shapes):
        return get_params(train(optimizer_class(make_params(shapes, device), max_grad_norm=30.0, weight_decay=0.1), 3))[
            :2
        ]

    assert_identical(run_steps([(9, 7), (5,), (0,), (0, 3), (3, 0), (0, 2, 2)]), run_steps([(9, 7), (5,)]))


def test_a_custom_rule_needs_no_external_compiler(tmp_path):
    program = """
import sys, torch
from tests.support.custom_rules import Factored
from tests.support.training import get_saved_state, get_saved_state
def forbid_subprocess(event, _):
    assert event not in ("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec"), event
weight = torch.zeros(4, 4)
weight.grad = torch.ones(4, 4)
sys.addaudithook(forbid_subprocess)
Factored([weight], lr=0.5).step()
assert torch.allclose(weight, torch.tensor(-0.5))
"""
    environment = os.environ | {"PATH": str(tmp_path), "CC": "none", "CXX": "none"}
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT, env=environment)


@contextlib.contextmanager
def record_generated_sources(device):
    """Yields a list that collects the source of each kernel generated in this block."""
    module, name = (
        ("mta.backends.cpu", "generate_module") if device == "cpu" else ("mta.backends.cuda.runtime", "generate_source")
    )
    backend = importlib.import_module(module)
    sources, generate_source = [], getattr(backend, name)
    with mock.patch.object(backend, name, lambda *args: sources.append(generate_source(*args)) or sources[-1]):
        yield sources


def test_changing_hyperparameters_does_not_recompile(device):
    class Uncompiled(fo.FusedOptimizer):
        state_kinds = {"mean": "signed"}

        @staticmethod
        def rule(grad, param, state, *, betas=(0.9, 0.99), power=0.4):
            return state.mean.lerp_(grad.abs() ** power, 1 - betas[0]) / (1.25 - betas[1] ** state.step)

    with record_generated_sources(device) as sources:
        optimizer = train(Uncompiled(make_params([5], device), max_grad_norm=1.0), 1)
    assert sources
    with record_generated_sources(device) as sources:
        for lr, beta, power in ((0.1, 0.5, 0.5), (0, 0, 2), (torch.tensor(0.3), torch.tensor(0.2), 1)):
            optimizer.param_groups[0].update(lr=lr, betas=(beta, beta), power=power, weight_decay=float(lr))
            optimizer.max_grad_norm += 1
            train(optimizer, 1)
    assert not sources


def test_names_and_strings_are_absent_from_generated_source(device):
    class SpecialCharacters(fo.FusedOptimizer):
        state_kinds = {"hostile_state": "signed"}

        @staticmethod
        def rule(grad, param, state, *, hostile_number=0.123456, hostile_text=""):
            state.hostile_state += grad * hostile_number * len(hostile_text)
            return state.hostile_state

    SpecialCharacters.rule.__name__ = SpecialCharacters.rule.__qualname__ = text = 'hostile"; }\n#error %s {0} \\'
    with record_generated_sources(device) as sources:
        train(SpecialCharacters(make_params([3], device), hostile_text=text), 1)
    assert sources
    assert not [source for source in sources if "hostile" in source.lower() or "123456" in source]


def test_a_branch_on_a_setting_is_retraced_when_it_changes():
    class Branching(fo.FusedOptimizer):
        @staticmethod
        def rule(grad, param, state, *, mode="plain", limit=0.0, repeat_count=1):
            for _ in range(repeat_count):
                grad = 2 * grad
            grad = grad.clamp(-limit, limit) if limit > 0 else grad
            return -grad if mode == "reversed" else grad

    param = torch.zeros(1)
    param.grad, optimizer = torch.ones(1), Branching([param], lr=1)
    changes = [({}, -2), ({"repeat_count": 3}, -8), ({"limit": 5}, -5), ({"mode": "reversed"}, 5), ({"limit": 0}, 8)]
    for change, expected in changes:
        optimizer.param_groups[0].update(change)
        param.zero_()
        optimizer.step()
        assert param.item() == expected


@pytest.mark.parametrize("settings", [{}, {"weight_decay": 0.1, "betas": (0.8, 0.9), "clip_exp": 0.25}])
def test_the_documented_adopt_rule_matches_timm(settings):
    timm_optim, namespace = pytest.importorskip("timm.optim"), {}
    exec(extract_snippets(ROOT / "docs" / "custom-rules.md", "python")[0], namespace)
    params = make_params(SHAPES)
    reference = timm_optim.Adopt(clone_params(params, torch.float64), lr=0.1, foreach=False, **settings)
    assert_updates_match(namespace["Adopt"](params, lr=0.1, **settings), reference, steps=8)


def test_a_rule_can_return_its_own_learning_rate():
    class Normalized(fo.FusedOptimizer):
        @staticmethod
        def rule(grad, param, state, *, lr=1.0, per_element=False):
            return fo.AtRate(grad, lr / (grad if per_element else grad.norm()))

    weight = torch.ones(2)
    weight.grad = torch.tensor([3.0, 4.0])
    Normalized([weight], weight_decay=0.5).step()
    assert_close([weight], [torch.tensor([0.3, 0.1])])
    with pytest.raises(mta.RuleError, match="rate of AtRate"):
        Normalized([weight], per_element=True)
