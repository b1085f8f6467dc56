import subprocess
import sys
from importlib.util import find_spec

import pytest

CLIENT_SCRIPT = """
from unittest import mock
import torch
import fused_optim.compat
fused_optim.compat.install("apex")

import timm.optim
for name in ("fusedsgd", "fusedadam", "fusedadamw", "fusedlamb", "fusednovograd"):
    model = torch.nn.Linear(4, 4)
    with mock.patch("torch.cuda.is_available", return_value=True):
        optimizer = timm.optim.create_optimizer_v2(model, name, lr=0.01, weight_decay=0.1)
    assert isinstance(optimizer, fused_optim.FusedOptimizer), name
    before = model.weight.sum().item()
    model.weight.sum().backward()
    optimizer.step()
    assert model.weight.sum() < before, name

from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS
from fused_optim.compat.apex.optimizers import FusedAdam
assert FusedAdam in ZERO_SUPPORTED_OPTIMIZERS

from transformers import T5Config, T5Model, Trainer
model = T5Model(T5Config(vocab_size=8, d_model=8, d_ff=8, num_layers=1))
assert "apex" not in type(model.encoder.final_layer_norm).__module__
"""


@pytest.mark.skipif(not all(map(find_spec, ("timm", "deepspeed", "transformers"))), reason="needs the ecosystem extra")
def test_libraries_that_probe_for_apex_get_only_the_optimizers():
    subprocess.run([sys.executable, "-c", CLIENT_SCRIPT], check=True)
