"""User-defined kernels for the applier."""

import math
import pickle

import pytest
import torch

import mta
from mta import multi_tensor_applier as apply
from mta import ops
from tests.support.assertions import assert_close, assert_identical, forbid_synchronization
from tests.support.formats import FLOAT_DTYPES
from tests.support.training import make_overflow_flag


@mta.kernel
def blend(average, weight, *, decay, shift=0.0):
    average.lerp_(weight + shift, 1 - decay)


@mta.kernel
def compute_statistics(x, y):
    return mta.sum_over_all(x * y), x.amax(), None


def scale_into(source, target, *, scale):
    mta.report_nonfinite(source * scale)
    target.copy_(source * scale)


@mta.kernel(quantized={"total": "signed"})
def accumulate(total, term, *, step):
    total += term


def make_tensors(device="cpu", dtype=torch.float32):
    return [torch.randn(size).to(device, dtype) for size in (70_001, 3, 260)]


@pytest.mark.parametrize("style", ["position", "name", "tensor"])
def test_scalars_by_position_by_name_or_as_tensors(style, device):
    averages, weights = make_tensors(device), make_tensors(device, torch.bfloat16)
    expected = [0.75 * average + 0.25 * (weight.float() + 2) for average, weight in zip(averages, weights, strict=True)]
    scalars = (torch.tensor(0.75, device=device), torch.tensor([2], device=device)) if style == "tensor" else (0.75, 2)
    if style == "name":
        apply(blend, None, [averages, weights], shift=2, decay=0.75)
    else:
        assert apply(blend, None, [averages, weights], *scalars) is None
    assert_close(averages, expected)


def test_launch_does_not_synchronize(cuda_device):
    lists = [make_tensors("cuda"), make_tensors("cuda")]
    decay, overflow = torch.tensor(0.5, device="cuda"), make_overflow_flag("cuda")
    with forbid_synchronization():
        apply(blend, overflow, lists, decay)
        apply(compute_statistics, overflow, lists)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_output_is_rounded_once(dtype):
    sources, targets = make_tensors(), make_tensors(dtype=dtype)
    apply(mta.kernel(scale_into), None, [sources, targets], 3.0)
    assert_identical(targets, [(3 * source).to(dtype) for source in sources])


def test_returns_global_and_per_tensor_results(device):
    xs, ys = make_tensors(device), make_tensors(device)
    total, maxima, none_result = apply(compute_statistics, None, [xs, ys])
    assert (total.shape, maxima.shape, total.device.type, none_result) == ((), (3,), device, None)
    assert_close([total], [sum(x.double() @ y.double() for x, y in zip(xs, ys, strict=True))])
    assert_identical(maxima, torch.stack([x.max() for x in xs]))


def test_results_for_empty_lists():
    total, maxima, _ = apply(compute_statistics, None, [[], []])
    assert total == 0 and maxima.shape == (0,)


def test_tuple_string_and_none_arguments():
    @mta.kernel
    def scale_by_mode(x, *, mode):
        if mode != "double":
            raise ValueError("unknown mode")
        x *= 2

    @mta.kernel
    def clamp_to_limits(x, *, limits):
        low, high = limits
        x.clamp_(low, high)

    x = torch.tensor([-1.0, 1.0, 5.0])
    apply(scale_by_mode, None, [[x]], "double")
    apply(clamp_to_limits, None, [[x]], (0, 3))
    apply(clamp_to_limits, None, [[x]], [1, None])
    assert x.tolist() == [1, 2, 3]
    with pytest.raises(mta.RuleError, match="unknown mode"):
        apply(scale_by_mode, None, [[x]], "triple")


@pytest.mark.parametrize("step", [3, 2.5, -1])
def test_step_may_be_fractional_or_negative(step):
    x = torch.ones(1)
    apply(mta.kernel(lambda x, *, base, step: x.mul_(base**step).sum()), None, [[x]], 4.0, step)
    assert x.item() == 4.0**step


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize(("last_value", "was_set"), [(1, 0), (1, 1), (math.nan, 0), (-math.inf, 0), (3e38, 0)])
def test_overflow_buffer_is_set_and_skips_writes(skips, last_value, was_set, device):
    sources, targets, overflow = make_tensors(device), make_tensors(device), make_overflow_flag(device, was_set)
    sources[-1][-1], before = last_value, [target.clone() for target in targets]
    apply(mta.kernel(skip_on_overflow=skips)(scale_into), overflow, [sources, targets], 2.0)
    is_set = was_set or last_value != 1
    assert overflow.item() == is_set
    expected = before if skips and is_set else [2 * source for source in sources]
    torch.testing.assert_close(targets, expected, rtol=0, atol=0, equal_nan=True)


def test_nonfinite_reduction_skips_all_tensors(device):
    @mta.kernel(skip_on_overflow=True)
    def normalize(x):
        mta.report_nonfinite(1 / x.norm())
        x /= x.norm()

    xs, overflow = [torch.full((4,), 3.0, device=device), torch.zeros(2, device=device)], make_overflow_flag(device)
    apply(normalize, overflow, [xs])
    assert overflow.item() == 1 and xs[0].tolist() == [3] * 4
    apply(normalize, overflow.zero_(), [xs[:1]])
    assert overflow.item() == 0 and xs[0].tolist() == [0.5] * 4


