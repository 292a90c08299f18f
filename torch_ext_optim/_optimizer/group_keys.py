"""Make the values in a param group plain, and check those that a step would take on trust."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from .._options import OPTIONS, Options, plain, read_flag, read_options
from .._state.slots import storage_for
from .._step.router import check_backend_flags
from .context import ParamGroup, ReadRule, read_formats

# How a step is run. As for the options that are not saved, the program decides, and never a checkpoint.
RUN_FLAGS = ("foreach", "fused", "capturable", "differentiable")
TORCHS_KEYS = (
    *("lr", "betas", "eps", "weight_decay", "momentum", "dampening", "ns_coefficients", "ns_steps"),
    *("amsgrad", "maximize", "nesterov", "decoupled_weight_decay", "adjust_lr_fn", *RUN_FLAGS),
)


def plain_values(
    group: Mapping[str, Any], known: Collection[str], may_be_tensors: Collection[str]
) -> dict[str, Any]:
    """The group's `known` keys and options, with values that `torch.load(weights_only=True)` can read.

    The keys in `may_be_tensors` keep a tensor, which the user may go on changing in place.
    """
    keys = [key for key in group if key in known or key in OPTIONS]
    return {key: plain(group[key], keep_tensors=key in may_be_tensors) for key in keys}


def check_run_flags(group: ParamGroup, options: Options) -> None:
    for name in RUN_FLAGS:
        if group.get(name) is not None:
            read_flag(name, group[name])
    check_backend_flags(options.backend, group.get("foreach"), group.get("fused"))


def check_group(group: ParamGroup, options: Options, read_rule: ReadRule) -> None:
    """Raise unless a group with these keys can be stepped under these options."""
    check_run_flags(group, options)
    formats, _ = read_formats(group, options)
    if not group.get("differentiable"):
        storage_for(read_rule(group, options)[0], torch.float32, formats)
        return
    # A differentiable step is torch's own, which runs on tensor ops and knows none of our options.
    in_force = options.in_use() | read_options(group)
    harmless = {"backend": ("auto", "foreach"), "stochastic_rounding": (None, False)}
    conflicts = [
        f"{name}={value!r}"
        for name, value in in_force.items()
        if value not in harmless.get(name, (OPTIONS[name].default,))
    ]
    if conflicts:
        raise ValueError(f"differentiable=True cannot go with {', '.join(conflicts)}")
