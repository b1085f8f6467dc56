"""Elements without gradients must keep their quantized state, and must not harm the other elements of their block."""

import pytest
import torch

import fused_optim as fo
from tests.support.assertions import compute_relative_error
from tests.support.formats import QUANTIZED_FORMATS, QUANTIZED_VARIANTS
from tests.support.optimizers import OPTIMIZERS
from tests.support.training import get_params, make_params, train

SIZE = 1100  # Both the full tiles and a partial block.
IS_IDLE = torch.arange(SIZE) % 2 == 0
WARMUP_STEPS = 30


def run_with_idle_elements(grads, device="cpu", **options):
    """Returns each moment's drift on the idle elements, and the final moments of the active elements."""
    param = torch.zeros(SIZE, device=device)
    optimizer = fo.FusedAdamW([param], skip_zeros=True, min_quantized_size=0, **options)
    for step, grad in enumerate(grads):
        if step == WARMUP_STEPS:
            before = optimizer.moments(param)
        param.grad = (grad if step < WARMUP_STEPS else grad * ~IS_IDLE).to(device)
        optimizer.step()
    after = {key: optimizer.moments(param)[key].cpu() for key in ("exp_avg", "exp_avg_sq")}
    drifts = [compute_relative_error([after[key][IS_IDLE]], [before[key].cpu()[IS_IDLE]]) for key in after]
    return drifts, [value[~IS_IDLE] for value in after.values()]


@pytest.mark.parametrize(("state_format", "block_wise"), QUANTIZED_VARIANTS)
def test_skipped_elements_do_not_drift(state_format, block_wise):
    drifts, _ = run_with_idle_elements(torch.randn(500, SIZE), state_format=state_format, block_wise=block_wise)
    assert max(drifts) < 0.05


@pytest.mark.parametrize("state_format", ["int8", "int4"])
def test_skipped_elements_do_not_drift_on_any_backend(every_backend, state_format):
    drifts, _ = run_with_idle_elements(torch.randn(150, SIZE), every_backend, state_format=state_format)
    assert max(drifts) < 0.03


@pytest.mark.parametrize(("state_format", "tolerance"), [("dynamic8", 0.05), ("int4", 0.3)])
@pytest.mark.parametrize(
    ("name", "options", "key"), [("adagrad", {}, "sum"), ("adam", {"amsgrad": True}, "max_exp_avg_sq")]
)
def test_a_cumulative_moment_does_not_drift(name, options, key, state_format, tolerance):
    optimizer = OPTIMIZERS[name](
        [param := torch.zeros(SIZE)], state_format=state_format, min_quantized_size=0, **options
    )
    grads, moments = torch.randn(1500, SIZE), []
    grads[100:] *= ~IS_IDLE
    for step, param.grad in enumerate(grads):
        optimizer.step()
        moments += [optimizer.moments(param)[key][IS_IDLE]] if step in (110, 1499) else []
    assert compute_relative_error(moments[1:], moments[:1]) < tolerance


@pytest.mark.parametrize("options", [{"ema_decay": 0.9}, {"track_norms": True}], ids=str)
def test_skipped_elements_do_not_drift_when_every_tile_is_read(options):
    drifts, _ = run_with_idle_elements(torch.randn(300, SIZE), state_format="int8", **options)
    assert max(drifts) < 0.03


@pytest.mark.parametrize(("state_format", "tolerance"), [("int8", 0.15), ("dynamic8", 0.15), ("int4", 0.5)])
@pytest.mark.parametrize("pattern", ["heavy tails", "outlier column"])
def test_drift_is_bounded_when_the_block_scale_keeps_changing(state_format, tolerance, pattern):
    grads = torch.randn(1500, SIZE)
    if pattern == "heavy tails":
        grads[WARMUP_STEPS:] *= torch.randn(1500 - WARMUP_STEPS, SIZE).exp()
    else:
        grads[:, 1::32] *= 100
    (first_moment_drift, _), _ = run_with_idle_elements(grads, state_format=state_format)
    assert first_moment_drift < tolerance