@pytest.mark.parametrize("name", ["int8", "fp8_e4m3", "dynamic8"])
def test_quantized_lists_round_without_bias(name, device):
    """Each term is far below half a quantization step, so rounding to nearest would discard it."""
    start = torch.full((8192,), 0.5, device=device)
    start[::32] = 1
    term, out = torch.where(start < 1, 5e-4, 0), torch.empty_like(start)
    codes, scales = mta.quantized_zeros(start, name)
    apply(ops.multi_tensor_quantize, None, [[start], [codes], [scales]], False)
    apply(ops.multi_tensor_dequantize, None, [[codes], [scales], [start]], False)
    for step in range(1, 101):
        apply(accumulate, None, [[(codes, scales)], [term]], step)
    apply(ops.multi_tensor_dequantize, None, [[codes], [scales], [out]], False)
    assert float((out - start)[term > 0].mean()) == pytest.approx(0.05, rel=0.05)


def test_kernel_pickles_by_name_and_exposes_its_function():
    assert pickle.loads(pickle.dumps(blend)) is blend
    x = torch.tensor([1.0, 2.0])
    assert compute_statistics.function(x, x)[:2] == (5, 2)
    scale_into(x, x, scale=2)
    assert x.tolist() == [2, 4]


def test_invalid_calls_raise_before_any_write():
    x, y = torch.zeros(4), torch.ones(4)
    expected_arguments = r"blend takes the arguments \(decay, shift\) after its lists, but got "
    for args, kwargs, message in (
        ((), {}, expected_arguments + r"0 by position and \(\)"),
        ((1, 2, 3), {}, expected_arguments + r"3 by position and \(\)"),
        ((0.5,), {"decay": 0.5}, expected_arguments + r"1 by position and \(decay\)"),
        ((0.5,), {"typo": 1}, expected_arguments + r"1 by position and \(typo\)"),
        (("0.5",), {}, r"(?s)for -: 'int' and 'str'.*1 - decay"),
        ((None,), {}, r"(?s)for -: 'int' and 'NoneType'.*1 - decay"),
        ((1j,), {}, r"expected a tensor or a number, not \(1-1j\)"),
        (((1, 2),), {}, r"(?s)for -: 'int' and 'tuple'.*1 - decay"),
        (({},), {}, "decay must be a number, a tensor or a hashable constant, not {}"),
        ((y,), {}, r"decay must hold 1 real number.*shape \(4,\)"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            apply(blend, None, [[x], [y]], *args, **kwargs)
    for lists, message in (
        ([[x]], "expected 2 tensor lists, got 1"),
        ([[x], [y], [y]], "expected 2 tensor lists, got 3"),
        ([[x], [y, y]], r"tensor_lists\[1\] has 2 tensors, but tensor_lists\[0\] has 1"),
        ([[x], [y[:3]]], r"tensor_lists\[1\]\[0\] has 3 elements"),
        ([[x], [None]], r"tensor_lists\[1\]\[0\] is a NoneType, not a tensor"),
        (None, "tensor_lists is a NoneType, not a list"),
        ([[x], [y.double()]], r"tensor_lists\[1\]\[0\] has dtype torch.float64"),
        ([[x, x], [y, y]], r"tensor_lists\[0\]\[1\] shares memory with tensor_lists\[0\]\[0\]"),
        ([[x], [mta.quantized_zeros(y)]], r"tensor_lists\[1\]\[0\] is a tuple, not a tensor"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            apply(blend, None, lists, 0.5)
    codes, scales = mta.quantized_zeros(y)
    for pair, message in (
        ((codes,), "is a tuple, not a tensor"),
        ((codes, scales[:0]), "has 0 elements"),
        ((scales, codes), "has dtype torch.bfloat16"),
        ((codes, None), "is a NoneType, not a tensor"),
        (mta.quantized_zeros(y, positive=True), "has dtype torch.int32"),
    ):
        with pytest.raises((TypeError, ValueError), match=rf"tensor_lists\[0\]\[0\].*{message}"):
            apply(accumulate, None, [[pair], [y]], 1)
    assert not x.any() and not codes.any()


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: None, {}, "no effect"),
        (lambda x: x + 1, {}, "in place"),
        (lambda x, scale=2: x.sum(), {}, r"after a \*"),
        (lambda *lists: None, {}, r"after a \*"),
        (lambda: None, {}, "1 to 16 lists"),
        (lambda x: x.sum() if x.sum() > 0 else None, {}, "torch.where"),
        (lambda x: x.mul_(2).sum(), {"quantized": {"x": "signed"}}, "`step`"),
        (lambda x: x.sum(), {"quantized": {"y": "signed"}}, "quantized must map"),
    ],
)
def test_invalid_function_raises_at_definition(function, options, message):
    with pytest.raises(mta.RuleError, match=rf"(?s){message}.*test_kernels.py.*lambda"):
        mta.kernel(**options)(function)
