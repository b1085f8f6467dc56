"""The snippets of docs/trainers.md train their models with our optimizers."""

import copy

import pytest
import torch

import fused_optim as fo
from tests.project.test_docs import extract_snippets
from tests.support.assertions import assert_close
from tests.support.extension_build import ROOT

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
tokenizers = pytest.importorskip("tokenizers")

pytestmark = pytest.mark.filterwarnings("ignore")

SNIPPETS = extract_snippets(ROOT / "docs" / "trainers.md", "python")


@pytest.fixture(autouse=True)
def _offline_in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # Otherwise TRL sends telemetry.
    yield
    accelerate.state.AcceleratorState._reset_state(True)


@pytest.mark.parametrize(
    "snippet",
    [snippet_source for snippet_source in SNIPPETS if "timm" not in snippet_source],
    ids=lambda source: source.split()[1],
)
def test_a_snippet_trains_a_language_model(snippet):
    for package in ("peft", "trl", "lightning"):
        if package in snippet:
            pytest.importorskip(package)
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))
    token_ids = torch.randint(1, 64, (8, 8))
    namespace = {"model": model, "dataset": [{"input_ids": sequence, "labels": sequence} for sequence in token_ids]}
    if "tokenizer" in snippet:
        word_tokenizer = tokenizers.Tokenizer(
            tokenizers.models.WordLevel({str(index): index for index in range(64)}, "0")
        )
        namespace["tokenizer"] = transformers.PreTrainedTokenizerFast(
            tokenizer_object=word_tokenizer, eos_token="0", pad_token="0"
        )
        namespace["dataset"] = pytest.importorskip("datasets").Dataset.from_dict({"input_ids": token_ids.tolist()})
    loss = model(token_ids, labels=token_ids).loss.item()

    exec(snippet, namespace)
    trainer = namespace["trainer"]
    optimizer = trainer.optimizers[0] if "lightning" in snippet else trainer.optimizer.optimizer
    assert isinstance(optimizer, fo.FusedOptimizer) and optimizer.grad_norm > 0
    assert model.cpu()(token_ids, labels=token_ids).loss < loss


def test_timm_snippet_matches_torch_adamw():
    timm = pytest.importorskip("timm")
    (snippet,) = (snippet_source for snippet_source in SNIPPETS if "timm" in snippet_source)
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 3}
    model = timm.models.VisionTransformer(qkv_bias=False, **sizes)  # The key bias gradient is only rounding noise.
    dataset = list(zip(torch.randn(8, 3, 8, 8), torch.randint(3, (8,)), strict=True))
    torch_snippet = snippet.replace("FusedAdamW(", "torch.optim.AdamW(").replace(
        ", max_grad_norm=1.0, ema_decay=0.999", ""
    )
    torch_snippet = torch_snippet.replace(
        "optimizer.step()", "torch.nn.utils.clip_grad_norm_(model.parameters(), 1); optimizer.step()"
    )
    exec(torch_snippet, baseline := {"model": copy.deepcopy(model), "dataset": dataset})
    exec(snippet, fused := {"model": model, "dataset": dataset})
    assert type(baseline["optimizer"]) is torch.optim.AdamW and type(fused["optimizer"]) is fo.FusedAdamW
    assert len({group["lr"] for group in fused["optimizer"].param_groups}) > 2
    assert_close(model.parameters(), baseline["model"].parameters())
