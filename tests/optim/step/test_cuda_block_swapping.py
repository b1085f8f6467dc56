"""Stepping in backward while a trainer moves each block to the CPU right after that block's backward."""

import pytest
import torch
from torch import nn

import fused_optim as fo
from tests.support.assertions import assert_identical
from tests.support.training import take_snapshot

pytestmark = pytest.mark.usefixtures("cuda_device")


def move_data(block, device):
    for param in block.parameters():
        param.data = param.data.to(device)


def train_model(move_block=None, after_backward=lambda model: None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(4))).to("cuda", torch.bfloat16)
    optimizer = fo.FusedAdamW(model.parameters(), lr=0.01)
    if move_block:
        optimizer.step_in_backward(**options)
        for index in range(2):  # The gradients of block index + 2 are complete when this hook runs.
            model[index].register_full_backward_hook(
                lambda *_, block=model[index + 2]: move_block(block, "cpu") and None
            )
    for _ in range(3):
        model.cuda()
        model(torch.randn(8, 16).to("cuda", torch.bfloat16).requires_grad_()).float().square().mean().backward()
        after_backward(model)
        optimizer.step()
        optimizer.zero_grad()
    assert all(tensor.is_cuda for state in optimizer.state.values() for tensor in state.values())
    assert [block.weight.is_cpu for block in model] == [False, False, bool(move_block), bool(move_block)]
    return take_snapshot(optimizer)


@pytest.mark.parametrize("move_block", [move_data, nn.Module.to])
@pytest.mark.parametrize("bucket_bytes", [0, 1500, None])
def test_the_result_is_that_of_ordinary_steps_without_swapping(move_block, bucket_bytes):
    assert_identical(train_model(move_block, bucket_bytes=bucket_bytes), train_model())


def test_after_the_first_step_a_swapped_weight_is_updated_before_it_moves():
    moved_weights, final_weights = [], []

    def move_and_record(block, device):
        move_data(block, device)
        moved_weights.append(block.weight.detach().clone())

    train_model(move_and_record, lambda model: final_weights.extend(model[i].weight.detach().clone() for i in (3, 2)))
    assert_identical(moved_weights[2:], final_weights[2:])
