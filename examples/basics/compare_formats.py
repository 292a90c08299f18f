"""Fine-tune a pretrained model in each format at several rates, and plot the held-out losses.

Every run starts from the same bf16 weights, and computes its gradients in fp32. So the runs differ only in
how weights, gradients and moments are stored. It downloads the model, and takes about 20 minutes on one core.
"""

import argparse
import json
import statistics
from itertools import product
from pathlib import Path

import torch
from helpers.language_model import DEVICE, TEXT, show_progress
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_ext_optim

# The dtype of the weights, and AdamW's options.
FORMATS: dict[str, tuple[torch.dtype, dict]] = {
    "fp32": (torch.float32, {"fused": True}),
    "to the nearest": (torch.bfloat16, {"stochastic_rounding": False}),
    "default": (torch.bfloat16, {}),
    "6 bytes": (torch.bfloat16, {"state_bits": 8}),
    "masters": (torch.bfloat16, {"master_weights": True}),
}
WINDOW, BATCH, HELD_OUT = 64, 2, 128


def load(name: str) -> tuple[nn.Module, Tensor]:
    """The model, and the text in shuffled windows. To save time, tokens that the text lacks are dropped."""
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt", verbose=False).input_ids[0]
    vocabulary, tokens = tokens.unique(return_inverse=True)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).eval()  # No dropout.
    for table in {model.get_input_embeddings().weight, model.get_output_embeddings().weight}:
        table.data = table.data[vocabulary]
    windows = tokens.unfold(0, WINDOW, WINDOW)
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    return model.to(DEVICE), windows[order].to(DEVICE)


def loss_of(model: nn.Module, weights: list[Tensor], windows: Tensor) -> Tensor:
    named = {name: weight.float() for (name, _), weight in zip(model.named_parameters(), weights)}
    logits = torch.func.functional_call(model, named, (windows[:, :-1],), {"use_cache": False}).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def fine_tune(model: nn.Module, windows: Tensor, format: str, lr: float, seed: int, steps: int) -> dict:
    """The trained weights, under the format's name. A run with masters also gives its bf16 weights."""
    dtype, options = FORMATS[format]
    weights = [nn.Parameter(param.detach().to(dtype, copy=True)) for param in model.parameters()]
    optimizer = torch_ext_optim.AdamW(weights, lr=lr, **options)
    generator = torch.Generator().manual_seed(seed)
    for rows in torch.randint(HELD_OUT, len(windows), (steps, BATCH), generator=generator):
        loss_of(model, weights, windows[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    if format == "masters":
        return {"masters, fp32 weights": optimizer.get_master_weights(), "masters, bf16 weights": weights}
    return {format: weights}


@torch.no_grad()
def score(model: nn.Module, weights: list[Tensor], windows: Tensor) -> dict[str, float]:
    """The held-out loss, the share of weights that moved, and how far they moved beside their own size."""
    losses = [loss_of(model, weights, batch).item() for batch in windows[:HELD_OUT].split(8)]
    start = parameters_to_vector(model.parameters()).float()
    change = parameters_to_vector(weights) - start
    return {
        "loss": statistics.fmean(losses),
        "moved": change.count_nonzero().item() / len(change),
        "distance": (change.square().sum() / start.square().sum()).sqrt().item(),
    }


def plot(runs: list[dict], before: float, path: Path) -> None:
    """On the left, each format's mean loss. On the right, its loss less fp32's, for each seed."""
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    rates = sorted({run["lr"] for run in runs})
    exact = {(run["lr"], run["seed"]): run["loss"] for run in runs if run["format"] == "fp32"}
    for name, marker in zip(dict.fromkeys(run["format"] for run in runs), "osD^x+"):
        own = [run for run in runs if run["format"] == name]
        means = [mean_of(runs, name, lr, "loss") for lr in rates]
        (line,) = left.plot(rates, means, marker=marker, fillstyle="none", label=name)
        style = {"color": line.get_color(), "marker": marker, "fillstyle": "none"}
        excess = [run["loss"] - exact[run["lr"], run["seed"]] for run in own]
        right.plot([run["lr"] for run in own], excess, linestyle="none", **style)
        exact_means = [mean_of(runs, "fp32", lr, "loss") for lr in rates]
        right.plot(rates, [mean - base for mean, base in zip(means, exact_means)], color=line.get_color())
    left.axhline(before, color="grey", linestyle=":", label="before")
    left.set(xscale="log", xlabel="learning rate", ylabel="held-out loss, mean over seeds")
    right.set(xscale="log", xlabel="learning rate", ylabel="held-out loss above fp32's, by seed")
    left.legend(fontsize="small")
    figure.savefig(path, dpi=110)


def mean_of(runs: list[dict], name: str, lr: float, measure: str) -> float:
    return statistics.fmean(run[measure] for run in runs if (run["format"], run["lr"]) == (name, lr))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-14m", help="a causal language model")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-6, 1e-5, 1e-4, 1e-3])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--out", type=Path, default=Path("runs/formats"), help="writes OUT.json and OUT.png")
    args = parser.parse_args()
    args.out.parent.mkdir(parents=True, exist_ok=True)

    model, windows = load(args.model)
    before = score(model, list(model.parameters()), windows)["loss"]
    runs: list[dict] = []
    results = {"model": args.model, "steps": args.steps, "before": before, "runs": runs}
    trials = list(product(range(args.seeds), args.rates, FORMATS))
    for done, (seed, lr, format) in enumerate(trials, 1):
        for name, weights in fine_tune(model, windows, format, lr, seed, args.steps).items():
            runs.append({"format": name, "lr": lr, "seed": seed, **score(model, weights, windows)})
        args.out.with_suffix(".json").write_text(json.dumps(results, indent=1) + "\n")
        show_progress(done, len(trials), f"seed {seed}, lr {lr:g}")

    print(f"Held-out loss before: {before:.4f}")
    for lr, name in product(args.rates, dict.fromkeys(run["format"] for run in runs)):
        loss, moved, distance = (mean_of(runs, name, lr, each) for each in ("loss", "moved", "distance"))
        print(f"lr {lr:<6g} {name:22} loss {loss:.4f}, {moved:6.1%} of weights moved, by {distance:.3%}")
    plot(runs, before, args.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
