"""Convert one parameter's saved state into tensors that the optimizer can keep."""

from typing import Any

import torch
from torch import Tensor

from ..._backends import graph_capture
from ..._convert.parsing import Group, read_count
from ..._options import Formats
from ..._rules.base import Rule
from ..._state.completion import recoded_moments
from ..._state.conversion import state_dtypes
from ..._state.counts import count_dtype, is_shared
from ..._state.masters import idle_masters, master_to_take_over
from ..._state.parameter import check_saved
from ..._state.slots import ADDED_KEYS, COUNT, State, Storage
from ..._tensors.memory_layout import is_addressable, is_dense, is_wrapper, same_order
from ..._tensors.unwrap import is_dtensor, local
from ..._torch_private import copied_on_write, map_tensors
from ..context import Context

# The state keys of `torch.optim`'s classes. Any other key is the user's own, and is carried along.
_TORCH_KEYS = {
    "acc_delta", "ax", "col_var", "eta", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq",
    "momentum_buffer", "mu", "mu_product", "prev", "row_var", "square_avg", "step_size", "sum", "variance",
}  # fmt: skip


def equal_the_live_ones(context: Context, saved_groups: list[Group]) -> bool:
    """Whether the checkpoint holds the optimizer's own present state, or copies of that on any device."""
    for saved, group in zip(saved_groups, context.optimizer.param_groups):
        for saved_id, param in zip(saved.options["params"], group["params"]):
            state, live = saved.states.get(saved_id, {}), context.optimizer.state.get(param, {})
            # The live state may have a count that belongs in the record.
            if state.keys() - {COUNT} != live.keys() - {COUNT}:
                return False
            if not all(
                _is_copy(value, live.get(key)) for key, value in state.items() if torch.is_tensor(value)
            ):
                return False
    return True


def _is_copy(saved: Tensor, live: Any) -> bool:
    if saved is live or not torch.is_tensor(live):
        return saved is live
    saved, live = local(saved), local(live)
    looks_alike = (saved.shape, saved.dtype) == (live.shape, live.dtype)
    if not (looks_alike and is_addressable(saved) and is_addressable(live)):
        return False
    return torch.allclose(saved, live.to(saved.device), rtol=0, atol=0, equal_nan=True)


def check_is_whole(state: State, rule: Rule, has_record: bool) -> None:
    """Refuse a count whose momentum is gone. Adam's rule makes the same check of all its state."""
    # Before there was a record, SGD saved such a count if its momentum had just been switched on.
    if rule.counts_steps or state.get(COUNT) is None or not (has_record or rule.recipe):
        return
    is_ours = getattr(state[COUNT], "itemsize", None) == 8  # Any other count is the user's own.
    if is_ours and rule.states and all(state.get(key) is None for key in rule.state_keys):
        raise ValueError(f"its state lacks {rule.states[0]}; it has {', '.join(map(str, state))}")


def converted(
    state: State, live: State, param: Tensor, storage: Storage, formats: Formats, group: State
) -> tuple[State, State]:
    """Our entries, where None stands for one that is dropped, and the user's own.

    Neither shares memory with the checkpoint, which may be loaded again, or be a file that is mapped.
    """
    if not state:
        return {}, {}
    # State that is made or read in inference mode could never be updated outside it.
    with torch.inference_mode(False), torch.no_grad():
        own = _own_entries(state, param, storage, formats)
        if storage.saves_count:
            own[COUNT] = _converted_count(state, param, storage, group)
        elif getattr(state.get(COUNT), "dtype", None) is torch.float64:  # It served only the noise.
            own[COUNT] = None
        for key, value in own.items():
            if value is not None and value is state.get(key) and value is not live.get(key):
                own[key] = _detached_copy(value)
        users = {
            key: value if value is live.get(key) else map_tensors(_detached_copy, value)
            for key, value in state.items()
            if key not in own
        }
    return own, users


def _own_entries(state: State, param: Tensor, storage: Storage, formats: Formats) -> State:
    state_keys = storage.rule.state_keys
    if foreign := sorted(_TORCH_KEYS.intersection(state).difference(state_keys)):
        raise ValueError(f"{foreign} belong to another optimizer")
    check_saved(state, param, storage)
    for key in (*state_keys, *ADDED_KEYS):
        value = state.get(key)
        if isinstance(value, Tensor) and is_wrapper(local(value)) and not is_wrapper(local(param)):
            raise ValueError(f"{key} is a {type(local(value)).__name__}, which no step can use")
    dtypes = state_dtypes(param, storage, formats)
    if master := master_to_take_over(param, state, storage):
        dtypes[master] = state[master].dtype  # It waits for the next step: the model may be loaded after us.
    elif formats.master_weights and (idle := idle_masters(state, storage)):
        raise ValueError(
            f"its {idle[0]} does not fit a parameter of {param.dtype}. Give the model the dtype that was "
            "trained, or fp32. To drop the masters, pass master_weights=False"
        )
    recoded = recoded_moments(state, param, storage)
    own: State = {}
    for key, value in state.items():
        if key in dtypes and key not in recoded and isinstance(value, Tensor):
            own[key] = _laid_out_like(param, value, dtypes[key])
        elif key in ADDED_KEYS:
            own[key] = None
    return own | recoded


def _converted_count(state: State, param: Tensor, storage: Storage, group: State) -> Tensor | None:
    """As in torch, Adam's count moves to its parameter's device only for `fused` and `capturable`."""
    count: Any = state.get(COUNT)
    if count is None and storage.rule.counts_steps:
        return None
    if not isinstance(count, Tensor):  # A count that is only for the noise can start again.
        count = torch.tensor(0 if count is None else count, dtype=torch.float64, device="cpu")
    if local(count) is not count:
        count = local(count).clone()
    if not count.is_meta:
        read_count(count)
    if is_shared(count):
        return count
    on_device = group.get("fused") or group.get("capturable") or not storage.rule.counts_steps
    return count.to(param.device if on_device else count.device, count_dtype(storage, param.device))


def _laid_out_like(param: Tensor, value: Tensor, dtype: torch.dtype) -> Tensor:
    """The very same tensor if it fits already."""
    if value.layout is not torch.strided:
        value = value.to_dense()
    # State in another order than its parameter would keep that parameter off the fast path.
    has_an_order = is_addressable(param) and is_dense(param)
    if has_an_order and value.shape == param.shape and not same_order(param, value):
        return torch.empty_like(param, dtype=dtype).copy_(value)
    return value.to(param.device, dtype)


def _detached_copy(tensor: Any) -> Tensor:
    """A copy, unless other processes are meant to share the tensor."""
    if is_shared(tensor):
        return tensor
    # A graph's replays write through old addresses, and so would not trigger a copy that was put off.
    if not (tensor.is_cuda and tensor.dim()) or tensor.is_inference() or graph_capture.has_captured_steps():
        return tensor.clone()
    # On a GPU, a copy made now would double the state for as long as the caller holds the checkpoint.
    shard = copied_on_write(local(tensor))
    if not is_dtensor(tensor):
        return shard
    mesh, placements = tensor.device_mesh, tensor.placements
    return type(tensor).from_local(shard, mesh, placements, shape=tensor.shape, stride=tensor.stride())
