"""Every option takes effect or raises wherever it is set, with any value type that torch accepts."""

import copy
import inspect
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

import fused_optim as fo
from fused_optim.compat import colossalai, deepspeed, msamp
from fused_optim.compat.apex import optimizers as apex
from fused_optim.compat.bitsandbytes import optim as bnb
from tests.support.assertions import assert_close, assert_identical
from tests.support.optimizers import OptimizerFactory
from tests.support.training import get_params, make_params, save_and_load, take_snapshot, train

CLASSES = [
    *(getattr(fo, name) for name in fo.__all__ if name.startswith("Fused") and name != "FusedOptimizer"),
    *(getattr(apex, name) for name in apex.__all__),
    *(getattr(deepspeed, name) for name in deepspeed.__all__),
    *(colossalai.FusedAdam, colossalai.HybridAdam, msamp.LBAdamW, msamp.LBAdam, msamp.DSAdam),
    *(bnb.Adam, bnb.LAMB, bnb.Lion, bnb.SGD, bnb.LARS, bnb.RMSprop, bnb.Adagrad),
]
# Every non-boolean argument needs a value here, so a new argument cannot go untested.
NON_DEFAULT_VALUES = {
    "decoupled_weight_decay": False,
    **dict.fromkeys(("lr", "eps", "weight_decay", "momentum", "dampening", "alpha", "lr_decay"), 0.3),
    **dict.fromkeys(("initial_accumulator_value", "trust_coefficient", "nvme_offload_fraction"), 0.3),
    **dict.fromkeys(("exp_avg_dtype", "exp_avg_sq_dtype"), torch.float32),
    **dict.fromkeys(("rho", "clip_threshold", "momentum_decay", "beta1", "beta3", "r", "weight_lr_power"), 0.3),
    **dict.fromkeys(("d0", "d_coef", "max_lr", "normuon_beta"), 0.3),
    **dict.fromkeys(("t_alpha", "t_beta3", "warmup_steps", "ns_steps", "slice_p", "growth_rate"), 2),
    **dict.fromkeys(("foreach", "kahan_sum", "triton"), True),
    **dict.fromkeys(("rank", "update_proj_gap", "scale"), 2),
    **dict.fromkeys(("precondition_frequency", "max_precond_dim"), 4),
    "shampoo_beta": 0.3,
    "data_format": "channels_last",
    "proj": "svd",
    "proj_type": "left",
    "scale_type": "tensor",
    "as_matrices": "stack",
    "row_splits": 2,
    "ns_dtype": "fp32",
    "decay_rate": -0.3,
    "ns_coefficients": (2.0, -1.5, 0.5),
    "adjust_lr_fn": "match_rms_adamw",
    "betas": (0.5, 0.6),
    "norm_type": 0,
    "optim_bits": 8,
    "min_8bit_size": 0,
    "master_weights": True,
    "max_grad_norm": 0.01,
    "max_unorm": 0.001,
    "reduced_precision_dtype": torch.bfloat16,
    "skip_nonfinite": True,
    "capturable": True,
    "differentiable": True,
}
# The settings that a class requires in addition to `base_settings`.
REQUIRED_SETTINGS = {fo.FusedAdafactor: {"relative_step": False}, fo.FusedStableAdamW: {"max_lr": 0.2}}
REQUIRED_SETTINGS |= {fo.FusedGaLore: {"rank": 3}, fo.FusedAPOLLO: {"rank": 3}}
REQUIRED_SETTINGS[fo.FusedSOAP] = {"max_precond_dim": 100}  # A merged dimension of 4,096 would take a minute.
# As in prodigyopt, the constructor copies d0 to the estimate d, so a later change has no effect.
CONSTRUCTION_ONLY = {"d0"}
IGNORED_ARGUMENTS = {"self", "params", "model_params", "args", "step", "nvme_offload_dir", "no_deprecation_warning"}


def format_class_id(optimizer_class):
    return f"{optimizer_class.__module__.removeprefix('fused_optim.')}.{optimizer_class.__name__}"


