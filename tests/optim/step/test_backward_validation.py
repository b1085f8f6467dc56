"""Any use in which `step_in_backward` would differ from the ordinary step raises an error that names the fix."""

import pickle
from contextlib import contextmanager

import pytest
import torch
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import fused_optim as fo
from fused_optim.compat.apex.optimizers import FusedAdam as ApexAdam
from tests.support.assertions import assert_identical
from tests.support.backward_models import compute_loss, create_model, train_model
from tests.support.training import make_params, take_snapshot


@pytest.fixture
def model_and_optimizer():
    optimizer = fo.FusedAdamW((model := create_model()).parameters())
    optimizer.step_in_backward(bucket_bytes=4000)
    train_model(model, optimizer, 1)
    return model, optimizer


@contextmanager
def expect_error_without_writes(optimizer, message):
    before = take_snapshot(optimizer)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        yield
    assert_identical(take_snapshot(optimizer), before)


class CustomTakeStep(fo.FusedAdamW):
    def take_step(self, closure, gate):
        return super().take_step(closure, gate)


@pytest.mark.parametrize(
    ("optimizer_class", "options", "message"),
    [
        (fo.FusedAdamW, {"max_grad_norm": 1.0}, "max_grad_norm.*adaptive_clipping"),
        (fo.FusedAdamW, {"skip_nonfinite": True}, "skip_nonfinite_tensors"),
        (fo.FusedProdigy, {}, "FusedProdigy.*all tensors together"),
        (ApexAdam, {}, "own take_step"),
        (CustomTakeStep, {}, "prepare_backward"),
    ],
)
def test_an_optimizer_that_needs_all_gradients_raises_and_installs_no_hooks(optimizer_class, options, message):
    optimizer = optimizer_class((model := create_model()).parameters(), **options)
    with expect_error_without_writes(optimizer, message):
        optimizer.step_in_backward()
    assert not optimizer.steps_in_backward and not model.head.weight._post_accumulate_grad_hooks


def test_invalid_arguments_raise_and_change_nothing(model_and_optimizer):
    model, optimizer = model_and_optimizer
    for bucket_bytes_value in (-1, 1.5, True):
        with expect_error_without_writes(optimizer, "bucket_bytes"):
            optimizer.step_in_backward(bucket_bytes=bucket_bytes_value)
    with expect_error_without_writes(optimizer, "not a parameter"):
        optimizer.step_in_backward(defer=torch.ones(1))
    with expect_error_without_writes(optimizer, "another optimizer"):
        fo.FusedSGD(model.parameters(), lr=0.1).step_in_backward()
    with expect_error_without_writes(optimizer, "outside"), optimizer.accumulate():
        optimizer.step_in_backward(False)
    optimizer.step_in_backward(bucket_bytes=0)
    assert len(model.head.weight._post_accumulate_grad_hooks) == 1


def test_invalid_parameters_raise_before_backward():
    (fp32_param,), (fp64_param,) = make_params([(3,)]), make_params([(3,)], dtype=torch.float64)
    for other, message in ((fp64_param, "float64"), (fp32_param.detach().requires_grad_(), "share memory")):
        with pytest.raises((TypeError, ValueError), match=message):
            fo.FusedAdamW([fp32_param, other]).step_in_backward()


def test_a_rejected_launch_does_not_start_a_step(model_and_optimizer):
    model, optimizer = model_and_optimizer
    optimizer.param_groups[0]["lr"] = None
    with expect_error_without_writes(optimizer, "lr"):
        compute_loss(model, 0).backward()
    optimizer.param_groups[0]["lr"] = 0.1
    optimizer.zero_grad()
    train_model(model, optimizer, 1)


def test_clipping_enabled_later_raises(model_and_optimizer):
    model, optimizer = model_and_optimizer
    optimizer.max_grad_norm = 1.0
    with expect_error_without_writes(optimizer, "max_grad_norm"):
        compute_loss(model, 0).backward()


@pytest.mark.parametrize("scaler_class", [torch.amp.GradScaler, fo.GradScaler, ShardedGradScaler])
def test_loss_scaling_raises_unless_disabled(model_and_optimizer, scaler_class):
    model, optimizer = model_and_optimizer
    with expect_error_without_writes(optimizer, "loss scaling.*bf16"):
        scaler_class("cpu").scale(compute_loss(model, 0)).backward()
    optimizer.zero_grad()
    disabled_scaler = scaler_class("cpu", enabled=False)
    disabled_scaler.scale(compute_loss(model, 0)).backward()
    disabled_scaler.step(optimizer)


