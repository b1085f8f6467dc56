"""Each op against its formula in fp64, and its handling of the overflow buffer."""

import math

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from mta import MultiTensorApply, ops
from mta import multi_tensor_applier as apply
from tests.support import reference
from tests.support.assertions import assert_close, assert_identical, compute_ulp_error
from tests.support.formats import FLOAT_DTYPES
from tests.support.training import make_overflow_flag

SIZES = [1, 0, 257, 8200]
ADAM_ARGUMENTS = (1e-2, 0.9, 0.99, 1e-8, 3, 1, 1, 0.1)


def make_lists(device, dtype_codes, sizes=SIZES):
    """x: fp32, v: positive fp32, h: fp16, b: bf16."""
    dtypes = {"x": torch.float32, "v": torch.float32, "h": torch.float16, "b": torch.bfloat16}
    return [
        [(torch.rand(n) + 0.1 if k == "v" else torch.randn(n)).to(device, dtypes[k]) for n in sizes]
        for k in dtype_codes
    ]


def copy_to_fp64(tensor_lists):
    return [[t.to("cpu", torch.float64, copy=True) for t in tensors] for tensors in tensor_lists]


def run_reference(optimizer_class, tensor_lists, names, step, grad_factor=1.0, extra=None, **settings):
    """Returns the parameters and moments after a reference optimizer takes step number `step`."""
    grads, params, *moments = copy_to_fp64(tensor_lists)
    optimizer = optimizer_class(params, **settings)
    for index, (p, g) in enumerate(zip(params, grads, strict=True)):
        p.grad = g * grad_factor
        optimizer.state[p].update({name: tensors[index] for name, tensors in zip(names, moments, strict=False)})
        optimizer.state[p].update(step=torch.tensor(step - 1.0).double(), **(extra[index] if extra else {}))
    optimizer.step()
    return [params, *([optimizer.state[p][name] for p in params] for name in names)]


def run_reference_adam(tensor_lists, arguments=ADAM_ARGUMENTS, grad_factor=1.0):
    lr, b1, b2, eps, step, mode, bias_correction, decay = arguments
    settings = {
        "lr": lr,
        "betas": (b1, b2),
        "eps": eps,
        "adam_w_mode": mode,
        "bias_correction": bias_correction,
        "weight_decay": decay,
    }
    return run_reference(reference.Adam, tensor_lists, ["exp_avg", "exp_avg_sq"], step, grad_factor, **settings)


def assert_all_close(actual, expected):
    for actual_item, expected_item in zip(actual, expected, strict=True):
        assert_close(actual_item, expected_item)


def assert_rounded(actual, expected):
    """Within half an ulp of a 16-bit type, plus the error of fp32 arithmetic on values near 1."""
    for actual_item, expected_item in zip(actual, expected, strict=True):
        assert_close([actual_item], [expected_item], rtol=max(torch.finfo(actual_item.dtype).eps / 2, 1e-6), atol=1e-6)


def test_applier_passes_its_chunk_size_and_returns_the_result():
    assert MultiTensorApply(7)(lambda *args: args, "flag", "lists", 1, 2) == (7, "flag", "lists", 1, 2)
    assert (apply.chunk_size, apply.available, apply.warned, apply.check_avail()) == (65536, True, False, None)


LAYOUTS = {
    "dense": lambda t: t,
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "sliced": lambda t: torch.stack([t, t], -1)[..., 0],
    "misaligned": lambda t: torch.cat([t.new_zeros(1), t.reshape(-1)])[1:].view(t.shape),
    "negated": lambda t: torch._neg_view(-t),
}
# A few sets of dtypes, since each is a separate kernel on CUDA.
DTYPE_SETS = st.sampled_from(["xxxx", "hxxx", "bbxx", "xhbb", "hbhx"])
SHAPES = st.one_of(st.lists(st.integers(0, 9), max_size=4), st.tuples(st.integers(0, 9000)))


