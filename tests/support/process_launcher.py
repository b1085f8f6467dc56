"""Runs a function on several ranks of this machine, over loopback."""

import datetime
import multiprocessing
import os
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from tests import cuda_emulator

multiprocessing.set_forkserver_preload(
    ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint.state_dict", "fused_optim", "pytest"]
)


def _run_rank(rank, world_size, directory, backend, uses_gpus, function, arguments):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if uses_gpus:
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group(backend, f"file://{directory}/store", datetime.timedelta(seconds=120), world_size, rank)
    torch.save(function(*arguments), Path(directory, str(rank)))
    dist.barrier()
    os._exit(0)  # gloo's threads sometimes abort during interpreter shutdown.


def _spawn_ranks(world_size, backend, uses_gpus, function, arguments):
    with tempfile.TemporaryDirectory() as directory:
        # The CUDA emulator must start before torch is imported, which the fork server has already done.
        torch.multiprocessing.start_processes(
            _run_rank, (world_size, directory, backend, uses_gpus, function, arguments), world_size,
            start_method="spawn" if uses_gpus else "forkserver",
        )  # fmt: skip
        return [torch.load(Path(directory, str(rank)), weights_only=False) for rank in range(world_size)]


def run_on_ranks(world_size, function, *arguments):
    """Returns the result of `function(*arguments)` on each rank. The ranks use the CPU and gloo."""
    return _spawn_ranks(world_size, "gloo", False, function, arguments)


def _run_single_process(_, file, function, arguments):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.save(function(*arguments), file)


def run_in_process(function, *arguments):
    """Returns the result of `function(*arguments)` in a child process without a process group."""
    with tempfile.NamedTemporaryFile() as file:
        torch.multiprocessing.start_processes(
            _run_single_process, (file.name, function, arguments), start_method="forkserver"
        )
        return torch.load(file.name, weights_only=False)


def run_on_gpu_ranks(world_size, backend, function, *arguments):
    """As `run_on_ranks`, with `backend` and the GPUs assigned to the ranks round-robin."""
    with mock.patch.dict(os.environ, cuda_emulator.get_child_environment() if cuda_emulator.is_running() else {}):
        return _spawn_ranks(world_size, backend, True, function, arguments)