def test_a_scaler_of_another_model_is_allowed(model_and_optimizer):
    other, scaler = create_model(), torch.amp.GradScaler("cpu")
    scaler.scale(compute_loss(other, 0)).backward()
    train_model(*model_and_optimizer, 1)


@pytest.mark.parametrize("clears", [False, True])
def test_a_second_backward_raises(model_and_optimizer, clears):
    model, optimizer = model_and_optimizer
    compute_loss(model, 0).backward()
    if clears:
        model.zero_grad()
    with expect_error_without_writes(optimizer, r"optimizer.accumulate\(\)"):
        compute_loss(model, 0).backward()


@pytest.mark.parametrize(
    "use_gradients",
    [
        lambda params: torch.nn.utils.clip_grad_norm_(params, 1.0),
        lambda params: torch.nn.utils.clip_grad_value_(params, 1.0),
        lambda params: fo.clip_grad_norm_(params, 1.0),
        lambda params: [p.grad.data.div_(2) for p in params if p.grad is not None],
        lambda params: fo.FusedSGD(params, lr=0.1).step(),
    ],
)
def test_any_use_of_a_freed_gradient_raises(device, use_gradients):
    optimizer = fo.FusedAdamW((model := create_model(device)).parameters())
    optimizer.step_in_backward()
    compute_loss(model, 0).backward()
    with expect_error_without_writes(optimizer, "freed it.*adaptive_clipping|FreedGradient"):
        use_gradients(list(model.parameters()))
    optimizer.step()


@pytest.mark.parametrize("change", [{"lr": 0.5}, {"betas": (0.5, 0.9)}])
def test_changing_settings_between_backward_and_step_raises(model_and_optimizer, change):
    model, optimizer = model_and_optimizer
    compute_loss(model, 0).backward()
    optimizer.param_groups[0].update(change)
    with expect_error_without_writes(optimizer, "between backward and step"):
        optimizer.step()
    compute_loss(model, 0).backward()
    optimizer.param_groups[0].update(pickle.loads(pickle.dumps(change)))
    optimizer.step()


def test_zero_grad_discards_only_unapplied_gradients(model_and_optimizer):
    model, optimizer = model_and_optimizer
    before = take_snapshot(optimizer)
    with optimizer.accumulate():
        compute_loss(model, 0).backward()
    optimizer.zero_grad()
    optimizer.step()
    assert_identical(take_snapshot(optimizer), before)
    compute_loss(model, 0).backward()
    with expect_error_without_writes(optimizer, "after step"):
        optimizer.step_in_backward(False)
    with expect_error_without_writes(optimizer, "cannot discard"):
        optimizer.zero_grad()
    train_model(model, optimizer, 1)
    with expect_error_without_writes(optimizer, "set_to_none=True"):
        optimizer.zero_grad(set_to_none=False)


def test_backward_raises_inside_use_ema_and_in_eval_mode():
    optimizer = fo.FusedAdamW((model := create_model()).parameters(), ema_decay=0.9)
    optimizer.step_in_backward()
    train_model(model, optimizer, 1)
    with expect_error_without_writes(optimizer, "use_ema"), optimizer.use_ema():
        compute_loss(model, 0).backward()
    optimizer = fo.FusedAdamWScheduleFree((model := create_model()).parameters())
    optimizer.step_in_backward()
    with expect_error_without_writes(optimizer, "eval mode"):
        compute_loss(model, 0).backward()


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: setattr(model.head.weight, "grad", None),
        lambda model: setattr(model.head.weight, "grad", torch.zeros(20, 24)),
        lambda model: setattr(model.head.weight.grad, "data", torch.zeros(20, 24)),
        lambda model: model.zero_grad(),
    ],
)
def test_replacing_a_freed_gradient_raises(model_and_optimizer, edit):
    model, optimizer = model_and_optimizer
    compute_loss(model, 0).backward()
    with expect_error_without_writes(optimizer, "grad was replaced|incompatible tensor type"):
        edit(model)
        optimizer.step()


def test_a_scaler_subclass_that_is_defined_later_raises(model_and_optimizer):
    class CustomScaler(torch.amp.GradScaler):
        def scale(self, loss):
            return loss * 8

    model, optimizer = model_and_optimizer
    with expect_error_without_writes(optimizer, "loss scaling"):
        CustomScaler("cpu").scale(compute_loss(model, 0)).backward()