def get_non_default_arguments(optimizer_class):
    parameters = dict(inspect.signature(optimizer_class.__init__).parameters)
    if optimizer_class.__module__.endswith("msamp.optim"):
        for base in (msamp.LBAdamW, msamp.LBAdamWBase):
            extras = inspect.signature(base.__init__).parameters
            parameters |= {name: each for name, each in extras.items() if each.kind is each.KEYWORD_ONLY}
    named = [each for name, each in parameters.items() if name not in IGNORED_ARGUMENTS and "VAR" not in each.kind.name]
    shared = {
        name: NON_DEFAULT_VALUES[name] for name in ("max_grad_norm", "skip_nonfinite", "capturable", "differentiable")
    }
    return shared | {
        each.name: not each.default if isinstance(each.default, bool) else NON_DEFAULT_VALUES[each.name]
        for each in named
    }


def train_and_observe(optimizer):
    """Returns everything that an option can affect."""
    if isinstance(optimizer, fo.FusedAdamWScheduleFree):
        optimizer.train()
    train(optimizer, 3).zero_grad()
    group, params = optimizer.param_groups[0], get_params(optimizer)
    return take_snapshot(optimizer), params[0].grad is None, optimizer.grad_norm is None, torch.is_tensor(group["lr"])


@pytest.mark.parametrize("optimizer_class", CLASSES, ids=format_class_id)
def test_every_argument_takes_effect_or_raises_wherever_it_is_set(optimizer_class):
    arguments = get_non_default_arguments(optimizer_class)
    base_settings = {"lr": 0.1, "weight_decay": 0.1} | ({"momentum": 0.9} if "momentum" in arguments else {})
    base_settings |= REQUIRED_SETTINGS.get(optimizer_class, {})

    def create_params():
        needs_matrices = optimizer_class is fo.FusedMuon or OptimizerFactory(optimizer_class).shaped_state_names
        return make_params([(64, 64), (4, 5)] if needs_matrices else [4096, 5], dtype=torch.bfloat16)

    def create_with_group(change):
        return optimizer_class([{"params": create_params(), **change}], **base_settings)

    def create_and_assign(change):
        optimizer = optimizer_class(create_params(), **base_settings)
        optimizer.param_groups[0].update(change)
        return optimizer

    def create_and_override(change):
        optimizer = optimizer_class(create_params(), **base_settings)
        optimizer.override(get_params(optimizer), **change)
        return optimizer

    for name, value in arguments.items():
        try:
            expected = train_and_observe(optimizer_class(create_params(), **base_settings | {name: value}))
        except (TypeError, ValueError, RuntimeError):
            expected = None
        for create in (
            (create_with_group,)
            if name in CONSTRUCTION_ONLY
            else (create_with_group, create_and_assign, create_and_override)
        ):
            try:
                actual = train_and_observe(create({name: value}))
            except (TypeError, ValueError) as error:
                assert name in str(error) or "one entry for each moment" in str(error)
                continue
            try:
                assert expected is not None
                assert_identical(actual, expected)
            except AssertionError:
                pytest.fail(f"{name}={value} is ignored ({create.__name__})")


@pytest.mark.parametrize("optimizer_class", [fo.FusedAdam, fo.FusedAdamW])
@pytest.mark.parametrize("key", ["adam_w_mode", "decoupled_weight_decay"])
def test_a_group_selects_its_weight_decay_mode_and_keeps_it_on_resuming(optimizer_class, key):
    def create_optimizer(params):
        return optimizer_class([{"params": params, key: False}], lr=0.1, weight_decay=0.5)

    first = train(create_optimizer(make_params([9])), 2)
    resumed = create_optimizer(get_params(first))
    resumed.load_state_dict(save_and_load(first.state_dict()))
    reference = train(torch.optim.Adam(make_params([9]), lr=0.1, weight_decay=0.5), 4)
    assert_close(get_params(train(copy.deepcopy(resumed), range(2, 4))), get_params(reference))


def test_max_grad_norm_assigned_to_a_group_raises_before_any_write():
    optimizer = train(fo.FusedAdamW(make_params([9])), 1)
    before = take_snapshot(optimizer)
    optimizer.param_groups[0]["max_grad_norm"] = 0.01
    with pytest.raises(ValueError, match=r"max_grad_norm.*, but that option spans all groups"):
        optimizer.step()
    assert_identical(take_snapshot(optimizer), before)


