"""Step during backward under Lightning, resume the run, and compare its peak memory.

    python examples/lightning/in_backward_lightning.py

Copy `InBackwardModule.optimizer_step` into your own LightningModule. Lightning calls that hook once for each
optimizer step, with a closure that runs the last micro-batch.
"""

import argparse
import tempfile

import lightning
import torch
from helpers.peak_memory import print_peak_memory
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import torch_ext_optim


class OrdinaryModule(lightning.LightningModule):
    def __init__(self, width=1024):
        super().__init__()
        torch.manual_seed(0)
        hidden = [nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(32)]
        self.model = nn.Sequential(nn.Linear(1, width), *hidden, nn.Linear(width, 1)).bfloat16()

    def training_step(self, points):
        return (self.model(points) - points.sin()).float().square().mean()

    def configure_optimizers(self):
        optimizer = torch_ext_optim.AdamW(self.parameters(), lr=3e-4, state_bits=8)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class InBackwardModule(OrdinaryModule):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        if self.trainer.gradient_clip_val:
            raise ValueError("Stepping in backward cannot go with gradient_clip_val")
        optimizer.step(optimizer_closure, in_backward=True)


def fit(module, folder, resume_from=None, batch_size=8, **settings):
    """Fit a sine to eight points, and save a checkpoint after each epoch."""
    saver = ModelCheckpoint(folder, filename="{step}", save_top_k=-1)
    trainer = lightning.Trainer(
        devices=1,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **settings,
    )
    points = torch.linspace(-3, 3, 8, dtype=torch.bfloat16).unsqueeze(1)
    trainer.fit(module, torch.utils.data.DataLoader(points, batch_size), ckpt_path=resume_from)
    return trainer


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=4, help="more than 2")
    parser.add_argument("--width", type=int, default=1024, help="the model's hidden size")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        with print_peak_memory("ordinary steps"):
            fit(OrdinaryModule(given.width), f"{folder}/ordinary", max_steps=given.steps)
        with print_peak_memory("stepping in backward"):
            whole = InBackwardModule(given.width)
            fit(whole, f"{folder}/whole", max_steps=given.steps)
        resumed = InBackwardModule(given.width)
        fit(resumed, f"{folder}/whole", resume_from=f"{folder}/whole/step=2.ckpt", max_steps=given.steps)
    same = all(map(torch.equal, whole.parameters(), resumed.parameters()))
    print(f"resumed from step 2, and reached the same weights: {same}")


if __name__ == "__main__":
    main()
