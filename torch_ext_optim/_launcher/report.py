"""Tell the user, on stderr, which optimizers the launched program steps, and what our options cover."""

import atexit
import functools
import sys
import weakref
from collections import Counter
from typing import Any, NamedTuple

import torch

from .._optimizer.base import FusedOptimizer, added_options, has_stepped
from .._optimizer.requests import all_params
from .._options import GROUP_OPTIONS

# The user is likely to expect these to act on the whole model.
_WHOLE_MODEL_OPTIONS = ("max_grad_norm", "max_grad_value", "skip_nonfinite", "ema_decay")


class _Stepped(NamedTuple):
    """An optimizer as it was at its first step."""

    name: str
    param_ids: frozenset[int] | None  # None if the step was compiled, which hides them.
    options: list[str]  # Those of `_WHOLE_MODEL_OPTIONS` that it uses.


# By id, the optimizers that have stepped and are still alive. A compiled one is listed by name, for good.
_stepped: dict[int | str, _Stepped] = {}
_our_classes_reported: set[type] = set()


@functools.cache
def say_once(message: str) -> None:
    print(f"torch_ext_optim: {message}\n", end="", file=sys.stderr, flush=True)  # One write: ranks share it.


def report_at_exit_if_none_steps() -> None:
    atexit.register(say_once, "no optimizer of ours stepped in this process")


def report_step(optimizer: Any, *_: Any) -> None:
    """Runs after every step of every optimizer, and tells of each class once."""
    if torch.compiler.is_compiling() and not isinstance(optimizer, FusedOptimizer):
        _report_compiled_step(_full_name(optimizer))
    elif id(optimizer) not in _stepped:
        _report_first_step(optimizer)


def _full_name(optimizer: Any) -> str:
    return f"{type(optimizer).__module__}.{type(optimizer).__name__}"


@torch.compiler.assume_constant_result  # A compiled step then calls this while tracing, with no graph break.
def _report_compiled_step(name: str) -> None:
    say_once(f"{name} stepped, and is not ours")
    _record(name, _Stepped(name, None, []))


@torch.compiler.disable
def _report_first_step(optimizer: Any) -> None:
    if isinstance(optimizer, FusedOptimizer) and not has_stepped(optimizer):
        say_once(f"{type(optimizer).__name__}.step() ran without calling ours")
        return
    if isinstance(optimizer, FusedOptimizer):
        name = type(optimizer).__name__
        options = [option for option in added_options(optimizer) if option in _WHOLE_MODEL_OPTIONS]
        if type(optimizer) not in _our_classes_reported:
            _report_our_class(optimizer)
    else:
        name, options = _full_name(optimizer), []
        say_once(f"{name} stepped, and is not ours")
    _record(id(optimizer), _Stepped(name, frozenset(map(id, all_params(optimizer))), options))
    weakref.finalize(optimizer, _stepped.pop, id(optimizer), None)


def _record(key: int | str, new: _Stepped) -> None:
    for earlier in list(_stepped.values()):
        _report_partial_cover(earlier, new)
        _report_partial_cover(new, earlier)
    _stepped[key] = new


def _report_partial_cover(ours: _Stepped, other: _Stepped) -> None:
    """Say so if `other` steps a part of the model that the clipping, skipping or average of `ours` misses."""
    # A clamp acts on each element alone, so two optimizers that both clamp miss nothing.
    partial = [option for option in ours.options if option != "max_grad_value" or option not in other.options]
    if not partial or _one_holds_the_other(ours, other):
        return
    line = (
        f"{other.name} stepped beside {ours.name}, whose {' and '.join(partial)} can cover only its own "
        "parameters. If the two share a model, that is only a part of the model"
    )
    if "Muon" in ours.name + other.name:
        line += ". One torch_ext_optim.Muon can take all of it, with use_muon=False for AdamW's groups"
    say_once(line)


def _one_holds_the_other(first: _Stepped, second: _Stepped) -> bool:
    """A wrapper holds all of its inner optimizer's parameters, and so may an optimizer's successor."""
    if first.param_ids is None or second.param_ids is None:
        return False
    return first.param_ids <= second.param_ids or second.param_ids <= first.param_ids


def _report_our_class(optimizer: Any) -> None:
    _our_classes_reported.add(type(optimizer))
    atexit.unregister(say_once)  # It would say that none of ours stepped.
    try:
        counts = Counter((route.path, route.reason) for route in optimizer.explain())
        paths = "; ".join(f"{path} for {count} ({why})" for (path, why), count in counts.most_common())
    except RuntimeError as error:  # No step could take some parameter, which may never get a gradient.
        paths = f"unknown ({error})"
    line = (
        f"{type(optimizer).__name__} stepped. Added options: {_describe_options(optimizer)}. Weights, "
        f"gradients and state: {_bytes_a_parameter(optimizer):.1f} bytes a parameter. Paths: {paths}"
    )
    say_once(line)


def _describe_options(optimizer: Any) -> str:
    """Those that torch lacks: the constructor's, and then any that a param group sets for itself."""
    text = ", ".join(f"{name}={value!r}" for name, value in added_options(optimizer).items()) or "none"
    for number, group in enumerate(optimizer.param_groups):
        if own := [f"{name}={group[name]!r}" for name in GROUP_OPTIONS if name in group]:
            text += f"; in group {number}: {', '.join(own)}"
    return text


def _bytes_a_parameter(optimizer: Any) -> float:
    """Over the parameters that have state, or over all trainable ones if none has, as under plain SGD."""
    params = [param for group in optimizer.param_groups for param in group["params"] if param.requires_grad]
    params = [param for param in params if optimizer.state.get(param)] or params
    tensors = [*params, *(param if param.grad is None else param.grad for param in params)]
    for state in optimizer.state.values():
        tensors += [value for key, value in state.items() if torch.is_tensor(value) and key != "step"]
    return sum(each.numel() * each.itemsize for each in tensors) / max(1, sum(map(torch.numel, params)))
