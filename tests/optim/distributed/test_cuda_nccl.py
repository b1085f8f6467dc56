"""Our collectives on NCCL with one rank, which is all that one GPU allows.

The package skips its collectives with one rank, so these tests force them and check that they were called.
"""

import contextlib
import tempfile
import traceback
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import fused_optim as fo
from fused_optim.distributed import sharding
from fused_optim.matrix import exchange
from fused_optim.step.matrix import chunks, plan
from mta.runtime.tensors import is_dtensor
from tests import cuda_emulator
from tests.support.assertions import assert_identical, compute_relative_error, flatten_tensors, forbid_synchronization
from tests.support.process_launcher import run_on_gpu_ranks

STEP_COUNT = 4


def create_optimizer(name, model, **options):
    if name == "muon":
        # The default ns_dtype depends on the device, and offloaded shards are on the CPU.
        return fo.FusedMuon(fo.muon_groups(model), lr=0.01, ns_dtype="fp32", max_grad_norm=0.1, **options)
    factories = {
        "adamw": partial(fo.FusedAdamW, state_format="int8", max_grad_norm=0.1),
        "lamb": fo.FusedLAMB,
        "adafactor": partial(fo.FusedAdafactor, relative_step=False),
    }
    return factories[name](model.parameters(), lr=0.01, **options)


def create_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.Linear(128, 64), nn.Linear(64, 64)).cuda()


def shard_model(model, **options):
    for module in (*model, model):
        fully_shard(module, **options)
    return model


def get_local_weights(model):
    return [(param.to_local() if hasattr(param, "to_local") else param).detach() for param in model.parameters()]


def run_backward(model):
    model(torch.randn(256, 64, generator=torch.Generator().manual_seed(0)).cuda()).square().mean().backward()


def train_model(model, optimizer, step_count):
    for _ in range(step_count):
        run_backward(model)
        optimizer.step()
        optimizer.zero_grad()


@contextlib.contextmanager
def force_collectives(optimizer_name):
    """Fails unless the block calls the collective that this optimizer needs."""
    create_items = chunks._create_work_items

    def create_exchanged_items(*arguments):
        """A matrix without `parts` is not exchanged, because its owner holds all of it."""
        items = create_items(*arguments)
        return [item._replace(parts={0: tuple((0, size) for size in item.shape)}) for item in items]

    collective_name = "all_to_all_single" if optimizer_name == "muon" else "all_reduce"
    with (
        mock.patch.object(sharding, "is_distributed", lambda: True),
        mock.patch.object(plan, "is_on_several_ranks", is_dtensor),
        mock.patch.object(chunks, "_create_work_items", create_exchanged_items),
        mock.patch.object(exchange, "_crosses_ranks", lambda *_: True),
        mock.patch.object(dist, collective_name, wraps=getattr(dist, collective_name)) as collective,
    ):
        yield collective
    collective.assert_called()


def train_with_ddp(name):
    model = create_model()
    optimizer = create_optimizer(name, model, sharded_over="replicated")
    train_model(nn.parallel.DistributedDataParallel(model), optimizer, STEP_COUNT)
    return model


def train_with_plain_shards(name):
    model = create_model()
    train_model(model, create_optimizer(name, model, sharded_over="world"), STEP_COUNT)
    return model


def train_with_fsdp2(name, **options):
    model = shard_model(create_model(), **options)
    train_model(model, create_optimizer(name, model), STEP_COUNT)
    return model


def train_with_cpu_offload(name):
    return train_with_fsdp2(name, offload_policy=CPUOffloadPolicy())


def train_with_dcp_resume(name):
    def collect_state(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    saved_model, model = shard_model(create_model()), shard_model(create_model())
    saved_optimizer, optimizer = create_optimizer(name, saved_model), create_optimizer(name, model)
    train_model(saved_model, saved_optimizer, STEP_COUNT // 2)
    with tempfile.TemporaryDirectory() as checkpoint_directory:
        dcp.save(collect_state(saved_model, saved_optimizer), checkpoint_id=checkpoint_directory)
        dcp.load(state := collect_state(model, optimizer), checkpoint_id=checkpoint_directory)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    train_model(model, optimizer, STEP_COUNT // 2)
    return model


def check_against_local_training(train_distributed, name):
    reference = create_model()
    initial = flatten_tensors(reference.parameters())
    train_model(reference, create_optimizer(name, reference), STEP_COUNT)
    with force_collectives(name):
        model = train_distributed(name)
    update_error = compute_relative_error(
        [flatten_tensors(get_local_weights(model)) - initial], [flatten_tensors(reference.parameters()) - initial]
    )
    # Muon rounds its matrices to bf16, which amplifies a difference of one ulp.
    assert update_error < (2e-2 if name == "muon" else 1e-3), f"the update's relative error is {update_error:.1e}"


def copy_to_own_rank(output, source, *arguments, **options):
    output.copy_(source)
    return mock.Mock(spec=["wait"])


def replace_blocking_collectives():
    """The emulator's NCCL blocks the host. With one rank, these functions give the same results without blocking."""
    if not cuda_emulator.is_running():
        return contextlib.nullcontext()
    return mock.patch.multiple(
        dist,
        all_reduce=lambda *arguments, **options: None,
        all_to_all_single=copy_to_own_rank,
    )


def check_graph_replay_against_unsynchronized_steps(name):
    eager_model, captured_model = shard_model(create_model()), shard_model(create_model())
    with replace_blocking_collectives(), force_collectives(name) as collective:
        eager, captured = (create_optimizer(name, model, capturable=True) for model in (eager_model, captured_model))
        for model, optimizer in ((eager_model, eager), (captured_model, captured)):
            run_backward(model)
            optimizer.step()
        with forbid_synchronization():
            eager.step()
            eager.step()
        collective.reset_mock()  # The capture itself must call the collective.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured.step()
    graph.replay()
    graph.replay()
    assert_identical(get_local_weights(captured_model), get_local_weights(eager_model))


TRAINING_CASES = [
    (train_with_ddp, "muon"),
    (train_with_plain_shards, "adamw"),
    *((train_with_fsdp2, name) for name in ("adamw", "lamb", "adafactor", "muon")),
    *((train_with_dcp_resume, name) for name in ("adamw", "muon")),
    *((train_with_cpu_offload, name) for name in ("lamb", "muon")),
]
CHECKS = {
    **{
        f"{train.__name__}[{name}]": partial(check_against_local_training, train, name)
        for train, name in TRAINING_CASES
    },
    # These come last, because a failed capture can break every later CUDA call.
    **{
        f"graph_replay[{name}]": partial(check_graph_replay_against_unsynchronized_steps, name)
        for name in ("adamw", "lamb", "adafactor", "muon")
    },
}


def run_checks():
    """Returns the names of the failed checks. The output shows how far a run got if it crashes or hangs."""
    failed_names = []
    for name, check in CHECKS.items():
        print(f"Running {name}", flush=True)
        try:
            check()
        except Exception:
            print(traceback.format_exc(), flush=True)
            failed_names.append(name)
    return failed_names


def test_collectives_with_one_nccl_rank(cuda_device):
    """The checks share one process, which takes seconds to start."""
    assert run_on_gpu_ranks(1, "nccl", run_checks) == [[]]
