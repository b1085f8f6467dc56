"""How `muon_groups` divides a model."""

import pytest
import torch
from torch import nn

import fused_optim as fo
from tests.support.training import train


class Conv1D(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, 8))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.pos_table = nn.Embedding(9, 4), nn.Parameter(torch.ones(5, 4))
        self.tied, self.hidden, self.conv = nn.Linear(4, 9), nn.Linear(4, 8), nn.Conv1d(4, 4, 3)
        self.experts, self.other = nn.ParameterList([torch.ones(2, 4, 4)]), nn.Parameter(torch.ones(2, 4, 4))
        self.gate_up_experts = nn.ParameterList([torch.ones(2, 4, 8)])
        self.gate_up_experts.is_transposed = True
        self.c_fc, self.upsample = Conv1D(), nn.ConvTranspose2d(4, 8, 2)
        self.depthwise, self.A_log = nn.Conv1d(4, 8, 3, groups=4), nn.Parameter(torch.ones(8, 4))
        self.lora_embedding_A = nn.ParameterDict({"default": torch.ones(2, 9)})
        self.frozen, self.norm = nn.Linear(4, 4).requires_grad_(False), nn.LayerNorm((2, 4))
        self.head = nn.Linear(4, 3)
        self.tied.weight = self.tokens.weight


def get_names_by_mode(model, **options):
    names = {param: name for name, param in model.named_parameters()}
    groups = fo.muon_groups(model, **options)
    return {group.get("as_matrices"): {names[param] for param in group["params"]} for group in groups}


def test_muon_groups_partitions_the_parameters():
    model = Model()
    expected = {
        "flatten": {"hidden.weight", "conv.weight"},
        "flatten_transposed": {"c_fc.weight", "upsample.weight"},
        "stack": {"experts.0"},
        "stack_transposed": {"gate_up_experts.0"},
    }
    expected[None] = set(dict(model.named_parameters())).difference(
        {"frozen.weight", "frozen.bias"}, *expected.values()
    )
    assert get_names_by_mode(model) == expected
    assert get_names_by_mode(model, head=model.hidden)["flatten"] == {"head.weight", "conv.weight"}
    optimizer = train(fo.FusedMuon(fo.muon_groups(model, lr=0.5), lr=0.25), 1)
    assert [group["lr"] for group in optimizer.param_groups] == [0.25] * 4 + [0.5]


def test_exclude_takes_modules_parameters_and_names():
    model = nn.ModuleDict({"layer": Model()})
    hidden = model.layer.hidden
    for exclude in (hidden, hidden.weight, hidden.parameters(), "hidden", ["layer.hid*"], "hidden.weight"):
        assert get_names_by_mode(model, exclude=exclude)["flatten"] == {"layer.conv.weight"}
    for exclude in ("hid", nn.Linear(2, 2)):
        with pytest.raises(ValueError, match=r"exclude has .* matches no parameter"):
            fo.muon_groups(model, exclude=exclude)


def test_parameters_partitioned_by_deepspeed_are_rejected():
    model = Model()
    model.hidden.weight.ds_shape, model.hidden.weight.data = model.hidden.weight.shape, torch.empty(0)
    with pytest.raises(ValueError, match="DeepSpeed"):
        fo.muon_groups(model)