@hypothesis.given(
    st.lists(
        st.tuples(SHAPES, DTYPE_SETS, st.lists(st.sampled_from(list(LAYOUTS)), min_size=4, max_size=4)), max_size=4
    )
)
def test_adam_on_any_shapes_dtypes_and_layouts(every_backend, tensor_specs):
    tensor_lists = [[], [], [], []]
    for shape, dtype_codes, layouts in tensor_specs:
        for k, (dtype_code, layout) in enumerate(zip(dtype_codes, layouts, strict=True)):
            tensor = make_lists(every_backend, dtype_code, [tuple(shape)])[0][0]
            tensor_lists[k].append(LAYOUTS[layout](tensor.abs() + 0.1 if k == 3 else tensor))
    expected = run_reference_adam(tensor_lists) if tensor_specs else [[], [], []]
    grads = copy_to_fp64(tensor_lists)[0]
    assert apply(ops.multi_tensor_adam, make_overflow_flag(every_backend), tensor_lists, *ADAM_ARGUMENTS) is None
    for actual, expected_list in zip(tensor_lists[1:], expected, strict=True):
        assert_rounded(actual, expected_list)
    assert_identical(copy_to_fp64(tensor_lists)[0], grads)


@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize("bias_correction", [0, 1])
def test_adam_modes_ignore_the_overflow_buffer(device, mode, bias_correction):
    tensor_lists, arguments, buffer = (
        make_lists(device, "xxxv"),
        (*ADAM_ARGUMENTS[:5], mode, bias_correction, 0.1),
        make_overflow_flag(device, 1),
    )
    expected = run_reference_adam(tensor_lists, arguments, 1 / 8)
    apply(ops.multi_tensor_adam, buffer, tensor_lists, *arguments, 8.0)
    assert_all_close(tensor_lists[1:], expected)


@pytest.mark.parametrize("dtype_codes", ["xx", "hx", "xh", "hh"])
@pytest.mark.parametrize("adamw", [False, True])
def test_adam_with_colossalai_arguments(device, dtype_codes, adamw):
    for step in range(1, 17):
        tensor_lists = [
            [torch.rand(64, device=device).to(tensors[0].dtype)] for tensors in make_lists(device, f"{dtype_codes}xx")
        ]
        arguments = (1e-3, 0.9, 0.999, 1e-8, step, adamw, True, 0.01)
        (p,), m, v = run_reference_adam(tensor_lists, arguments)
        apply(ops.multi_tensor_adam, make_overflow_flag(device), tensor_lists, *arguments)
        actual = tensor_lists[1][0]
        assert (
            compute_ulp_error(actual, p) <= 1
            if actual.dtype == torch.float16
            else (actual.cpu() - p).abs().max() < 1e-5
        )
        assert_all_close(tensor_lists[2:], [m, v])


def test_scalars_may_be_tensors_of_any_dtype_and_device(device):
    tensor_lists = make_lists(device, "xxxv")
    arguments = (2**-7, 0.875, 0.99, 1e-8, 3, 1, 1, 0.125)
    expected = run_reference_adam(tensor_lists, arguments)
    dtypes = [
        torch.bfloat16,
        torch.float32,
        torch.float64,
        torch.float32,
        torch.int32,
        None,
        torch.int64,
        torch.float16,
    ]
    tensors = [
        x if dtype is None else torch.tensor([[x]], dtype=dtype, device=device)
        for x, dtype in zip(arguments, dtypes, strict=True)
    ]
    apply(ops.multi_tensor_adam, None, tensor_lists, *tensors[:3], tensors[3].cpu(), *tensors[4:])
    assert_all_close(tensor_lists[1:], expected)


