"""Cautious updates and the weight EMA against timm, and loading checkpoints with an EMA in other libraries."""

from functools import partial

import pytest
import torch
from torch import nn

import fused_optim as fo
from fused_optim.compat.bitsandbytes import optim as adapter
from tests.support.assertions import assert_close
from tests.support.training import clone_params, make_params, save_and_load, train

SHAPES = [(64, 65), (2, 3, 4), (7,)]


@pytest.mark.parametrize(
    ("fused_class", "name", "settings"),
    [
        (fo.FusedAdamW, "AdamWLegacy", {}),
        (fo.FusedLion, "Lion", {}),
        (partial(fo.FusedSGD, momentum=0.9, wd_after_momentum=True), "SGDW", {"momentum": 0.9}),
        (fo.FusedLAMB, "Lamb", {"max_grad_norm": None}),
    ],
)
def test_cautious_updates_match_timm(fused_class, name, settings):
    upstream_class = getattr(pytest.importorskip("timm.optim"), name)
    params, common = make_params(SHAPES), {"lr": 1e-2, "weight_decay": 0.1}
    train(upstream_class(expected := clone_params(params, torch.float64), caution=True, **common, **settings), 20)
    train(fused_class(params, cautious=True, **common), 20)
    assert_close(params, expected)


def test_ema_matches_timm_with_warmup():
    model = nn.ParameterList(make_params(SHAPES))
    timm_ema = pytest.importorskip("timm.utils").ModelEmaV3(model, decay=0.8, use_warmup=True, update_after_step=2)
    optimizer = fo.FusedAdamW(model.parameters(), lr=0.1)
    for step in range(20):
        optimizer.param_groups[0]["ema_decay"] = timm_ema.get_decay(step)
        train(optimizer, [step])
        timm_ema.update(model, step)
    assert_close(optimizer.ema_weights(), timm_ema.module.parameters())


@pytest.mark.parametrize("library", ["torch", "bitsandbytes"])
def test_checkpoint_with_ema_loads_in_the_upstream_library(library):
    if library == "torch":
        fused_class, upstream_class = fo.FusedAdamW, torch.optim.AdamW
    else:
        fused_class, upstream_class = adapter.AdamW8bit, pytest.importorskip("bitsandbytes.optim").AdamW8bit
    optimizer = train(fused_class(params := make_params(SHAPES), ema_decay=0.9, track_norms=True), 3)
    upstream = upstream_class(copies := clone_params(params))
    upstream.load_state_dict(save_and_load(optimizer.state_dict()))
    train(upstream, [3])
    train(optimizer, [3])
    assert_close(copies, params, atol=1e-4)
