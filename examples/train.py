"""Train a small GPT on a text file with a fused optimizer, and time its step against torch's fused AdamW."""

import argparse
import copy
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import trange

import fused_optim
from fused_optim import STATE_FORMATS, FusedAdamWScheduleFree, FusedOptimizer, GradScaler

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
VOCABULARY_SIZE = 2048
CONTEXT_LENGTH = 64
# These settings suit this model and a few hundred steps.
OPTIMIZERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "adamw": (fused_optim.FusedAdamW, {"lr": 2e-3}),
    "muon": (fused_optim.FusedMuon, {"lr": 4e-3, "adjust_lr_fn": "match_rms_adamw"}),
    "soap": (fused_optim.FusedSOAP, {"lr": 3e-3}),
    "galore": (fused_optim.FusedGaLore, {"lr": 4e-3, "rank": 32, "update_proj_gap": 50, "scale": 1.0}),
    "nadam": (fused_optim.FusedNAdam, {"lr": 2e-3}),
    "radam": (fused_optim.FusedRAdam, {"lr": 1e-2}),
    "adamax": (fused_optim.FusedAdamax, {"lr": 5e-3}),
    "adadelta": (fused_optim.FusedAdadelta, {"lr": 2.0}),
    "ademamix": (fused_optim.FusedAdEMAMix, {"lr": 2e-3}),
    "stable-adamw": (fused_optim.FusedStableAdamW, {"lr": 2e-3}),
    "schedule-free": (fused_optim.FusedAdamWScheduleFree, {"lr": 5e-3, "warmup_steps": 20}),
    "prodigy": (fused_optim.FusedProdigy, {"lr": 1.0}),
    "adafactor": (
        fused_optim.FusedAdafactor,
        {"lr": 2e-3, "beta1": 0.9, "scale_parameter": False, "relative_step": False},
    ),
}


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, width: int = 128, layers: int = 2) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(VOCABULARY_SIZE, width)
        self.position_embedding = nn.Embedding(CONTEXT_LENGTH, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)), nn.LayerNorm(width))
        self.head = nn.Linear(width, VOCABULARY_SIZE, bias=False)
        for embedding in (self.token_embedding, self.position_embedding):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        """Returns the next-token cross-entropy loss."""
        hidden = self.blocks(self.token_embedding(tokens[:, :-1]) + self.position_embedding.weight)
        return functional.cross_entropy(self.head(hidden).flatten(0, 1).float(), tokens[:, 1:].flatten())


def get_python_manual() -> str:
    return "\n".join(topics.values())


def generate_batches(text: str, batch_size: int = 8) -> Iterator[Tensor]:
    """Yields random windows of `text` forever. Tokens are words and punctuation; the rarest share id 0."""
    words = re.findall(r"\w+|[^\w\s]", text.lower())
    if len(words) <= CONTEXT_LENGTH:
        raise SystemExit(f"The text has {len(words)} tokens; training needs more than {CONTEXT_LENGTH}.")
    ids = {word: rank for rank, (word, _) in enumerate(Counter(words).most_common(VOCABULARY_SIZE - 1), 1)}
    windows = torch.tensor([ids.get(word, 0) for word in words]).unfold(0, CONTEXT_LENGTH + 1, 1)
    while True:
        yield windows[torch.randint(len(windows), (batch_size,))]


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file (default: Python's own manual)")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw")
    parser.add_argument("--lr", type=float, help="(default: depends on the optimizer)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=DTYPES, default="fp32", help="of the model; fp16 adds loss scaling")
    parser.add_argument("--state-format", choices=STATE_FORMATS, default="fp32", help="of the moments")
    parser.add_argument("--max-grad-norm", type=float, help="clip inside the step")
    parser.add_argument("--stochastic-rounding", action="store_true", help="instead of master weights")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if args.text and not args.text.is_file():
        parser.error(f"{args.text} is not a file")
    return args


def create_optimizer(model: GPT, args: argparse.Namespace) -> FusedOptimizer:
    optimizer_class, settings = OPTIMIZERS[args.optimizer]
    optimizer: FusedOptimizer = optimizer_class(
        fused_optim.muon_groups(model) if args.optimizer == "muon" else model.parameters(),
        **(settings if args.lr is None else settings | {"lr": args.lr}),
        state_format=args.state_format,
        max_grad_norm=args.max_grad_norm,
        stochastic_rounding=args.stochastic_rounding,
    )
    return optimizer


def train(
    args: argparse.Namespace, optimizer_factory: Callable[..., Any] = create_optimizer
) -> tuple[GPT, FusedOptimizer, list[float]]:
    torch.manual_seed(args.seed)
    batches = generate_batches(args.text.read_text("utf-8") if args.text else get_python_manual())
    model = GPT().to(args.device, DTYPES[args.dtype])
    optimizer = optimizer_factory(model, args)
    first_lr = float(optimizer.param_groups[0]["lr"])
    last_lr = first_lr / 10
    if isinstance(optimizer, FusedAdamWScheduleFree):
        last_lr = first_lr
        optimizer.train()  # Call its eval() before you evaluate or save the model.
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps, last_lr)
    scaler = GradScaler(torch.device(args.device).type, enabled=args.dtype == "fp16")
    losses = []
    for _ in (progress := trange(args.steps, unit="step")):
        optimizer.zero_grad()
        loss = model(next(batches).to(args.device))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return model, optimizer, losses


def time_steps(optimizers: list[torch.optim.Optimizer], device: torch.device) -> list[float]:
    """Median milliseconds per step. The optimizers are interleaved, so that noise affects them equally."""
    times: list[list[float]] = [[] for _ in optimizers]
    for _ in range(50):
        for optimizer, samples in zip(optimizers, times, strict=True):
            start = time.perf_counter()
            optimizer.step()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            samples.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(samples) for samples in times]


def main() -> None:
    args = parse_arguments()
    model, optimizer, losses = train(args)
    model_copy = copy.deepcopy(model)
    for param, param_copy in zip(model.parameters(), model_copy.parameters(), strict=True):
        param_copy.grad = copy.deepcopy(param.grad)
    torch_optimizer = torch.optim.AdamW(model_copy.parameters(), fused=True)
    our_ms, torch_ms = time_steps([optimizer, torch_optimizer], torch.device(args.device))
    print(f"loss: {losses[0]:.3f} at the start, {statistics.mean(losses[-20:]):.3f} at the end")
    name = type(optimizer).__name__
    print(f"step: {name} {our_ms:.3f} ms, torch.optim.AdamW(fused=True) {torch_ms:.3f} ms ({torch_ms / our_ms:.1f}x)")


if __name__ == "__main__":
    main()
