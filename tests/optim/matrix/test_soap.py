"""FusedSOAP against a plain implementation. Weights do not depend on the signs of a basis, so they are compared."""

from unittest import mock

import pytest
import torch

import fused_optim as fo
from fused_optim.optimizers.soap import orthonormalize_by_cholesky
from tests.support.assertions import assert_identical, compute_relative_error
from tests.support.soap_reference import SOAP
from tests.support.training import clone_params, get_params, make_params, save_and_load, set_grads, take_snapshot, train

# The first factors have full rank. Otherwise rounding selects the basis of a null space, and all runs differ by 10%.
CASES = {
    "defaults": ([(12, 12), (12, 12), (7, 8), (9,), ()], {}),
    "convolution": ([(6, 5, 3, 3), (4, 5, 6), (5,)], {"shampoo_beta": 0.8, "normalize_grads": True}),
    "merge_dims": ([(3, 4, 2, 6), (2, 5, 30, 1), (12, 1, 3, 4)], {"merge_dims": True, "max_precond_dim": 12}),
    "channels_last": (
        [(4, 2, 6, 3), (4, 3, 11)],
        {"merge_dims": True, "max_precond_dim": 12, "data_format": "channels_last", "correct_bias": False},
    ),
    "large dimensions": (
        [(40, 8), (8, 40), (21, 21), (2,), (30,), ()],
        {"max_precond_dim": 20, "precondition_1d": True, "betas": (0.9, 0.99), "eps": 0.1},
    ),
    "weight decay": ([(6, 6), (5,)], {"lr": 0.1, "weight_decay": 0.5, "precondition_frequency": 3}),
}
SHAPES = [(16, 16), (16, 16), (6, 5, 3, 3), (70,)]


def compute_updates(optimizer_class, shapes, dtype=torch.float32, step_count=101, **settings):
    params = clone_params(initial := make_params(shapes), dtype)
    train(optimizer_class(params, **settings), step_count)
    return [param.detach().double() - weight.detach() for param, weight in zip(params, initial, strict=True)]


@pytest.mark.parametrize("case", CASES)
def test_the_error_against_fp64_is_within_twice_that_of_the_reference(case):
    shapes, settings = CASES[case]
    expected = compute_updates(SOAP, shapes, torch.float64, **settings)
    error, reference_error = (
        compute_relative_error(compute_updates(each, shapes, **settings), expected) for each in (fo.FusedSOAP, SOAP)
    )
    assert error < 2 * reference_error < 1e-3


@pytest.mark.parametrize(
    ("state_format", "tolerance"), [("bf16", 0.01), ("int8", 0.05), ("fp8_e4m3", 0.1), ("int4", 0.3)]
)
def test_quantized_moments_follow_the_reference_and_resume_exactly(state_format, tolerance):
    settings, options = {"precondition_frequency": 3}, {"state_format": state_format, "min_quantized_size": 64}
    actual = compute_updates(fo.FusedSOAP, SHAPES[:3], step_count=12, **settings, **options)
    assert (
        1e-4 < compute_relative_error(actual, compute_updates(SOAP, SHAPES[:3], step_count=12, **settings)) < tolerance
    )

    optimizer = train(fo.FusedSOAP(make_params(SHAPES), **settings, **options), 5)
    resumed = fo.FusedSOAP(clone_params(get_params(optimizer)), **options)
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    assert_identical(*(take_snapshot(train(each, range(5, 11))) for each in (resumed, optimizer)))


def test_an_infinite_gradient_before_each_step_changes_nothing():
    skipping, plain = (
        fo.FusedSOAP(make_params(SHAPES), precondition_frequency=2, skip_nonfinite=True) for _ in range(2)
    )
    for step in range(5):
        set_grads(params := get_params(skipping), step)
        params[step % len(params)].grad.view(-1)[3] = torch.inf
        skipping.step()
        assert_identical(*(take_snapshot(train(each, [step])) for each in (skipping, plain)))


def test_the_first_step_changes_no_weight_and_no_moment():
    optimizer = train(fo.FusedSOAP(params := make_params(SHAPES), weight_decay=0.5), 1)
    assert_identical(params, make_params(SHAPES))
    for state in optimizer.state.values():
        assert not any(value.any() for name, value in state.items() if "exp_avg" in name)
    assert optimizer.state[params[0]].keys() == {"step", "rotated_exp_avg", "rotated_exp_avg_sq", "factors", "bases"}


@pytest.mark.parametrize("gradient_size", [0, 1e-25, 1, 1e15])
def test_the_bases_of_singular_factors_stay_orthonormal(gradient_size):
    optimizer = fo.FusedSOAP(params := make_params([(2, 24)]), precondition_frequency=2, eps=1e-8 * gradient_size)
    basis = train(optimizer, 5, size=gradient_size).state[params[0]]["bases"][2 * 2 :].view(24, 24)
    torch.testing.assert_close(basis.T @ basis, torch.eye(24))
    assert params[0].isfinite().all()


def test_cholesky_qr_is_accurate_and_passes_only_ill_conditioned_matrices_to_householder_qr():
    left, right = torch.linalg.qr(torch.randn(2, 32, 32, generator=torch.Generator().manual_seed(0))).Q
    by_condition = [left * torch.logspace(0, -digits, 32) @ right for digits in (1, 2, 3, 3.5, 4, 5, 7, 12)]
    scaled = [by_condition[0] * scale for scale in (1e-30, 1e30, torch.logspace(0, -20, 32))]
    stack = torch.stack([*scaled, *by_condition, torch.ones(32, 32), torch.zeros(32, 32)])
    with mock.patch.object(torch.linalg, "qr", wraps=torch.linalg.qr) as qr_mock:
        result = orthonormalize_by_cholesky(stack)
    assert 4 <= len(qr_mock.call_args.args[0]) <= 7
    torch.testing.assert_close(result.mT @ result, torch.eye(32).expand_as(result))
    below_diagonal = (result.mT.double() @ stack.double()).tril(-1)
    assert (below_diagonal.abs() <= 1e-6 * stack.double().norm(dim=1, keepdim=True)).all()


@pytest.mark.parametrize(
    "settings", [{"data_format": "NHWC"}, {"precondition_frequency": 0}, {"max_precond_dim": 1.5}, {"shampoo_beta": 2}]
)
def test_an_invalid_setting_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        fo.FusedSOAP(make_params(SHAPES), **settings)


def test_enabling_precondition_1d_starts_a_vector_from_its_first_step():
    enabled = train(fo.FusedSOAP(make_params([2])), 3)
    enabled.param_groups[0]["precondition_1d"] = True
    fresh = fo.FusedSOAP(clone_params(get_params(enabled)), precondition_1d=True)
    assert_identical(*(get_params(train(each, range(3, 6))) for each in (enabled, fresh)))
