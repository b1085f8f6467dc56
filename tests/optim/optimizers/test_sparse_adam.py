"""FusedSparseAdam on sparse gradients, against torch.optim.SparseAdam."""

import inspect
import math

import pytest
import torch

import fused_optim as fo
from tests.support.assertions import assert_close, assert_identical, compute_relative_error
from tests.support.training import clone_params, get_params, make_params, save_and_load, take_full_snapshot

SHAPES = [(90, 64), (30, 4), (12,)]
SETTINGS = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-4, "maximize": True}


def set_sparse_grads(params, step, scale=1.0):
    """They have duplicate indices and explicit zeros, and never list the last row. Every ninth step has none."""
    generator = torch.Generator().manual_seed(step)
    for param, sparse_dim in zip(params, (1, 2, 1), strict=True):
        count = 0 if step % 9 == 8 else 20
        indices = [torch.randint(size - 1, (count,), generator=generator) for size in param.shape[:sparse_dim]]
        values = scale * torch.randn(count, *param.shape[sparse_dim:], generator=generator)
        values[::3] = 0
        grad = torch.sparse_coo_tensor(torch.stack(indices), values, param.shape, check_invariants=True)
        param.grad = grad.to(param.dtype)


def train_sparse(optimizer, steps):
    for step in steps:
        set_sparse_grads(get_params(optimizer), step)
        optimizer.step()
    return optimizer


def run_reference(step_count, dtype=torch.float64, **settings):
    params = clone_params(make_params(SHAPES), dtype)
    return get_params(train_sparse(torch.optim.SparseAdam(params, **settings), range(step_count)))


# With `track_norms`, the step runs on a dense copy of the gradient.
@pytest.mark.parametrize("options", [{}, {"track_norms": True}], ids=["rows", "dense copy"])
@pytest.mark.parametrize("settings", [{}, SETTINGS], ids=["defaults", "settings"])
def test_the_error_is_at_most_twice_that_of_torch_in_fp32(settings, options):
    optimizer = train_sparse(fo.FusedSparseAdam(make_params(SHAPES), **settings, **options), range(100))
    fp32, fp64 = (run_reference(100, dtype, **settings) for dtype in (torch.float32, torch.float64))
    assert compute_relative_error(get_params(optimizer), fp64) <= 2 * compute_relative_error(fp32, fp64)
    assert_identical(*([param[-1] for param in each] for each in (get_params(optimizer), make_params(SHAPES))))


@pytest.mark.parametrize("scaler_class", [torch.amp.GradScaler, fo.GradScaler])
def test_scaled_gradients_keep_their_explicit_zeros(scaler_class):
    params, scaler = make_params(SHAPES), scaler_class("cpu")
    optimizer = fo.FusedSparseAdam(params, **SETTINGS)
    for step in range(4):
        set_sparse_grads(params, step, float(scaler.scale(torch.ones(()))))
        scaler.step(optimizer)
        scaler.update()
    assert_close(params, run_reference(4, **SETTINGS))


def test_weight_decay_applies_to_the_listed_elements():
    weight = torch.ones(3, 2)
    weight.grad = torch.sparse_coo_tensor([[1]], torch.zeros(1, 2), (3, 2), check_invariants=True)
    fo.FusedSparseAdam([weight], lr=0.5, weight_decay=0.5).step()
    assert weight[:, 0].tolist() == [1, 0.75, 1] and not weight.grad._values().any()


@pytest.mark.parametrize("state_format", ["fp32", "int8"])
def test_a_nonfinite_step_changes_nothing_and_resuming_is_bit_exact(state_format):
    options = SETTINGS | {"state_format": state_format, "skip_nonfinite": True}
    source = train_sparse(fo.FusedSparseAdam(make_params(SHAPES), **options), range(5))
    assert compute_relative_error(get_params(source), run_reference(5, **SETTINGS)) < 1e-3
    before = take_full_snapshot(source)
    get_params(source)[1].grad._values()[4] = math.inf
    source.step()
    assert_identical(take_full_snapshot(source), before)
    resumed = fo.FusedSparseAdam(clone_params(get_params(source)), **options)
    resumed.load_state_dict(save_and_load(source.state_dict()))
    assert_identical(*(take_full_snapshot(train_sparse(each, range(5, 10))) for each in (resumed, source)))


def test_signature_and_checkpoints_are_compatible_with_torch():
    classes = [fo.FusedSparseAdam, torch.optim.SparseAdam]
    ours, torchs = ([(x.name, x.default) for x in inspect.signature(each).parameters.values()] for each in classes)
    assert ours[: len(torchs)] == torchs
    for source_class, target_class in (classes, classes[::-1]):
        source = train_sparse(source_class(make_params(SHAPES), **SETTINGS), range(5))
        target = target_class(clone_params(get_params(source)))
        target.load_state_dict(save_and_load(source.state_dict()))
        assert_close(*(get_params(train_sparse(each, range(5, 8))) for each in (target, source)))