def test_the_max_grad_norm_attribute_overrides_an_unchanged_group_value():
    optimizer = fo.FusedSGD([{"params": [torch.zeros(9)], "max_grad_norm": 1.0}], lr=1.0, max_grad_norm=1.0)
    optimizer.max_grad_norm = 0.5
    assert get_params(train(optimizer, 1))[0].norm() == pytest.approx(0.5)


def test_apex_lamb_reads_max_grad_norm_from_its_defaults():
    expected, in_defaults, in_attribute = (apex.FusedLAMB(make_params([9]), max_grad_norm=n) for n in (0.01, 1, 1))
    in_defaults.defaults["max_grad_norm"] = in_attribute.max_grad_norm = 0.01
    train(expected, 2)
    for optimizer in (in_defaults, in_attribute):
        assert_identical(take_snapshot(train(optimizer, 2)), take_snapshot(expected))


def test_saved_optim_bits_do_not_override_the_optimizers():
    saved = train(bnb.Adam(make_params([4096])), 1).state_dict()
    saved["param_groups"][0]["optim_bits"] = 32
    optimizer = bnb.Adam8bit(make_params([4096]))
    optimizer.load_state_dict(saved)
    assert train(optimizer, 1).state[get_params(optimizer)[0]]["state1"].dtype == torch.uint8


PYTHON_SETTINGS = {
    "lr": 0.125,
    "betas": (0.75, 0.875),
    "weight_decay": 0.25,
    "amsgrad": True,
    "state_format": ("int8", "bf16", "fp32"),
    "min_quantized_size": 8,
    "percentile_clipping": 50,
}


def to_omegaconf(value):
    return pytest.importorskip("omegaconf").OmegaConf.create(value)


SETTINGS_BY_TYPE = {
    "omegaconf": lambda: dict(to_omegaconf(PYTHON_SETTINGS | {"min_quantized_size": 8.0})),
    "numpy scalars": lambda: (
        {key: np.array(value)[()] for key, value in PYTHON_SETTINGS.items()} | {"lr": np.float32(0.125)}
    ),
    "numpy arrays": lambda: {key: np.array(value) for key, value in PYTHON_SETTINGS.items()},
    "tensors": lambda: (
        PYTHON_SETTINGS | {key: torch.tensor(value) for key, value in PYTHON_SETTINGS.items() if key != "state_format"}
    ),
}


@pytest.mark.parametrize("value_type", SETTINGS_BY_TYPE)
@pytest.mark.parametrize("location", ["constructor", "group", "assignment", "override"])
def test_config_values_train_save_and_load_as_python_values(value_type, location):
    params, settings = make_params([300, 5]), SETTINGS_BY_TYPE[value_type]()
    if location == "constructor":
        optimizer = fo.FusedAdamW(params, **settings)
    else:
        optimizer = fo.FusedAdamW([{"params": params} | (settings if location == "group" else {})])
    if location == "assignment":
        optimizer.param_groups[0].update(settings, initial_lr=np.float64(0.5))
    if location == "override":
        optimizer.override(params, **settings)
    expected = train(fo.FusedAdamW(make_params([300, 5]), **PYTHON_SETTINGS), 2)
    assert_identical(train(optimizer, 2).fp32_weights(), get_params(expected))
    resumed = fo.FusedAdamW(params, **PYTHON_SETTINGS)
    for each in (resumed, optimizer):
        each.load_state_dict(save_and_load(optimizer.state_dict()))
    assert_identical(take_snapshot(train(resumed, 2)), take_snapshot(train(expected, 2)))


@pytest.mark.parametrize("convert", [list, to_omegaconf, np.array, torch.tensor])
def test_assigned_betas_that_change_in_place_take_effect(convert):
    fused, reference = fo.FusedAdamW(make_params([9]), lr=0.1), torch.optim.AdamW(make_params([9]), lr=0.1)
    fused.param_groups[0]["betas"], reference.param_groups[0]["betas"] = convert([0.75, 0.5]), [0.75, 0.5]
    for optimizer in (fused, reference):
        train(optimizer, 2).param_groups[0]["betas"][0] = 0.25
        train(optimizer, 2)
    assert_close(get_params(fused), get_params(reference))


