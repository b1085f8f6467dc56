"""The optimizers in SETTINGS under FSDP2 with uneven and empty shards."""

import copy

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.optim.distributed.test_distributed import gather_tensors
from tests.support.assertions import assert_close, compute_relative_error
from tests.support.process_launcher import run_on_ranks
from tests.support.reference_cases import SETTINGS, create_fused_optimizer


def _check_sharded_training_matches_one_process():
    mesh = init_device_mesh("cpu", (3,))
    # No first dimension divides by 3, and the last layer leaves one rank an empty shard.
    initial = nn.Sequential(nn.Linear(9, 17), nn.Tanh(), nn.Linear(17, 7), nn.Tanh(), nn.Linear(7, 2))
    inputs = torch.randn(16, 9)

    def train_model(model, optimizer, steps):
        for step in steps:
            optimizer.zero_grad()
            (model(inputs.roll(step, 1)) - 1).square().mean().backward()
            optimizer.step()

    def gather_updates(optimizer):
        return [
            new - old for new, old in zip(gather_tensors(optimizer.fp32_weights()), initial.parameters(), strict=True)
        ]

    for name in SETTINGS:
        unsharded, sharded = copy.deepcopy(initial), fully_shard(copy.deepcopy(initial), mesh=mesh)
        baseline = create_fused_optimizer(name, unsharded.parameters(), max_grad_norm=1.0, sharded_over="replicated")
        train_model(unsharded, baseline, range(8))
        first, resumed = (create_fused_optimizer(name, sharded.parameters(), max_grad_norm=1.0) for _ in range(2))
        train_model(sharded, first, range(4))
        resumed.load_state_dict(first.state_dict())
        train_model(sharded, resumed, range(4, 8))
        if name == "AdamWScheduleFree":
            baseline.eval()
            resumed.eval()
        if name == "Prodigy":
            assert_close([resumed.param_groups[0]["d"]], [baseline.param_groups[0]["d"]], atol=0)
            assert resumed.param_groups[0]["d"] > 2e-3
        assert compute_relative_error(*(gather_updates(each) for each in (resumed, baseline))) < 1e-4, name

        # An unsharded checkpoint loads into the sharded optimizer.
        resumed.load_state_dict(baseline.state_dict())
        for model, optimizer in ((unsharded, baseline), (sharded, resumed)):
            getattr(optimizer, "train", lambda: None)()
            train_model(model, optimizer, [8])
        assert compute_relative_error(*(gather_updates(each) for each in (resumed, baseline))) < 1e-4, name


def test_fsdp2_on_uneven_shards_matches_one_process():
    run_on_ranks(3, _check_sharded_training_matches_one_process)
