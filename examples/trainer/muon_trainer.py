"""Train with Muon under Hugging Face's Trainer in 6 bytes a parameter, and then resume.

One optimizer holds the whole model, so Trainer's clipping, accumulation, scheduler and checkpoints all work
as usual. For fp32 weights, leave out `stochastic_rounding`.
"""

from pathlib import Path

from helpers.trainer_run import DATASET, new_arguments, new_bf16_llama, train_and_resume
from transformers import Trainer

import torch_ext_optim


def new_trainer(out: Path, steps: int, width: int) -> Trainer:
    model, args = new_bf16_llama(width), new_arguments(out, steps)
    # Trainer applies none of its hyperparameters to an optimizer that is already built, so pass them here.
    adamw = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon, "state_bits": 8}
    optimizer = torch_ext_optim.Muon(
        torch_ext_optim.muon_groups(model, adamw=adamw),
        lr=args.learning_rate,
        weight_decay=args.weight_decay,
        adjust_lr_fn="match_rms_adamw",  # So that one learning rate suits both Muon and AdamW.
        stochastic_rounding=True,
    )
    # With None for the scheduler, Trainer makes its usual one.
    return Trainer(model, args, train_dataset=DATASET, optimizers=(optimizer, None))


def main() -> None:
    train_and_resume(new_trainer, __doc__, "runs/muon_trainer")


if __name__ == "__main__":
    main()
