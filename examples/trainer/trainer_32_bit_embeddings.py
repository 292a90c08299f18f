"""Keep AdamW's state in 32 bits for embeddings and in 8 bits elsewhere, under Hugging Face's Trainer.

Do not give Trainer param groups of your own as `params`. They replace Trainer's groups, which carry its
weight decay, so every parameter would silently get AdamW's default of 0.01. Copy the class below
instead, which splits Trainer's groups.
"""

from pathlib import Path

from helpers.trainer_run import DATASET, new_arguments, new_bf16_llama, train_and_resume
from torch import nn
from transformers import Trainer

import torch_ext_optim


class TrainerWith32BitEmbeddings(Trainer):
    def create_optimizer(self, *args, **kwargs):
        if self.optimizer is not None:
            return self.optimizer
        embeddings = {module.weight for module in self.model.modules() if isinstance(module, nn.Embedding)}
        groups = []
        # Trainer's usual optimizer has no state yet. It is built only for its groups.
        for group in super().create_optimizer(*args, **kwargs).param_groups:
            if in_8_bits := [param for param in group["params"] if param not in embeddings]:
                groups.append({**group, "params": in_8_bits})
            if in_32_bits := [param for param in group["params"] if param in embeddings]:
                groups.append({**group, "params": in_32_bits, "state_bits": 32})
        _, hyperparameters = self.get_optimizer_cls_and_kwargs(self.args)
        self.optimizer = torch_ext_optim.AdamW(groups, **hyperparameters, state_bits=8)
        return self.optimizer


def new_trainer(out: Path, steps: int, width: int) -> Trainer:
    return TrainerWith32BitEmbeddings(new_bf16_llama(width), new_arguments(out, steps), train_dataset=DATASET)


def main() -> None:
    train_and_resume(new_trainer, __doc__, "runs/32_bit_embeddings")


if __name__ == "__main__":
    main()
