"""Train with Hugging Face Trainer in 6 bytes a parameter, with clipping and accumulation, and then resume.

The 6 bytes are a bf16 weight, its bf16 gradient, and one byte for each of AdamW's two moments.
"""

from pathlib import Path

from helpers.trainer_run import DATASET, new_arguments, new_bf16_llama, train_and_resume
from transformers import Trainer

import torch_ext_optim


def new_trainer(out: Path, steps: int, width: int, max_grad_norm: float = 1.0) -> Trainer:
    model, args = new_bf16_llama(width), new_arguments(out, steps, max_grad_norm=max_grad_norm)
    # Trainer passes on only the arguments given here, so ask it for those that it would have used.
    _, hyperparameters = Trainer.get_optimizer_cls_and_kwargs(args)
    return Trainer(
        model,
        args,
        train_dataset=DATASET,
        optimizer_cls_and_kwargs=(torch_ext_optim.AdamW, hyperparameters | {"state_bits": 8}),
    )


def main() -> None:
    train_and_resume(new_trainer, __doc__, "runs/six_bytes")


if __name__ == "__main__":
    main()
