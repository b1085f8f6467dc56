"""Tabulates the example's final loss under each optimizer and state format, and under peers, over several seeds."""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import torch

import fused_optim
from examples import train
from perf.peers import import_object

SMOOTHING_STEPS = 50


class TorchMuonAndAdamW(torch.optim.Optimizer):
    """Two of torch's optimizers behind one `step`, with the groups and settings that the example gives FusedMuon."""

    def __init__(self, model: train.GPT, args: argparse.Namespace) -> None:
        groups = train.create_optimizer(model, args).param_groups
        self.optimizers = [self._create_optimizer(group) for group in groups if group["params"]]
        super().__init__([optimizer.param_groups[0] for optimizer in self.optimizers], {})

    @staticmethod
    def _create_optimizer(group: dict[str, Any]) -> torch.optim.Optimizer:
        shared = {key: group[key] for key in ("lr", "weight_decay", "eps")}
        if group["use_muon"]:
            return torch.optim.Muon(group["params"], adjust_lr_fn=group["adjust_lr_fn"], **shared)
        return torch.optim.AdamW(group["params"], betas=group["betas"], **shared)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for optimizer in self.optimizers:
            optimizer.step()


def create_torchao_4_bit(model: train.GPT, args: argparse.Namespace) -> Any:
    return import_object("torchao.optim.AdamW4bit")(model.parameters(), **train.OPTIMIZERS["adamw"][1])


PEERS: dict[str, tuple[str, Callable[..., Any]]] = {
    "adamw": ("torchao's AdamW4bit", create_torchao_4_bit),
    "muon": ("torch's Muon and AdamW", TorchMuonAndAdamW),
}


def format_final_losses(
    args: argparse.Namespace, optimizer: str, state_format: str, factory: Callable[..., Any]
) -> str:
    options = [f"--optimizer={optimizer}", f"--state-format={state_format}", f"--steps={args.steps}"]
    runs = (train.train(train.parse_arguments([*options, f"--seed={seed}"]), factory)[2] for seed in range(args.seeds))
    return ", ".join(f"{statistics.mean(losses[-SMOOTHING_STEPS:]):.3f}" for losses in runs)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m perf.loss_table", description=__doc__)
    parser.add_argument("--optimizers", nargs="+", choices=train.OPTIMIZERS, default=list(train.OPTIMIZERS))
    parser.add_argument("--formats", nargs="+", choices=fused_optim.STATE_FORMATS, default=["fp32", "int8"])
    parser.add_argument("--peers", action="store_true", help="add torchao's 4-bit AdamW, and torch's Muon")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=150)
    args = parser.parse_args()
    print("| `--optimizer` | State | Loss, by seed |\n|---|---|---|")
    for optimizer in args.optimizers:
        for name in args.formats:
            losses = format_final_losses(args, optimizer, name, train.create_optimizer)
            print(f"| `{optimizer}` | {name} | {losses} |", flush=True)
        if args.peers and optimizer in PEERS:
            label, factory = PEERS[optimizer]
            print(f"| `{optimizer}` | {label} | {format_final_losses(args, optimizer, 'fp32', factory)} |", flush=True)


if __name__ == "__main__":
    main()
