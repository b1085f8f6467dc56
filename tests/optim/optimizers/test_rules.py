"""Each optimizer against torch.optim where torch has it, and otherwise against the published formula."""

import inspect
from functools import partial

import pytest
import torch

import fused_optim as fo
from tests import cuda_emulator
from tests.support import reference
from tests.support.assertions import assert_close, compute_relative_error, flatten_tensors
from tests.support.formats import QUANTIZED_FORMATS
from tests.support.optimizers import OPTIMIZERS
from tests.support.training import clone_params, get_params, get_saved_state, make_params, set_grads, train

SHAPES = [(37, 41), (), (3,)]
optim = torch.optim

CASES = [
    (fo.FusedAdamW, optim.AdamW, {}),
    (fo.FusedAdamW, optim.AdamW, {"amsgrad": True, "betas": (0.8, 0.9), "maximize": True, "eps": 1e-2}),
    (partial(fo.FusedAdam, adam_w_mode=False), optim.Adam, {"weight_decay": 0.1}),
    (fo.FusedAdam, reference.Adam, {"bias_correction": False, "weight_decay": 0.1}),
    (fo.FusedLion, reference.Lion, {"weight_decay": 0.1}),
    (fo.FusedSGD, optim.SGD, {"weight_decay": 0.1, "maximize": True}),
    (fo.FusedSGD, optim.SGD, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    (fo.FusedSGD, optim.SGD, {"momentum": 0.9, "nesterov": True}),
    (
        partial(fo.FusedSGD, wd_after_momentum=True),
        partial(reference.DecoupledDecay, optim.SGD),
        {"momentum": 0.9, "weight_decay": 0.1},
    ),
    (fo.FusedRMSprop, optim.RMSprop, {"weight_decay": 0.1}),
    (fo.FusedRMSprop, optim.RMSprop, {"momentum": 0.5, "alpha": 0.9, "maximize": True}),
    (fo.FusedRMSprop, optim.RMSprop, {"centered": True, "eps": 1e-2}),
    (fo.FusedRMSprop, optim.RMSprop, {"centered": True, "momentum": 0.5}),
    (fo.FusedAdagrad, optim.Adagrad, {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
    (
        partial(fo.FusedAdagrad, adagrad_w_mode=True),
        partial(reference.DecoupledDecay, optim.Adagrad),
        {"weight_decay": 0.1},
    ),
]
LAYERWISE_CASES = [
    (fo.FusedLAMB, reference.Lamb, {}),
    (fo.FusedLAMB, reference.Lamb, {"adam_w_mode": False, "grad_averaging": False, "bias_correction": False}),
    (fo.FusedLAMB, reference.Lamb, {"weight_decay": 0, "use_nvlamb": False}),
    (fo.FusedLARS, reference.Lars, {"weight_decay": 0.1, "trust_coefficient": 0.5, "dampening": 0.1}),
    (fo.FusedLARS, reference.Lars, {"momentum": 0, "trust_coefficient": 0.5}),
    (fo.FusedLARS, reference.Lars, {"nesterov": True, "trust_coefficient": 0}),
    (fo.FusedNovoGrad, reference.NovoGrad, {"weight_decay": 0.1}),
    (fo.FusedNovoGrad, reference.NovoGrad, {"weight_decay": 0.1, "reg_inside_moment": False, "bias_correction": True}),
    (fo.FusedNovoGrad, reference.NovoGrad, {"norm_type": 0, "init_zero": True, "grad_averaging": True}),
    (fo.FusedAdam, reference.Adam, {"max_unorm": 0.1, "weight_decay": 0.1}),
]


def get_moments(optimizer, name):
    return [optimizer.state[p][name] for p in get_params(optimizer)]


@pytest.mark.parametrize(("fused_class", "reference_class", "settings"), CASES + LAYERWISE_CASES)
def test_error_against_fp64_is_within_twice_that_of_the_fp32_reference(
    every_backend, fused_class, reference_class, settings
):
    initial = make_params(SHAPES)
    optimizer = train(fused_class(clone_params(initial, device=every_backend), lr=1e-2, **settings), 100)
    exact, fp32 = (
        train(reference_class(clone_params(initial, dtype), lr=1e-2, **settings), 100)
        for dtype in (torch.float64, torch.float32)
    )
    assert compute_relative_error(get_params(optimizer), get_params(exact)) <= 2 * compute_relative_error(
        get_params(fp32), get_params(exact)
    )
    for name in optimizer.moments(get_params(optimizer)[0]):
        assert compute_relative_error(
            get_moments(optimizer, name), get_moments(exact, name)
        ) <= 2 * compute_relative_error(get_moments(fp32, name), get_moments(exact, name))


@pytest.mark.parametrize(
    ("fused_class", "reference_class", "settings"), [case for case in CASES if case[1] in vars(optim).values()]
)
def test_complex_parameters_match_torch(device, fused_class, reference_class, settings):
    initial = torch.randn(70, 70, dtype=torch.complex64)
    optimizer = fused_class([initial.to(device, copy=True)], lr=1e-2, state_format="int8", **settings)
    reference = reference_class([initial.clone()], lr=1e-2, **settings)
    for step in range(3):
        for each in (optimizer, reference):
            set_grads(get_params(each), step)
        (p,) = get_params(optimizer)
        p.grad = p.grad.conj().resolve_conj().conj()
        optimizer.step()
        reference.step()
    assert compute_relative_error(get_params(optimizer), get_params(reference)) < 1e-6


def test_the_optimizer_table_has_every_exported_class():
    exports = [getattr(fo, name) for name in fo.__all__]
    classes = {each for each in exports if isinstance(each, type) and issubclass(each, fo.FusedOptimizer)}
    assert {factory.optimizer_class for factory in OPTIMIZERS.values()} == classes - {fo.FusedOptimizer}


# Arguments that by design do not change the weights of a CPU parameter, or that have only one valid value.
NON_NUMERIC_ARGUMENTS = {"params", "options", "set_grad_none", "foreach", "is_paged", "min_8bit_size", "fsdp_in_use"}
NON_NUMERIC_ARGUMENTS |= {"gradient_release", "slice_p", "capturable", "no_deprecation_warning"}
# The changed value, where halving or negating the default would be invalid or have no effect.
CHANGED_VALUES = {"norm_type": 0, "optim_bits": 8, "ns_steps": 3, "growth_rate": 1.01, "decay_rate": -0.5}
CHANGED_VALUES |= {"update_proj_gap": 2}
# The settings without which an argument has no effect or is invalid, by optimizer and argument.
PREREQUISITES = {
    ("sgd", "nesterov"): {"dampening": 0},
    ("lamb", "use_nvlamb"): {"weight_decay": 0},
    ("prodigy", "safeguard_warmup"): {"lr": 0.5},
    ("adafactor", "relative_step"): {"lr": None},
    ("adafactor", "warmup_init"): {"lr": None, "relative_step": True},
    ("sparse_adam", "skip_zeros"): {"skip_zeros": False},
    ("apollo", "scale_front"): {"scale": 3.0},
    **{(name, "state_format"): {"min_quantized_size": 100} for name in ("galore", "apollo")},
    ("muon", "normuon_beta"): {"normuon": True},
    ("muon", "betas"): {"use_muon": False},
    ("muon", "eps"): {"use_muon": False},
}
# The parameter's shape, for an argument that has no effect on a matrix of shape (50, 100).
SHAPES_BY_ARGUMENT = {"precondition_1d": (50,), "merge_dims": (5, 20)}
COMMON_CHANGES = {
    "max_grad_norm": 0.1,
    "max_unorm": 1e-4,
    "percentile_clipping": 5,
    "skip_zeros": True,
    "state_format": "int8",
}


def generate_changes(optimizer_class, settings):
    """Yields (argument, value) for each boolean or numeric argument, with a value other than that in `settings`."""
    for key, parameter in inspect.signature(optimizer_class).parameters.items():
        value = settings.get(key, parameter.default)
        if key in NON_NUMERIC_ARGUMENTS:
            continue
        if key in CHANGED_VALUES:
            yield key, CHANGED_VALUES[key]
        elif key == "betas":
            yield from ((key, (*value[:index], 0.5, *value[index + 1 :])) for index in range(len(value)))
        elif isinstance(value, bool):
            yield key, not value
        elif isinstance(value, int | float):
            yield key, value / 2 if value > 1e-3 else 0.05
    yield from COMMON_CHANGES.items()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_option_changes_the_result(name):
    factory = OPTIMIZERS[name]
    baseline = factory.settings | {"weight_decay": 0.1}

    def run_steps(settings, shape):
        (p,) = make_params([shape])
        optimizer = factory([p], **settings)
        for step, size in enumerate([1, 4, 0.1, 0.01, 2, 1, 1, 1]):  # RAdam uses eps only from step 6 on.
            set_grads([p], step, size)
            p.grad += size * p.detach()  # Prodigy's estimate grows only if consecutive gradients correlate.
            p.grad.view(-1)[:10] = 0
            optimizer.step()
        return p

    ignored = []
    for key, value in generate_changes(factory.optimizer_class, baseline):
        settings = baseline | PREREQUISITES.get((name, key), {})
        if (name, key) == ("schedule_free", "max_unorm"):  # It raises.
            continue
        changed = run_steps(settings | {key: value}, shape := SHAPES_BY_ARGUMENT.get(key, (50, 100)))
        if torch.equal(changed, run_steps(baseline if key == "relative_step" else settings, shape)):
            ignored.append((key, value))
    assert not ignored


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("state_format", QUANTIZED_FORMATS)
def test_every_rule_with_every_format_and_mixed_precision(device, name, state_format):
    if device == "cuda" and cuda_emulator.is_running() and name != "adamw" and state_format != "int8":
        pytest.skip("formats and rules are independent, and each pair costs a compilation")
    initial = make_params([(70, 61)], dtype=torch.bfloat16)
    options = {"max_grad_norm": 30.0}
    quantized = train(OPTIMIZERS[name](clone_params(initial, device=device), state_format=state_format, **options), 10)
    unquantized = train(
        OPTIMIZERS[name](clone_params(initial, torch.float32), **options), 10, rounded_to=torch.bfloat16
    )
    updates = [flatten_tensors(each.fp32_weights()) - flatten_tensors(initial) for each in (quantized, unquantized)]
    if name == "lion":
        # A flipped sign changes Lion's update by 2 * lr, so this measures the fraction of flipped signs.
        flipped_fraction = (updates[0] - updates[1]).abs().mean() / (2 * 10 * quantized.defaults["lr"])
        assert flipped_fraction < {"fp8_e5m2": 0.01, "fp8_e4m3": 0.005, "int4": 0.02}.get(state_format, 0.002)
    else:
        assert compute_relative_error(updates[:1], updates[1:]) < {
            "fp8_e5m2": 0.12,
            "fp8_e4m3": 0.06,
            "int4": 0.2,
        }.get(state_format, 0.02)


@pytest.mark.parametrize("options", [{}, {"state_format": "int8"}, {"stochastic_rounding": True}], ids=str)
@pytest.mark.parametrize(
    ("optimizer_class", "grad", "expected"), [(fo.FusedLion, -0.01, 1.05), (fo.FusedAdamW, 1.0, 0.85)]
)
def test_decay_is_decoupled_and_precedes_the_update(device, optimizer_class, grad, expected, options):
    p = torch.ones(4096, device=device)
    p.grad = torch.full_like(p, grad)
    optimizer_class([p], lr=0.1, weight_decay=0.5, **options).step()
    assert_close([p], [torch.full_like(p, expected)])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_zero_gradients_leave_weights_unchanged_and_zero_weights_are_updated(device, name):
    without_gradient, zero_weight = torch.ones(300, device=device), torch.zeros(300, device=device)
    without_gradient.grad, zero_weight.grad = torch.zeros_like(without_gradient), torch.ones_like(zero_weight)
    optimizer = OPTIMIZERS[name]([without_gradient, zero_weight], weight_decay=0)
    for _ in range(OPTIMIZERS[name].first_update_step):
        optimizer.step()
    assert without_gradient.eq(1).all()
    assert zero_weight.lt(0).all()


def test_infinite_weights_and_second_moments_match_torch(device):
    fused_param = torch.tensor([-torch.inf, 1.0, 1.0], device=device)
    torch_param = fused_param.clone()
    for p, optimizer_class in ((fused_param, fo.FusedAdamW), (torch_param, optim.AdamW)):
        optimizer = optimizer_class([p], weight_decay=0)
        for grad in ([0.0, 1e30, 1.0], [0.0, 1.0, 1.0]):
            p.grad = torch.tensor(grad, device=device)
            optimizer.step()
    torch.testing.assert_close(fused_param, torch_param)


@pytest.mark.parametrize("state_format", QUANTIZED_FORMATS)
def test_centered_rmsprop_with_quantized_moments_and_a_nearly_constant_gradient(state_format):
    """The variance is 1% of the mean square, which is below the quantization error of the mean square."""
    mean, fused_param, torch_param = torch.randn(4096), torch.zeros(4096), torch.zeros(4096)
    optimizer = fo.FusedRMSprop([fused_param], 1e-3, 0.9, centered=True, state_format=state_format)
    reference = optim.RMSprop([torch_param], 1e-3, 0.9, centered=True)
    for _ in range(200):
        fused_param.grad = torch_param.grad = mean + 0.1 * torch.randn(4096)
        optimizer.step()
        reference.step()
    assert fused_param.abs().max() < 1.1 * torch_param.abs().max()
    if state_format in ("int8", "fp16", "bf16"):
        assert compute_relative_error([fused_param], [torch_param]) < 0.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_centered_rmsprop_converts_between_mean_square_and_variance(device, dtype):
    reference = train(optim.RMSprop(make_params([300], dtype=dtype), centered=True, momentum=0.5), 5)
    # Too small to be quantized, so the variance is in fp32.
    fused = fo.FusedRMSprop(clone_params(get_params(reference), device=device), state_format="int8")
    fused.load_state_dict(reference.state_dict())
    variance_key = "square_avg.grad_variance"
    for state_format, expected_key in (("int8", variance_key), ("fp32", "square_avg"), ("bf16", variance_key)):
        fused.param_groups[0]["state_format"] = state_format
        (p,), (q,) = get_params(train(fused, 3)), get_params(train(reference, 3))
        assert get_saved_state(fused).keys() == {"step", "momentum_buffer", "grad_avg", expected_key}
        assert_close([p, fused.moments(p)["square_avg"]], [q, reference.state[q]["square_avg"]])


def test_sgd_momentum_enabled_later_starts_undamped(device):
    def run_steps(optimizer_class, params):
        optimizer = train(optimizer_class(params, lr=0.1, dampening=0.5), 3)
        optimizer.param_groups[0]["momentum"] = 0.9
        return get_params(train(optimizer, 3))

    assert_close(run_steps(fo.FusedSGD, make_params([9], device)), run_steps(optim.SGD, make_params([9])))


def test_novograd_initializes_its_norm_from_the_first_nonzero_gradient(device):
    immediate, delayed = (fo.FusedNovoGrad(make_params([9], device)) for _ in range(2))
    assert_close(get_params(train(train(delayed, 2, size=0), 3)), get_params(train(immediate, 3)))
