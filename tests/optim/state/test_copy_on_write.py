"""Tensors and scalar arguments that alias memory which the call writes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fused_optim as fo
from mta import multi_tensor_applier as apply
from mta import ops
from tests.support.assertions import assert_identical
from tests.support.training import set_grads

SLICES = st.builds(lambda start, step: slice(start, start + 4 * step, step), st.integers(0, 8), st.integers(1, 4))


@settings(max_examples=200)
@given(first=SLICES, second=SLICES, third=SLICES)
def test_strided_views_raise_if_and_only_if_they_share_an_element(first, second, third):
    memory, slices = torch.ones(24), (first, second, third)
    accessed_indices = [index for each in slices for index in range(24)[each]]
    lists = [[torch.ones(4), memory[first]], [memory[second], memory[third]]]
    if first == third:  # An input that equals its own output is an in-place operation.
        accessed_indices = accessed_indices[4:]
    if len(set(accessed_indices)) == len(accessed_indices):
        apply(ops.multi_tensor_scale, None, lists, 2.0)
        assert memory.sum() == 24 + 8
    elif first.start != third.start:
        with pytest.raises(ValueError, match=r"tensor_lists.* shares memory with tensor_lists"):
            apply(ops.multi_tensor_scale, None, lists, 2.0)
        assert memory.eq(1).all()


def test_parameters_can_be_disjoint_columns_of_one_matrix(device):
    matrix = torch.zeros(4, 6, device=device)
    for params, is_disjoint in (([matrix[:, :4], matrix[:, 3:]], False), ([matrix[:, :3], matrix[:, 3:]], True)):
        set_grads(params, 0)
        if is_disjoint:
            fo.FusedSGD(params, lr=1.0).step()
            assert_identical(matrix, -torch.cat([p.grad for p in params], 1))
        else:
            with pytest.raises(ValueError, match="shares memory"):
                fo.FusedSGD(params).step()


def test_a_scalar_argument_is_read_before_its_tensor_is_written(device):
    values = [torch.full((size,), 2.0, device=device) for size in (70_000, 5)]
    apply(ops.multi_tensor_scale, None, [values, values], values[0][0])
    assert all(each.eq(4).all() for each in values)


def test_an_lr_may_be_one_of_the_parameters(device):
    rate, weight = torch.tensor(0.5, device=device), torch.zeros(3, device=device)
    rate.grad, weight.grad = torch.ones_like(rate), torch.ones_like(weight)
    fo.FusedSGD([rate, weight], lr=rate).step()
    assert (rate.item(), weight.tolist()) == (0, [-0.5] * 3)
