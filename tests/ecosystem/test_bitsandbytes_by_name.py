"""Unmodified trainers that select bitsandbytes' optimizers by name, after `compat.install("bitsandbytes")`."""

import warnings
from importlib.util import find_spec

import pytest
import torch

from fused_optim import compat
from fused_optim.compat.bitsandbytes import optim
from tests.support.assertions import assert_identical, compute_relative_error
from tests.support.process_launcher import run_in_process

pytestmark = pytest.mark.skipif(
    not all(map(find_spec, ("bitsandbytes", "peft", "transformers", "trl"))), reason="needs the ecosystem extra"
)

CLASSES = {"adamw_bnb_8bit": "AdamW", "paged_adamw_8bit": "AdamW", "lion_8bit": "Lion", "ademamix_8bit": "AdEMAMix"}
CASES = [(trainer_name, name) for trainer_name in ("Trainer", "PEFT", "TRL") for name in CLASSES]


def build_trainer(trainer_name, name, directory):
    import datasets
    import peft
    import tokenizers
    import transformers
    import trl

    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    token_ids = torch.randint(2, 128, (4, 16)).tolist()
    data = datasets.Dataset.from_dict({"input_ids": token_ids, "labels": token_ids})
    arguments = {
        "optim": name, "max_steps": 4, "save_steps": 2, "learning_rate": 3e-3, "per_device_train_batch_size": 4,
        "logging_steps": 1, "use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True,
    }  # fmt: skip
    if trainer_name == "TRL":
        word_tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(128)}, "0"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=word_tokenizer, pad_token="0", eos_token="1")
        return trl.SFTTrainer(
            model, trl.SFTConfig(directory, **arguments), train_dataset=data, processing_class=tokenizer
        )
    if trainer_name == "PEFT":  # At this rank, the matrices are large enough for 8-bit state.
        model = peft.get_peft_model(model, peft.LoraConfig(r=64, lora_alpha=64, target_modules=["q_proj", "v_proj"]))
    return transformers.Trainer(model, transformers.TrainingArguments(directory, **arguments), train_dataset=data)


def run_training(trainer, checkpoint=None):
    weights = {name: p for name, p in trainer.model.named_parameters() if p.requires_grad}
    initial_weights = {name: p.detach().clone() for name, p in weights.items()}
    trainer.train(checkpoint)
    optimizer = trainer.optimizer.optimizer
    return {
        "class": (type(optimizer).__module__, type(optimizer).__name__),
        "dtypes": {name: optimizer.state[p]["state1"].dtype for name, p in weights.items()},
        "deltas": [p.detach() - initial_weights[name] for name, p in weights.items()],
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
    }


def _train_all(directory):
    warnings.simplefilter("ignore")
    baseline = {case: run_training(build_trainer(*case, f"{directory}/baseline")) for case in CASES}
    import bitsandbytes

    layer, base_class = bitsandbytes.nn.Linear4bit, bitsandbytes.optim.optimizer.Optimizer2State
    compat.install("bitsandbytes")
    assert bitsandbytes.nn.Linear4bit is layer and bitsandbytes.optim.optimizer.Optimizer2State is base_class
    results = {}
    for index, case in enumerate(CASES):
        fused = run_training(build_trainer(*case, f"{directory}/{index}"))
        resumed = run_training(build_trainer(*case, f"{directory}/resumed"), f"{directory}/{index}/checkpoint-2")
        results[case] = fused, baseline[case], resumed
    return results


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return run_in_process(_train_all, tmp_path_factory.mktemp("trainers"))


@pytest.mark.parametrize(("trainer_name", "name"), CASES)
def test_trainer_uses_the_adapter_and_matches_upstream(runs, trainer_name, name):
    fused, baseline, resumed = runs[trainer_name, name]
    assert fused["class"][0].startswith("fused_optim.") and baseline["class"][0].startswith("bitsandbytes.")
    assert fused["class"][1] == baseline["class"][1] == CLASSES[name]
    # Trainer asks the real library's manager for 32-bit state in embeddings.
    assert fused["dtypes"] == baseline["dtypes"] and torch.uint8 in fused["dtypes"].values()
    assert fused["losses"][-1] < fused["losses"][0]
    assert fused["losses"] == pytest.approx(baseline["losses"], rel=1e-2)
    assert compute_relative_error(fused["deltas"], baseline["deltas"]) < 0.1
    assert_identical(resumed["deltas"], fused["deltas"])


def _train_on_a_4_bit_layer():
    compat.install("bitsandbytes")
    import bitsandbytes as bnb
    from bitsandbytes.optim.adamw import PagedAdamW8bit

    assert PagedAdamW8bit is bnb.optim.PagedAdamW8bit is optim.PagedAdamW8bit
    frozen = bnb.nn.Linear4bit(64, 64, bias=False, quant_type="nf4").to("cpu")
    embedding, adapter = bnb.nn.StableEmbedding(128, 64), torch.nn.Linear(64, 64)
    model = torch.nn.Sequential(embedding, adapter, frozen)
    optimizer, losses = PagedAdamW8bit(model.parameters(), lr=1e-2), []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(model(torch.arange(128)).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert frozen.weight.dtype == torch.uint8 and losses[-1] < losses[0] / 2
    assert [optimizer.state[layer.weight]["state1"].dtype for layer in model[:2]] == [torch.float32, torch.uint8]


def test_upstream_layers_work_with_the_adapter():
    run_in_process(_train_on_a_4_bit_layer)
