"""Muon's momentum, and its param groups. The Triton and C kernels have twins, in their `rules/` folders.

A step has three parts, which `_step/muon/round.py` runs in turn. This rule is the first: it advances the
momentum, and writes each parameter's direction to scratch memory. The directions are then orthogonalised.
Last, they move the weights, with decoupled weight decay.
"""

import functools
import math
import reprlib
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any

from torch import Tensor

from .._matrices.error_bound import Step, blows_up
from .._matrices.recipe import RATE_FACTORS, Recipe
from .._matrices.spread import shard_misfit
from .._torch_private import flat_sharding_library
from . import adam
from .base import Hyper, Inputs, ListOps, Rule, TensorMismatch, read_scalar

_MOST_STEPS = 99  # As in torch.
# These hold unless a group sets them. Distributed checkpoints want every key of a group, so `Muon` writes
# only `decoupled_weight_decay` into it: the one flag whose absence `Adam` would read differently.
_ADAMW_FLAGS = {"amsgrad": False, "maximize": False, "decoupled_weight_decay": True}


class MuonRule(Rule):
    name = "muon"
    kernel = "torch_ext_optim.triton_kernels.rules.muon"
    c_file = "rules/muon.h"
    sparse_refusal = "Muon does not support sparse gradients"
    states = state_keys = ("momentum_buffer",)
    layout_keys = ("flatten", "transposed", "split_sizes")
    ranks_must_agree = True
    recipe: Recipe

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def apply(self, ops: ListOps, inputs: Inputs) -> None:
        directions, grads, (buffers,), hyper, _ = inputs
        momentum, nesterov = hyper.own
        ops.lerp_(buffers, grads, 1 - momentum)
        if nesterov:  # Look ahead: mix the gradient into the new average once more.
            ops.add_scaled_(directions, buffers, momentum)
            ops.add_scaled_(directions, grads, 1 - momentum)
        else:
            ops.add_scaled_(directions, buffers, 1.0)

    def check_state(self, held: Collection[str]) -> None:
        if "exp_avg" in held:
            raise TensorMismatch("its state is AdamW's, but its param group uses Muon")

    def check_param(self, param: Tensor) -> None:
        refuse_flat_shard(param)
        if param.is_complex():
            raise TensorMismatch("Muon does not support complex parameters")
        if misfit := self.recipe.misfit(param.shape):
            raise TensorMismatch(misfit)
        if misfit := shard_misfit(param, self.recipe):
            raise TensorMismatch(misfit)


class _AdamWBesideMuon(adam.AdamRule):
    ranks_must_agree = True  # On another rank, the same group might use Muon.

    def check_state(self, held: Collection[str]) -> None:
        """Adam would carry the momentum along unread, into checkpoints that it then refuses to load."""
        if "momentum_buffer" in held:
            raise TensorMismatch(
                "its state is Muon's momentum_buffer, but its param group has use_muon=False. To start "
                "afresh with AdamW, delete optimizer.state[param]"
            )
        super().check_state(held)


_ADAMW_VARIANTS = {amsgrad: _AdamWBesideMuon(amsgrad, eps_hat=False) for amsgrad in (False, True)}


def refuse_flat_shard(param: Tensor) -> None:
    if library := flat_sharding_library(param):
        raise TensorMismatch(
            f"it is held by {library}, which shows an optimizer only flat shards, and Muon needs whole "
            "matrices. Shard the model with FSDP2 (torch.distributed.fsdp.fully_shard)"
        )


def uses_muon(group: Mapping[str, Any]) -> bool:
    return _read_flag("use_muon", group.get("use_muon", True))


def read_adamw_group(group: Mapping[str, Any]) -> tuple[Rule, Hyper]:
    """`read_group` for a group with `use_muon=False`."""
    if "betas" not in group:  # Then its `eps` is Muon's too.
        raise ValueError(
            "A param group has use_muon=False but no betas. To change a group's rule, give it AdamW's betas "
            "and eps, which the constructor and add_param_group do for a new group"
        )
    keys: dict[str, Any] = {**_ADAMW_FLAGS, **group}
    # OneCycleLR and CyclicLR leave this key in the groups that they cycle. They choose between `momentum` and
    # `betas` once for the whole optimizer, so the first beta arrives as `momentum`.
    if "max_momentum" in group:
        keys["betas"] = group["momentum"], *group["betas"][1:]
    _, hyper = adam.read_group(keys, eps_hat=False)
    return _ADAMW_VARIANTS[bool(group.get("amsgrad"))], hyper


