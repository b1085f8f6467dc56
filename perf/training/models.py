"""The Llama-shaped models of the training benchmark. Their weights and tokens are random."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from perf.peers import import_object


class Workload(NamedTuple):
    vocabulary_size: int
    hidden_size: int
    layer_count: int
    head_count: int
    batch_size: int
    sequence_length: int
    lr: float


WORKLOADS = {
    "1b": Workload(128256, 2048, 16, 32, batch_size=2, sequence_length=2048, lr=1e-4),  # The shapes of Llama 3.2 1B.
    "small": Workload(2048, 256, 4, 8, batch_size=1, sequence_length=32, lr=3e-4),
    "tiny": Workload(128, 64, 1, 4, batch_size=1, sequence_length=16, lr=3e-3),
}


def create_model_and_batch(workload: Workload, device: str, dtype: torch.dtype) -> tuple[nn.Module, Tensor]:
    """Every call gives the same initial weights and the same tokens."""
    config = import_object("transformers.LlamaConfig")(
        vocab_size=workload.vocabulary_size,
        hidden_size=workload.hidden_size,
        intermediate_size=4 * workload.hidden_size,
        num_hidden_layers=workload.layer_count,
        num_attention_heads=workload.head_count,
        num_key_value_heads=workload.head_count // 4,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model_class = import_object("transformers.LlamaForCausalLM")
    torch.manual_seed(0)
    with torch.device(device):
        tokens = torch.randint(workload.vocabulary_size, (workload.batch_size, workload.sequence_length))
        return model_class(config).to(dtype), tokens
