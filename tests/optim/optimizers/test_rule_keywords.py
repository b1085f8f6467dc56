"""Each keyword of a user's rule is a hyperparameter, whatever its name and whichever constructor the class inherits."""

import pytest
import torch

import fused_optim as fo
import mta
from tests.support.assertions import assert_close
from tests.support.training import clone_params, get_params, make_params, save_and_load, train


def create_subclass(base, rule):
    return type("Users", (base,), {"rule": staticmethod(rule)})


def make_weights(count):
    weights = [torch.zeros(1) for _ in range(count)]
    for weight in weights:
        weight.grad = torch.ones(1)
    return weights


@pytest.mark.parametrize("base", [fo.FusedAdamW, fo.FusedSGD, fo.FusedLion, fo.FusedRMSprop, fo.FusedLAMB])
def test_an_added_keyword_is_a_hyperparameter(base):
    optimizer_class = create_subclass(base, lambda grad, param, state, *, scale=2.0: scale * grad)
    weights = make_weights(4)
    optimizer_class(weights[:1], lr=1.0).step()
    groups = [{"params": weights[1:3]}, {"params": weights[3:], "scale": 5.0}]
    optimizer = optimizer_class(groups, lr=1.0, scale=3.0)
    optimizer.override(weights[2], scale=4.0)
    optimizer.step()
    assert torch.cat(weights).tolist() == [-2, -3, -4, -5]

    weights = make_weights(3)
    resumed = optimizer_class([{"params": weights[:2]}, {"params": weights[2:]}], lr=1.0)
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    resumed.step()
    assert torch.cat(weights).tolist() == [-3, -4, -5]


def test_an_added_keyword_without_a_default_is_required():
    optimizer_class = create_subclass(fo.FusedAdamW, lambda grad, param, state, *, scale: scale * grad)
    with pytest.raises(TypeError, match="needs a value for scale"):
        optimizer_class(make_weights(1))
    optimizer_class(weights := make_weights(1), lr=1.0, scale=3).step()
    assert weights[0] == -3


@pytest.mark.parametrize(
    ("name", "default", "value"),
    [
        ("norm_type", "rms", "max"),
        ("momentum", "heavy", "nesterov"),
        ("dampening", 2.0, 3.0),
        ("betas", 0.5, 7.0),
        ("max_unorm", 0.0, 1e-3),
        ("percentile_clipping", 99.5, 0.5),
    ],
)
def test_a_rule_may_use_any_name(name, default, value):
    rule = eval(f"lambda grad, param, state, *, {name}={default!r}: grad * (2 if {name} == {value!r} else 1)")
    optimizer_class = create_subclass(fo.FusedOptimizer, rule)
    weights = [weight.add_(1) for weight in make_weights(2)]
    optimizer_class([{"params": weights[:1]}, {"params": weights[1:], name: value}], lr=1.0).step()
    assert torch.cat(weights).tolist() == [0, -1]


def test_a_keyword_cannot_have_the_name_of_an_alias():
    with pytest.raises(mta.RuleError, match="cannot be named 'adam_w_mode'"):
        create_subclass(fo.FusedAdam, lambda grad, param, state, *, adam_w_mode=True: grad)(make_weights(1))


@pytest.mark.parametrize("is_decoupled", [False, True])
def test_adam_takes_torchs_keyword_for_the_decay_mode(is_decoupled):
    params, settings = make_params([(5, 3)]), {"lr": 0.1, "weight_decay": 0.5, "decoupled_weight_decay": is_decoupled}
    reference = train(torch.optim.Adam(clone_params(params, torch.float64), **settings), 3)
    assert_close(get_params(train(fo.FusedAdam(params, **settings), 3)), get_params(reference))
    assert fo.FusedLAMB(params, **settings).param_groups[0]["decoupled_weight_decay"] is is_decoupled


@pytest.mark.parametrize("optimizer_class", [fo.FusedAdam, fo.FusedLAMB])
def test_contradictory_decay_modes_raise(optimizer_class):
    with pytest.raises(ValueError, match="contradicts adam_w_mode=False"):
        optimizer_class(make_weights(1), adam_w_mode=False, decoupled_weight_decay=True)