@pytest.mark.parametrize("source", FLOAT_DTYPES)
@pytest.mark.parametrize("target", FLOAT_DTYPES)
def test_scale_rounds_exactly_as_torch(every_backend, source, target):
    bit_patterns = torch.arange(-(2**15), 2**15, 3, dtype=torch.int16)
    values = torch.cat([bit_patterns.view(torch.float16).float(), bit_patterns.view(torch.bfloat16).float()])
    values = torch.cat([values, values[:5000] * (1 + 2**-11), values[:5000] * 1.0003]).to(every_backend, source)
    out, buffer = torch.empty_like(values, dtype=target), make_overflow_flag(every_backend)
    apply(ops.multi_tensor_scale, buffer, [[values], [out]], 0.5)
    torch.testing.assert_close(out, (values.float() * 0.5).to(target), rtol=0, atol=0, equal_nan=True)
    assert buffer.item() == 1


@pytest.mark.parametrize("index", [0, 255, 8191, 8199])
@pytest.mark.parametrize("nonfinite", [math.inf, -math.inf, math.nan])
def test_nonfinite_input_sets_the_overflow_buffer(every_backend, index, nonfinite):
    x, y, out = make_lists(every_backend, "xxx")
    x[-1][index] = nonfinite
    for op, tensor_lists, arguments, expected in (
        (ops.multi_tensor_scale, [x, out], (0.0,), 1),
        (ops.multi_tensor_scale, [y, out], (math.inf,), 0),
        (ops.multi_tensor_l2norm, [x], (False,), 1),
        (ops.multi_tensor_l2norm, [y], (False,), 0),
        (ops.multi_tensor_l2norm_scale, [x, out], (1.0, False), 1),
        *(
            (ops.multi_tensor_axpby, [x, y, out], (1.0, 1.0, check), flag)
            for check, flag in ((0, 1), (1, 0), (-1, 1), (2, 0))
        ),
        (ops.multi_tensor_axpby, [y, x, out], (1.0, 1.0, 1), 1),
    ):
        buffer = make_overflow_flag(every_backend)
        apply(op, buffer, tensor_lists, *arguments)
        assert buffer.item() == expected, op


def test_scale_in_place_never_clears_the_buffer(device):
    (x,), buffer = make_lists(device, "x"), torch.tensor([1, 7], dtype=torch.int32, device=device)
    expected = [3 * t for t in x]
    apply(ops.multi_tensor_scale_tensor, buffer, [x, x], torch.tensor([3.0], device=device))
    assert_identical(x, expected)
    assert buffer.tolist() == [1, 7]


def test_axpby(every_backend):
    tensor_lists = make_lists(every_backend, "hxx")
    x, y, _ = copy_to_fp64(tensor_lists)
    apply(ops.multi_tensor_axpby, None, [tensor_lists[0], tensor_lists[1], tensor_lists[1]], 2.0, -3.0, -1)
    assert_close(tensor_lists[1], [2 * a - 3 * b for a, b in zip(x, y, strict=True)])


@pytest.mark.parametrize("magnitude", [1e-15, 1, 1e25])
@pytest.mark.compute_sanitizer
def test_norms(every_backend, magnitude):
    x = [
        t * magnitude for t in make_lists(every_backend, "x")[0] + make_lists(every_backend, "b", [1, 0, 257, 41000])[0]
    ]
    norms, buffer = torch.stack([t.norm() for t in copy_to_fp64([x])[0]]), make_overflow_flag(every_backend)
    total, per_tensor = apply(ops.multi_tensor_l2norm, buffer, [x], True)
    assert (total.shape, per_tensor.shape, total.dtype, buffer.item()) == ((1,), (8,), torch.float32, 0)
    assert_close([total, per_tensor], [norms.norm(), norms], rtol=2e-7, atol=0)
    assert apply(ops.multi_tensor_l2norm, buffer, [x], None)[1].shape == (0,)
    assert_close(
        apply(ops.multi_tensor_unscale_l2norm, buffer, [x], torch.tensor(0.25), True),
        [total / 4, per_tensor / 4],
        atol=0,
    )
    assert_identical(apply(ops.multi_tensor_l2norm_mp, buffer, [x], True), (total, per_tensor))
    assert apply(ops.multi_tensor_l2norm_mp, make_overflow_flag(every_backend, 1), [x], True)[0] == 0
    out = [torch.empty_like(t) for t in x]
    assert_close(apply(ops.multi_tensor_l2norm_scale, buffer, [x, out], 2.0, True), [norms.norm(), norms], 2e-7, 0)
    assert_identical(out, [2 * t for t in x])


