"""What every reader is given, and the parts of `torch.optim`'s layout that every reader returns."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._rules.base import read_scalar
from .parsing import Group, State, read_count


class Reader(NamedTuple):
    """How to recognise one library's checkpoints, and how to turn a param group into torch's layout."""

    library: str
    recognises: Callable[[Group], bool]  # Never raises, and reads no tensor's values.
    # Returns new tensors. It adds a sentence to the list of notes for each thing that it cannot carry over.
    read: Callable[[Group, list[str]], Group]
    # Whether a group's state means just what it would in torch's layout, so that it needs no converting.
    loads_as_it_is: Callable[[Group], bool] = lambda group: False
    # Group keys whose meaning, unless they are zero, depends on an argument that the library does not save.
    ambiguous_keys: tuple[str, ...] = ()


def adam_options(
    saved: Mapping[str, Any], dropped: Collection[str] = (), decoupled: bool | None = None
) -> State:
    """A param group of torch's Adam. `decoupled` is None if the library does not save that choice."""
    beta1, beta2 = (float(read_scalar("betas", beta)) for beta in saved["betas"])
    options = _common_options(saved, (*dropped, "decoupled_weight_decay"), "eps")
    options.update(betas=(beta1, beta2), amsgrad=False, capturable=False)
    return options if decoupled is None else options | {"decoupled_weight_decay": decoupled}


def sgd_options(saved: Mapping[str, Any], dropped: Collection[str] = ()) -> State:
    """A param group of torch's SGD."""
    return _common_options(saved, dropped, "momentum", "dampening") | {"nesterov": False}


def _common_options(saved: Mapping[str, Any], dropped: Collection[str], *numbers: str) -> State:
    """Keeps every key but the library's own `dropped` ones, so a scheduler's keys and `param_names` stay."""
    options = {key: value for key, value in saved.items() if key not in dropped}
    # Tensors become floats, because torch's foreach step refuses a tensor lr.
    for key in ("lr", "weight_decay", *numbers, *saved.keys() & {"initial_lr"}):
        options[key] = float(read_scalar(key, saved[key]))
    return {**options, "maximize": False, "foreach": None, "differentiable": False, "fused": None}


def adam_state(step: Any, exp_avg: Tensor, exp_avg_sq: Tensor) -> State:
    """One parameter's state in torch's Adam."""
    if exp_avg.shape != exp_avg_sq.shape:
        raise ValueError(f"its moments have the shapes {tuple(exp_avg.shape)} and {tuple(exp_avg_sq.shape)}")
    count = torch.tensor(read_count(step), dtype=torch.float32, device="cpu")
    return {"step": count, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}


def note_unsaved_decay(group: Group, notes: list[str], decoupled_with: str) -> None:
    """For libraries whose class or argument decides on decoupling, and leaves no trace in the checkpoint."""
    if group.options["weight_decay"]:
        notes.append(
            "The checkpoint does not say whether weight decay was decoupled. "
            f"Load it into AdamW if the run used {decoupled_with}, and into Adam if not."
        )
