"""FusedAdafactor's factored state and learning rate."""

import pytest
import torch

import fused_optim as fo
from tests.support import reference
from tests.support.assertions import assert_close
from tests.support.training import clone_params, get_params, make_params, set_grads, train


def test_adafactor_stores_only_row_and_column_state_for_a_matrix():
    state = train(fo.FusedAdafactor(make_params([(3, 5, 7)])), 1).state_dict()["state"][0]
    shapes = {key: value.shape for key, value in state.items()}
    assert shapes == {"step": (), "RMS": (), "exp_avg_sq_row": (3, 5), "exp_avg_sq_col": (3, 7)}


@pytest.mark.parametrize("skip_zeros", [False, True])
def test_adafactor_matches_its_reference_for_every_row_length(every_backend, skip_zeros):
    """Tile boundaries fall inside rows, at row ends and between matrices, and `skip_zeros` skips whole tiles."""
    shapes = [(1100 // width + 3, width) for width in (1, 2, 4, 7, 8, 16, 24, 100, 256, 272, 513)]
    shapes += [(3, 70, 8), (40, 4, 4), (2, 3, 512), (9, 5, 3, 3)]
    initial = make_params(shapes)
    fused = fo.FusedAdafactor(clone_params(initial, device=every_backend), skip_zeros=skip_zeros)
    exact = reference.Adafactor(clone_params(initial, torch.float64))
    for optimizer in (fused, exact):
        set_grads(get_params(optimizer), 0)
        for p in get_params(optimizer):
            p.grad.view(-1)[256:512] = 0
        optimizer.step()
    assert_close(get_params(fused), get_params(exact), rtol=1e-6, atol=1e-7)


def test_adafactor_without_relative_step_requires_an_lr():
    with pytest.raises(TypeError, match="lr must be"):
        train(fo.FusedAdafactor(make_params([3]), relative_step=False), 1)


def test_adafactor_reports_a_rate_of_zero_before_its_first_step():
    optimizer = fo.FusedAdafactor(params := make_params([3]), scale_parameter=False)
    assert optimizer._get_lr(optimizer.param_groups[0], optimizer.state[params[0]]) == 0
    train(optimizer, 1)
    assert optimizer._get_lr(optimizer.param_groups[0], optimizer.state[params[0]]) == 0.01
