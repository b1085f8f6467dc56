"""The state and the checkpoints of the bitsandbytes AdEMAMix adapters."""

import copy

import pytest
import torch

import fused_optim as fo
from fused_optim.compat.bitsandbytes import optim as bnb
from tests.support.assertions import assert_close, assert_identical
from tests.support.reference_cases import SETTINGS
from tests.support.training import clone_params, get_params, make_params, save_and_load, train


@pytest.mark.parametrize("bits", [8, 32])
def test_the_ademamix_adapter_stacks_its_moments_in_checkpoints(bits, device):
    settings, shapes = SETTINGS["AdEMAMix"][0], [(67, 65), (2, 2)]
    adapter = train(getattr(bnb, f"PagedAdEMAMix{bits}bit")(make_params(shapes, device), **settings), 4)
    saved = save_and_load(adapter.state_dict())
    assert saved["state"][0]["__bnb_optimizer_quant_state__"]["state1"].shape == (2, 67, 65)
    resumed, native = (
        bnb.AdEMAMix(clone_params(get_params(adapter)), optim_bits=bits),
        fo.FusedAdEMAMix(clone_params(get_params(adapter))),
    )
    for optimizer in (resumed, native):
        optimizer.load_state_dict(saved)
    for optimizer in (adapter, resumed, native):
        train(optimizer, [4])
    assert_identical(get_params(resumed), get_params(adapter))
    assert_close(get_params(native), get_params(adapter))


@pytest.mark.parametrize("bits", [8, 32])
def test_state1_stacks_both_first_moments_and_takes_edits(bits):
    params = make_params([(67, 65), (2, 2), (8, 64, 3, 3), ()])
    params[2] = params[2].detach().contiguous(memory_format=torch.channels_last)
    adapter = train(bnb.AdEMAMix(params, optim_bits=bits), 2)
    state, moments = adapter.state[params[1]], adapter.moments(params[1])
    assert "state3" not in state
    assert_identical(state["state1"], torch.stack([moments["exp_avg"], moments["exp_avg_slow"]]))
    assert bits == 32 or adapter.state[params[0]]["absmax1"].shape == (2, 18)
    edited_in_place = copy.deepcopy(adapter)
    for state, other_state in zip(adapter.state.values(), edited_in_place.state.values(), strict=True):
        key = "absmax1" if "absmax1" in state else "state1"
        state[key] = state[key] * 4
        other_state[key].mul_(4)
    assert_identical(*(get_params(train(optimizer, [2, 3])) for optimizer in (adapter, edited_in_place)))
