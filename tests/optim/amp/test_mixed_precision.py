"""Master weights, stochastic rounding, clipping and skipping inside the step."""

import math

import pytest
import torch

import fused_optim as fo
from tests.support.assertions import assert_close, assert_identical
from tests.support.optimizers import OPTIMIZERS
from tests.support.training import clone_params, get_params, make_params, set_grads, take_snapshot, train

HALF_DTYPES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_masters_equal_the_fp32_run_bit_for_bit(device, name, dtype):
    half_params = make_params([8200, 3], device, dtype)
    fp32_params = clone_params(half_params, torch.float32)
    optimizer = train(OPTIMIZERS[name](half_params), 10)
    train(OPTIMIZERS[name](fp32_params), 10, rounded_to=dtype)
    assert_identical(optimizer.fp32_weights(), fp32_params)
    assert_close(half_params, fp32_params, rtol=torch.finfo(dtype).eps / 2, atol=3e-8)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("options", [{}, {"stochastic_rounding": True}, {"master_weights": False}], ids=str)
def test_small_updates_accumulate(every_backend, dtype, options):
    p = torch.ones(2048, dtype=dtype, device=every_backend)
    p.grad = torch.ones_like(p)
    optimizer, generator_state = fo.FusedAdam([p], lr=1e-4, **options), torch.get_rng_state()
    for _ in range(100):
        optimizer.step()
    expected = 1.0 if "master_weights" in options else 0.99
    assert optimizer.fp32_weights()[0].mean().item() == pytest.approx(expected, abs=5e-5 if options else 3e-6)
    assert len(optimizer.state[p]) == (3 if options else 4)
    assert torch.equal(torch.get_rng_state(), generator_state)
    if not options:
        assert p.eq(torch.tensor(0.99).to(dtype)).all()


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("options", [{}, {"stochastic_rounding": True}], ids=str)
def test_in_place_weight_edits_override_the_masters(every_backend, dtype, options):
    info = torch.finfo(dtype)
    edits = torch.tensor(
        [0.0, -0.0, 1.0, -3.5, 2 * info.smallest_normal, info.max, -info.max, math.inf, -math.inf, math.nan]
    )
    edits = edits.repeat_interleave(64).to(every_backend, dtype)
    optimizer = train(fo.FusedAdamW(make_params([len(edits)], every_backend, dtype), lr=0.01, **options), 3)
    (p,) = get_params(optimizer)
    p.data.copy_(edits)
    torch.testing.assert_close(
        optimizer.fp32_weights()[0], edits.float(), rtol=info.eps / 2, atol=1e-37, equal_nan=True
    )
    optimizer.param_groups[0]["lr"] = 0
    train(optimizer, 1)
    torch.testing.assert_close(p.data, edits, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("options", [{}, {"stochastic_rounding": True}, {"master_weights": False}], ids=str)
def test_nan_of_any_payload_reaches_the_weight(every_backend, dtype, options):
    p = torch.ones(2, dtype=dtype, device=every_backend, requires_grad=True)
    p.grad_dtype = None
    p.grad = torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32, device=every_backend).view(torch.float32)
    fo.FusedSGD([p], **options).step()
    assert p.isnan().all()


@pytest.mark.parametrize("dtype", [*HALF_DTYPES, torch.float32])
def test_load_fp32_weights_sets_weights_and_masters(device, dtype):
    params, values = make_params([(9, 40), 5], device, dtype), make_params([(9, 40), 5], device, seed=1)
    optimizer = fo.FusedAdamW(params)
    optimizer.load_fp32_weights(values)
    assert_identical(optimizer.fp32_weights(), values)
    assert_identical(optimizer.fp32_weights(params[1]), values[1:])
    assert_close(params, values, rtol=torch.finfo(dtype).eps / 2, atol=3e-8)
    train(optimizer, 2)
    assert_identical(optimizer.fp32_weights(), get_params(train(fo.FusedAdamW(values), 2, rounded_to=dtype)))


def test_fp32_gradients_on_bf16_parameters(device):
    (bf16_param,) = make_params([300], device, torch.bfloat16)
    (fp32_param,) = clone_params([bf16_param], torch.float32)
    bf16_param.grad_dtype = torch.float32
    bf16_param.grad = fp32_param.grad = torch.randn(300, device=device)
    optimizers = [fo.FusedAdamW([p]) for p in (bf16_param, fp32_param)]
    for optimizer in optimizers:
        optimizer.step()
    assert_identical(
        *([optimizer.fp32_weights(), optimizer.moments(get_params(optimizer)[0])] for optimizer in optimizers)
    )


