"""Fine-tune distilgpt2 in bf16 at several bytes a parameter, and compare. Downloads about 350 MB."""

import argparse

import torch
from helpers.language_model import DEVICE, MEMORY_MODES, TEXT, call_in_fp32_on_cpu, show_progress
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_ext_optim

MODEL = "distilbert/distilgpt2"
WINDOW, BATCH, HELD_OUT = 128, 2, 24


def loss_of(model: nn.Module, windows: Tensor) -> Tensor:
    return call_in_fp32_on_cpu(model, input_ids=windows, labels=windows).loss


@torch.no_grad()
def held_out_loss(model: nn.Module, windows: Tensor) -> float:
    return torch.stack([loss_of(model, batch) for batch in windows[:HELD_OUT].split(4)]).mean().item()


def new_model() -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).to(DEVICE).eval()  # No dropout.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--bytes", type=int, nargs="+", choices=MEMORY_MODES, default=[14, 8, 6])
    args = parser.parse_args()

    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt", verbose=False).input_ids[0]
    windows = tokens.unfold(0, WINDOW, WINDOW)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))].to(DEVICE)
    batches = windows[HELD_OUT:].split(BATCH)
    print(f"Before:   held-out loss {held_out_loss(new_model(), windows):.4f}", flush=True)
    for size in args.bytes:
        model = new_model()
        optimizer = torch_ext_optim.AdamW(model.parameters(), lr=5e-5, **MEMORY_MODES[size])
        for step in range(args.steps):
            with optimizer.step_in_backward():
                loss_of(model, batches[step % len(batches)]).backward()
            show_progress(step + 1, args.steps, f"{size} bytes")
        print(f"{size:2} bytes: held-out loss {held_out_loss(model, windows):.4f}", flush=True)


if __name__ == "__main__":
    main()
