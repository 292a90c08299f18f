"""Check a parameter's state, and work out what it lacks. Nothing here changes existing state."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ._inputs import COUNT_KEY, State
from ._master import MasterFormat
from ._rules.base import Rule
from ._unwrap import is_dtensor, local

FLOAT_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
DTYPES = (*FLOAT_DTYPES, torch.complex32, torch.complex64, torch.complex128)

# Dampened SGD treats a buffer's first gradient differently, and only the device knows whether that
# step was skipped. torch's state has no key for it, so the count is attached to the buffer here.
_private_counts = WeakIdKeyDictionary()


class Misfit(ValueError):
    """A tensor cannot be stepped. The catcher knows the parameter's name."""


def check_like_param(key: str, value: Any, param: Any) -> None:
    if not isinstance(value, Tensor):
        raise Misfit(f"{key} is a {type(value).__name__}, not a tensor")
    if value.shape != param.shape:
        raise Misfit(f"{key} has shape {tuple(value.shape)}, but the parameter has {tuple(param.shape)}")
    if is_dtensor(value) != is_dtensor(param):
        raise Misfit(f"only one of {key} and the parameter is a DTensor")


def check_saved(state: Mapping[str, Any], param: Any, rule: Rule, master: MasterFormat | None) -> None:
    """Check what must hold both of a checkpoint's state and of live state."""
    if "velocity" in rule.slots and state.get("momentum_buffer") is not None:
        raise Misfit("its momentum was built with lr_in_momentum=False, but this optimizer has it True")
    if "momentum_buffer" in rule.slots and state.get("velocity") is not None:
        raise Misfit("its momentum was built with lr_in_momentum=True, but this optimizer has it False")
    missing = [key for key in rule.required_keys if state.get(key) is None]
    if 0 < len(missing) < len(rule.required_keys):
        raise Misfit(f"its state lacks {', '.join(missing)}; it has {', '.join(map(str, state))}")
    for key in (*rule.slots, master.key) if master else rule.slots:
        value = state.get(key)
        if value is None:
            continue
        check_like_param(key, value, param)
        if is_dtensor(param) and value.placements != param.placements:
            raise Misfit(f"{key} is placed as {value.placements}, but the parameter as {param.placements}")
    if master and master.dtype != master.saved_dtype and state.get(master.key) is not None:
        dtype = state[master.key].dtype
        if dtype != master.saved_dtype:
            raise Misfit(f"{master.key} holds raw bits, which the cast to {dtype} has destroyed")
    count = state.get(COUNT_KEY) if rule.counting == "saved" else None
    if count is not None and not (
        count.numel() == 1 if isinstance(count, Tensor) else isinstance(count, Real)
    ):
        raise Misfit(f"{COUNT_KEY} must be one number, not {count!r}")


def missing_slots(state: Mapping[str, Any], param: Tensor, rule: Rule, master: MasterFormat | None) -> State:
    """New tensors for the slots that are empty, sparse, or too narrow for master weights."""
    dtypes = dict.fromkeys(rule.slots, torch.float32 if master else None)
    if master:
        dtypes[master.key] = master.saved_dtype
    additions: State = {}
    for key, dtype in dtypes.items():
        value = state.get(key)
        if value is None:
            additions[key] = torch.zeros_like(param, dtype=dtype)
        elif value.layout is not torch.strided:  # torch's SGD keeps sparse buffers.
            additions[key] = torch.empty_like(param, dtype=dtype or value.dtype).copy_(value.to_dense())
        elif dtype not in (None, value.dtype):
            additions[key] = value.to(dtype)
    return additions


def count_on(device: torch.device, count: Any) -> Tensor:
    """The step count as a plain fp32 tensor on `device`: the same object if it already is one."""
    if isinstance(count, Tensor):
        return local(count).to(device, torch.float32)
    return torch.full((), float(count or 0), dtype=torch.float32, device=device)


def private_count(buffer: Tensor, is_new: bool, device: torch.device) -> Tensor:
    count = _private_counts[buffer] = count_on(device, _private_counts.get(buffer, 0 if is_new else 1))
    return count


def without_unstarted(states: Mapping[Any, Any]) -> dict[Any, Any]:
    """The states, less buffers that have only seen skipped steps: `torch.optim` would not have them."""

    def started(state: Any) -> bool:
        buffer = state.get("momentum_buffer") if isinstance(state, dict) else None
        return (
            buffer is None or buffer not in _private_counts or bool(_private_counts[buffer] or buffer.any())
        )

    return {
        owner: state if started(state) else {k: v for k, v in state.items() if k != "momentum_buffer"}
        for owner, state in states.items()
    }
