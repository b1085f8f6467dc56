"""torchao's float8 training, whose weights are wrapper subclasses when FSDP2 gathers them in float8."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fused_optim as fo
from tests.support.assertions import assert_close, assert_identical
from tests.support.process_launcher import run_on_ranks

pytestmark = pytest.mark.skipif(not find_spec("torchao"), reason="needs the ecosystem extra")


def _train_and_resume(directory):
    from torchao import float8

    def make_model_and_optimizer(factory, is_sharded=True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 16))
        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        model = float8.convert_to_float8_training(model, config=config)
        if is_sharded:
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        weight = model[0].weight._local_tensor if is_sharded else model[0].weight
        assert type(weight).__name__ == "WeightWithDynamicFloat8CastTensor"
        return model, factory(model.parameters(), lr=0.01)

    def train_model(model, optimizer, steps):
        is_sharded = hasattr(model, "unshard")
        for step in steps:
            if is_sharded:
                float8.precompute_float8_dynamic_scale_for_fsdp(model)
            optimizer.zero_grad()
            inputs = torch.randn(16, 64, generator=torch.Generator().manual_seed(2 * step + dist.get_rank()))
            model(inputs).square().mean().backward()
            optimizer.step()
        return [(param.to_local() if is_sharded else param).detach() + 0 for param in model.parameters()]

    for is_sharded in (False, True):
        fused, baseline = (
            train_model(*make_model_and_optimizer(optimizer_class, is_sharded), range(3))
            for optimizer_class in (fo.FusedAdamW, torch.optim.AdamW)
        )
        assert_close(fused, baseline)

    factory = partial(fo.FusedAdamW, state_format="int8", max_grad_norm=0.1)
    first, resumed = make_model_and_optimizer(factory), make_model_and_optimizer(factory)
    train_model(*first, range(2))
    dcp.save(dict(zip(("model", "optim"), get_state_dict(*first), strict=True)), checkpoint_id=directory)
    loaded = dict(zip(("model", "optim"), get_state_dict(*resumed), strict=True))
    dcp.load(loaded, checkpoint_id=directory)
    set_state_dict(*resumed, model_state_dict=loaded["model"], optim_state_dict=loaded["optim"])
    return train_model(*resumed, range(2, 4)), train_model(*first, range(2, 4))


def test_float8_training_matches_torch_adamw_and_resumes(tmp_path):
    for resumed, uninterrupted in run_on_ranks(2, _train_and_resume, tmp_path):
        assert_identical(resumed, uninterrupted)
