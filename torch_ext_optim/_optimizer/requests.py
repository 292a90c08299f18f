"""Read an optimizer's parameters, gradients and state into a `Request`.

This runs for every parameter on every step, so it leaves the loops to `map` and `itertools`.
"""

from itertools import chain, compress, count, repeat
from operator import attrgetter, is_, is_not

from torch import Tensor
from torch.optim import Optimizer

from .._backends.interface import picker
from .._state.completion import apply_changes
from .._state.slots import State
from .._step.request import GroupSnapshot, Request

_get_grad = attrgetter("grad")


def all_params(optimizer: Optimizer) -> list[Tensor]:
    """Every parameter, in the order of the param groups. A parameter's index here is its position."""
    groups = optimizer.param_groups
    if len(groups) == 1:
        return list(groups[0]["params"])
    return list(chain.from_iterable([group["params"] for group in groups]))


def param_names(optimizer: Optimizer) -> list[str]:
    """What messages call each parameter, in the order of `all_params`."""
    names = []
    for number, group in enumerate(optimizer.param_groups):
        size, given = len(group["params"]), group.get("param_names", [])
        if len(given) > size:  # ZeroRedundancyOptimizer cuts a group's parameters, but not its names.
            given = []
        names += [*given, *(f"parameter {index} of group {number}" for index in range(len(given), size))]
    return names


def name_of(optimizer: Optimizer, param: Tensor) -> str:
    """For an error's message: it goes through all the parameters."""
    return next(name for name, each in zip(param_names(optimizer), all_params(optimizer)) if each is param)


def make_request(
    optimizer: Optimizer,
    groups: GroupSnapshot,
    everyone: list[Tensor],
    positions: tuple[int, ...] | None = None,
) -> Request:
    """The request for the parameters at `positions`, or by default for all that have a gradient.

    `everyone` is `all_params(optimizer)`, which a caller that makes many requests needs to list only once.
    """
    params = everyone if positions is None else picker(positions)(everyone)
    grads = list(map(_get_grad, params))
    if positions is None and not all(map(is_not, grads, repeat(None))):
        positions = tuple(compress(count(), map(is_not, grads, repeat(None))))
        pick = picker(positions)
        params, grads = pick(params), pick(grads)
    state = optimizer.state
    # Hashing a tensor is a slow Python call. If the state's keys are these very parameters, in this order,
    # its values can be taken without a look-up.
    in_order = len(state) == len(params) and all(map(is_, state, params))
    states = list(state.values() if in_order else map(state.get, params) if state else [None] * len(params))
    names: list[str] = []

    def describe(position: int) -> str:
        if not names:
            names.extend(param_names(optimizer))
        return names[position]

    def adopt(position: int, changes: State) -> None:
        apply_changes(state.setdefault(everyone[position], {}), changes)

    chosen = range(len(everyone)) if positions is None else positions
    return Request(groups, everyone, chosen, params, grads, states, describe, adopt)
