"""KeyboardInterrupt and MemoryError during `train()`, `eval()` and `use_ema()`, which rewrite the weights."""

import copy
import itertools
import sys
from functools import partial

import pytest
import torch

import fused_optim as fo
from fused_optim.state import ema
from tests.support.assertions import assert_identical, compute_relative_error
from tests.support.optimizers import set_train_mode
from tests.support.training import make_params, save_and_load, take_snapshot, train


def create_schedule_free(params):
    return set_train_mode(fo.FusedAdamWScheduleFree(params, lr=0.1))


def is_interrupted(function, call_count, exception, only_in=None):
    """Raises `exception` in the Python call with index `call_count`, counting only functions named `only_in`."""
    counter = itertools.count()

    def trace(frame, *_):
        name = frame.f_code.co_name
        if (name == only_in if only_in else not name.startswith(("<", "__"))) and next(counter) == call_count:
            raise exception

    previous_trace = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except exception:
        return True
    finally:
        sys.settrace(previous_trace)
    return False


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mode", ["eval", "train"])
def test_an_interrupted_mode_change_updates_no_weight_twice(dtype, mode):
    params = make_params([8, 8, 8], dtype=dtype)
    trained = train(create_schedule_free([{"params": params[:2]}, {"params": params[2:]}]), 3)
    expected = copy.deepcopy(trained)
    getattr(expected, mode)()
    for call_count in itertools.count(0, 7):
        optimizer = copy.deepcopy(trained)
        if not is_interrupted(optimizer.eval, call_count, MemoryError if call_count % 2 else KeyboardInterrupt):
            break
        getattr(optimizer, mode)()
        assert compute_relative_error(optimizer.fp32_weights(), expected.fp32_weights()) < 1e-6
    assert call_count > 14


def test_step_and_state_dict_raise_after_an_interrupted_mode_change():
    optimizer = train(create_schedule_free(make_params([8, 8])), 3)
    weights, saved = optimizer.fp32_weights(), save_and_load(optimizer.state_dict())
    assert is_interrupted(optimizer.eval, 1, KeyboardInterrupt, only_in="_move_toward_z")
    for action in (optimizer.step, optimizer.state_dict, partial(copy.deepcopy, optimizer)):
        with pytest.raises(RuntimeError, match="was interrupted"):
            action()
    optimizer.load_state_dict(saved)
    optimizer.load_fp32_weights(weights)
    assert train(optimizer, 1).state_dict()["state"][0]["step"] == 4


def test_an_interrupt_while_leaving_use_ema_still_restores_the_weights():
    optimizer = train(fo.FusedAdamW(make_params([8, 8], dtype=torch.bfloat16), lr=0.1, ema_decay=0.9), 3)
    before, context = take_snapshot(optimizer), optimizer.use_ema()
    context.__enter__()
    assert is_interrupted(
        partial(context.__exit__, None, None, None), 1, KeyboardInterrupt, ema._get_local_tensor.__name__
    )
    assert_identical(take_snapshot(optimizer), before)
