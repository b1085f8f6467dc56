"""Records the gradients of three small language models while they train."""

import argparse
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from examples.train import GPT, VOCABULARY_SIZE, generate_batches, get_python_manual
from perf.peers import import_object

BLOCK_SIZE = 256  # Elements are sampled in contiguous blocks of the largest quantization block size.
SAMPLE_SIZE = 2**17


class Recurrent(nn.Module):
    """An LSTM with tied embeddings. It differs from the example in architecture and in training text."""

    def __init__(self, width: int = 192) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY_SIZE, width)
        self.blocks = nn.LSTM(width, width, num_layers=2, batch_first=True)
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden, _ = self.blocks(self.embedding(tokens[:, :-1]))
        return nn.functional.cross_entropy((hidden @ self.embedding.weight.T).flatten(0, 1), tokens[:, 1:].flatten())


class Llama(nn.Module):
    """Rotary attention, gated MLPs and RMSNorm. It needs transformers."""

    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 3, "num_attention_heads": 3}
        config = import_object("transformers.LlamaConfig")(vocab_size=VOCABULARY_SIZE, **sizes)
        self.inner = import_object("transformers.LlamaForCausalLM")(config)

    def forward(self, tokens: Tensor) -> Any:
        return self.inner(tokens, labels=tokens).loss


def get_python_source() -> str:
    return "\n".join(path.read_text("utf-8") for path in sorted(Path(argparse.__file__).parent.glob("[a-h]*.py")))


MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[], str]]] = {
    "gpt": (GPT, get_python_manual),
    "llama": (Llama, get_python_source),
    "lstm": (Recurrent, get_python_source),
}


def record_gradients(name: str, steps: int) -> tuple[Tensor, Tensor]:
    """Trains with AdamW. Returns a uniform sample of the matrices' gradients per step, and its dense-layer mask."""
    torch.manual_seed(0)
    model, batches = MODELS[name][0](), generate_batches(MODELS[name][1]())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    matrices = {key: param for key, param in model.named_parameters() if param.numel() >= 4096}
    is_dense = torch.cat(
        [torch.full([param.numel()], bool(re.search("blocks|layers", key))) for key, param in matrices.items()]
    )
    block_indices = sorted(random.Random(0).sample(range(len(is_dense) // BLOCK_SIZE), SAMPLE_SIZE // BLOCK_SIZE))
    trace = torch.empty(steps, SAMPLE_SIZE)
    for step in tqdm(range(steps), f"training {name}"):
        optimizer.zero_grad()
        model(next(batches)).backward()
        grads = [param.grad.view(-1, BLOCK_SIZE) for param in matrices.values() if param.grad is not None]
        trace[step] = torch.cat(grads)[block_indices].view(-1)
        optimizer.step()
    return trace, is_dense.view(-1, BLOCK_SIZE)[block_indices].view(-1)