@pytest.mark.parametrize(("state_format", "tolerance"), [("int8", 0.05), ("dynamic8", 0.05), ("int4", 0.5)])
@pytest.mark.parametrize("final_scale", [1e-3, 1.0, 1e3, 1e15])
def test_active_elements_follow_their_gradients_beside_skipped_ones(state_format, tolerance, final_scale):
    grads = torch.randn(200, SIZE)
    grads[WARMUP_STEPS:] *= final_scale
    grads[:WARMUP_STEPS, IS_IDLE] *= min(final_scale, 1)
    actual, expected = (
        run_with_idle_elements(grads, betas=(0.9, 0.9), state_format=name)[1] for name in (state_format, "fp32")
    )
    assert compute_relative_error(actual[:1], expected[:1]) < tolerance


@pytest.mark.parametrize("state_format", ["int8", "dynamic8", "int4"])
def test_an_infinite_gradient_does_not_change_skipped_elements(state_format):
    grads = torch.randn(WARMUP_STEPS + 2, SIZE)
    grads[-2:, 1::64] = torch.inf
    drifts, _ = run_with_idle_elements(grads, state_format=state_format)
    assert max(drifts) < 0.03


def compute_largest_steps(factory, grads, **options):
    """Returns the largest step in each row."""
    param, largest_steps = torch.zeros(grads.shape[1:]), torch.zeros(grads.shape[1])
    optimizer = factory([param], weight_decay=0, min_quantized_size=0, **options)
    for grad in grads:
        before, param.grad = param.clone(), grad
        optimizer.step()
        largest_steps = largest_steps.maximum((param - before).abs().amax(1))
    return largest_steps


def make_uneven_gradients(step_count):
    """In each row of the gradient, some elements become idle or are far smaller than the others."""
    grads, indices = torch.randn(step_count, 5, 256), torch.arange(256)
    for row, period in enumerate((2, 8, 64)):
        grads[20:, row] *= indices % period == 0
    grads[:, 3] *= torch.where(indices % 32 == 0, 1000, 1)
    grads[:, 4] *= 10 ** (-3 * torch.rand(256))
    return grads


@pytest.mark.parametrize("state_format", [*QUANTIZED_FORMATS, ("fp32", "int4"), ["int4", "bf16"]], ids=str)
def test_adadelta_steps_stay_within_3x_of_fp32(state_format):
    grads = make_uneven_gradients(800)
    actual, expected = (
        compute_largest_steps(fo.FusedAdadelta, grads, state_format=name) for name in (state_format, "fp32")
    )
    assert (actual / expected).max() < 3


# Muon mixes the elements. With random gradients, Prodigy's rate grows exponentially and chaotically even in fp32.
@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name not in ("muon", "prodigy")])
@pytest.mark.parametrize("skip_zeros", [False, True])
def test_idle_elements_do_not_enlarge_int4_steps(name, skip_zeros):
    grads = make_uneven_gradients(200)[:, :3].contiguous()
    actual, expected = (
        compute_largest_steps(OPTIMIZERS[name], grads, skip_zeros=skip_zeros, state_format=state_format)
        for state_format in ("int4", "fp32")
    )
    assert actual.max() < 3 * expected.max()


def test_adadelta_converts_an_int4_checkpoint():
    class Int4Adadelta(fo.FusedAdadelta):
        rule_settings = fo.FusedOptimizer.rule_settings

    old = train(Int4Adadelta(make_params([5000]), state_format="int4"), 3)
    new = fo.FusedAdadelta(make_params([5000]), state_format="int4")
    new.load_state_dict(old.state_dict())
    actual, expected = (list(each.moments(get_params(each)[0]).values()) for each in (new, old))
    assert compute_relative_error(actual, expected) < 0.03
    assert "int8" in train(new, 1).state_dict()["state"][0]["acc_delta"]