def read_group(group: Mapping[str, Any]) -> tuple[Rule, Hyper]:
    """The variant and the hyperparameters that a param group asks for at this step."""
    nesterov = _read_flag("nesterov", group["nesterov"] or False)
    maximize = _read_flag("maximize", group.get("maximize") or False)
    own = read_scalar("momentum", group["momentum"]), float(nesterov)
    lr, weight_decay = read_scalar("lr", group["lr"]), read_scalar("weight_decay", group["weight_decay"])
    hyper = Hyper(lr, weight_decay, True, maximize, own)
    flatten = group.get("flatten")
    recipe = Recipe(
        None if flatten is None else _read_flag("flatten", flatten),
        _read_flag("transposed", group.get("transposed") or False),
        _read_split_sizes(group.get("split_sizes")),
        _read_steps(group["ns_coefficients"], group["ns_steps"]),
        _read_eps(group["eps"]),
        _read_adjust_lr_fn(group["adjust_lr_fn"]),
    )
    return _variant(recipe), hyper


@functools.lru_cache(maxsize=1024)
def _variant(recipe: Recipe) -> MuonRule:
    if blows_up(recipe.steps):
        raise ValueError(
            f"With these ns_coefficients, {len(recipe.steps)} steps of the iteration blow up on some "
            "gradients. If a published list was cut to fewer digits, restore them, or give it a safety "
            "factor: for each step, use (a / 1.05, b / 1.05**3, c / 1.05**5)"
        )
    return MuonRule(recipe)


def _read_flag(name: str, value: Any) -> bool:
    """Truth alone would not do, since the text "false" is true."""
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return bool(value)


def _read_split_sizes(sizes: Any) -> tuple[int, ...] | None:
    if sizes is None:
        return None
    if not isinstance(sizes, Sequence) or not all(
        isinstance(size, Integral) and int(size) > 0 for size in sizes
    ):
        raise ValueError(
            f"split_sizes must list each block's positive number of outputs, not {reprlib.repr(sizes)}"
        )
    return tuple(map(int, sizes))


def _read_steps(coefficients: Any, count: Any) -> tuple[Step, ...]:
    """Each step's coefficients, from either one triple or a triple for each step."""
    count = _read_count(count)
    if triple := _as_triple(coefficients):
        return (triple,) * count
    triples = list(map(_as_triple, coefficients)) if hasattr(coefficients, "__len__") else [None]
    if not triples or None in triples:
        raise ValueError(
            "ns_coefficients must be exactly 3 numbers, or a list with 3 for each step, not "
            f"{reprlib.repr(coefficients)}"
        )
    if len(triples) != count:
        raise ValueError(f"ns_coefficients lists {len(triples)} steps, but ns_steps is {count}")
    return tuple(filter(None, triples))


def _read_count(count: Any) -> int:
    number = _as_number(count)
    if not (0 <= number <= _MOST_STEPS and number.is_integer()):
        raise ValueError(f"ns_steps must be a whole number that is less than 100, not {count!r}")
    return int(number)


def _as_number(value: Any) -> float:
    """A number, a NumPy scalar or a tensor of one element, as a float. Anything else gives NaN."""
    try:
        return math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, RuntimeError):
        return math.nan


def _as_triple(values: Any) -> Step | None:
    if isinstance(values, str | bytes):  # Its characters could pass for numbers.
        return None
    try:
        a, b, c = map(float, values)
    except (TypeError, ValueError):
        return None
    return (a, b, c) if math.isfinite(a + b + c) else None


def _read_eps(eps: Any) -> float:
    number = _as_number(eps)
    if not number >= 0:
        raise ValueError(f"Muon's eps must be a number that is not negative, not {eps!r}")
    return number


def _read_adjust_lr_fn(name: Any) -> str | None:
    if not isinstance(name, str | None) or name not in RATE_FACTORS:
        raise ValueError(f"adjust_lr_fn={name!r} is not supported. It must be one of {list(RATE_FACTORS)}")
    return name
