"""A small Llama, its data and a run that is resumed, shared by the examples for Hugging Face's Trainer.

Nothing is downloaded: the model starts from random weights and reads bytes.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments, set_seed

from .language_model import TEXT
from .peak_memory import print_peak_memory

WINDOW = 16
_WINDOWS = torch.tensor(list(TEXT.encode()[: 1000 * WINDOW])).split(WINDOW)
DATASET = [{"input_ids": window, "labels": window} for window in _WINDOWS]


def new_bf16_llama(width: int) -> nn.Module:
    set_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=4,
        num_attention_heads=4,
    )
    # The weights themselves must be bf16, and `from_pretrained` takes the same `dtype`. Trainer's
    # `bf16=True` only turns on autocast. Under FSDP it even widens bf16 weights to fp32, so leave it off.
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def new_arguments(out: Path, steps: int, **changes: Any) -> TrainingArguments:
    arguments = {
        "max_steps": steps,
        "save_steps": steps // 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 1.0,  # Trainer clips as usual, before each step.
        "learning_rate": 1e-3,
        "weight_decay": 0.05,
        "logging_steps": steps // 2,
        "use_cpu": not torch.cuda.is_available(),  # Without a GPU, ranks find each other only with this.
        "report_to": "none",
    }
    return TrainingArguments(str(out), **arguments | changes)


def train_and_resume(new_trainer: Callable[[Path, int, int], Trainer], description: str, out: str) -> None:
    """Train as the command line says, then train again from the checkpoint in the middle, and compare."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--width", type=int, default=384, help="the model's hidden size")
    parser.add_argument("--out", type=Path, default=out, help="the folder for checkpoints")
    args = parser.parse_args()

    with print_peak_memory("Training and saving"):
        whole = new_trainer(args.out, args.steps, args.width)
        whole.train()
    millions = whole.model.num_parameters() / 1e6
    print(f"The model has {millions:.2f}M parameters, so 6 bytes a parameter are {6 * millions:.1f} MB")

    resumed = new_trainer(args.out, args.steps, args.width)
    resumed.train(resume_from_checkpoint=str(args.out / f"checkpoint-{args.steps // 2}"))
    same = all(map(torch.equal, whole.model.parameters(), resumed.model.parameters()))
    print(f"Resumed from step {args.steps // 2}, and ended with the same weights: {same}")
