"""FSDP1's `optim_state_dict` with a fused optimizer."""

import torch
from torch.distributed.fsdp import FullyShardedDataParallel

import fused_optim as fo
from tests.support.assertions import compute_relative_error
from tests.support.conv_model import create_conv_model, train_conv_model
from tests.support.process_launcher import run_on_ranks


def _train_and_gather_with_fsdp1():
    model = FullyShardedDataParallel(create_conv_model(), device_id=torch.device("cpu"), use_orig_params=True)
    train_conv_model(model, optimizer := fo.FusedAdamW(model.parameters()), range(2))
    return FullyShardedDataParallel.optim_state_dict(model, optimizer)["state"]


def test_fsdp1_gathers_each_moment_separately_on_the_cpu():
    gathered, model = run_on_ranks(2, _train_and_gather_with_fsdp1)[0], create_conv_model()
    train_conv_model(model, reference := torch.optim.AdamW(model.parameters()), range(2))
    for key in ("exp_avg", "exp_avg_sq"):
        expected = [reference.state[param][key] for param in model.parameters()]
        assert compute_relative_error([gathered[name][key] for name, _ in model.named_parameters()], expected) < 1e-5
