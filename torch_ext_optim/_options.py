"""The arguments that `torch.optim` does not have. The fields of `Options` are the one table of them.

The constructor writes none of them into the param groups, because `torch.distributed.checkpoint` refuses a
checkpoint that lacks any key of the live groups. Old pickles name `Options` and `Formats`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from numbers import Real
from typing import Any, Literal, NamedTuple, TypedDict, get_args

import torch

Backend = Literal["auto", "triton", "native", "foreach"]
StateBits = Literal[32, 16, 8]
_PLAIN_TYPES = frozenset([bool, int, float, str, type(None)])
# Two ways to keep small updates. Whoever switches one of them on has decided the other too.
_RIVALS = ("master_weights", "stochastic_rounding")


def plain(value: Any, keep_tensors: bool = False) -> Any:
    """A value from NumPy or a config library as built-in numbers and tuples, which `torch.load` accepts."""
    if type(value) in _PLAIN_TYPES or (keep_tensors and isinstance(value, torch.Tensor)):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return tuple(plain(item, keep_tensors) for item in value)
    return value


def read_flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _read_flag_or_none(name: str, value: Any) -> bool | None:
    return None if value is None else read_flag(name, value)


def _read_backend(name: str, value: Any) -> str:
    if value not in get_args(Backend):
        raise ValueError(f"{name} must be one of {get_args(Backend)}, not {value!r}")
    return value


def _read_limit(name: str, value: Any) -> float | None:
    if value is not None and not (_is_number(value) and value > 0):
        raise ValueError(f"{name} must be a positive number, or None for no clipping, not {value!r}")
    return None if value is None else float(value)


def _read_bits(name: str, value: Any) -> int | None:
    if value not in (32, 16, 8, None):
        raise ValueError(f"{name} must be 32, 16, 8 or None, not {value!r}")
    return None if value is None else int(value)


def _read_decay(name: str, value: Any) -> float | None:
    if value is not None and not (_is_number(value) and 0 <= value <= 1):
        raise ValueError(f"{name} must be a number from 0 to 1, or None for no average, not {value!r}")
    return None if value is None else float(value)


def _read_process_group(name: str, value: Any) -> Any:
    dist = torch.distributed
    if value is not None and not (dist.is_available() and isinstance(value, dist.ProcessGroup)):
        raise TypeError(f"{name} must be a torch.distributed process group, not {value!r}")
    return value


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


class Option(NamedTuple):
    """One row of the table."""

    default: Any
    check: Callable[[str, Any], Any]  # Given the name and a plain value, returns what to store, or raises.
    by_group: bool = False  # Whether a param group may set it for its own parameters.
    saved: bool = True  # Whether a checkpoint records it. The others belong to the program.
    only_for: str | None = None  # The one family of optimizers that has it, if not all do.


def _row(default: Any, check: Callable[[str, Any], Any], **columns: Any) -> Any:
    return field(default=default, metadata={"row": Option(default, check, **columns)})


class Formats(NamedTuple):
    """The options that decide which tensors are stored for a parameter. Param groups may differ in them."""

    master_weights: bool = False
    stochastic_rounding: bool | None = None
    state_bits: StateBits | None = None
    keeps_average: bool = False

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Formats":
        """From options by name. Those that are left out have their defaults."""
        masters, stochastic = values.get("master_weights", False), values.get("stochastic_rounding")
        if masters and stochastic:
            raise ValueError(
                "stochastic_rounding=True cannot go with master_weights=True, which leaves no weight to "
                "round. Set one of them to False. For exact weights with smaller state, use "
                "master_weights=True and state_bits."
            )
        return cls(masters, stochastic, values.get("state_bits"), values.get("ema_decay") is not None)


@dataclass(frozen=True)
class Options:
    """The options that are in force for a whole optimizer. docs/api.md describes each."""

    backend: Backend = _row("auto", _read_backend, saved=False)
    max_grad_norm: float | None = _row(None, _read_limit)
    max_grad_value: float | None = _row(None, _read_limit)
    skip_nonfinite: bool = _row(False, read_flag)
    zero_grads: bool = _row(False, read_flag, saved=False)
    shard_group: Any = _row(None, _read_process_group, saved=False)
    master_weights: bool = _row(False, read_flag, by_group=True)
    stochastic_rounding: bool | None = _row(None, _read_flag_or_none, by_group=True)
    state_bits: StateBits | None = _row(None, _read_bits, by_group=True)
    ema_decay: float | None = _row(None, _read_decay, by_group=True)
    eps_hat: bool = _row(False, read_flag, only_for="Adam")
    lr_in_momentum: bool = _row(False, read_flag, only_for="SGD")

    @cached_property
    def for_groups(self) -> dict[str, Any]:
        """The values that hold for a param group which sets none of its own."""
        return {name: getattr(self, name) for name in GROUP_OPTIONS}

    @cached_property
    def formats(self) -> Formats:
        return Formats.of(self.for_groups)

    @cached_property
    def needs_norm(self) -> bool:
        return self.max_grad_norm is not None or self.skip_nonfinite

    def in_use(self) -> dict[str, Any]:
        """The options that differ from their defaults, with their values."""
        values = {name: getattr(self, name) for name in OPTIONS}
        return {name: value for name, value in values.items() if value != OPTIONS[name].default}


OPTIONS: dict[str, Option] = {each.name: each.metadata["row"] for each in fields(Options)}
GROUP_OPTIONS = tuple(name for name, option in OPTIONS.items() if option.by_group)


class SharedOptions(TypedDict, total=False):
    """The constructors' `**options`, for type checkers and config parsers.

    They have no defaults in a signature, because on loading a checkpoint an option that was left out
    differs from one that was given its default.
    """

    backend: Backend
    max_grad_norm: float | None
    max_grad_value: float | None
    skip_nonfinite: bool
    zero_grads: bool
    shard_group: Any
    master_weights: bool
    stochastic_rounding: bool | None
    state_bits: StateBits | None
    ema_decay: float | None


class AdamOptions(SharedOptions, total=False):
    eps_hat: bool


class SGDOptions(SharedOptions, total=False):
    lr_in_momentum: bool


def options_of(family: str | None) -> list[str]:
    """The names of the options that one family of optimizers has."""
    return [name for name, option in OPTIONS.items() if option.only_for in (None, family)]


def read_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """The options among these arguments or group keys, checked and made plain."""
    return {
        name: OPTIONS[name].check(name, plain(values[name])) for name in filter(values.__contains__, OPTIONS)
    }


def left_open(values: Mapping[str, Any], by: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` about which the options in `by` say nothing."""
    decided = {*by, *_RIVALS} if _decides_rivals(by) else by.keys()
    return {name: value for name, value in values.items() if name not in decided}


def overruled(values: Mapping[str, Any], by: Mapping[str, Any]) -> dict[str, Any]:
    """`values` together with the options in `by`, which win."""
    return {**(left_open(values, by) if _decides_rivals(by) else values), **by}


def _decides_rivals(options: Mapping[str, Any]) -> bool:
    return any(map(options.get, _RIVALS))
