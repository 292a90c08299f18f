"""Check the shapes, dtypes and layouts of a parameter, its gradient and its state.

A failed check raises `TensorMismatch`. A step can also be refused by `storage_for`, the router and the plan.
"""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .._rules.base import TensorMismatch
from .._tensors.dtypes import DTYPES
from .._tensors.memory_layout import is_addressable, is_dense, repeats_elements, same_order
from .._tensors.unwrap import is_dtensor, unwrap, unwrap_grad
from .formats import Slot
from .masters import idle_masters, master_to_take_over
from .packed_moments import PACKED_MOMENTS
from .slots import COUNT, GRAD, WEIGHT, Storage


def check_like_param(name: str, value: Any, param: Any, placed_alike: bool = True) -> None:
    if not isinstance(value, Tensor):
        raise TensorMismatch(f"{name} is a {type(value).__name__}, not a tensor")
    if value.shape != param.shape:
        raise TensorMismatch(
            f"{name} has shape {tuple(value.shape)}, but the parameter has {tuple(param.shape)}"
        )
    if is_dtensor(value) != is_dtensor(param):
        raise TensorMismatch(f"only one of {name} and the parameter is a DTensor")
    if placed_alike and is_dtensor(param) and (placements := value.placements) != param.placements:  # type: ignore[attr-defined]
        raise TensorMismatch(f"{name} is placed as {placements}, but the parameter as {param.placements}")
    if value.is_complex() != param.is_complex():
        raise TensorMismatch(f"{name} has dtype {value.dtype}, but the parameter has {param.dtype}")


def check_saved(state: Mapping[str, Any], param: Tensor, storage: Storage) -> None:
    """The checks that apply to a checkpoint's state and to live state alike, whatever its format."""
    rule, packed = storage.rule, PACKED_MOMENTS.slot
    held = [key for key, value in state.items() if value is not None]
    if packed.key in held:
        if rule.states[:2] != PACKED_MOMENTS.holds:
            raise TensorMismatch(f"{packed.key} belongs to another optimizer")
        if set(held) & set(PACKED_MOMENTS.holds):
            raise TensorMismatch(f"its state has both {packed.key} and moments that are not packed")
        held += PACKED_MOMENTS.holds
    rule.check_state(held)
    for slot in (*storage.slots, packed, *(Slot(key, None) for key in rule.states)):
        value = state.get(slot.key)
        if value is None:
            continue
        check_like_param(slot.key, value, param)
        if slot.raw and value.dtype is not slot.dtype:
            raise TensorMismatch(f"{slot.key} holds raw bits, which the cast to {value.dtype} has destroyed")
    count = state.get(COUNT) if storage.saves_count else None
    if count is not None and not (
        count.numel() == 1 if isinstance(count, Tensor) else isinstance(count, Real)
    ):
        raise TensorMismatch(f"{COUNT} must be one number, not {count!r}")


def check_parameter(param: Any) -> None:
    if param.dtype not in DTYPES or param.layout is not torch.strided:
        raise TensorMismatch(
            f"it is a {param.layout} tensor of {param.dtype}, not a dense float or complex one"
        )
    if is_dtensor(param) and any(placement.is_partial() for placement in param.placements):
        raise TensorMismatch("it is a DTensor with a Partial placement")


def checked_tensors(
    param: Tensor, grad: Tensor | None, state: Mapping[str, Any], storage: Storage
) -> dict[str, Tensor]:
    """The parameter, its gradient and the slots that it has so far, by name and unwrapped.

    Freed and overlapping memory are checked by the plan instead, whenever an address changes.
    """
    if grad is not None and grad.is_sparse and storage.rule.sparse_refusal:
        raise TensorMismatch(storage.rule.sparse_refusal)
    storage.rule.check_param(param)
    check_saved(state, param, storage)
    if (idle := idle_masters(state, storage)) and not master_to_take_over(param, state, storage):
        raise TensorMismatch(
            f"this step would lose its {idle[0]}, which needs master_weights=True and the dtype that was "
            "trained. To cast such a model, call get_master_weights() before and set_master_weights() after"
        )
    if grad is not None:
        check_like_param(GRAD, grad, param, placed_alike=False)

    slots = {slot.key: state[slot.key] for slot in storage.slots if state.get(slot.key) is not None}
    for name, tensor in (slots if grad is None else {GRAD: grad, **slots}).items():
        if tensor.device != param.device:
            raise TensorMismatch(f"{name} is on {tensor.device}, but the parameter is on {param.device}")
        if tensor.dtype not in DTYPES:
            raise TensorMismatch(f"{name} has dtype {tensor.dtype}, but the parameter has {param.dtype}")
    if any(tensor.is_conj() for tensor in (param, *slots.values())):
        raise TensorMismatch("it or its state is a lazy conjugate view: call resolve_conj() first")

    tensors = {WEIGHT: unwrap(param)} | ({} if grad is None else {GRAD: unwrap_grad(grad)})
    tensors |= {key: unwrap(tensor) for key, tensor in slots.items() if tensor.layout is torch.strided}
    shape = tensors[WEIGHT].shape
    for name, tensor in tensors.items():
        if tensor.shape != shape:
            raise TensorMismatch(f"the shard of {name} has shape {tuple(tensor.shape)}, not {tuple(shape)}")
        if name != GRAD and is_addressable(tensor) and repeats_elements(tensor):
            raise TensorMismatch(
                f"{name} is expanded, so that several of its elements are one memory location"
            )
    return tensors


def check_writable(tensors: Mapping[str, Tensor]) -> None:
    """Refuse inference tensors now. Tensor ops would refuse them only halfway through the update."""
    for name, tensor in tensors.items():
        if name != GRAD and tensor.is_inference() and not torch.is_inference_mode_enabled():
            raise TensorMismatch(f"{name} was made in inference mode, and is read-only outside it")


def irregularity(tensors: Mapping[str, Tensor], storage: Storage) -> str | None:
    """Why one flat loop over raw memory cannot update these tensors, if it cannot."""
    param = tensors[WEIGHT]
    for name, tensor in tensors.items():
        if not is_addressable(tensor) or tensor.is_neg():
            return f"{name} is not plain memory"
        if not same_order(param, tensor):
            return f"{name} is laid out unlike the parameter"
    if not is_dense(param):
        return "the parameter has gaps in memory"
    recipe = storage.rule.recipe
    # A large stack of matrices is stepped in pieces, each of which must be one run of memory.
    if recipe and recipe.stacked_dims(param.shape) and not is_dense(param[:1]):
        return "its matrices are interleaved in memory"
    if len({slot.dtype or tensors.get(slot.key, param).dtype for slot in storage.state_slots}) > 1:
        return "its state tensors differ in dtype"
    return None
