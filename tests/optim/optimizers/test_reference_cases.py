"""The optimizers in SETTINGS against their references, also with quantized state, clipping, graphs and checkpoints."""

import doctest
import inspect
import math
import pickle

import pytest
import torch

import fused_optim as fo
from tests import cuda_emulator
from tests.support import reference
from tests.support.assertions import assert_close, assert_identical, compute_relative_error, forbid_synchronization
from tests.support.formats import QUANTIZED_FORMATS
from tests.support.reference_cases import (
    CASES,
    FIXED_LR_SETTINGS,
    SETTINGS,
    SHAPES,
    assert_matches_reference,
    create_fused_optimizer,
    set_quadratic_grads,
    train_on_quadratic,
)
from tests.support.training import clone_params, get_params, make_params, save_and_load, take_full_snapshot, train

TORCH_NAMES = ["NAdam", "RAdam", "Adamax", "Adadelta"]

parametrize_names = pytest.mark.parametrize("name", SETTINGS)


def get_reference_class(name):
    return getattr(torch.optim if name in TORCH_NAMES else reference, name)


def skip_if_emulated(name, device):
    if device == "cuda" and cuda_emulator.is_running() and name in ("CAME", "SparseAdam"):
        pytest.skip("its kernels take seconds to compile, and differ from Adafactor's or Adam's only in arithmetic")


def compute_updates(optimizer, initial):
    return [weight.cpu() - p.float() for weight, p in zip(optimizer.fp32_weights(), initial, strict=True)]


@pytest.mark.parametrize(("name", "index"), CASES)
def test_optimizer_matches_its_reference(name, index):
    assert_matches_reference(name, index, get_reference_class(name))


@parametrize_names
def test_optimizer_matches_its_reference_on_cuda(name, cuda_device):
    assert_matches_reference(name, 0, get_reference_class(name), cuda_device)


@parametrize_names
def test_the_docstring_example_passes(name):
    optimizer_class = getattr(fo, f"Fused{name}")
    test = doctest.DocTestParser().get_doctest(
        optimizer_class.__doc__, {"torch": torch, optimizer_class.__name__: optimizer_class}, name, None, 0
    )
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


