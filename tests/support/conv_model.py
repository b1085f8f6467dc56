"""A small convolutional model, its training loop, and optimizers with int4 state for it."""

import torch
from torch import nn

import fused_optim as fo
from tests.support.custom_rules import Transcendental
from tests.support.training import get_params

INT4 = {"state_format": "int4", "min_quantized_size": 0}

INT4_FACTORIES = {
    "custom": lambda model, **options: Transcendental(model.parameters(), **INT4 | options),
    "muon": lambda model, **options: fo.FusedMuon(fo.muon_groups(model), lr=0.02, ema_decay=0.9, **INT4 | options),
}


def create_conv_model():
    """On three ranks the shards of this model are uneven, and some are empty."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 5, 3), nn.Flatten(), nn.Linear(20, 64), nn.Linear(64, 7), nn.Linear(7, 1))


def train_conv_model(model, optimizer, steps):
    for step in steps:
        x = torch.randn(4, 3, 4, 4, generator=torch.Generator().manual_seed(step))
        (model(x.to(get_params(optimizer)[0].dtype)) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
