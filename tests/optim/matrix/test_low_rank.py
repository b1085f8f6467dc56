"""FusedGaLore and FusedAPOLLO, against plain implementations."""

from unittest import mock

import pytest
import torch

import fused_optim as fo
from mta.formats.registry import FORMATS
from tests.support.assertions import assert_close, assert_identical, compute_relative_error
from tests.support.low_rank_reference import APOLLO, GaLore
from tests.support.training import clone_params, get_params, make_params, save_and_load, set_grads, take_snapshot, train

REFERENCES = {fo.FusedGaLore: GaLore, fo.FusedAPOLLO: APOLLO}
# The first is in a group without a rank. The short side of the last is below the rank.
SHAPES = [(6, 5), (20, 12), (20, 12), (12, 20), (8, 8), (7,), (6, 2, 2, 2), (3, 16)]
CASES = [
    *((fo.FusedGaLore, {"proj_type": name}) for name in ("std", "reverse_std", "left", "right")),
    # After a refresh, the projection on both sides is diagonal. A small eps would amplify its rounding errors.
    (fo.FusedGaLore, {"proj_type": "full", "eps": 0.1}),
    (fo.FusedGaLore, {"correct_bias": False, "eps": 0.1, "lr": 0.1, "weight_decay": 0.5}),
    (fo.FusedAPOLLO, {"scale": 2.0}),
    (fo.FusedAPOLLO, {"rank": 1, "scale_type": "tensor", "scale": 128.0, "scale_front": True}),
    (fo.FusedAPOLLO, {"proj": "svd", "disable_nl": True}),
    (fo.FusedAPOLLO, {"proj_type": "reverse_std", "correct_bias": False, "lr": 0.1, "weight_decay": 0.5}),
]
parametrize_classes = pytest.mark.parametrize("optimizer_class", REFERENCES)


def create_optimizer(optimizer_class, params=None, rank=4, update_proj_gap=3, **settings):
    params = params or make_params(SHAPES)
    groups = [{"params": params[:1]}, {"params": params[1:], "rank": rank, "update_proj_gap": update_proj_gap}]
    return optimizer_class(groups, **{"lr": 0.01, "weight_decay": 0.1} | settings)


def compute_updates(optimizer_class, step_count, dtype=torch.float32, **settings):
    params = clone_params(initial := make_params(SHAPES), dtype)
    train(create_optimizer(optimizer_class, params, **settings), step_count)
    return [param.detach().double() - weight.detach() for param, weight in zip(params, initial, strict=True)]


@pytest.mark.parametrize(("optimizer_class", "settings"), CASES, ids=str)
def test_the_error_against_fp64_is_within_twice_that_of_the_reference(optimizer_class, settings):
    reference_class, settings = REFERENCES[optimizer_class], settings | {"update_proj_gap": 30}
    expected = compute_updates(reference_class, 100, torch.float64, **settings)
    error, reference_error = (
        compute_relative_error(compute_updates(each, 100, **settings), expected)
        for each in (optimizer_class, reference_class)
    )
    assert error < 2 * reference_error < 1e-4


@parametrize_classes
@pytest.mark.parametrize(("state_format", "tolerance"), [("fp32", 1e-4), ("bf16", 0.01), ("int8", 0.05), ("int4", 0.3)])
def test_each_format_follows_the_reference_and_resumes_exactly(optimizer_class, state_format, tolerance):
    options = {"state_format": state_format, "min_quantized_size": 40}
    actual = compute_updates(optimizer_class, 8, **options)
    assert compute_relative_error(actual, compute_updates(REFERENCES[optimizer_class], 8)) < tolerance

    optimizer = train(create_optimizer(optimizer_class, **options), 5)
    moment = optimizer.state_dict()["state"][1]["low_rank_exp_avg"]
    assert state_format in moment if isinstance(moment, dict) else moment.dtype == FORMATS[state_format].dtype
    resumed = create_optimizer(optimizer_class, clone_params(get_params(optimizer)), **options)
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    assert_identical(*(take_snapshot(train(each, range(5, 11))) for each in (resumed, optimizer)))


