"""Train a sharded model, and resume it through torch.distributed.checkpoint. Shared by the FSDP2 examples."""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import Optimizer

from .language_model import batch


def train(model: nn.Module, optimizer: Optimizer, steps: range) -> list[float]:
    losses = []
    for step in steps:
        loss = model(batch(step * dist.get_world_size() + dist.get_rank(), size=2))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def checkpoint_of(model: nn.Module, optimizer: Optimizer) -> dict:
    """Saving reads this dict, and loading fills it."""
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))


def train_and_resume(
    label: str, new_run: Callable[[], tuple[nn.Module, Optimizer]], steps: int, folder: Path
) -> None:
    """Train and save halfway, then train a new model from that checkpoint, and print how the two ended."""
    first_half, second_half = range(steps // 2), range(steps // 2, steps)
    model, optimizer = new_run()
    first_loss, *_ = train(model, optimizer, first_half)
    dcp.save(checkpoint_of(model, optimizer), checkpoint_id=folder)
    *_, last_loss = train(model, optimizer, second_half)

    resumed, optimizer = new_run()
    saved = checkpoint_of(resumed, optimizer)
    dcp.load(saved, checkpoint_id=folder)
    set_state_dict(resumed, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    *_, resumed_loss = train(resumed, optimizer, second_half)

    same = all(map(torch.equal, model.parameters(), resumed.parameters()))  # Over every rank's shards.
    paths = ", ".join(sorted({route.path for route in optimizer.explain()}))
    if dist.get_rank() == 0:
        losses = f"{first_loss:.6f} at first, {last_loss:.6f} at last, {resumed_loss:.6f} after resuming"
        print(f"{label}, on the path {paths}: loss {losses}, with the same weights: {same}", flush=True)
