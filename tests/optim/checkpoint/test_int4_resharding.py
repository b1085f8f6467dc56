"""Distributed checkpoints of int4 state under FSDP2."""

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.support.assertions import assert_identical
from tests.support.conv_model import INT4_FACTORIES, create_conv_model, train_conv_model
from tests.support.process_launcher import run_on_ranks
from tests.support.training import get_params


def _gather_state(optimizer):
    params = get_params(optimizer)
    moments = [moment for param in params for moment in optimizer.moments(param).values()]
    return [each.full_tensor() for each in (*optimizer.fp32_weights(), *moments)]


def _save_or_load(directory, loads):
    results = {}
    for name, factory in INT4_FACTORIES.items():
        model = fully_shard(create_conv_model().bfloat16(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        optimizer = factory(model, state_format="fp32" if loads else "int4")
        train_conv_model(model, optimizer, range(0 if loads else 2))
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        (dcp.load if loads else dcp.save)(state, checkpoint_id=directory / name)
        if loads:
            set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        results[name] = _gather_state(optimizer)
    return results


def test_int4_state_under_fsdp2_loads_with_another_world_size_and_format(tmp_path):
    saved = run_on_ranks(3, _save_or_load, tmp_path, False)[0]
    assert_identical(run_on_ranks(2, _save_or_load, tmp_path, True)[0], saved)
