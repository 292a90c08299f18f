"""Train twin models with torch's AdamW and with ours, by default and fused, and resume each halfway."""

import argparse
import statistics
import time
from pathlib import Path
from types import ModuleType

import torch
from helpers.language_model import DEVICE, batch, new_model, show_progress

import torch_ext_optim


class Run:
    def __init__(self, module: ModuleType, fused: bool | None, steps: int) -> None:
        self.module, self.fused, self.steps = module, fused, steps
        self.name = f"{module.__name__}{' fused' if fused else ''}"
        self.losses: list[float] = []
        self.step_seconds: list[float] = []
        self.start_afresh()

    def start_afresh(self) -> None:
        self.model = new_model()
        self.optimizer = self.module.AdamW(
            self.model.parameters(), lr=3e-3, weight_decay=0.1, fused=self.fused
        )
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 3e-3, total_steps=self.steps)

    def train_on(self, window: torch.Tensor) -> None:
        self.optimizer.zero_grad()
        loss = self.model(window)
        loss.backward()
        self.losses.append(loss.item())  # Also waits for a GPU, so that the clock sees the step alone.
        start = time.perf_counter()
        self.optimizer.step()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        self.step_seconds.append(time.perf_counter() - start)
        self.scheduler.step()

    def save_and_resume(self, path: Path) -> None:
        parts = ("model", "optimizer", "scheduler")
        torch.save({part: getattr(self, part).state_dict() for part in parts}, path)
        self.start_afresh()
        for part, state in torch.load(path, weights_only=True).items():
            getattr(self, part).load_state_dict(state)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the folder for checkpoints")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    runs = [
        Run(module, fused, args.steps) for fused in (None, True) for module in (torch.optim, torch_ext_optim)
    ]
    theirs, ours = runs[:2]
    for step in range(args.steps):
        for run in runs:
            if step == args.steps // 2:
                run.save_and_resume(args.out / f"{run.name.replace(' ', '-')}.pt")
            run.train_on(batch(step))
        show_progress(step + 1, args.steps, f"loss {theirs.losses[-1]:.4f} torch, {ours.losses[-1]:.4f} ours")

    print(f"\nOn {DEVICE}, resumed at step {args.steps // 2} from the checkpoints in {args.out}/")
    print(f"{'':22}{'first loss':>12}{'last loss':>12}{'step ms':>10}  path")
    medians = [statistics.median(run.step_seconds) for run in runs]
    for run, median in zip(runs, medians):
        path = run.optimizer.explain()[0].path if run.module is torch_ext_optim else "torch"
        print(f"{run.name:22}{run.losses[0]:12.4f}{run.losses[-1]:12.4f}{median * 1e3:10.3f}  {path}")
    print(
        f"Speed-up of the optimizer step: {medians[0] / medians[1]:.1f}x by default, "
        f"and {medians[2] / medians[3]:.1f}x with fused=True on both sides"
    )


if __name__ == "__main__":
    main()
