"""Train one model in fp32, in plain bf16 and in bf16 with master weights, and plot the three losses."""

import argparse
import statistics
from pathlib import Path

import torch
from language_model import batch, new_model, show_progress
from matplotlib.figure import Figure

import torch_ext_optim

# The dtype, whether there are master weights, and the line's style.
RUNS = {
    "fp32": (torch.float32, False, "-"),
    "bf16": (torch.bfloat16, False, "-"),
    "bf16, master weights": (torch.bfloat16, True, "--"),
}
SMOOTHING = 25


def train(name: str, steps: int, lr: float) -> list[float]:
    dtype, master_weights, _ = RUNS[name]
    model = new_model(dtype)
    optimizer = torch_ext_optim.AdamW(
        model.parameters(), lr=lr, master_weights=master_weights, zero_grads=True
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses = []
    for step in range(steps):
        loss = model(batch(step))
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
        show_progress(step + 1, steps, name)
    return [statistics.fmean(losses[max(0, end - SMOOTHING) : end]) for end in range(1, steps + 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument(
        "--lr", type=float, default=2e-4, help="the lower it is, the more plain bf16 rounds away"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/precision.png"))
    args = parser.parse_args()

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, (_, _, style) in RUNS.items():
        losses = train(name, args.steps, args.lr)
        print(f"{name:22} final loss {losses[-1]:.4f}")
        axes.plot(losses, style, label=f"{name}: {losses[-1]:.3f}")
    axes.set(xlabel="step", ylabel=f"loss, mean of {SMOOTHING} steps", ylim=(None, losses[len(losses) // 12]))
    axes.legend()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out, dpi=110)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