@pytest.mark.parametrize("name", TORCH_NAMES)
def test_signature_and_checkpoints_are_compatible_with_torch(name):
    def get_positional_defaults(optimizer_class):
        parameters = inspect.signature(optimizer_class).parameters.values()
        return [(each.name, each.default) for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

    classes = [getattr(fo, f"Fused{name}"), getattr(torch.optim, name)]
    assert get_positional_defaults(classes[0]) == get_positional_defaults(classes[1])
    for source_class, target_class in (classes, classes[::-1]):
        source = train(source_class(make_params(SHAPES), **SETTINGS[name][1]), 7)
        target = target_class(clone_params(get_params(source)))
        target.load_state_dict(save_and_load(source.state_dict()))
        assert_close(*(get_params(train(each, range(7, 10))) for each in (target, source)))


@parametrize_names
def test_every_state_format_approximates_fp32_state(name):
    initial = make_params([(67, 65), (4100,)])
    exact = compute_updates(train_on_quadratic(create_fused_optimizer(name, clone_params(initial)), range(12)), initial)
    for options in [
        *({"state_format": each} for each in QUANTIZED_FORMATS),
        {"state_format": "fp16", "block_wise": False},
    ]:
        optimizer = train_on_quadratic(create_fused_optimizer(name, clone_params(initial), **options), range(12))
        tolerance = {"fp16": 2e-3, "bf16": 0.02, "int8": 0.03, "int4": 0.3}.get(options["state_format"], 0.15)
        assert 0 < compute_relative_error(compute_updates(optimizer, initial), exact) < tolerance, options
        for key in {"z", "p0"} & optimizer.state[get_params(optimizer)[0]].keys():
            assert optimizer.state_dict()["state"][0][key].dtype == torch.float32


@parametrize_names
def test_fused_clipping_matches_separate_clipping_and_skips_nonfinite_steps(name, device):
    skip_if_emulated(name, device)
    clipping, plain = (
        create_fused_optimizer(name, make_params(SHAPES, device), max_grad_norm=max_norm) for max_norm in (10.0, None)
    )
    for step in range(6):
        for optimizer in (clipping, plain):
            set_quadratic_grads(get_params(optimizer), step)
        fo.clip_grad_norm_(get_params(plain), 10.0)
        clipping.step()
        plain.step()
    assert_close(get_params(clipping), get_params(plain))
    before = take_full_snapshot(clipping)
    get_params(clipping)[2].grad[5] = math.inf
    clipping.step()
    assert clipping.step_skipped
    assert_identical(take_full_snapshot(clipping), before)


@parametrize_names
def test_graph_replay_equals_eager_steps(name, cuda_device):
    skip_if_emulated(name, cuda_device)

    def run_steps(is_captured):
        params = make_params([(67, 65), (9,)], cuda_device)
        optimizer = train(
            create_fused_optimizer(name, params, capturable=True, max_grad_norm=1.0, state_format="int8"), 1
        )
        if is_captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
        for step in range(4):
            params[1].grad.fill_(math.inf if step == 2 else step)
            if (lr := optimizer.param_groups[0]["lr"]) is not None:
                lr.mul_(0.9)
            with forbid_synchronization():
                graph.replay() if is_captured else optimizer.step()
        return take_full_snapshot(optimizer)

    assert_identical(run_steps(True), run_steps(False))


@parametrize_names
@pytest.mark.parametrize(("dtype", "state_format"), [(torch.float32, "fp32"), (torch.bfloat16, "int8")], ids=str)
def test_resuming_is_bit_exact(name, dtype, state_format):
    source = train_on_quadratic(
        create_fused_optimizer(name, make_params(SHAPES, dtype=dtype), state_format=state_format), range(6)
    )
    loaded = create_fused_optimizer(name, clone_params(get_params(source)), 1, state_format=state_format)
    loaded.load_state_dict(save_and_load(source.state_dict()))
    loaded.defaults = source.defaults
    snapshots = [
        take_full_snapshot(train_on_quadratic(each, range(6, 10)))
        for each in (pickle.loads(pickle.dumps(source)), loaded, source)
    ]
    assert_identical(snapshots[0], snapshots[2])
    assert_identical(snapshots[1], snapshots[2])


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("NAdam", {"momentum_decay": -1}, "momentum_decay"),
        ("Adadelta", {"rho": 1.5}, "rho"),
        ("AdEMAMix", {"betas": (0.9, 0.999)}, "3 numbers"),
        ("AdEMAMix", {"t_alpha": "100"}, "t_alpha"),
        ("AdEMAMix", {"optim_bits": 16}, "optim_bits"),
        ("StableAdamW", {"gradient_release": True}, "gradient_release"),
        ("StableAdamW", {"decouple_lr": True, "lr": 0}, "max_lr"),
        ("AdamWScheduleFree", {"betas": (0, 0.9)}, r"betas\[0\]"),
        ("AdamWScheduleFree", {"warmup_steps": None}, "warmup_steps"),
        ("AdamWScheduleFree", {"max_unorm": 1.0}, "max_unorm"),
        ("Prodigy", {"d0": 0}, "d0"),
        ("Prodigy", {"growth_rate": math.nan}, "growth_rate"),
        ("Prodigy", {"slice_p": 11}, "slice_p"),
        ("Adafactor", {"lr": 0.1}, "relative_step"),
        ("Adafactor", FIXED_LR_SETTINGS | {"warmup_init": True}, "warmup_init"),
        ("Adafactor", {"eps": 1e-8}, "2 numbers"),
        ("Adafactor", {"decay_rate": 0.8}, "decay_rate"),
        ("Adafactor", {"beta1": 1.0}, "beta1"),
        ("CAME", {"lr": None}, "lr"),
        ("CAME", {"eps": 1e-8}, "2 numbers"),
        ("SparseAdam", {"eps": 0}, "eps"),
    ],
)
def test_invalid_settings_raise(name, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create_fused_optimizer(name, make_params([3]), **settings)


@parametrize_names
def test_a_checkpoint_of_another_optimizer_raises(name):
    saved = train(fo.FusedSGD(make_params(SHAPES), momentum=0.9), 1).state_dict()
    with pytest.raises(ValueError, match="checkpoint"):
        create_fused_optimizer(name, make_params(SHAPES)).load_state_dict(saved)