def make_two_group_optimizer(factory, device, dtype=torch.bfloat16, **options):
    params = make_params([4200, 3, 300], device, dtype)
    return factory([{"params": params[:2]}, {"params": params[2:]}], **options)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    "options",
    [
        {"skip_nonfinite": True},
        {"max_grad_norm": 1.0, "state_format": "int8", "stochastic_rounding": True, "percentile_clipping": 50},
    ],
    ids=["skip", "clip"],
)
def test_nonfinite_gradients_change_no_weight_or_state(device, name, options):
    clean, with_overflows = (make_two_group_optimizer(OPTIMIZERS[name], device, **options) for _ in range(2))
    injections = [(2, -1, math.inf), (0, 0, math.nan), (0, 4199, -math.inf), (1, 1, math.nan)]
    for step, (param_index, element_index, value) in enumerate(injections):
        set_grads(get_params(with_overflows), 99)
        get_params(with_overflows)[param_index].grad[element_index] = value
        with_overflows.step()
        assert with_overflows.step_skipped.item() is True
        assert not with_overflows.grad_norm.isfinite()
        assert_identical(take_snapshot(train(with_overflows, [step])), take_snapshot(train(clean, [step])))
        assert with_overflows.step_skipped.item() is False


@pytest.mark.parametrize("magnitude", [1e-3, 1, 1e20])
def test_clipping_matches_torch(device, magnitude):
    fused = make_two_group_optimizer(fo.FusedAdamW, device, torch.float32, max_grad_norm=2.0)
    torch_optimizer = make_two_group_optimizer(torch.optim.AdamW, "cpu", torch.float64)
    for step in range(3):
        set_grads(get_params(torch_optimizer), step, magnitude)
        grads = [p.grad.float() for p in get_params(torch_optimizer)]
        norm = torch.nn.utils.clip_grad_norm_(get_params(torch_optimizer), 2.0)
        torch_optimizer.step()
        train(fused, [step], size=magnitude)
        assert_identical([p.grad for p in get_params(fused)], grads)
        assert fused.grad_norm.item() == pytest.approx(norm.item(), rel=1e-6)
        assert (fused.grad_norm.device.type, fused.grad_norm.shape) == (device, ())
    for key in ("exp_avg", "exp_avg_sq"):
        assert_close(
            *([optimizer.state[p][key] for p in get_params(optimizer)] for optimizer in (fused, torch_optimizer)),
            atol=1e-8,
        )


def test_grad_norm_and_step_skipped_are_none_unless_computed(device):
    unclipped = train(fo.FusedAdamW(make_params([3], device)), 1)
    assert (unclipped.grad_norm, unclipped.step_skipped) == (None, None)
    for params in (make_params([3], device), []):
        without_grads = fo.FusedAdamW([{"params": params}], max_grad_norm=1.0)
        without_grads.step()
        assert (without_grads.grad_norm.item(), without_grads.step_skipped.item()) == (0, False)


@pytest.mark.parametrize("max_norm", [0, 1.0, 1e6, math.inf])
@pytest.mark.parametrize(
    ("norm_type", "dtype"), [(2, torch.float32), (2, torch.float64), (math.inf, torch.float32), (1, torch.float32)]
)
def test_clip_grad_norm_matches_torch(device, max_norm, norm_type, dtype):
    fused, baseline = (make_params([(30, 300), 0, 5, 2], device, dtype) for _ in range(2))
    set_grads(fused[:3], 0)
    set_grads(baseline[:3], 0)
    for p in (fused[0], baseline[0]):
        p.grad = p.grad.T.contiguous().T
    if norm_type == math.inf:
        fused[1].grad = baseline[1].grad = None
    norm = fo.clip_grad_norm_(iter(fused), max_norm, norm_type)
    torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(baseline, max_norm, norm_type))
    torch.testing.assert_close([p.grad for p in fused], [p.grad for p in baseline])


def test_clip_grad_norm_with_no_gradients_or_nan(device):
    (p,) = make_params([4], device)
    assert fo.clip_grad_norm_(p, 1.0) == fo.clip_grad_norm_([], 1.0) == 0
    p.grad = torch.tensor([1, 2, 3, math.nan], device=device)
    with pytest.raises(RuntimeError, match="non-finite"):
        fo.clip_grad_norm_(p, 1.0, error_if_nonfinite=True)
    assert p.grad[0] == 1
    assert fo.clip_grad_norm_(p, 1.0).isnan() and p.grad.isnan().all()


def test_load_fp32_weights_accepts_aliased_inputs(device):
    optimizer = fo.FusedAdamW(params := make_params([5, 5], device))
    swapped = clone_params(params[::-1])
    optimizer.load_fp32_weights(params[::-1])
    assert_identical(params, swapped)


def test_load_fp32_weights_updates_state_in_place(device):
    optimizer = train(fo.FusedAdamW(make_params([5], device, torch.bfloat16), percentile_clipping=5), 1)
    (state,) = optimizer.state.values()
    before = dict(state)
    optimizer.load_fp32_weights([torch.randn(5)])
    assert all(state[key] is tensor for key, tensor in before.items())


@pytest.mark.parametrize("in_backward", [False, True])
def test_fp32_grad_dtype_accumulates_bf16_micro_batches_exactly(in_backward):
    weight = torch.zeros(3, dtype=torch.bfloat16, requires_grad=True)
    weight.grad_dtype = torch.float32
    optimizer = fo.FusedSGD([weight], lr=1.0)
    optimizer.step_in_backward(in_backward)
    for index in range(300):  # A bf16 sum of ones stops at 256.
        with optimizer.accumulate(index < 299):
            weight.sum().backward()
    optimizer.step()
    assert optimizer.fp32_weights()[0].tolist() == [-300] * 3
