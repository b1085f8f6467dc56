"""Implements the NCCL backend with gloo. torch still rejects a CPU tensor in a group that has only "nccl"."""

import torch.distributed as dist
from torch.distributed import distributed_c10d


def replace_nccl():
    if not dist.is_nccl_available():
        return

    class GlooAsNccl(dist.ProcessGroupGloo):
        Options = dist.ProcessGroupNCCL.Options

        def __init__(self, store, rank, size, options, device=None):
            super().__init__(store, rank, size, options._timeout)

    # torch 2.16 instantiates ProcessGroupNCCL2, and passes it a device.
    distributed_c10d.ProcessGroupNCCL = distributed_c10d.ProcessGroupNCCL2 = GlooAsNccl
