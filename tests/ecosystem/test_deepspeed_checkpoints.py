"""Checkpoints of DeepSpeed's own optimizer classes.

The real classes create the state, count the steps and save. Only their kernels, which need a compiler or a GPU, are
replaced by the reference formulas.
"""

import importlib
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from fused_optim.compat import deepspeed as adapter
from fused_optim.compat import msamp
from tests.support import reference
from tests.support.assertions import assert_close
from tests.support.training import clone_params, get_params, make_params, save_and_load, train

pytestmark = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs the ecosystem extra")


def adam_update(_, step, lr, beta1, beta2, eps, weight_decay, bias_correction, p, g, m, v):
    state = {"step": step, "exp_avg": m, "exp_avg_sq": v}
    reference.Adam([p]).update(p, g, state, lr, (beta1, beta2), eps, weight_decay, True, bias_correction, 0)
    torch._foreach_copy_([m, v], [state["exp_avg"], state["exp_avg_sq"]])


def lion_update(_, step, lr, beta1, beta2, weight_decay, p, g, m):
    state = {"exp_avg": m}
    reference.Lion([p]).update(p, g, state, lr, (beta1, beta2), weight_decay)
    m.copy_(state["exp_avg"])


def multi_tensor_adam(_, __, lists, lr, beta1, beta2, eps, step, mode, bias_correction, weight_decay):
    for g, p, m, v in zip(*lists, strict=True):
        adam_update(None, step, lr, beta1, beta2, eps, weight_decay, bias_correction, p, g, m, v)


def multi_tensor_lion(_, __, lists, lr, beta1, beta2, step, weight_decay):
    for g, p, m in zip(*lists, strict=True):
        lion_update(None, step, lr, beta1, beta2, weight_decay, p, g, m)


# Each class's module under deepspeed.ops, and the op builder that compiles its kernels.
CLASSES = {
    "DeepSpeedCPUAdam": ("adam.cpu_adam", "CPUAdamBuilder"),
    "DeepSpeedCPULion": ("lion.cpu_lion", "CPULionBuilder"),
    "FusedAdam": ("adam.fused_adam", "FusedAdamBuilder"),
    "FusedLion": ("lion.fused_lion", "FusedLionBuilder"),
}


@pytest.mark.parametrize("name", CLASSES)
def test_checkpoints_load_in_both_directions(name, monkeypatch):
    path, builder_name = CLASSES[name]
    module, builder = importlib.import_module(f"deepspeed.ops.{path}"), mock.Mock()
    for kernel in (adam_update, lion_update, multi_tensor_adam, multi_tensor_lion):
        setattr(builder().load(), kernel.__name__, kernel)
    monkeypatch.setattr(module, builder_name, builder)

    def make_upstream_optimizer():
        return getattr(module, name)(make_params([300, 5, 9]), lr=0.01, betas=(0.8, 0.9), weight_decay=0.1)

    optimizer = train(make_upstream_optimizer(), 3)
    for optimizer_class, steps in ((getattr(adapter, name), range(3, 6)), (getattr(module, name), range(6, 9))):
        saved, optimizer = save_and_load(optimizer.state_dict()), optimizer_class(clone_params(get_params(optimizer)))
        optimizer.load_state_dict(saved)
        assert_close(get_params(train(optimizer, steps)), get_params(train(make_upstream_optimizer(), steps.stop)))


def test_msamp_initialize_accepts_upstream_fused_adam():
    module, model = importlib.import_module("deepspeed.ops.adam.fused_adam"), torch.nn.Linear(4, 4)
    with mock.patch.object(module, "FusedAdamBuilder"), mock.patch.object(module, "get_accelerator"):
        upstream = module.FusedAdam(model.parameters(), lr=0.5, bias_correction=False, adam_w_mode=False)
    model, optimizer = msamp.initialize(model, upstream, "O2")
    (group,) = optimizer.param_groups
    assert type(optimizer) is msamp.DSAdam and group["params"][0] is model.weight
    assert (group["lr"], group["bias_correction"], group["decoupled_weight_decay"]) == (0.5, False, False)
