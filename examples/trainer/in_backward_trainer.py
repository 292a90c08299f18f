"""Step during backward under Hugging Face's Trainer, resume the run, and compare its peak memory.

    python examples/trainer/in_backward_trainer.py

Copy `InBackwardTrainer` and the optimizer's arguments into your own program. Trainer's logged `grad_norm` is
0 with it, because the gradients are gone by the time that Trainer measures them.
"""

import argparse
import tempfile

import torch
import transformers
from helpers.language_model import batch
from helpers.peak_memory import print_peak_memory

import torch_ext_optim


class InBackwardTrainer(transformers.Trainer):
    def training_step(self, *args, **kwargs):
        if self.args.max_grad_norm or self.args.fp16:
            raise ValueError("Stepping in backward needs max_grad_norm=0 and fp16=False")
        if not self.accelerator.sync_gradients:  # An earlier micro-batch only adds to the gradients.
            return super().training_step(*args, **kwargs)
        with self.optimizer.optimizer.step_in_backward():  # Ours, inside Accelerate's wrapper.
            loss = super().training_step(*args, **kwargs)
        self.accelerator.sync_gradients = False  # The block was the step, so Accelerate skips Trainer's own.
        return loss


def new_trainer(trainer_class, folder, width=512, **settings):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=8,
        num_attention_heads=4,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    args = transformers.TrainingArguments(
        output_dir=folder,
        per_device_train_batch_size=1,
        learning_rate=3e-4,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
        disable_tqdm=True,
        **{"max_grad_norm": 0, **settings},  # Trainer clips at 1.0 unless told otherwise.
    )
    _, hyperparameters = transformers.Trainer.get_optimizer_cls_and_kwargs(args)
    options = {**hyperparameters, "state_bits": 8}
    # Rows this short keep a CPU's bf16 arithmetic quick.
    rows = [{"input_ids": row, "labels": row} for row in batch(0, size=64)[:, :4].cpu()]
    return trainer_class(
        model, args, train_dataset=rows, optimizer_cls_and_kwargs=(torch_ext_optim.AdamW, options)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--width", type=int, default=512, help="the model's hidden size")
    given = parser.parse_args()
    halfway = given.steps // 2
    settings = {"width": given.width, "max_steps": given.steps, "save_steps": halfway}
    with tempfile.TemporaryDirectory() as folder:
        with print_peak_memory("ordinary steps"):
            new_trainer(transformers.Trainer, f"{folder}/ordinary", **settings).train()
        with print_peak_memory("stepping in backward"):
            whole = new_trainer(InBackwardTrainer, f"{folder}/whole", **settings)
            whole.train()
        resumed = new_trainer(InBackwardTrainer, f"{folder}/resumed", **settings)
        resumed.train(resume_from_checkpoint=f"{folder}/whole/checkpoint-{halfway}")
    same = all(map(torch.equal, whole.model.parameters(), resumed.model.parameters()))
    print(f"resumed from step {halfway}, and reached the same weights: {same}")


if __name__ == "__main__":
    main()
