"""Fine-tune distilgpt2 on a text with Hugging Face's Trainer and 8-bit state. Needs transformers and accelerate."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from fused_optim import FusedAdamW, use_in_trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file (default: Python's own manual)")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face Hub name, or a directory")
    parser.add_argument("--output", default="finetuned")
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()

    text = args.text.read_text("utf-8") if args.text else "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(args.model),
        TrainingArguments(
            args.output, learning_rate=1e-4, max_steps=args.steps, per_device_train_batch_size=2, logging_steps=5
        ),
        train_dataset=[{"input_ids": window, "labels": window} for window in tokens.unfold(0, 64, 64)],
    )
    use_in_trainer(trainer, FusedAdamW, state_format="int8")
    print(f"mean loss: {trainer.train().training_loss:.3f}")


if __name__ == "__main__":
    main()
