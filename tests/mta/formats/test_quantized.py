"""The quantized formats: their encodings, and the known failure modes of low-bit state."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import fused_optim as fo
from mta import multi_tensor_applier as apply
from mta import ops, quantized_zeros
from tests.support.assertions import assert_close, assert_identical, compute_relative_error
from tests.support.formats import QUANTIZED_FORMATS, QUANTIZED_VARIANTS
from tests.support.training import (
    clone_params,
    get_params,
    get_saved_state,
    make_overflow_flag,
    make_params,
    set_grads,
    take_snapshot,
    train,
)

SCALED_FORMATS = [name for name in QUANTIZED_FORMATS if name != "bf16"]


def make_dynamic_map(signed):
    decades = [(i, 2 ** (i + (not signed))) for i in range(7)]
    sizes = [10.0 ** (i - 6) * (0.1 + 0.9 * (j + 0.5) / n) for i, n in decades for j in range(n)]
    return torch.tensor(sorted([0, 1, *sizes, *(-size for size in sizes if signed)]), dtype=torch.float64)


def unpack_nibbles(codes, length, signed):
    halves = torch.stack([codes.long() & 15, codes.long() >> 4 & 15], 1).flatten()[:length]
    return halves - 16 * (halves >= 8) * signed


def split_scale(scales, low_bits):
    """Returns the magnitude of each scale, and the `low_bits` that a negative scale packs into its mantissa."""
    words = scales.view(torch.int16).long()
    low = (words & (2**low_bits - 1)) * (words < 0)
    return ((words & 0x7FFF) - low).short().view(torch.bfloat16).double(), low


def decode_signed_int8(codes, scales):
    scale, is_wider = split_scale(scales, 1)
    per_octave = 16 / 2 ** is_wider.double()

    def evaluate_curve(size):
        return 2 ** (size // per_octave) * (1 + size % per_octave / per_octave) - 1

    exponential = codes.sign() * evaluate_curve(codes.abs()) / evaluate_curve(torch.full_like(codes, 127))
    return scale * exponential.where(scales < 0, codes * (codes.abs() + 32) / (127 * 159))


def decode_signed_int4(codes, scales):
    scale, gap = split_scale(scales, 4)
    levels = torch.tensor([0, 1, 2, 3, 4, 6, 8, 0, 0]).double()[codes.abs()] / 10 / 2**gap
    return codes.sign() * scale * levels.where(codes.abs() < 7, 1)


def decode_reference(name, positive, codes, scales, length):
    """Implements docs/formats.md in fp64."""
    codes, scales = codes.cpu(), scales.cpu()
    codes = unpack_nibbles(codes, length, not positive) if name == "int4" else codes
    block = 256 if name == "dynamic8" else 32 if name.startswith("int") and not positive else 64
    scales = scales.repeat_interleave(block)[:length]
    if name == "dynamic8":
        return make_dynamic_map(not positive)[codes.long()] * scales
    if not name.startswith("int"):
        return codes.double() * scales.double()
    if not positive:
        return decode_signed_int8(codes.double(), scales) if name == "int8" else decode_signed_int4(codes, scales)
    size, top = scales.long() & 127, 254 if name == "int8" else 14
    step = (4 + size % 4) * 2 ** (size // 4) // 4
    return ((scales.long() // 256 - top + codes.long()) * step).int().view(torch.float32).double().where(codes > 0, 0)


def quantize(values, name, positive):
    codes, scales = quantized_zeros(values, name, positive=positive)
    apply(ops.multi_tensor_quantize, None, [[values], [codes], [scales]], positive)
    return codes, scales


def dequantize(codes, scales, positive, length=None):
    out = torch.empty(length or codes.shape, device=codes.device)
    apply(ops.multi_tensor_dequantize, None, [[codes], [scales], [out]], positive)
    return out


@pytest.mark.parametrize("name", SCALED_FORMATS)
@pytest.mark.parametrize("positive", [False, True])
@given(length=st.integers(1, 700), exponent=st.integers(-20, 25), spread=st.sampled_from([0, 1, 6]))
def test_decoding_matches_the_manual(every_backend, name, positive, length, exponent, spread):
    values = torch.randn(length) * 10.0**exponent * torch.exp(-spread * torch.rand(length)) * (torch.rand(length) > 0.1)
    values = values.abs() if positive else values
    codes, scales = quantize(values.to(every_backend), name, positive)
    decoded = dequantize(codes, scales, positive, length).cpu()
    assert_close([decoded], [decode_reference(name, positive, codes, scales, length)], rtol=1e-6, atol=0)
    rtol, absmax_tolerance = {
        "int8": (0.04, 2e-6) if positive else (0.004, 0.0072),
        "fp8_e4m3": (2**-4, 2**-16),
        "fp8_e5m2": (2**-3, 1e-9),
        "fp16": (2**-11, 1e-11),
        "dynamic8": (0, 0.0071),
        "int4": (1, 0.07) if positive else (0.07, 0.5),  # test_int4.py has a tighter bound.
    }[name]
    limit = rtol * values.abs() + absmax_tolerance * values.abs().max()
    if (name, positive) == ("int8", False):  # Half a step of the exponential curves, and the rounding of the scale.
        limit = limit.where(
            scales.cpu().repeat_interleave(32)[:length] > 0, values.abs() / 16 + values.abs().max() / 7900
        )
    assert (decoded - values).abs().le(limit).all()
    assert not decoded[values == 0].any()
    assert not positive or decoded[values > 0].gt(0).all()


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("scale", [1.0, 3e-21, 7e24])
def test_dynamic8_selects_correct_codes_in_every_decade(every_backend, positive, scale):
    dynamic_map = make_dynamic_map(not positive)
    # Each block has one code, 254 values on the way to the next, and a last value that sets its scale.
    between = torch.lerp(dynamic_map[:-1, None], dynamic_map[1:, None], torch.arange(255).double() / 255)
    values = torch.cat([between, torch.ones(255, 1)], 1).flatten() * scale
    codes, scales = quantize(values.float().to(every_backend), "dynamic8", positive)
    decoded = dequantize(codes, scales, positive).cpu().view(255, 256)
    assert_close([decoded[:, 0]], [dynamic_map[:-1] * scale], rtol=3e-7, atol=0)
    above = codes.cpu().view(255, 256).long() - torch.arange(255)[:, None]
    assert above[:, 0].eq(0).all() and above[:, 254].eq(1).all()
    assert above[:, :255].diff().ge(0).all()
    assert codes[255::256].eq(255).all()


@pytest.mark.parametrize(
    ("name", "dtype"), [("fp8_e4m3", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2), ("fp16", torch.float16)]
)
def test_float_codes_match_torch_rounding(every_backend, name, dtype):
    values = (torch.randn(4096) * torch.exp(-14 * torch.rand(4096))).to(every_backend)
    codes, scales = quantize(values, name, False)
    scaled = values / scales.float().repeat_interleave(64)
    # They differ only on exact ties, which are rare among random values.
    assert (codes.float() != scaled.to(dtype).float()).sum() <= 2
    assert scaled.abs().view(-1, 64).amax(1).gt(torch.finfo(dtype).max / 2).all()


@pytest.mark.parametrize("name", SCALED_FORMATS)
def test_quantized_ops_match_the_classes_and_skip_on_overflow(device, name):
    for optimizer_class, op, signs, arguments in (
        (
            fo.FusedAdamW,
            ops.multi_tensor_adam_quantized,
            (False, True),
            lambda t: (1e-3, 0.9, 0.999, 1e-8, t, 1, 1, 1e-2),
        ),
        (fo.FusedLion, ops.multi_tensor_lion_quantized, (False,), lambda t: (1e-4, 0.9, 0.99, t, 0.0)),
    ):
        params = make_params([700, 65], device)
        optimizer = train(optimizer_class(clone_params(params), state_format=name, min_quantized_size=0), 3)
        moments = [list(zip(*(quantized_zeros(p, name, positive=sign) for p in params), strict=True)) for sign in signs]
        for step in range(3):
            set_grads(params, step)
            tensor_lists = [
                [p.grad for p in params],
                params,
                *(pair[0] for pair in moments),
                *(pair[1] for pair in moments),
            ]
            apply(op, make_overflow_flag(device, 1), tensor_lists, *arguments(step + 1))
            apply(op, make_overflow_flag(device), tensor_lists, *arguments(step + 1))
        assert_identical(params, get_params(optimizer))


class LargestAllocation(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not any(output.alias_info for output in func._schema.returns):
            self.nbytes = max(self.nbytes, result.nbytes)
        return result


@pytest.mark.parametrize(("optimizer_class", "limit"), [(fo.FusedAdamW, 2.13), (fo.FusedLion, 1.07)])
def test_int8_never_allocates_fp32_state(optimizer_class, limit):
    (p,) = make_params([(300, 301)])
    set_grads([p], 0)
    reference = train(optimizer_class(clone_params([p])), 1).state_dict()
    optimizer = optimizer_class([p], state_format="int8")
    with LargestAllocation() as allocation:
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.load_state_dict(reference)
    assert allocation.nbytes == p.numel()
    live_tensors = [
        t for value in optimizer.state[p].values() if value.dim() for t in value.store.encoded.get_tensors()
    ]
    for tensors in (live_tensors, get_saved_state(optimizer).values()):
        assert sum(t.untyped_storage().nbytes() for t in tensors) <= limit * p.numel()


def test_formats_by_group_moment_and_size():
    params = make_params([4096, 4095, 64, 4096])
    groups = [
        {"params": params[:2]},
        {"params": params[2:3], "min_quantized_size": 64, "state_format": ["fp8_e4m3", "bf16"]},
    ]
    optimizer = train(fo.FusedAdamW([*groups, {"params": params[3:], "state_format": "fp32"}], state_format="int8"), 1)
    dtypes = [
        [t.dtype for t in get_saved_state(optimizer, i).values() if t.shape == p.shape] for i, p in enumerate(params)
    ]
    assert dtypes == [
        [torch.int8, torch.uint8],
        [torch.float32] * 2,
        [torch.uint8, torch.bfloat16],
        [torch.float32] * 2,
    ]
    before = optimizer.moments(params[0])
    optimizer.param_groups[0].update(state_format="fp32", lr=0, betas=(1 - 1e-12, 1 - 1e-12))
    train(optimizer, 1)
    assert_close([optimizer.state[params[0]][name] for name in before], before.values(), atol=1e-9)


def make_adam(p, name, beta2, block_wise=True):
    return fo.FusedAdam([p], lr=1.0, betas=(0.9, beta2), state_format=name, min_quantized_size=0, block_wise=block_wise)


def iter_updates(optimizer, grads):
    """Yields each update, in units of lr."""
    (p,) = get_params(optimizer)
    for grad in grads:
        p.grad = grad.to(p.device)
        p.zero_()
        optimizer.step()
        yield -p.cpu()


@pytest.mark.parametrize("name", QUANTIZED_FORMATS)
@pytest.mark.parametrize("beta2", [0.999, 0.95])
class TestKnownFailures:
    @pytest.mark.parametrize("block_wise", [True, False])
    def test_updates_are_bounded_for_a_wide_range_in_one_block(self, device, name, beta2, block_wise):
        if (name, block_wise) not in QUANTIZED_VARIANTS:
            pytest.skip("the format is blockwise only")
        sizes = torch.logspace(-12, 4, 32).repeat(16) * (torch.arange(512) % 7 > 0)
        grads = (sizes * (torch.randn(512) + torch.arange(512) // 256) for _ in range(200))
        all_updates = torch.stack(
            list(iter_updates(make_adam(torch.zeros(512, device=device), name, beta2, block_wise), grads))
        )
        assert all_updates.abs().max() < (5 if name == "int4" else 3)  # Its rounding can quadruple a value.
        assert not all_updates[:, sizes == 0].any()

    def test_updates_decay_after_the_gradient_becomes_zero(self, device, name, beta2):
        is_stopped = (torch.arange(1024) % 2 == 0) | (torch.arange(1024) >= 768)
        grads = [torch.randn(1024) * (~is_stopped if step >= 100 else 1) for step in range(400)]
        quantized, reference = (
            make_adam(torch.zeros(1024, device=device), state_format, beta2) for state_format in (name, "fp32")
        )
        *_, last = iter_updates(quantized, grads)
        assert last[is_stopped].abs().max() < 1e-3
        list(iter_updates(reference, grads))
        second, exact = (run.moments(get_params(run)[0])["exp_avg_sq"].cpu() for run in (quantized, reference))
        assert second.gt(0).all()
        floor = exact.view(-1, 256).amax(1).repeat_interleave(256) * {"bf16": 0, "int4": 2**-5}.get(name, 2**-16)
        above = is_stopped & (exact > 4 * floor)
        assert (second[above] / exact[above]).mean().item() == pytest.approx(1, abs=0.35 if name == "int4" else 0.1)
        assert second[is_stopped & ~above].le(8 * floor[is_stopped & ~above]).all()

    @pytest.mark.parametrize("bad_value", [math.inf, math.nan, 1e30])
    def test_nonfinite_or_huge_gradient_affects_only_its_element(self, device, name, beta2, bad_value):
        grads = [torch.randn(300) for _ in range(4)]
        expected_updates = list(iter_updates(make_adam(torch.zeros(300, device=device), "fp32", beta2), grads))
        grads[1][5] = bad_value
        *_, last = iter_updates(make_adam(torch.zeros(300, device=device), name, beta2), grads)
        is_unaffected = torch.arange(300) != 5
        assert last[is_unaffected].isfinite().all()
        if bad_value == 1e30:
            assert last[5] == 0 and last.abs().max() < 3
        else:
            assert compute_relative_error([last[is_unaffected][:64]], [expected_updates[-1][is_unaffected][:64]]) < (
                0.3 if name == "int4" else 0.2
            )


@pytest.mark.parametrize("name", QUANTIZED_FORMATS)
def test_slowly_decaying_first_moment_does_not_stall(device, name):
    p = torch.zeros(512, device=device)
    optimizer = fo.FusedLion([p], betas=(0.9, 0.999), state_format=name, min_quantized_size=0)
    first, sets_scale = torch.rand(512) + 0.5, (torch.arange(512) % 32 == 0).float()
    list(iter_updates(optimizer, [1000 * first.where(sets_scale == 0, 2)] + [2 * sets_scale] * 500))
    ratio = optimizer.moments(p)["exp_avg"].cpu() / first
    assert ratio[sets_scale == 0].mean().item() == pytest.approx(0.999**500, rel=0.05)


def test_step_count_wraps_at_the_fp32_integer_limit():
    optimizer = train(fo.FusedAdamW(make_params([5])), 1)
    step = optimizer.state[get_params(optimizer)[0]]["step"].fill_(2**24 - 2)
    assert [train(optimizer, 1) and step.item() for _ in range(3)] == [2**24 - 1, 15 * 2**20, 15 * 2**20 + 1]


@pytest.mark.parametrize("name", [name for name in SCALED_FORMATS if (name, False) in QUANTIZED_VARIANTS])
def test_tensorwise_scale_tracks_the_absmax(device, name):
    quantized, reference = (
        train(fo.FusedAdamW(make_params([9000], device), state_format=state_format, block_wise=False), 5)
        for state_format in (name, "fp32")
    )
    moments, exact = (run.moments(get_params(run)[0]) for run in (quantized, reference))
    for key in exact:
        absmax = take_snapshot(quantized)[1][0][key][f"{name}_absmax"]
        assert absmax.item() == pytest.approx(exact[key].abs().max().item(), rel=0.25)
        assert compute_relative_error([moments[key]], [exact[key]]) < {"fp8_e5m2": 0.16, "fp16": 1e-3}.get(name, 0.08)