@pytest.mark.parametrize("convert", [np.float32, np.array, torch.tensor])
def test_max_grad_norm_accepts_any_numeric_type(convert):
    optimizer = train(fo.FusedSGD([torch.zeros(9)], lr=1.0, max_grad_norm=convert(0.5)), 1)
    assert get_params(optimizer)[0].norm() == pytest.approx(0.5)


@pytest.mark.parametrize("key", ["amsgrad", "stochastic_rounding", "skip_nonfinite"])
def test_a_string_for_a_boolean_option_raises(key):
    with pytest.raises(TypeError, match=key):
        fo.FusedAdamW(make_params([9]), **{key: "false"})


def test_the_negative_final_lr_of_a_linear_one_cycle_schedule_loads():
    optimizer = fo.FusedAdamW(make_params([9]))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, np.float64(0.1), 10, anneal_strategy="linear")
    for step in range(10):
        train(optimizer, [step])
        scheduler.step()
    resumed = fo.FusedAdamW(get_params(optimizer))
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    resumed.override(get_params(resumed), eps=1e-6)
    rebuilt = fo.FusedAdamW(optimizer.param_groups)
    assert rebuilt.param_groups[0]["lr"] == resumed.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"] < 0


@pytest.mark.parametrize(
    ("fused_class", "torch_class", "change"),
    [
        (fo.FusedAdamW, torch.optim.AdamW, {"weight_decay": -0.01, "lr": -0.01, "betas": (-1e-9, 0.9)}),
        (fo.FusedSGD, torch.optim.SGD, {"momentum": -1e-9, "weight_decay": -1e-9}),
        (partial(fo.FusedSGD, nesterov=True), partial(torch.optim.SGD, nesterov=True), {"momentum": 0.0}),
    ],
)
def test_scheduled_values_outside_the_constructor_range_step_as_in_torch_and_load(fused_class, torch_class, change):
    base_settings = {"momentum": 0.9} if "momentum" in change else {}
    fused, reference = (
        train(optimizer_class(make_params([9]), lr=0.1, **base_settings), 2)
        for optimizer_class in (fused_class, torch_class)
    )
    for optimizer in (fused, reference):
        optimizer.param_groups[0].update(change)
        train(optimizer, 1).load_state_dict(save_and_load(optimizer.state_dict()))
    assert_close(*(get_params(train(optimizer, 1)) for optimizer in (fused, reference)))


def test_groups_and_overrides_accept_slightly_negative_values():
    optimizer = fo.FusedSGD([{"params": [torch.zeros(9)], "weight_decay": -1e-18}])
    optimizer.override(get_params(optimizer), lr=-1e-6)
    (p,) = get_params(train(optimizer, 1))
    assert_close([p], [1e-6 * p.grad], atol=0)


def test_a_checkpoint_with_a_value_that_step_rejects_still_loads():
    optimizer = train(fo.FusedAdamW(make_params([9])), 1)
    optimizer.param_groups[0].update(betas=(0.9, 1.0), momentum="a key of the user's")
    resumed = fo.FusedAdamW(get_params(optimizer))
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    assert_identical(take_snapshot(resumed), take_snapshot(optimizer))
    with pytest.raises(ValueError, match="betas"):
        resumed.step()


def test_a_capturable_adapter_loads_before_its_lr_is_set():
    optimizer = apex.FusedAdam(make_params([9]), lr=None, capturable=True)
    optimizer.load_state_dict(save_and_load(optimizer.state_dict()))
    assert optimizer.param_groups[0]["lr"] is None


def test_the_settings_of_many_groups_are_resolved_once():
    params = make_params([1] * 1100)
    groups = [{"params": [param], "weight_decay": 1e-5 * (1 + index)} for index, param in enumerate(params)]
    optimizer = train(fo.FusedAdamW(groups), 1)
    optimizer.fp32_weights()
    optimizer.param_groups[0]["eps"] = 1e-6
    with mock.patch.object(optimizer, "rule_settings", wraps=optimizer.rule_settings) as rule_settings_spy:
        train(optimizer, 1).fp32_weights()
    assert 1 <= rule_settings_spy.call_count <= 2
