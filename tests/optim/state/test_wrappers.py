"""A tensor subclass that wraps one plain tensor is updated as that tensor. Other wrapper subclasses raise."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import fused_optim as fo
from mta import ops
from tests.support.assertions import assert_close, assert_identical
from tests.support.marks import requires_launch_cache
from tests.support.training import clone_params, get_params, make_params, save_and_load, set_grads, train


class Wrapper(torch.Tensor):
    """Its values are `read(inner, other)`. Views of it are wrappers again."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, read=None, other=None):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype)
        self.inner, self.read, self.other = inner, read, other
        return self

    def __tensor_flatten__(self):
        return ["inner"] if self.other is None else ["other", "inner"], self.read

    @staticmethod
    def __tensor_unflatten__(parts, read, *_):
        return Wrapper(parts["inner"], read, parts.get("other"))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func.is_view:
            return Wrapper(func(args[0].inner, *args[1:]), args[0].read, args[0].other)
        get_values = lambda each: each.read(each.inner, each.other) if each.read else each.inner  # noqa: E731
        return func(*tree_map_only(Wrapper, get_values, args), **kwargs or {})


def wrap_params(params, **options):
    return [nn.Parameter(Wrapper(param.detach().clone(), **options)) for param in params]


def unwrap_params(params):
    return [param.inner for param in params]


@requires_launch_cache
@pytest.mark.parametrize("other", [None, torch.ones(())], ids=["alone", "with an unused tensor"])
def test_a_wrapped_parameter_matches_torch_adamw(other):
    params = wrap_params(plain := make_params([(4, 8), (8,), ()][: 3 if other is None else 2]), other=other)
    optimizer = train(fo.FusedAdamW(params, lr=0.1), 4)
    assert_close(unwrap_params(params), get_params(train(torch.optim.AdamW(plain, lr=0.1), 4)))
    assert optimizer.step_executor.launch_cache.hit_count and all(param._version for param in params)


@pytest.mark.parametrize(
    "factory",
    [
        partial(fo.FusedAdamW, state_format="int8", max_grad_norm=1.0, ema_decay=0.5),
        fo.FusedAdafactor,
        fo.FusedMuon,
    ],
)
def test_masters_and_checkpoints_match_those_of_plain_weights(factory):
    plain = make_params([(64, 64)], dtype=torch.bfloat16)
    first, expected = train(factory(wrap_params(plain)), 2), train(factory(plain), 4)
    resumed = factory(wrap_params(unwrap_params(get_params(first))))
    resumed.load_state_dict(save_and_load(first.state_dict()))
    train(resumed, range(2, 4))
    assert_identical(resumed.state_dict(), expected.state_dict())
    assert_identical(resumed.fp32_weights(), expected.fp32_weights())
    resumed.load_fp32_weights([torch.ones(64, 64)])
    assert get_params(resumed)[0].inner.eq(1).all()


def test_ema_and_schedule_free_swaps_write_the_inner_tensor():
    plain = make_params([(4, 8)])
    fused, expected = (fo.FusedAdamWScheduleFree(each, lr=0.1, ema_decay=0.5) for each in (wrap_params(plain), plain))
    for each in (fused, expected):
        each.train()
        train(each, 3).eval()
    with fused.use_ema(), expected.use_ema():
        assert_identical(unwrap_params(get_params(fused)), plain)
    assert_identical(unwrap_params(get_params(fused)), plain)


def test_a_wrapped_parameter_steps_in_backward():
    params = wrap_params(plain := make_params([(4, 8), (8,)]))
    fused, reference = fo.FusedSGD(params, lr=0.1), torch.optim.SGD(plain, lr=0.1)
    fused.step_in_backward(bucket_bytes=0)
    for optimizer in (fused, reference):
        torch.mul(*get_params(optimizer)).square().sum().backward()
        optimizer.step()
    assert_close(unwrap_params(params), plain)


def test_a_step_uses_a_replaced_inner_tensor_and_a_wrapped_gradient():
    (param,) = wrap_params([torch.zeros(3)])
    optimizer = train(fo.FusedSGD([param], lr=1.0), 3)
    param.inner, param.grad = torch.ones(3), Wrapper(torch.full((3,), 4.0))
    optimizer.step()
    assert param.inner.eq(-3).all()
    assert_close(ops.multi_tensor_l2norm(0, None, [[param]])[:1], [param.inner.norm()])
    param.inner = torch.ones(3, dtype=torch.int8)
    with pytest.raises(TypeError, match="is a Wrapper"):
        optimizer.step()


@pytest.mark.parametrize(
    "options",
    [
        {"read": lambda inner, _: inner * 2},
        {"read": lambda inner, _: inner.T},
        {"read": lambda inner, _: inner.round()},
        {"read": torch.mul, "other": torch.ones(())},
        {"other": torch.zeros(4, 4)},
    ],
    ids=["scaled", "transposed", "rounded", "scaled by a tensor", "two tensors"],
)
def test_a_wrapper_that_transforms_its_values_raises(options):
    params = [*clone_params([torch.zeros(3)]), *wrap_params([torch.zeros(4, 4)], **options)]
    set_grads(params, 0)
    with pytest.raises(TypeError, match=r"\['params'\]\[1\] is a Wrapper"):
        fo.FusedSGD(params).step()
    assert not params[0].any() and not params[1].inner.any()
