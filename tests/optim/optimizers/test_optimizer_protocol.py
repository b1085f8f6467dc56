"""The torch.optim.Optimizer interface."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch.optim import lr_scheduler

import fused_optim as fo
from fused_optim.compat import apex, colossalai, deepspeed, msamp
from fused_optim.compat.bitsandbytes import optim as bnb
from tests.support.assertions import assert_close, assert_identical
from tests.support.optimizers import OPTIMIZERS
from tests.support.training import clone_params, get_params, make_params, save_and_load, set_grads, take_snapshot, train

ADAPTERS = [
    *(getattr(apex.optimizers, name) for name in apex.optimizers.__all__),
    colossalai.FusedAdam,
    colossalai.HybridAdam,
    *(getattr(deepspeed, name) for name in deepspeed.__all__),
    bnb.PagedAdamW8bit,
    bnb.Lion8bit,
    bnb.LAMB,
    bnb.RMSprop8bit,
    bnb.Adagrad32bit,
    msamp.LBAdamW,
    msamp.LBAdam,
    msamp.DSAdam,
]
parametrize_classes = pytest.mark.parametrize(
    "factory",
    [*OPTIMIZERS.values(), *ADAPTERS],
    ids=[*OPTIMIZERS, *(f"{each.__module__.split('.')[2]}.{each.__name__}" for each in ADAPTERS)],
)


@parametrize_classes
def test_scheduled_lr_reaches_the_kernel(factory):
    optimizer, unscheduled = (
        train(factory(make_params([4100]), lr=0.01), getattr(factory, "first_update_step", 1) - 1) for _ in range(2)
    )
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: float(step != 1))
    has_changed = []
    for step in range(3):
        before = get_params(optimizer)[0].clone()
        train(optimizer, [step])
        scheduler.step()
        has_changed.append(not torch.equal(before, get_params(optimizer)[0]))
    # With lr=0, schedule-free still averages the weights, and Adafactor's momentum includes the earlier lr.
    updates_at_zero_lr = factory in (OPTIMIZERS["schedule_free"], OPTIMIZERS["adafactor"])
    assert has_changed == [True, updates_at_zero_lr, True]
    train(unscheduled, 3)
    assert not torch.equal(get_params(optimizer)[0], get_params(unscheduled)[0])


@parametrize_classes
def test_closure_runs_between_the_step_hooks(factory):
    (p,), calls = make_params([5]), []
    train(fo.FusedAdam(make_params([1])), 1)  # After a parent class has stepped, torch has wrapped its `step` too.
    optimizer = train(factory([p], lr=0.01), getattr(factory, "first_update_step", 1) - 1)
    optimizer.zero_grad()
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        loss = p.square().sum()
        loss.backward()
        calls.append(loss)
        return loss

    with torch.no_grad():
        loss = optimizer.step(closure)
    assert calls == ["before", loss, "after"]
    assert p.square().sum() < loss


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_without_gradients_changes_nothing(name):
    optimizer = train(OPTIMIZERS[name](make_params([(3, 5)])), 1)
    optimizer.zero_grad()
    before = take_snapshot(optimizer)
    optimizer.step()
    assert_identical(take_snapshot(optimizer), before)


@parametrize_classes
def test_zero_grad(factory):
    optimizer = train(factory(make_params([5]), lr=0.01), 1)
    (p,) = get_params(optimizer)
    grad = p.grad
    optimizer.zero_grad(set_to_none=False)
    assert p.grad is grad and not grad.any()
    optimizer.zero_grad(set_to_none=True)
    assert p.grad is None
    p.grad = torch.ones(5)
    optimizer.zero_grad()
    assert not p.grad.any() if factory in (msamp.LBAdamW, msamp.LBAdam) else p.grad is None


@parametrize_classes
@pytest.mark.parametrize(
    "copy_optimizer", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))], ids=["deepcopy", "pickle"]
)
def test_a_copy_continues_bitwise_identically(factory, copy_optimizer):
    original = factory(make_params([4100, 3], dtype=torch.bfloat16), lr=0.01, max_grad_norm=5.0, master_weights=True)
    lr_scheduler.LambdaLR(original, lambda step: 1)  # This assigns an instance attribute `step`, bound to `original`.
    clone = copy_optimizer(train(original, 2))
    expected = take_snapshot(train(original, range(2, 4)))
    del original
    assert_identical(take_snapshot(train(clone, range(2, 4))), expected)


@parametrize_classes
def test_resume_is_bit_exact(factory):
    def create_optimizer(params):
        return factory([{"params": params[:2]}, {"params": []}, {"params": params[2:], "lr": 0.02}], lr=0.01)

    def run_steps(optimizer, steps):
        for step in steps:
            set_grads(get_params(optimizer), step)
            if step % 2:
                get_params(optimizer)[1].grad = None
            optimizer.step()
        return optimizer

    first = run_steps(create_optimizer(make_params([8193, 7, 5])), range(5))
    resumed = create_optimizer(clone_params(get_params(first)))
    resumed.load_state_dict(save_and_load(first.state_dict()))
    assert_identical(get_params(run_steps(resumed, range(5, 8))), get_params(run_steps(first, range(5, 8))))


def test_each_parameter_counts_its_own_steps(device):
    fused, reference = (
        fo.FusedAdamW(make_params([9, 9], device)),
        torch.optim.AdamW(make_params([9, 9], dtype=torch.float64)),
    )
    for optimizer in (fused, reference):
        for step in range(1, 7):
            set_grads(get_params(optimizer), step)
            if step % 3:
                get_params(optimizer)[1].grad = None
            optimizer.step()
    assert [fused.state[p]["step"].item() for p in get_params(fused)] == [6, 2]
    assert_close(get_params(fused), get_params(reference), atol=0, rtol=1e-6)


@pytest.mark.parametrize("tensor_lr", [False, True])
def test_added_groups_and_scheduled_betas_match_torch(device, tensor_lr):
    def run_steps(optimizer_class, params):
        optimizer = optimizer_class(
            [("first", params[0])], lr=torch.tensor(0.1, device=params[0].device) if tensor_lr else 0.1
        )
        train(optimizer, 2)
        optimizer.add_param_group({"params": [("second", params[1])], "weight_decay": 0.5, "amsgrad": True})
        scheduler = lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2], total_steps=10)
        for step in range(6):
            train(optimizer, [step])
            scheduler.step()
        return params

    assert_close(
        run_steps(fo.FusedAdamW, make_params([9, 300], device)), run_steps(torch.optim.AdamW, make_params([9, 300]))
    )


def test_a_capturable_lr_can_be_replaced_and_restored(device):
    optimizer = fo.FusedAdamW(make_params([3], device), lr=0.125, capturable=True)
    (group,) = optimizer.param_groups
    original_lr, group["lr"] = group["lr"], 0.25
    train(optimizer, 1)
    assert (original_lr, group["lr"], group["lr"].device.type) == (0.125, 0.25, device)
    group["lr"] = original_lr
    assert train(optimizer, 1).param_groups[0]["lr"] is original_lr
    optimizer.load_state_dict(train(torch.optim.AdamW(make_params([3]), lr=0.5), 1).state_dict())
    assert optimizer.param_groups[0]["lr"].device.type == device


def test_autograd_detects_a_step_between_forward_and_backward():
    (p,) = make_params([3])
    loss = p.square().sum()
    train(fo.FusedAdamW([p]), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_externally_assigned_state_is_used(device):
    fused, reference = fo.FusedAdamW(make_params([9], device)), train(torch.optim.AdamW(make_params([9])), 2)
    (p,), (q,) = get_params(fused), get_params(reference)
    p.data.copy_(q)
    state = fused.state[p]
    state.update(copy.deepcopy(reference.state[q]), step=2, note="kept")
    assert_close(get_params(train(fused, [2])), get_params(train(reference, [2])))
    assert fused.state[p] is state and state["note"] == "kept"


def test_parameters_can_be_replaced_and_subclassed():
    class Tagged(torch.nn.Parameter):
        pass

    optimizer = fo.FusedSGD(make_params([3]), lr=1.0)
    for size in (4, 5):
        optimizer.param_groups[0]["params"] = [Tagged(torch.zeros(size))]
        (p,) = get_params(train(optimizer, 1))
        assert torch.equal(p, -p.grad)


def test_torch_compile_of_a_training_step_matches_eager():
    def run_steps(wrap):
        (p,) = make_params([300])
        optimizer, scaler = fo.FusedAdamW([p], lr=0.1, max_grad_norm=1.0), fo.GradScaler("cpu")

        @wrap
        def step():
            optimizer.zero_grad()
            scaler.scale(p.sin().sum()).backward()
            scaler.step(optimizer)
            scaler.update()

        for _ in range(3):
            step()
        return take_snapshot(optimizer)

    assert_identical(run_steps(torch.compile(backend="aot_eager")), run_steps(lambda step: step))


def test_torch_optim_conformance_inputs():
    # Importing that data freezes torch.backends for the whole process.
    subprocess.run([sys.executable, "-m", "tests.support.conformance"], check=True)


def test_a_wrapper_with_a_copy_of_the_attributes_steps_with_its_own_groups():
    param = torch.zeros(1)
    param.grad = torch.ones(1)
    original, wrapper = fo.FusedSGD([param], lr=0.5), object.__new__(fo.FusedSGD)
    vars(wrapper).update(vars(original))
    del original
    wrapper.load_state_dict(fo.FusedSGD([param], lr=0.125).state_dict())
    wrapper.step()
    assert param.item() == -0.125


def test_state_is_created_in_the_order_of_the_parameters_and_only_if_all_are_valid():
    params = [torch.zeros(2, dtype=torch.bfloat16), torch.zeros(2), torch.zeros(2)]
    optimizer = fo.FusedAdamW([{"params": params, "step": "warmup"}])
    optimizer.state[params[2]] = {"exp_avg": torch.zeros(3)}
    with pytest.raises(ValueError, match="exp_avg"):
        train(optimizer, 1)
    assert len(optimizer.state) == 1
    optimizer.state.clear()
    saved = train(optimizer, 1).state_dict()
    assert list(saved["state"]) == [0, 1, 2]
    optimizer.load_state_dict(saved)  # The group's "step" is the user's key, and not apex's count.


def test_a_step_that_backward_has_begun_cannot_end_inside_use_ema():
    params = make_params([2, 2])
    optimizer = fo.FusedSGD(params, ema_decay=0.9)
    optimizer.step_in_backward(defer=params[1:])
    torch.stack(params).sum().backward()
    with optimizer.use_ema(), pytest.raises(RuntimeError, match="use_ema"):
        optimizer.step()
