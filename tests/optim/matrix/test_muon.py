"""FusedMuon in one process."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch

import fused_optim as fo
from fused_optim.matrix import newton_schulz
from tests.support import muon_reference as reference
from tests.support.assertions import assert_identical, compute_relative_error, forbid_synchronization
from tests.support.formats import QUANTIZED_FORMATS
from tests.support.training import clone_params, get_params, make_params, save_and_load, set_grads, take_snapshot, train

SHAPES = [(48, 130), (130, 48), (48, 130), (40, 40), (1, 9), (8, 70)]


def make_muon_with_adamw_group(device="cpu", dtype=torch.float32, **options):
    params = make_params([(64, 96), (96, 64), (64, 96), (5000,), ()], device, dtype)
    groups = [{"params": params[:3]}, {"params": params[3:], "use_muon": False, "lr": 3e-3}]
    return fo.FusedMuon(groups, **{"lr": 0.02} | options)


def compute_update_error(fused, exact, steps=3):
    before = [p.detach().clone() for p in get_params(exact)]
    trained = [get_params(train(optimizer, steps)) for optimizer in (fused, exact)]
    deltas = [[p.detach().cpu() - b for p, b in zip(params, before, strict=True)] for params in trained]
    return max(compute_relative_error([one], [other]) for one, other in zip(*deltas, strict=True))


@pytest.mark.parametrize("shape", [(8, 768), (128, 512), (512, 128), (96, 96), (100, 170), (40, 300)])
def test_error_is_comparable_to_torch_muon(shape):
    fused_error, torch_error = compute_single_step_errors(shape, decades=3)
    assert fused_error <= 1.5 * torch_error


@pytest.mark.parametrize("shape", [(128, 512), (512, 128), (96, 96), (40, 300)])
def test_a_flat_spectrum_is_within_3_percent(shape):
    assert compute_single_step_errors(shape, decades=0.3)[0] < 0.03


def compute_single_step_errors(shape, decades):
    left, right = (torch.linalg.qr(torch.randn(size, min(shape)))[0] for size in shape)
    grad = left * torch.logspace(0, -decades, min(shape)) @ right.T
    errors = []
    for optimizer_class in (fo.FusedMuon, torch.optim.Muon):
        weight = torch.zeros(shape)
        weight.grad = grad.clone()
        optimizer_class([weight], lr=1.0).step()
        errors.append(compute_relative_error([weight], [-reference.compute_scaled_update(grad)]))
        assert torch.equal(weight.grad, grad)
    return errors


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"nesterov": False, "momentum": 0.5},
        {"adjust_lr_fn": "match_rms_adamw", "weight_decay": 2.0},
        {"momentum": 0},
        {"adjust_lr_fn": "spectral_unclamped"},
    ],
)
def test_update_matches_fp64_reference(device, settings):
    params = make_params(SHAPES, device)
    orthogonalize = partial(reference.compute_scaled_update, adjust_lr_fn=settings.get("adjust_lr_fn"))
    exact = reference.Muon(clone_params(params, torch.float64, "cpu"), lr=0.1, orthogonalize=orthogonalize, **settings)
    # The remaining error is the rounding to bf16 before and after the iteration.
    assert compute_update_error(fo.FusedMuon(params, lr=0.1, ns_dtype="fp32", **settings), exact) < 0.012


@pytest.mark.parametrize("ns_dtype", [None, "bf16", "fp16"])
def test_ns_dtypes_match_reference_with_small_chunks(ns_dtype, monkeypatch):
    monkeypatch.setitem(newton_schulz._CHUNK_NUMEL, "cpu", 7000)
    params = make_params(SHAPES)
    exact = reference.Muon(clone_params(params, torch.float64), lr=0.1)
    assert compute_update_error(fo.FusedMuon(params, lr=0.1, ns_dtype=ns_dtype), exact) < 0.05


def _make_row_split_reference(sizes):
    return lambda momentum: torch.cat([reference.compute_scaled_update(block) for block in momentum.split(sizes)])


def _make_stacked_reference(orthogonalize):
    return lambda momentum: torch.stack([orthogonalize(matrix) for matrix in momentum.flatten(0, -3)]).view(
        momentum.shape
    )


def _orthogonalize_flattened(momentum):
    return reference.compute_scaled_update(momentum.flatten(1)).view(momentum.shape)


MIXED_COEFFICIENTS = [reference.JORDAN_COEFFICIENTS] * 8 + [(2, -1.5, 0.5)] * 2


@pytest.mark.parametrize(
    ("shape", "settings", "orthogonalize"),
    [
        ((12, 5, 3, 3), {}, _orthogonalize_flattened),
        ((12, 5, 7), {"as_matrices": "flatten"}, _orthogonalize_flattened),
        ((3, 20, 9), {"as_matrices": "stack"}, _make_stacked_reference(reference.compute_scaled_update)),
        ((2, 3, 9, 20), {"as_matrices": "stack"}, _make_stacked_reference(reference.compute_scaled_update)),
        ((48, 10), {"row_splits": 3}, _make_row_split_reference(16)),
        ((48, 20), {"row_splits": np.array([32, 8, 8])}, _make_row_split_reference([32, 8, 8])),
        (
            (2, 30, 9),
            {"as_matrices": "stack", "row_splits": [20, 10]},
            _make_stacked_reference(_make_row_split_reference([20, 10])),
        ),
        (
            (20, 50),
            {"ns_coefficients": MIXED_COEFFICIENTS[:9], "ns_steps": 10},
            partial(reference.compute_scaled_update, rounds=MIXED_COEFFICIENTS),
        ),
        ((20, 50), {"ns_steps": 0}, partial(reference.compute_scaled_update, rounds=())),
        ((20, 50), {"normuon": True, "normuon_beta": 0.5}, reference.compute_scaled_update),
        (
            (3, 20, 9),
            {"normuon": True, "normuon_beta": 0.9, "as_matrices": "stack"},
            _make_stacked_reference(reference.compute_scaled_update),
        ),
    ],
)
def test_shapes_and_variants_match_reference(device, shape, settings, orthogonalize):
    params = make_params([shape, shape], device)
    if len(shape) == 4:
        params[1] = params[1].detach().contiguous(memory_format=torch.channels_last)
    beta = settings.get("normuon_beta")
    exact = reference.Muon(
        clone_params(params, torch.float64, "cpu"), lr=0.1, orthogonalize=orthogonalize, normuon_beta=beta
    )
    assert compute_update_error(fo.FusedMuon(params, lr=0.1, ns_dtype="fp32", **settings), exact) < 0.012


@pytest.mark.parametrize(("steps", "tolerance"), [(5, 0.2), (8, 0.02)])
def test_polar_express_maps_singular_values_near_one(steps, tolerance):
    weight = torch.zeros(60, 200)
    weight.grad = torch.logspace(0, -1.5, 60)[:, None] * torch.randn(60, 200)
    fo.FusedMuon([weight], lr=1.0, ns_coefficients="polar_express", ns_steps=steps).step()
    assert (torch.linalg.svdvals(weight) - 1).abs().max() < tolerance


def test_adamw_group_matches_torch_with_global_clipping(device):
    optimizer = make_muon_with_adamw_group(device, max_grad_norm=1.0)
    plain = clone_params(get_params(optimizer), torch.float64, "cpu")
    torch_optimizer = torch.optim.AdamW(plain[3:], lr=3e-3, betas=(0.9, 0.95), weight_decay=0.1)
    for step in range(3):
        set_grads(get_params(optimizer), step, size=10.0**step), set_grads(plain, step, size=10.0**step)
        norm = torch.nn.utils.clip_grad_norm_(plain, 1.0)
        optimizer.step(), torch_optimizer.step()
        torch.testing.assert_close(optimizer.grad_norm.cpu(), norm.float())
    assert compute_relative_error(get_params(optimizer)[3:], plain[3:]) < 1e-6


@pytest.mark.parametrize("param_index", [0, 3])
@pytest.mark.parametrize(
    "options", [{"skip_nonfinite": True}, {"max_grad_norm": 1.0, "normuon": True, "state_format": "int8"}]
)
def test_an_inf_in_any_group_changes_nothing(device, param_index, options):
    optimizer = train(make_muon_with_adamw_group(device, torch.bfloat16, **options), 2)
    before = take_snapshot(optimizer)
    get_params(optimizer)[param_index].grad.view(-1)[7] = torch.inf
    with forbid_synchronization():
        optimizer.step()
    assert optimizer.step_skipped
    assert_identical(take_snapshot(optimizer), before)


def test_an_error_in_the_iteration_changes_nothing(monkeypatch):
    optimizer = train(make_muon_with_adamw_group(), 2)
    before = take_snapshot(optimizer)
    monkeypatch.setattr(torch, "baddbmm", lambda *args, **kwargs: exec("raise KeyboardInterrupt"))
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    assert_identical(take_snapshot(optimizer), before)


@pytest.mark.parametrize("state_format", QUANTIZED_FORMATS)
def test_every_format_with_masters_trains_and_resumes_exactly(state_format):
    factory = partial(make_muon_with_adamw_group, dtype=torch.bfloat16, normuon=True, cautious_weight_decay=True)
    uninterrupted, first = train(factory(state_format=state_format), 5), train(factory(state_format=state_format), 2)
    initial_weights = factory().fp32_weights()
    deltas, exact = (
        [a - b for a, b in zip(optimizer.fp32_weights(), initial_weights, strict=True)]
        for optimizer in (uninterrupted, train(factory(), 5))
    )
    assert compute_relative_error(deltas, exact) < {"fp8_e5m2": 0.25, "int4": 0.4}.get(state_format, 0.12)
    resumed = factory(state_format=state_format)
    resumed.load_fp32_weights(first.fp32_weights())
    resumed.load_state_dict(save_and_load(first.state_dict()))
    for optimizer in (resumed, pickle.loads(pickle.dumps(first)), copy.deepcopy(first)):
        assert_identical(take_snapshot(train(optimizer, range(2, 5))), take_snapshot(uninterrupted))


def test_checkpoint_round_trips_through_torch():
    params = make_params(SHAPES)
    torch_optimizer = train(
        torch.optim.Muon(clone_params(params), lr=0.1, momentum=0.5, adjust_lr_fn="match_rms_adamw"), 2
    )
    fused = fo.FusedMuon(clone_params(get_params(torch_optimizer)))
    fused.load_state_dict(save_and_load(torch_optimizer.state_dict()))
    round_tripped = torch.optim.Muon(clone_params(get_params(torch_optimizer)))
    round_tripped.load_state_dict(save_and_load(fused.state_dict()))
    assert_identical(get_params(train(round_tripped, 1)), get_params(train(copy.deepcopy(torch_optimizer), 1)))
    assert compute_update_error(fused, torch_optimizer, range(2, 4)) < 0.05


def test_batched_step_matches_separate_steps_with_missing_gradients_and_overrides():
    params = make_params([(9, 20)] * 4)
    separate = [fo.FusedMuon([p], ns_dtype="fp32") for p in clone_params(params)]
    combined = fo.FusedMuon(params, ns_dtype="fp32")
    for step in range(4):
        if step == 2:
            combined.override(params[1], row_splits=3), separate[1].param_groups[0].update(row_splits=3)
        set_grads(params, step)
        params[step].grad = None
        with torch.autocast("cpu"):
            combined.step()
        for p, optimizer in zip(params, separate, strict=True):
            get_params(optimizer)[0].grad = p.grad
            optimizer.step()
    torch.testing.assert_close(params, [get_params(optimizer)[0] for optimizer in separate], rtol=0, atol=1e-5)


def test_a_captured_step_replays(cuda_device):
    graphed, plain = (
        train(make_muon_with_adamw_group("cuda", capturable=True, max_grad_norm=1.0), 2) for _ in range(2)
    )
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    for _ in range(2):
        graph.replay(), plain.step()
    assert_identical(get_params(graphed), get_params(plain))


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ((9,), {}, "use_muon=False"),
        ((2, 3, 4), {}, "as_matrices"),
        ((9, 4), {"row_splits": 2}, "does not divide"),
        ((9, 4), {"row_splits": (9, 0)}, "row_splits must"),
        ((9, 4), {"row_splits": 3, "normuon": True}, "normuon"),
        ((9, 4, 3, 3), {"normuon": True}, "normuon=False"),
        ((9, 4), {"adjust_lr_fn": "spectral"}, "adjust_lr_fn"),
        ((9, 4), {"ns_steps": 100}, "ns_steps"),
        ((9, 4), {"ns_coefficients": (1, 2)}, "ns_coefficients"),
        ((9, 4), {"ns_coefficients": MIXED_COEFFICIENTS}, "10 steps"),
        ((9, 4), {"normuon_beta": 1.0}, "normuon_beta"),
    ],
)
def test_invalid_groups_are_rejected(shape, settings, message):
    optimizer = fo.FusedMuon(make_params([(4, 4)]))
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": make_params([shape]), **settings})
    assert len(optimizer.param_groups) == 1


def test_flattened_matrix_is_rejected():
    optimizer = train(fo.FusedMuon(params := make_params([(4, 4)])), 1)
    params[0].data, params[0].grad = params[0].data.flatten(), None
    with pytest.raises(ValueError, match="FSDP2"):
        train(optimizer, 1)


@pytest.mark.parametrize("settings", [{}, {"normuon": True}, {"row_splits": 3}, {"row_splits": (100, 20)}])
@pytest.mark.parametrize(("mode", "shape"), [("flatten", (120, 40)), ("stack", (2, 120, 40))])
def test_transposed_layout_steps_like_its_transpose(mode, shape, settings):
    weight = torch.zeros(shape)
    transposed = weight.mT.contiguous()
    groups = [{"params": [weight], "as_matrices": mode}, {"params": [transposed], "as_matrices": f"{mode}_transposed"}]
    optimizer = fo.FusedMuon(groups, lr=1.0, **settings)
    for _ in range(2):
        weight.grad = torch.randn(shape) * torch.logspace(0, -3, 120)[:, None]
        transposed.grad = weight.grad.mT.contiguous()
        optimizer.step()
    assert compute_relative_error([transposed.mT], [weight]) < 0.02


SCHEDULERS = [
    partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.02, total_steps=10),
    partial(torch.optim.lr_scheduler.CyclicLR, base_lr=0.001, max_lr=0.02, step_size_up=3),
]


@pytest.mark.parametrize("make_scheduler", SCHEDULERS)
def test_scheduler_cycles_momentum_and_adamw_beta1_across_a_resume(make_scheduler):
    fused = make_muon_with_adamw_group(betas=(0.5, 0.99))
    plain = clone_params(get_params(fused))
    references = [torch.optim.Muon(plain[:3]), torch.optim.AdamW(plain[3:], betas=(0.5, 0.99), weight_decay=0.1)]
    scheduler, *reference_schedulers = map(make_scheduler, (fused, *references))
    for step in range(6):
        set_grads(get_params(fused), step), set_grads(plain, step)
        for each in (fused, *references, scheduler, *reference_schedulers):
            each.step()
        assert fused.param_groups[0]["momentum"] == references[0].param_groups[0]["momentum"]
        if step == 2:
            fused.load_state_dict(save_and_load(fused.state_dict()))
    assert compute_relative_error(get_params(fused)[3:], plain[3:]) < 1e-6


def test_checkpoint_of_a_scheduler_that_cycles_betas_keeps_its_schedule():
    optimizer = make_muon_with_adamw_group()
    scheduler = SCHEDULERS[0](optimizer)
    train(optimizer, 1)
    optimizer.load_state_dict(optimizer.state_dict())
    scheduler.load_state_dict(scheduler.state_dict() | {"use_beta1": True})
    scheduler.step()
    betas = optimizer.param_groups[1]["betas"]
    assert train(optimizer, 1).param_groups[1]["betas"] == betas != (0.95, 0.95)


@pytest.mark.parametrize(
    ("options", "expected_lr"),
    [({"lr": 0.02}, 3e-4), ({"lr": 1e-5}, 1e-5), ({"lr": 4e-3, "adjust_lr_fn": "match_rms_adamw"}, 4e-3)],
)
def test_adamw_group_has_its_own_default_lr_and_eps(options, expected_lr):
    optimizer = copy.deepcopy(fo.FusedMuon(make_params([(4, 4)]), eps=1e-30, betas=(0.8, 0.9), **options))
    optimizer.add_param_group(*fo.muon_groups(torch.nn.Embedding(4, 4)))
    group = save_and_load(optimizer.state_dict())["param_groups"][1]
    assert (group["lr"], group["eps"], group["betas"]) == (expected_lr, 1e-8, (0.8, 0.9))


def test_default_eps_leaves_muon_independent_of_scale_and_gives_adamw_its_own():
    params = [torch.zeros(8, 8) for _ in range(4)]
    for param, scale in zip(params, (1, 2**-36, 1e-8, 1e-8), strict=True):
        param.grad = scale * torch.eye(8)
    fo.FusedMuon([{"params": params[:2]}, {"params": params[2:3], "use_muon": False}]).step()
    torch.optim.AdamW(params[3:]).step()
    torch.testing.assert_close(params[::2], params[1::2], rtol=1e-5, atol=0)


@pytest.mark.parametrize("ns_dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("coefficients", [reference.JORDAN_COEFFICIENTS, "polar_express"])
@pytest.mark.parametrize("magnitude", [0, 1e-30, 1, 1e15])
def test_a_gradient_of_rank_one_gives_a_bounded_update(ns_dtype, coefficients, magnitude):
    weight = torch.zeros(64, 300)
    weight.grad = magnitude * torch.randn(64, 1) * torch.randn(300)
    fo.FusedMuon([weight], lr=1.0, ns_coefficients=coefficients, ns_steps=10, ns_dtype=ns_dtype).step()
    assert torch.linalg.matrix_norm(weight, 2) < (1.3 if magnitude else 1e-6)