def test_empty_lists(device):
    assert apply(ops.multi_tensor_scale, make_overflow_flag(device), [[], []], 1.0) is None
    for tensor_lists in ([], [torch.empty(0, device=device)]):
        total, per_tensor = apply(ops.multi_tensor_l2norm, make_overflow_flag(device), [tensor_lists], True)
        assert (total.tolist(), per_tensor.tolist(), total.device.type) == ([0], [0] * len(tensor_lists), device)


def test_lion(every_backend):
    tensor_lists = make_lists(every_backend, "bxx")
    expected = run_reference(reference.Lion, tensor_lists, ["exp_avg"], 1, lr=0.01, betas=(0.9, 0.99), weight_decay=0.1)
    apply(ops.multi_tensor_lion, make_overflow_flag(every_backend, 1), tensor_lists, 0.01, 0.9, 0.99, 1, 0.1)
    assert_all_close(tensor_lists[1:], expected)


@pytest.mark.parametrize("with_master", [False, True])
def test_adam_capturable(device, with_master):
    op = ops.multi_tensor_adam_capturable_master if with_master else ops.multi_tensor_adam_capturable
    tensor_lists = make_lists(device, "hhxvx" if with_master else "xxxv")
    before, weights = copy_to_fp64(tensor_lists), tensor_lists[4 if with_master else 1]
    expected = run_reference_adam([tensor_lists[0], weights, *tensor_lists[2:4]], grad_factor=2**-10)
    lr, step, inv_scale = (torch.tensor(x, device=device) for x in (1e-2, 3, 2**-10))
    arguments = (lr, *ADAM_ARGUMENTS[1:4], step.int(), *ADAM_ARGUMENTS[5:], inv_scale)
    apply(op, make_overflow_flag(device, 1), tensor_lists, *arguments)
    assert_identical(copy_to_fp64(tensor_lists), before)
    apply(op, make_overflow_flag(device), tensor_lists, *arguments)
    assert_all_close([weights, *tensor_lists[2:4]], expected)
    assert_identical(tensor_lists[1], [w.to(tensor_lists[1][0].dtype) for w in weights])
    assert_rounded(tensor_lists[0], [g * 2**-10 for g in before[0]])


@pytest.mark.parametrize("dtype_codes", ["xxx", "hxxh"])
@pytest.mark.parametrize(
    ("momentum", "dampening", "nesterov", "first_run", "wd_after_momentum"),
    [(0, 0, 0, 0, 0), (0.9, 0.2, 0, 0, 0), (0.9, 0.2, 0, 1, 0), (0.9, 0, 1, 0, 1)],
)
def test_sgd(device, dtype_codes, momentum, dampening, nesterov, first_run, wd_after_momentum):
    tensor_lists, arguments = (
        make_lists(device, dtype_codes),
        (0.1, momentum, dampening, 0.01, nesterov, first_run, wd_after_momentum, 0.5),
    )
    before = copy_to_fp64(tensor_lists)
    apply(ops.multi_tensor_sgd, make_overflow_flag(device, 1), tensor_lists, *arguments)
    assert_identical(copy_to_fp64(tensor_lists), before)
    apply(ops.multi_tensor_sgd, make_overflow_flag(device), tensor_lists, *arguments)
    for index, (g, p, m) in enumerate(zip(*before[:3], strict=True)):
        d = 0.5 * g + (0 if wd_after_momentum else 0.1 * p)
        if momentum:
            m = d if first_run else momentum * m + (1 - dampening) * d
            d = d + momentum * m if nesterov else m
        assert_close(
            [tensor_lists[1][index], tensor_lists[2][index]],
            [p - 0.01 * (d + (0.1 * p if wd_after_momentum else 0)), m],
        )
    if len(tensor_lists) == 4:
        assert_identical(tensor_lists[3], [p.half() for p in tensor_lists[1]])


