"""Fine-tunes distilgpt2 on Python's manual with fp32 and with 4-bit state, and prints the loss on held-out text."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import trange

from examples.train import get_python_manual
from fused_optim import FusedAdamW
from perf.peers import import_object

MODEL = "distilbert/distilgpt2"
IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {
    "fp32": FusedAdamW,
    "int4": partial(FusedAdamW, state_format="int4"),
    "torchao": lambda params, lr: import_object("torchao.optim.AdamW4bit")(params, lr=lr),
}
VALIDATION_SIZE = 16


def compute_validation_loss(factory: Callable[..., Any], windows: Tensor, seed: int, steps: int) -> float:
    torch.manual_seed(seed)
    model = import_object("transformers.AutoModelForCausalLM").from_pretrained(MODEL).train()
    optimizer = factory(model.parameters(), lr=1e-4)
    validation, training = windows[:VALIDATION_SIZE], windows[VALIDATION_SIZE:]
    for _ in trange(steps):
        batch = training[torch.randint(len(training), (2,))]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return float(model.eval()(validation, labels=validation).loss)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m perf.finetune_loss", description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=IMPLEMENTATIONS, default=list(IMPLEMENTATIONS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    tokens = (
        import_object("transformers.AutoTokenizer").from_pretrained(MODEL)(get_python_manual(), verbose=False).input_ids
    )
    windows = torch.tensor(tokens).unfold(0, 64, 64)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    initial_loss = compute_validation_loss(FusedAdamW, windows, 0, 0)
    print(f"Before training: {initial_loss:.3f}\n\n| State | Loss, by seed |\n|---|---|")
    for name in args.contenders:
        losses = (
            compute_validation_loss(IMPLEMENTATIONS[name], windows, seed, args.steps) for seed in range(args.seeds)
        )
        print(f"| {name} | {', '.join(f'{loss:.3f}' for loss in losses)} |", flush=True)


if __name__ == "__main__":
    main()
