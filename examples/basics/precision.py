"""Train one model in fp32, in plain bf16 and in each low-memory mode, and plot the losses."""

import argparse
import statistics
from pathlib import Path

import torch
from helpers.language_model import MEMORY_MODES, batch, new_model, show_progress
from matplotlib.figure import Figure

import torch_ext_optim

# The dtype, the optimizer's options, and the line's style.
RUNS = {
    "fp32, 16 bytes": (torch.float32, {}, "-"),
    "plain bf16, 8 bytes": (torch.bfloat16, {}, "-"),
    "master, 14 bytes": (torch.bfloat16, MEMORY_MODES[14], "--"),
    "master, 8-bit state, 8 bytes": (torch.bfloat16, MEMORY_MODES[8], "-."),
    "stochastic, 8-bit state, 6 bytes": (torch.bfloat16, MEMORY_MODES[6], ":"),
}
SMOOTHING = 25


def train(name: str, steps: int, lr: float) -> list[float]:
    dtype, options, _ = RUNS[name]
    model = new_model(dtype)
    optimizer = torch_ext_optim.AdamW(model.parameters(), lr=lr, zero_grads=True, **options)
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
        print(f"{name:34} final loss {losses[-1]:.4f}")
        axes.plot(losses, style, label=f"{name}: {losses[-1]:.3f}")
    axes.set(xlabel="step", ylabel=f"loss, mean of {SMOOTHING} steps", ylim=(None, losses[len(losses) // 12]))
    axes.legend()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out, dpi=110)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
