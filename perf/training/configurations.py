"""The rows of the training benchmark. Rows that are meant to be compared are adjacent."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from fused_optim import FusedAdamW, FusedMuon, muon_groups
from perf.peers import import_object

OUR_PACKAGE = "fused_optim"
MAX_GRAD_NORM = 1.0
_MUON_LR_FACTOR = 10

OptimizerFactory = Callable[[nn.Module, float], list[Optimizer]]
"""Takes the model and the learning rate."""


class Configuration(NamedTuple):
    package: str
    create_optimizers: OptimizerFactory
    master_weights: str
    """The precision in which updates accumulate, as the table shows it."""
    dtype: torch.dtype = torch.bfloat16
    """Of the weights. An fp32 model runs under bf16 autocast."""
    clips: bool = True
    """Our optimizers clip through `max_grad_norm`. For a peer, the loop calls torch's `clip_grad_norm_`."""
    steps_in_backward: bool = False


def _configure_ours(
    master_weights: str, dtype: torch.dtype = torch.bfloat16, steps_in_backward: bool = False, **options: Any
) -> Configuration:
    clips = not steps_in_backward  # The global norm needs all gradients at once.

    def create_optimizers(model: nn.Module, lr: float) -> list[Optimizer]:
        optimizer = FusedAdamW(model.parameters(), lr=lr, max_grad_norm=MAX_GRAD_NORM if clips else None, **options)
        if steps_in_backward:
            optimizer.step_in_backward()
        return [optimizer]

    return Configuration(OUR_PACKAGE, create_optimizers, master_weights, dtype, clips, steps_in_backward)


def _configure_peer(
    path: str, master_weights: str, dtype: torch.dtype = torch.bfloat16, clips: bool = True, **options: Any
) -> Configuration:
    def create_optimizers(model: nn.Module, lr: float) -> list[Optimizer]:
        return [import_object(path)(model.parameters(), lr=lr, **options)]

    return Configuration(path.rpartition(".")[0], create_optimizers, master_weights, dtype, clips)


def _create_our_muon(model: nn.Module, lr: float) -> list[Optimizer]:
    return [FusedMuon(muon_groups(model, lr=lr), lr=_MUON_LR_FACTOR * lr, max_grad_norm=MAX_GRAD_NORM)]


def _create_torch_muon(model: nn.Module, lr: float) -> list[Optimizer]:
    matrices, others = (group["params"] for group in muon_groups(model))
    return [
        torch.optim.Muon(matrices, lr=_MUON_LR_FACTOR * lr),
        torch.optim.AdamW(others, lr=lr, betas=(0.9, 0.95), eps=1e-8, weight_decay=0.1, fused=True),  # As FusedMuon's.
    ]


_STOCHASTIC = "none, stochastic rounding"
CONFIGURATIONS = {
    "torch AdamW, fp32 + autocast": _configure_peer("torch.optim.AdamW", "fp32", torch.float32, fused=True),
    "Ours, fp32 + autocast": _configure_ours("fp32", torch.float32),
    "Ours, bf16": _configure_ours("fp32"),
    "Ours, bf16, int8 state": _configure_ours("fp32", state_format="int8"),
    "FlashOptim, bf16, 8-bit state": _configure_peer("flashoptim.FlashAdamW", "24-bit", master_weight_bits=24),
    "bitsandbytes, bf16, 8-bit state": _configure_peer("bitsandbytes.optim.AdamW8bit", "none"),
    "torch AdamW, pure bf16": _configure_peer("torch.optim.AdamW", "none", fused=True),
    "Ours, pure bf16": _configure_ours(_STOCHASTIC, state_format="bf16", stochastic_rounding=True),
    "Ours, bf16, int4 state, step in backward": _configure_ours(
        _STOCHASTIC, steps_in_backward=True, state_format="int4", stochastic_rounding=True
    ),
    "torch Muon + AdamW, bf16": Configuration("torch.optim", _create_torch_muon, "none"),
    "Our Muon, bf16": Configuration(OUR_PACKAGE, _create_our_muon, "fp32"),
    # It copies the gradients to the host during backward, before they could be clipped.
    "torchao CPU offload, pure bf16": _configure_peer(
        "torchao.optim.CPUOffloadOptimizer", "none", clips=False, fused=True
    ),
    "Ours, bf16, paged int8 state": _configure_ours("fp32", state_format="int8", paged=True),
    "Ours, bf16, paged": _configure_ours("fp32", paged=True),
}
OFFLOADING_NAMES = {name for name in CONFIGURATIONS if "paged" in name or "offload" in name}
"""These rows need a GPU."""
