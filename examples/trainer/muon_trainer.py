"""Train with Muon under Hugging Face's Trainer in 6 bytes a parameter, and then resume.

One optimizer holds the whole model, so Trainer's clipping, accumulation, scheduler and checkpoints all work
as usual.
"""

from pathlib import Path

from helpers.trainer_run import DATASET, new_arguments, new_bf16_llama, train_and_resume
from transformers import Trainer

import torch_ext_optim


def new_trainer(out: Path, steps: int, width: int) -> Trainer:
    model, args = new_bf16_llama(width), new_arguments(out, steps)
    # Trainer gives a custom optimizer only these options, so ask it for its lr, and AdamW's betas and eps.
    _, hyperparameters = Trainer.get_optimizer_cls_and_kwargs(args)
    options = {**hyperparameters, "weight_decay": args.weight_decay, "adamw": {"state_bits": 8}}
    return Trainer(
        model, args, train_dataset=DATASET, optimizer_cls_and_kwargs=(torch_ext_optim.MuonFactory, options)
    )


def main() -> None:
    train_and_resume(new_trainer, __doc__, "runs/muon_trainer")


if __name__ == "__main__":
    main()
