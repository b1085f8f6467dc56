"""AdEMAMix, StableAdamW, schedule-free AdamW, Prodigy, Adafactor and CAME, against the packages that they follow."""

import inspect
import itertools
from functools import partial, update_wrapper

import pytest
import torch

import fused_optim as fo
from tests.support import reference
from tests.support.assertions import assert_close
from tests.support.optimizers import set_train_mode
from tests.support.reference_cases import (
    CASES,
    SETTINGS,
    SHAPES,
    assert_matches_reference,
    create_fused_optimizer,
    train_on_quadratic,
)
from tests.support.training import clone_params, get_params, make_params, save_and_load, train

PACKAGES = {
    "AdEMAMix": "bitsandbytes.optim",
    "StableAdamW": "optimi",
    "AdamWScheduleFree": "schedulefree",
    "Prodigy": "prodigyopt",
    "Adafactor": "transformers.optimization",
    "CAME": "came_pytorch",
}
parametrize_cases = pytest.mark.parametrize(("name", "index"), [case for case in CASES if case[0] in PACKAGES])


def get_upstream_class(name):
    optimizer_class = getattr(pytest.importorskip(PACKAGES[name]), name)
    # With the default triton=None, optimi queries Triton about the emulator's GPU.
    return (
        update_wrapper(partial(optimizer_class, triton=False), optimizer_class)
        if name == "StableAdamW"
        else optimizer_class
    )


@pytest.mark.parametrize("name", PACKAGES)
def test_signature_matches_upstream(name):
    def get_positional_arguments(optimizer_class):
        parameters = inspect.signature(optimizer_class).parameters.values()
        return [
            (argument.name, argument.default)
            for argument in parameters
            if argument.kind is argument.POSITIONAL_OR_KEYWORD
        ]

    assert get_positional_arguments(getattr(fo, f"Fused{name}")) == get_positional_arguments(get_upstream_class(name))


@parametrize_cases
def test_update_matches_upstream(name, index):
    # bitsandbytes has no kernels for fp64.
    assert_matches_reference(
        name, index, get_upstream_class(name), exact=reference.AdEMAMix if name == "AdEMAMix" else None
    )


def assert_resumes_from(source, target):
    target.load_state_dict(save_and_load(source.state_dict()))
    assert_close(
        *(get_params(train_on_quadratic(set_train_mode(optimizer), range(12, 18))) for optimizer in (target, source)),
        atol=1e-5,
    )


@parametrize_cases
def test_upstream_checkpoint_loads(name, index):
    params = [*make_params(SHAPES), torch.zeros(4, 3, requires_grad=True)]
    source = train_on_quadratic(set_train_mode(get_upstream_class(name)(params, **SETTINGS[name][index])), range(12))
    getattr(source, "eval", lambda: None)()
    assert_resumes_from(source, create_fused_optimizer(name, clone_params(params)))


@pytest.mark.parametrize(
    ("name", "index"), [*itertools.product(["AdamWScheduleFree", "Adafactor"], [0, 2]), ("CAME", 1)]
)
def test_checkpoint_loads_into_upstream(name, index):
    source = train_on_quadratic(create_fused_optimizer(name, make_params(SHAPES), index), range(12))
    assert_resumes_from(source, get_upstream_class(name)(clone_params(get_params(source)), **SETTINGS[name][0]))


def test_prodigy_checkpoint_with_slice_p_is_rejected():
    source = train(get_upstream_class("Prodigy")(make_params(SHAPES), slice_p=11), 2)
    with pytest.raises(ValueError, match="slice_p"):
        fo.FusedProdigy(make_params(SHAPES)).load_state_dict(source.state_dict())


def test_optimi_checkpoint_of_16_bit_weights_loads():
    source = train(get_upstream_class("StableAdamW")(make_params(SHAPES, dtype=torch.bfloat16), lr=0.01), 3)
    target = fo.FusedStableAdamW(clone_params(get_params(source)), lr=1.0)
    target.load_state_dict(save_and_load(source.state_dict()))
    assert_close(*(get_params(train(optimizer, [3])) for optimizer in (target, source)), rtol=2**-6, atol=1e-3)
    assert set(target.state[get_params(target)[0]]) == {"step", "exp_avg", "exp_avg_sq", "master_remainder"}


def test_adafactor_schedule_reports_the_upstream_lr():
    learning_rates = []
    for optimizer_class in (fo.FusedAdafactor, get_upstream_class("Adafactor")):
        optimizer = optimizer_class(make_params(SHAPES), warmup_init=True)
        schedule = pytest.importorskip("transformers.optimization").AdafactorSchedule(optimizer)
        for step in range(3):
            train(optimizer, [step])
            schedule.step()
        learning_rates.append(float(schedule.get_last_lr()[0]))
    assert learning_rates[0] == pytest.approx(learning_rates[1], rel=1e-5)
