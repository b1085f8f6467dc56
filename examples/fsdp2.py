"""FSDP2 with bf16 weights, fp32 masters, 8-bit state and clipping in the step. It resumes on any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/fsdp2.py --checkpoint run/
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from fused_optim import FusedAdamW


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = dist.device_mesh.init_device_mesh(device, (dist.get_world_size(),))

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128)).to(device, torch.bfloat16)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    optimizer = FusedAdamW(model.parameters(), state_format="int8", max_grad_norm=1.0)

    def get_checkpoint() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if (args.checkpoint / ".metadata").exists():
        dcp.load(state := get_checkpoint(), checkpoint_id=args.checkpoint)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    torch.manual_seed(1 + dist.get_rank())
    for step in range(args.steps):
        x = torch.randn(64, 128, device=device, dtype=torch.bfloat16)
        loss = nn.functional.mse_loss(model(x), x.flip(1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss:.3f}, gradient norm {optimizer.grad_norm:.3f}")

    dcp.save(get_checkpoint(), checkpoint_id=args.checkpoint)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
    sys.stdout.flush()
    os._exit(0)  # gloo's threads sometimes abort during interpreter shutdown.
