"""torchtitan's own functions for an optimizer's checkpoint. The trainer around them needs a GPU."""

import contextlib
import importlib.util
import runpy
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fused_optim as fo
from tests.optim.distributed.test_distributed import gather_tensors, train_sharded
from tests.support.assertions import assert_identical
from tests.support.process_launcher import run_on_ranks
from tests.support.training import get_params

PACKAGE = importlib.util.find_spec("torchtitan")
pytestmark = [
    pytest.mark.skipif(not PACKAGE, reason="needs `pip install --no-deps torchtitan`"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]
FACTORIES = [
    *(partial(fo.FusedAdamW, state_format=name) for name in ("fp32", "int8", "int4", "fp16")),
    partial(fo.FusedAdamW, state_format="int8", block_wise=False),
    partial(fo.FusedRMSprop, state_format="int8", centered=True),
]


class OptimizerContainer:
    """Calls those functions as torchtitan's OptimizersContainer does."""

    def __init__(self, optimizer):
        # Importing the package would need all of its dependencies.
        self.functions = SimpleNamespace(**runpy.run_path(Path(PACKAGE.origin).parent / "components/optim/utils.py"))
        self.optimizer = optimizer

    def state_dict(self):
        self.functions.init_optim_state(self.optimizer)
        return self.functions.get_flat_optim_state_dict(self.optimizer)

    def load_state_dict(self, state_dict):
        self.functions.init_optim_state(self.optimizer)
        # torch 2.16 adds this context manager, which our optimizers do not need.
        with mock.patch("torch.optim.preserve_state_dtype_on_load", contextlib.nullcontext, create=True):
            self.functions.load_flat_optim_state_dict(self.optimizer, state_dict)


def create_run(factory):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 65), nn.Linear(70, 67)).bfloat16()
    if dist.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    return model, factory(model.named_parameters())


def gather_state(optimizer):
    moments = [gather_tensors(optimizer.moments(p).values()) for p in get_params(optimizer)]
    return gather_tensors(optimizer.fp32_weights()), moments


def resume_every_format(directory):
    for index, factory in enumerate(FACTORIES):
        (model, optimizer), (resumed_model, resumed) = create_run(factory), create_run(factory)
        train_sharded(optimizer, range(3)).param_groups[0]["lr"] = 0.02
        dcp.save({"model": model, "optimizer": OptimizerContainer(optimizer)}, checkpoint_id=directory / str(index))
        dcp.load(
            {"model": resumed_model, "optimizer": OptimizerContainer(resumed)}, checkpoint_id=directory / str(index)
        )
        assert_identical(*(gather_state(train_sharded(each, [3, 4])) for each in (resumed, optimizer)))


def test_every_format_resumes_exactly(tmp_path):
    resume_every_format(tmp_path / "plain")
    assert run_on_ranks(2, resume_every_format, tmp_path / "sharded") == [None, None]


@pytest.mark.parametrize("has_version_3_keys", [False, True])
@pytest.mark.parametrize("state_format", ["int8", "fp32"])
def test_a_checkpoint_loads_into_any_format(tmp_path, state_format, has_version_3_keys):
    optimizer = train_sharded(create_run(FACTORIES[1])[1], range(3))
    saved = OptimizerContainer(optimizer).state_dict()
    if has_version_3_keys:
        saved = {key.replace(".int8", "_int8"): value for key, value in saved.items() if "sq.block_order" not in key}
        saved = {key.replace("exp_avg.block_order", "block_order"): value for key, value in saved.items()}
    dcp.save({"optimizer": saved}, checkpoint_id=tmp_path)
    resumed = create_run(partial(fo.FusedAdamW, state_format=state_format))[1]
    dcp.load({"optimizer": OptimizerContainer(resumed)}, checkpoint_id=tmp_path)
    assert_identical(gather_state(resumed)[1], gather_state(optimizer)[1])


def test_load_distributed_checkpoint_restores_overrides(tmp_path):
    (model, optimizer), (resumed_model, resumed) = create_run(FACTORIES[1]), create_run(FACTORIES[1])
    optimizer.override(model[1].weight, lr=0.5)
    dcp.save({"optimizer": OptimizerContainer(train_sharded(optimizer, [0]))}, checkpoint_id=tmp_path)
    fo.load_distributed_checkpoint(resumed_model, resumed, tmp_path)
    assert_identical(resumed.state_dict(), optimizer.state_dict())
