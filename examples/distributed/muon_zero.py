"""Share out Muon's work and state among DDP's ranks with ZeroRedundancyOptimizer, and resume a run.

    torchrun --standalone --nproc-per-node 2 examples/distributed/muon_zero.py

Under plain DDP every rank orthogonalises every matrix. ZeroRedundancyOptimizer gives each rank some whole
parameters to step, and then broadcasts the new weights. Start one process for each GPU.

This has run only without a GPU, on gloo. NCCL has not run.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from helpers.language_model import DEVICE, new_model
from helpers.sharded_run import train
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import torch_ext_optim


def new_run() -> tuple[nn.Module, ZeroRedundancyOptimizer]:
    model = nn.parallel.DistributedDataParallel(new_model())
    groups = torch_ext_optim.muon_groups(model, adamw={"betas": (0.9, 0.95)})
    optimizer = ZeroRedundancyOptimizer(
        groups, torch_ext_optim.Muon, lr=3e-3, adjust_lr_fn="match_rms_adamw", max_grad_norm=1.0
    )
    # Each rank's Muon sees only its own parameters, so the ranks must add up the gradients' norm.
    optimizer.optim.shard_group = dist.group.WORLD
    return model, optimizer


def save(model: nn.Module, optimizer: ZeroRedundancyOptimizer, path: Path) -> None:
    optimizer.consolidate_state_dict()  # Every rank sends its state to the first.
    if dist.get_rank() == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    dist.barrier()


def load(model: nn.Module, optimizer: ZeroRedundancyOptimizer, path: Path) -> None:
    saved = torch.load(path, map_location="cpu")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])


def train_and_resume(steps: int, path: Path) -> None:
    first_half, second_half = range(steps // 2), range(steps // 2, steps)
    model, optimizer = new_run()
    first_loss, *_ = train(model, optimizer, first_half)
    save(model, optimizer, path)
    *_, last_loss = train(model, optimizer, second_half)

    resumed, optimizer = new_run()
    load(resumed, optimizer, path)
    *_, resumed_loss = train(resumed, optimizer, second_half)

    if dist.get_rank() == 0:
        own, total = (sum(map(torch.numel, each)) for each in (optimizer.optim.state, model.parameters()))
        same = all(map(torch.equal, model.parameters(), resumed.parameters()))
        print(f"The first rank steps {own / total:.1%} of the weights.")
        losses = f"{first_loss:.6f} at first, {last_loss:.6f} at last, {resumed_loss:.6f} after resuming"
        print(f"Loss {losses}, with the same weights: {same}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--out", type=Path, default=Path("runs/muon_zero"), help="the checkpoint's folder")
    args = parser.parse_args()
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if DEVICE == "cuda" else "gloo")
    # The models are gone when this returns. Freeing DDP after its gloo group can hang, in torch 2.13.
    train_and_resume(args.steps, args.out / "run.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