@pytest.mark.parametrize("mode", [0, 1])
def test_adagrad(device, mode):
    tensor_lists = make_lists(device, "xxv")
    before = copy_to_fp64(tensor_lists)
    apply(ops.multi_tensor_adagrad, make_overflow_flag(device, 1), tensor_lists, 0.01, 1e-3, mode, 0.1)
    for index, (g, p, h) in enumerate(zip(*before, strict=True)):
        g = g + (1 - mode) * 0.1 * p
        h = h + g * g
        assert_close(
            [tensor_lists[1][index], tensor_lists[2][index]], [p - 0.01 * (g / (h.sqrt() + 1e-3) + mode * 0.1 * p), h]
        )


@pytest.mark.parametrize(("mode", "norm_type", "averaging"), [(0, 2, 0), (1, 0, 1)])
@pytest.mark.compute_sanitizer
def test_novograd(device, mode, norm_type, averaging):
    tensor_lists, norms, buffer = (
        make_lists(device, "xxx", [5, 8200]),
        torch.tensor([2.0, 3.0], device=device),
        make_overflow_flag(device),
    )
    extra = [{"v": n ** max(norm_type, 1)} for n in norms.tolist()]
    settings = {
        "lr": 0.1,
        "betas": (0.9, 0.8),
        "weight_decay": 0.1,
        "bias_correction": True,
        "grad_averaging": averaging,
    }
    expected = run_reference(
        reference.NovoGrad,
        tensor_lists,
        ["exp_avg", "v"],
        3,
        1,
        extra,
        reg_inside_moment=mode == 0,
        norm_type=norm_type,
        **settings,
    )
    arguments = (norms, 0.1, 0.9, 0.8, 1e-8, 3, 1, 0.1, averaging, mode, norm_type)
    apply(ops.multi_tensor_novograd, buffer, tensor_lists, *arguments)
    assert_all_close([*tensor_lists[1:], [norms ** max(norm_type, 1)]], expected)
    assert buffer.item() == 0
    tensor_lists[0][1][-1] = math.nan
    apply(ops.multi_tensor_novograd, buffer, tensor_lists, *arguments)
    assert (buffer.item(), norms.isnan().tolist()) == (1, [False, True])


def run_reference_lamb(tensor_lists, grad_factor, decay=0.1, mode=1, averaging=1, nvlamb=False):
    settings = {
        "lr": 0.01,
        "betas": (0.9, 0.99),
        "weight_decay": decay,
        "adam_w_mode": mode,
        "grad_averaging": averaging,
    }
    return run_reference(
        reference.Lamb, tensor_lists, ["exp_avg", "exp_avg_sq"], 3, grad_factor, use_nvlamb=nvlamb, **settings
    )


@pytest.mark.parametrize(
    ("decay", "mode", "averaging", "nvlamb", "limit"),
    [(0.1, 1, 1, False, 1), (0.1, 0, 0, False, 0), (0, 1, 1, False, 9), (0, 1, 1, True, 1)],
)
def test_lamb_does_not_modify_the_gradients(device, decay, mode, averaging, nvlamb, limit):
    tensor_lists = make_lists(device, "xxxv")
    grads, expected = (
        copy_to_fp64(tensor_lists)[0],
        run_reference_lamb(tensor_lists, 0.25 if limit == 1 else 1, decay, mode, averaging, nvlamb),
    )
    norm = torch.tensor([4.0], device=device)
    apply(
        ops.multi_tensor_lamb,
        make_overflow_flag(device),
        tensor_lists,
        0.01,
        0.9,
        0.99,
        1e-6,
        3,
        1,
        decay,
        averaging,
        mode,
        norm,
        limit,
        nvlamb,
    )
    assert_all_close(tensor_lists, [grads, *expected])