@parametrize_classes
def test_an_infinite_gradient_before_each_step_changes_nothing(optimizer_class):
    skipping, plain = (create_optimizer(optimizer_class, skip_nonfinite=True) for _ in range(2))
    for step in range(5):
        set_grads(params := get_params(skipping), step)
        params[step].grad.view(-1)[3] = torch.inf
        skipping.step()
        assert_identical(*(take_snapshot(train(each, [step])) for each in (skipping, plain)))


def test_without_skipping_a_nan_reaches_only_its_own_matrix():
    optimizer, expected = create_optimizer(fo.FusedGaLore), train(create_optimizer(fo.FusedGaLore), 1)
    set_grads(params := get_params(optimizer), 0)
    params[1].grad[0, 0] = torch.nan
    optimizer.step()
    assert params[1].isnan().any()
    assert_identical(params[2:], get_params(expected)[2:])


@parametrize_classes
def test_a_matrix_does_not_depend_on_the_others_in_its_stack(optimizer_class):
    alone, together = create_optimizer(optimizer_class), train(create_optimizer(optimizer_class), 5)
    for step in range(5):
        set_grads(params := get_params(alone), step)
        params[1].grad = None
        alone.step()
    assert_close(params[2:], get_params(together)[2:])


def test_the_weights_do_not_depend_on_the_signs_that_the_solver_returns():
    expected, eigh = compute_updates(fo.FusedGaLore, 8), torch.linalg.eigh

    def compute_with_random_signs(stack):
        values, vectors = eigh(stack)
        return values, vectors * torch.randn_like(values).sign().unsqueeze(1)

    with mock.patch.object(torch.linalg, "eigh", compute_with_random_signs):
        assert_close(compute_updates(fo.FusedGaLore, 8), expected)


@pytest.mark.parametrize("proj_type", ["std", "reverse_std"])
@pytest.mark.parametrize("size", [1e-25, 1, 1e18])
def test_the_projector_resolves_singular_values_that_span_five_decades(proj_type, size):
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(rows, 6, generator=generator).double()).Q for rows in (40, 24))
    (param,) = make_params([(40, 24)])
    param.grad = (size * left * torch.logspace(0, -5, 6) @ right.T).float()
    (optimizer := fo.FusedGaLore([param], rank=6, proj_type=proj_type)).step()
    cosines = optimizer.state[param]["projector"].double() @ (right if proj_type == "std" else left)
    assert_close([cosines.abs()], [torch.eye(6)], atol=1e-2)


def test_a_zero_gradient_does_not_limit_the_later_updates_of_apollo():
    """One factor of LoRA has a zero gradient at the first step."""
    optimizer = train(fo.FusedAPOLLO([param := torch.zeros(20, 12)], lr=1.0, rank=4), 1, size=0)
    train(optimizer, 1)
    assert param.norm() > 1


@parametrize_classes
@pytest.mark.parametrize("saves_first", [False, True])
def test_a_rank_that_is_set_during_training_starts_like_a_new_optimizer(optimizer_class, saves_first):
    optimizer = train(optimizer_class(params := make_params(SHAPES[:4])), 4)
    expected = train(optimizer_class(clone_params(params), rank=4), 3)
    optimizer.param_groups[0]["rank"] = 4
    if saves_first:
        optimizer.load_state_dict(save_and_load(optimizer.state_dict()))
    assert_identical(get_params(train(optimizer, 3)), get_params(expected))


@parametrize_classes
@pytest.mark.parametrize(
    "settings", [{"rank": 0}, {"rank": 2.5}, {"rank": 10**9}, {"update_proj_gap": 0}, {"scale": -1}, {"proj_type": "x"}]
)
def test_an_invalid_setting_is_named(optimizer_class, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        optimizer_class([{"params": make_params(SHAPES), "rank": 4} | settings])


@pytest.mark.parametrize("settings", [{"proj": "qr"}, {"scale_type": "row"}, {"proj_type": "full"}])
def test_an_invalid_setting_of_apollo_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        fo.FusedAPOLLO(make_params(SHAPES), rank=4, **settings)
