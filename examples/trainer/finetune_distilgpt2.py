"""Fine-tune distilgpt2 on Python's language reference with Hugging Face Trainer. Downloads about 350 MB."""

import argparse

from helpers.language_model import TEXT
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import torch_ext_optim

MODEL = "distilbert/distilgpt2"
WINDOW = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--out", default="runs/distilgpt2")
    options = parser.parse_args()

    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt", verbose=False).input_ids[0]
    windows = [{"input_ids": window, "labels": window} for window in tokens.unfold(0, WINDOW, WINDOW)]
    args = TrainingArguments(
        options.out,
        max_steps=options.steps,
        per_device_train_batch_size=2,
        learning_rate=1e-4,
        adam_beta2=0.98,
        weight_decay=0.01,
        logging_steps=10,
        save_strategy="no",
        report_to="none",
    )
    # Trainer passes on only the arguments given here, so ask it for those that it would have used.
    _, hyperparameters = Trainer.get_optimizer_cls_and_kwargs(args)
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(MODEL),
        args,
        train_dataset=windows[8:],
        eval_dataset=windows[:8],
        optimizer_cls_and_kwargs=(torch_ext_optim.AdamW, hyperparameters),
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    group = trainer.optimizer.param_groups[0]
    print(f"lr {group['initial_lr']}, betas {group['betas']}, weight decay {group['weight_decay']}")
    print(f"Held-out loss: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    main()
