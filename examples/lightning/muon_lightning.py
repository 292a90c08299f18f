"""Train with Muon under Lightning in 6 bytes a parameter, and then resume.

Copy `MuonModule.configure_optimizers` into your own LightningModule. One optimizer holds the whole model, so
Lightning's automatic optimization works, where Muon beside a separate AdamW would need manual optimization.
"""

import argparse
import tempfile

import torch
from in_backward_lightning import OrdinaryModule, fit

import torch_ext_optim


class MuonModule(OrdinaryModule):
    def configure_optimizers(self):
        # The weights are bf16. Our max_grad_norm takes the place of Lightning's gradient_clip_val.
        optimizer = torch_ext_optim.MuonFactory(lr=3e-4, max_grad_norm=1.0, adamw={"state_bits": 8})(self)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=10, help="more than 2")
    parser.add_argument("--width", type=int, default=256, help="the model's hidden size")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        whole, resumed = MuonModule(given.width), MuonModule(given.width)
        fit(whole, folder, max_steps=given.steps)
        fit(resumed, folder, resume_from=f"{folder}/step=2.ckpt", max_steps=given.steps)
    same = all(map(torch.equal, whole.parameters(), resumed.parameters()))
    print(f"resumed from step 2, and reached the same weights: {same}")


if __name__ == "__main__":
    main()
