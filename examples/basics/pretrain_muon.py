"""Pretrain a small transformer with AdamW, torch's Muon and ours, and plot the held-out losses.

Most CPUs are very slow at bf16 products. So on a CPU, the 6-byte model's losses come from forward and
backward passes in fp32, on copies of its bf16 weights. Its weights, gradients and state are bf16 or smaller
all the same. Peak memory comes from separate short runs with no such copies. torch's Muon runs unchanged,
and its bf16 iteration takes much of the time.
"""

import argparse
from pathlib import Path

import torch
from helpers.language_model import (
    CONTEXT,
    DEVICE,
    TEXT,
    Transformer,
    batch,
    call_in_fp32_on_cpu,
    encode,
    show_progress,
)
from helpers.peak_memory import print_peak_memory
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.optim import Optimizer

import torch_ext_optim

BATCH, HELD_OUT_WINDOWS, EVALUATIONS = 16, 256, 10
ADAMW = {"betas": (0.9, 0.95)}
WEIGHT_DECAY = 0.1
# With this adjustment one learning rate suits both Muon and AdamW.
MUON = {"adjust_lr_fn": "match_rms_adamw", "weight_decay": WEIGHT_DECAY}


def adamw_alone(model: nn.Module, lr: float) -> list[Optimizer]:
    groups = torch_ext_optim.muon_groups(model)  # Used here only to keep weight decay off the vectors.
    return [torch.optim.AdamW(groups, lr, weight_decay=WEIGHT_DECAY, **ADAMW)]


def torch_muon_beside_adamw(model: nn.Module, lr: float) -> list[Optimizer]:
    groups = torch_ext_optim.muon_groups(model)
    hidden = [group for group in groups if group["use_muon"]]
    others = [group for group in groups if not group["use_muon"]]
    return [
        torch.optim.Muon(hidden, lr, **MUON),
        torch.optim.AdamW(others, lr, weight_decay=WEIGHT_DECAY, **ADAMW),
    ]


def our_muon(model: nn.Module, lr: float) -> list[Optimizer]:
    return [torch_ext_optim.Muon(torch_ext_optim.muon_groups(model, adamw=ADAMW), lr, **MUON)]


def our_muon_in_six_bytes(model: nn.Module, lr: float) -> list[Optimizer]:
    groups = torch_ext_optim.muon_groups(model, adamw={**ADAMW, "state_bits": 8})
    return [torch_ext_optim.Muon(groups, lr, **MUON)]


# The weights' dtype, what makes the optimizers, and the line's style.
RUNS = {
    "torch's AdamW, fp32": (torch.float32, adamw_alone, "-"),
    "torch's Muon and AdamW, fp32": (torch.float32, torch_muon_beside_adamw, "-"),
    "our Muon, fp32": (torch.float32, our_muon, "--"),
    "our Muon, 6 bytes": (torch.bfloat16, our_muon_in_six_bytes, ":"),
}


def split_text() -> tuple[Tensor, Tensor]:
    """Bytes to train on, and windows from every tenth paragraph, which is held out."""
    # The reference repeats whole sections, which would otherwise land on both sides.
    paragraphs = list(dict.fromkeys(TEXT.split("\n\n")))
    held_out = encode("\n\n".join(paragraphs[::10])).unfold(0, CONTEXT + 1, CONTEXT)
    del paragraphs[::10]
    return encode("\n\n".join(paragraphs)), held_out[:HELD_OUT_WINDOWS].to(DEVICE)


TRAINING_TEXT, HELD_OUT = split_text()


def new_run(name: str, lr: float, seed: int, args: argparse.Namespace) -> tuple[nn.Module, list[Optimizer]]:
    dtype, new_optimizers, _ = RUNS[name]
    torch.manual_seed(seed)
    model = Transformer(args.width, args.layers).to(DEVICE, dtype)
    return model, new_optimizers(model, lr)


def descend(loss: Tensor, optimizers: list[Optimizer]) -> None:
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def evaluated_steps(steps: int) -> list[int]:
    return sorted({max(1, steps * part // EVALUATIONS) for part in range(1, EVALUATIONS + 1)})


def pretrain(name: str, lr: float, seed: int, args: argparse.Namespace) -> list[float]:
    """The held-out loss after each evaluated step. The seed chooses the first weights and the batches."""

    def warm_up_and_decay(step: int) -> float:
        return min(10 * (step + 1) / args.steps, 1 - step / args.steps)

    model, optimizers = new_run(name, lr, seed, args)
    schedulers = [torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_and_decay) for optimizer in optimizers]
    losses = []
    for step in range(1, args.steps + 1):
        windows = batch(seed * args.steps + step, BATCH, TRAINING_TEXT)
        descend(call_in_fp32_on_cpu(model, windows), optimizers)
        for scheduler in schedulers:
            scheduler.step()
        if step in evaluated_steps(args.steps):
            with torch.no_grad():
                losses.append(call_in_fp32_on_cpu(model, HELD_OUT).item())
    return losses


def print_memory(name: str, args: argparse.Namespace) -> None:
    # Activations fill most of a model this small, so a batch of one window shows the optimizer's part better.
    for size in (BATCH, 1):
        with print_peak_memory(f"{name:29} batch of {size:2}"):
            model, optimizers = new_run(name, args.lr[0], 0, args)
            for step in range(2):  # The second step begins with the optimizer's state in place.
                descend(model(batch(step, size, TRAINING_TEXT)), optimizers)
        del model, optimizers


def plot(losses: dict[tuple[float, str], Tensor], args: argparse.Namespace) -> None:
    figure = Figure(figsize=(5 * len(args.lr), 4), layout="constrained")
    figure.suptitle(f"Held-out loss: the mean of {args.seeds} seeds, with their range shaded")
    steps = evaluated_steps(args.steps)
    for lr, axes in zip(args.lr, figure.subplots(1, len(args.lr), squeeze=False)[0]):
        for name, (_, _, style) in RUNS.items():
            seeds = losses[lr, name]
            axes.plot(steps, seeds.mean(0), style, label=f"{name}: {seeds[:, -1].mean():.3f}")
            axes.fill_between(steps, seeds.amin(0), seeds.amax(0), alpha=0.15)
        axes.set(title=f"learning rate {lr:g}", xlabel="step", ylabel="nats a byte")
        axes.legend()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out, dpi=100)
    print(f"Wrote {args.out}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--lr", type=float, nargs="+", default=[1e-2, 5e-4], help="peak learning rates")
    parser.add_argument("--width", type=int, default=64, help="the model's hidden size")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("runs/muon-pretraining.png"))
    args = parser.parse_args()

    settings = [(lr, name) for lr in args.lr for name in RUNS]
    losses = {}  # A row for each seed, and a column for each evaluated step.
    for lr, name in settings:
        losses[lr, name] = torch.tensor([pretrain(name, lr, seed, args) for seed in range(args.seeds)])
        show_progress(len(losses), len(settings), f"{name} at {lr:g}")
    for (lr, name), seeds in losses.items():
        final = seeds[:, -1]
        spread = f"from {final.min():.4f} to {final.max():.4f}"
        print(f"{name:29} lr {lr:<6g}: final held-out loss {final.mean():.4f}, {spread}")
    for name in RUNS:
        print_memory(name, args)
    plot(losses, args)


if __name__ == "__main__":
    main()
