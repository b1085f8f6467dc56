"""A small model and a training loop that run unchanged with and without `step_in_backward`."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.training import take_snapshot


class Model(nn.Module):
    """Has a tied weight, a frozen bias, an unused layer and a layer that only some batches use."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.reentrant = reentrant
        self.embedding = nn.Embedding(20, 24)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(24, 40), nn.Tanh(), nn.Linear(40, 24)) for _ in range(3))
        self.unused, self.conditional = nn.Linear(24, 24), nn.Linear(24, 24)
        self.head = nn.Linear(24, 20, bias=False)
        self.head.weight = self.embedding.weight
        self.blocks[1][0].bias.requires_grad_(False)

    def forward(self, tokens, uses_conditional=False):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = x + (block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant))
        return self.head(self.conditional(x) if uses_conditional else x).float().square().mean()


def create_model(device="cpu", dtype=torch.float32, **options):
    torch.manual_seed(0)
    return Model(**options).to(device, dtype)


def compute_loss(model, batch_index):
    tokens = torch.randint(20, (6,), generator=torch.Generator().manual_seed(batch_index))
    return model(tokens.to(next(model.parameters()).device), batch_index % 2 == 0)


def train_model(model, optimizer, steps, micro_batches=1, scheduler=None):
    for step in range(steps) if isinstance(steps, int) else steps:
        for index in range(micro_batches):
            with optimizer.accumulate(index < micro_batches - 1):
                compute_loss(model, step * micro_batches + index).backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    return take_snapshot(optimizer)
