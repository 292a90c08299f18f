"""Take a checkpoint of any library apart into param groups, and name the place where it is malformed."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._rules.base import read_scalar

State = dict[str, Any]


@contextlib.contextmanager
def reading(place: str) -> Iterator[None]:
    """Turn a failure on a checkpoint's contents into a ValueError whose message starts with `place`."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{place}: {reason}") from error


class Group(NamedTuple):
    """One param group of a checkpoint, with the state of its parameters."""

    options: dict[str, Any]  # The saved param group, including its `params`, which are the parameters' ids.
    states: dict[Any, State]  # By id. A parameter that has no state is left out.

    @property
    def state_keys(self) -> set[str]:
        return {key for state in self.states.values() for key in state}

    @property
    def has_torch_options(self) -> bool:
        """Whether torch saved this. It keeps the group keys of any other library that it once loaded."""
        return "maximize" in self.options or "ns_coefficients" in self.options  # Muon has no `maximize`.

    def map_states(self, change: Callable[[State], State]) -> dict[Any, State]:
        """Apply `change` to each parameter's state. An error gains the parameter's id."""
        states = {}
        for saved_id, state in self.states.items():
            with reading(f"parameter {saved_id}"):
                states[saved_id] = change(state)
        return states

    def read_states(self, tensor_keys: Collection[str], read: Callable[[State], State]) -> dict[Any, State]:
        """Like `map_states`, for state that may hold only `step` and tensors under the given keys."""
        return self.map_states(lambda state: read(checked_state(state, tensor_keys)))


def checked_state(state: State, tensor_keys: Collection[str]) -> State:
    """The state without its entries that are None, so that reading one of those reports it as missing."""
    for key, value in state.items():
        if key != "step" and key not in tensor_keys:  # It is likely to be another algorithm's.
            raise ValueError(f"its state has {key!r}, which Adam and SGD do not")
        if key != "step" and not isinstance(value, Tensor | None):
            raise ValueError(f"{key} is a {type(value).__name__}, not a tensor")
    return {key: value for key, value in state.items() if value is not None}


def read_count(step: Any) -> float:
    count = float(read_scalar("step", step))
    if not 0 <= count < math.inf:
        raise ValueError(f"step must count the steps so far, and cannot be {count}")
    return count


def check_is_dict(state_dict: Any) -> None:
    if not isinstance(state_dict, Mapping):
        raise ValueError(f"Expected an optimizer's state_dict(), not a {type(state_dict).__name__}")


def split_groups(state_dict: Any) -> tuple[list[Group], dict[Any, Any]]:
    """A checkpoint's param groups, and the entries of its `state` that no group lists."""
    check_is_dict(state_dict)
    states, saved_groups = state_dict.get("state"), state_dict.get("param_groups")
    if not isinstance(states, Mapping) or not isinstance(saved_groups, list | tuple):
        raise ValueError(
            "This checkpoint's layout is unknown. An optimizer's has a dict 'state' and "
            f"a list 'param_groups', and this has the keys {list(state_dict)[:10]}"
        )
    groups, unlisted = [], dict(states)
    for number, options in enumerate(saved_groups):
        with reading(f"Cannot read param group {number}"):
            if not isinstance(options, Mapping) or not isinstance(options.get("params"), list | tuple):
                raise ValueError("it has no list 'params'")
            groups.append(Group(dict(options), {}))
            for saved_id in options["params"]:
                key = saved_id if saved_id in states else str(saved_id)  # JSON turns keys into strings.
                state = unlisted.pop(key, {})
                if not isinstance(state, Mapping):
                    raise ValueError(f"the state of parameter {key} is a {type(state).__name__}, not a dict")
                if state:
                    groups[-1].states[saved_id] = dict(state)
    return groups, unlisted