def test_lamb_mp(device):
    tensor_lists, buffer = make_lists(device, "hxxvh"), make_overflow_flag(device)
    expected = run_reference_lamb(tensor_lists, 1 / 8 / 4)
    lr, step, norm, limit, found_inf, inv_scale = (
        torch.tensor([x], device=device) for x in (0.01, 3, 32.0, 8.0, 1.0, 1 / 8)
    )
    arguments = (lr, 0.9, 0.99, 1e-6, step, 1, 0.1, 1, 1, norm, limit, False, found_inf, inv_scale)
    apply(ops.multi_tensor_lamb_mp, buffer, tensor_lists, *arguments)
    assert_all_close(tensor_lists[1:4], expected)
    assert_identical(tensor_lists[4], [p.half() for p in tensor_lists[1]])
    tensor_lists[0][-1][7] = math.inf
    before = copy_to_fp64(tensor_lists)
    apply(ops.multi_tensor_lamb_mp, buffer, tensor_lists, *arguments)
    assert buffer.item() == 1
    assert_identical(copy_to_fp64(tensor_lists), before)


def test_lamb_in_two_stages(device):
    tensor_lists = make_lists(device, "xxxvx")
    expected = run_reference_lamb(tensor_lists, 0.25)
    decays = torch.full((len(SIZES),), 0.1, device=device)
    apply(
        ops.multi_tensor_lamb_stage1_cuda,
        None,
        tensor_lists,
        decays,
        2,
        0.9,
        0.99,
        1e-6,
        torch.tensor([4.0], device=device),
        1.0,
    )
    norms = [apply(ops.multi_tensor_l2norm, None, [tensor_lists[k]], True)[1] for k in (1, 4)]
    apply(ops.multi_tensor_lamb_stage2_cuda, None, [tensor_lists[1], tensor_lists[4]], *norms, 0.01, 0.1, False)
    assert_all_close(tensor_lists[1:4], expected)


def test_update_scale_hysteresis(device):
    scale, growth_tracker, hysteresis_tracker = (
        torch.tensor([2.0**126], device=device),
        make_overflow_flag(device),
        make_overflow_flag(device, 2),
    )
    log2_scales = []
    for overflow in [0, 0, 0, 0, 1, 1, 1, 0, 1, 0, 0]:
        found_inf = torch.tensor([float(overflow)], device=device)
        assert (
            ops.update_scale_hysteresis(scale, growth_tracker, hysteresis_tracker, found_inf, 2.0, 0.25, 2, 2) is scale
        )
        log2_scales.append(math.log2(scale.item()))
    assert log2_scales == [126, 127, 127, 127, 127, 125, 123, 123, 123, 123, 124]


def test_writes_increment_the_version_counter(device):
    tensor_lists = make_lists(device, "xxxv", [4])
    apply(ops.multi_tensor_adam, None, tensor_lists, *ADAM_ARGUMENTS)
    unmodified = make_lists(device, "xxxv", [4])
    assert [tensors[0]._version - new[0]._version for tensors, new in zip(tensor_lists, unmodified, strict=True)] == [
        0,
        1,
        1,
        1,
    ]


def test_complex_values_and_their_lazy_conjugates(device):
    z = torch.randn(300, dtype=torch.complex64, device=device)
    out = torch.empty_like(z)
    apply(ops.multi_tensor_scale, None, [[z.conj()], [out]], 2.0)
    assert_identical(out, 2 * z.conj())
    assert_close([apply(ops.multi_tensor_l2norm, None, [[z]])[0]], [z.norm()])
