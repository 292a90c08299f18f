"""One parameter as the planner sees it: checked, unwrapped, and given a path."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from ._inputs import COUNT_KEY, UPDATE_KEY, GroupSetup, State
from ._layout import is_addressable, is_dense, repeats_elements, same_order, storage_was_freed
from ._master import MasterFormat, master_format
from ._options import Options
from ._state import DTYPES, Misfit, check_like_param, check_saved, count_on, missing_slots, private_count
from ._unwrap import is_dtensor, unwrap, unwrap_grad

Path = Literal["triton", "foreach", "aten", "sparse", "torch"]


@dataclass
class Entry:
    """Lives only while a plan is built, so it may hold tensors."""

    index: int
    group: int
    setup: GroupSetup
    source: Tensor  # The parameter as the user has it. `param`, `grad` and `slots` are unwrapped.
    master: MasterFormat | None
    param: Tensor
    grad: Tensor | None
    slots: dict[str, Tensor]
    path: Path = "foreach"
    count: Tensor | None = None
    additions: State = field(default_factory=dict)  # What the parameter's state must gain.

    @property
    def keys(self) -> tuple[str, ...]:
        return slot_keys(self.setup, self.master)

    @property
    def grad_dtype(self) -> torch.dtype:
        if self.grad is not None:
            return self.grad.dtype
        declared = self.source.grad_dtype if self.source.is_leaf else None
        return declared.to_real() if declared else self.param.dtype

    def named_tensors(self) -> dict[str, Tensor]:
        grad = {} if self.grad is None else {"the gradient": self.grad}
        return {"the parameter": self.param, **grad, **self.slots}

    @property
    def addressable(self) -> bool:
        return all(tensor.is_sparse or is_addressable(tensor) for tensor in self.named_tensors().values())

    def written(self) -> list[Tensor]:
        """The memory that a step writes, gradients aside."""
        tensors = [self.param, *self.slots.values()] if self.addressable else []
        return tensors if self.count is None or not is_addressable(self.count) else [*tensors, self.count]

    def irregularity(self) -> str | None:
        """Why one flat loop over raw memory cannot update this parameter, if it cannot."""
        for name, tensor in self.named_tensors().items():
            if not is_addressable(tensor) or tensor.is_neg():
                return f"{name} is not plain memory"
            if not same_order(self.param, tensor):
                return f"{name} is laid out unlike the parameter"
        if not is_dense(self.param):
            return "the parameter has gaps in memory"
        dtypes = {
            self.slots[key].dtype if key in self.slots else self.param.dtype for key in self.setup.rule.slots
        }
        if len(dtypes) > 1 and not self.master:
            return "its state tensors differ in dtype"
        return None

    @property
    def counts_on_device(self) -> bool:
        """Whether the step count stays on the parameter's device, never read by the host."""
        if self.path == "triton":
            return True
        if self.param.is_cpu:
            return self.setup.capturable and self.path != "aten"
        return self.setup.capturable or self.setup.sync_free

    def complete(self, state: State) -> None:
        """Make what the state lacks, in `additions`."""
        rule = self.setup.rule
        self.additions = missing_slots(state, self.source, rule, self.master)
        self.slots.update({key: unwrap(tensor) for key, tensor in self.additions.items()})
        device = self.param.device if self.counts_on_device else torch.device("cpu")
        if rule.counting == "saved":
            self.count = count_on(device, state.get(COUNT_KEY))
            if self.count is not state.get(COUNT_KEY):
                self.additions = {COUNT_KEY: self.count, **self.additions}
        elif rule.counting == "private":
            key = rule.slots[0]
            self.count = private_count({**state, **self.additions}[key], state.get(key) is None, device)


def slot_keys(setup: GroupSetup, master: MasterFormat | None) -> tuple[str, ...]:
    """The state keys whose tensors are shaped like the parameter."""
    return (
        setup.rule.slots + ((master.key,) if master else ()) + ((UPDATE_KEY,) if setup.writes_updates else ())
    )


def inspect_param(
    index: int,
    group: int,
    setup: GroupSetup,
    param: Tensor,
    grad: Tensor | None,
    state: State,
    options: Options,
) -> Entry:
    """Raises `Misfit` if the tensors cannot be stepped together."""
    if param.dtype not in DTYPES or param.layout is not torch.strided:
        raise Misfit(f"it is a {param.layout} tensor of {param.dtype}, not a dense float or complex one")
    if is_dtensor(param) and any(placement.is_partial() for placement in param.placements):  # type: ignore[attr-defined]
        raise Misfit("it is a DTensor with a Partial placement")
    if grad is not None and grad.is_sparse and setup.rule.sparse_refusal:
        raise Misfit(setup.rule.sparse_refusal)
    master = master_format(param, options.master_weights)
    check_saved(state, param, setup.rule, master)

    present = {key: state[key] for key in slot_keys(setup, master) if state.get(key) is not None}
    for name, tensor in (present if grad is None else {"the gradient": grad, **present}).items():
        check_like_param(name, tensor, param)
        if tensor.device != param.device:
            raise Misfit(f"{name} is on {tensor.device}, but the parameter is on {param.device}")
        if tensor.dtype not in DTYPES or tensor.is_complex() != param.is_complex():
            raise Misfit(f"{name} has dtype {tensor.dtype}, but the parameter has {param.dtype}")
    if any(tensor.is_conj() for tensor in (param, *present.values())):
        raise Misfit("it or its state is a lazy conjugate view: call resolve_conj() first")

    slots = {key: unwrap(tensor) for key, tensor in present.items() if tensor.layout is torch.strided}
    local_grad = None if grad is None else unwrap_grad(grad)
    entry = Entry(index, group, setup, param, master, unwrap(param), local_grad, slots)
    _check_memory(entry)
    return entry


def _check_memory(entry: Entry) -> None:
    owners: dict[int, str] = {}
    for name, tensor in entry.named_tensors().items():
        if tensor.shape != entry.param.shape:
            raise Misfit(
                f"the shard of {name} has shape {tuple(tensor.shape)}, not {tuple(entry.param.shape)}"
            )
        if not is_addressable(tensor) or not tensor.numel():
            continue
        if storage_was_freed(tensor):
            raise Misfit(f"the storage of {name} has been freed")
        if name == "the gradient":
            continue
        if repeats_elements(tensor):
            raise Misfit(f"{name} is expanded, so that several of its elements are one memory location")
        if owners.setdefault(tensor.data_ptr(), name) != name:
            raise Misfit(f"{name} is the same memory as {owners[tensor.data_ptr()]}")
