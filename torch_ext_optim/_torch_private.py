"""Each private part of torch that we use, apart from the `_foreach_*` and `_fused_*` ops, and why.

`tests/project/test_torch_private.py` notices when a release of torch loses one, and the distributed
scenarios do so for DTensor's and FSDP's.
"""

import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._subclasses import FakeTensor, fake_tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.hooks import RemovableHandle

# `torch.compiler.disable` would import all of Dynamo along with this package. torch.optim uses this too.
disable_dynamo = torch._disable_dynamo
# `torch.autocast(enabled=False)` covers one device type, and takes longer than a small step.
without_autocast = torch._C._DisableAutocast
# Nothing public keeps a subclass from claiming the views of our scratch.
without_torch_function = torch._C.DisableTorchFunction
# A mesh lists its ranks in a tensor, which nothing public can read during a dry run on fake tensors.
without_fake_mode = fake_tensor.unset_fake_temporarily
# These take one call for a whole list, where public ops take one for each tensor.
views_like = torch._utils._unflatten_dense_tensors
flattened = torch._utils._flatten_dense_tensors

_ORDINARY_KEYS = (
    DispatchKeySet(DispatchKey.BackendSelect) | DispatchKeySet(DispatchKey.ADInplaceOrView)
).raw_repr()


def ops_are_intercepted() -> bool:
    """True under a dispatch mode, a `torch.func` transform or a tracer. No public call covers them all."""
    return bool(torch._C._dispatch_tls_local_include_set().raw_repr() & ~_ORDINARY_KEYS)


class OpObserver(TorchDispatchMode):
    """While entered, shows `observe` every op before it runs. Nothing public sees the ops of backward."""

    supports_higher_order_operators = True  # Such as flex attention, which would otherwise be refused.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise compiled layers would run eagerly."""
        return True

    def observe(self, name: str, is_view: bool, args: Any, kwargs: Any) -> None:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.observe(func.name().partition(".")[0], getattr(func, "is_view", False), args, kwargs)
        return func(*args, **kwargs or {})


@contextmanager
def without_observers() -> Iterator[None]:
    """Set aside the innermost dispatch modes, as far as they are `OpObserver`s."""
    with ExitStack() as stack:
        while isinstance(_get_current_dispatch_mode(), OpObserver):
            stack.enter_context(_pop_mode_temporarily())
        yield


def is_in_backward() -> bool:
    """Publicly, only a `ModuleTracker` tells this."""
    return torch._C._current_graph_task_id() != -1


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """Dynamo's C++ test that tensors match these in type, dispatch keys, dtype, device, sizes and strides.

    It is about eight times faster than asking in Python, which is the fallback when this returns None.
    """
    try:
        guards: Any = torch._C._dynamo.guards.TensorGuards
        return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (AttributeError, TypeError):
        return None


# Three kinds of tensor that look ordinary, but have no memory. Nothing public tells them apart.
def is_transformed(tensor: Tensor) -> bool:
    return torch._is_functional_tensor(tensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_zero_tensor(tensor: Tensor) -> bool:
    return tensor._is_zerotensor()


def is_fake(value: Any) -> bool:
    return isinstance(value, FakeTensor)


def version_of(tensor: Tensor) -> int:
    """How often the tensor was edited in place. `increment_version` is public, but no reader is."""
    return tensor._version


def copied_on_write(tensor: Tensor) -> Tensor:
    """A copy that takes memory only if one of the two tensors is written while the other is alive."""
    if type(tensor) is Tensor and tensor.layout is torch.strided:
        return torch._lazy_clone(tensor)
    return tensor.clone()


def is_yet_to_be_copied(tensor: Tensor) -> bool:
    """Whether the tensor is either side of a `copied_on_write`, and has not been written since."""
    return type(tensor) is Tensor and tensor.layout is torch.strided and torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with each tensor in it changed, however deep. torch's tools for that are still private."""
    return tree_map_only(Tensor, change, value)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def local_shard(dtensor: Any) -> Tensor:
    """`to_local()` is the same under `no_grad`, but otherwise goes through autograd."""
    return dtensor._local_tensor


def is_strided_shard(placement: Any) -> bool:
    """FSDP2 gives this placement to what tensor parallelism has sharded. Its class has no public name."""
    return type(placement).__name__ == "_StridedShard"


def is_sharded_by_fsdp1(param: Tensor) -> bool:
    """FSDP1's shards are plain tensors. Only this mark tells them from whole parameters."""
    return getattr(param, "_fsdp_flattened", False)


def is_whole_flat_parameter(param: Any) -> bool:
    """Whether this is a `FlatParameter` that FSDP1 only replicates. With one element, sizes cannot tell."""
    whole = getattr(param, "_unpadded_unsharded_size", None)
    return whole is not None and whole.numel() > 1 and whole == getattr(param, "_sharded_size", None)


def is_called_by_zero_redundancy() -> bool:
    """`ZeroRedundancyOptimizer` leaves no mark on the optimizer that it builds, or on its parameters.

    It does copy its arguments into the groups, but an option may come from a checkpoint or a patch instead.
    """
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return "torch.distributed.optim.zero_redundancy_optimizer" in callers


def flat_sharding_library(param: Tensor) -> str | None:
    """The library that holds this parameter in flat shards, if one does. Only its marks can tell."""
    if is_sharded_by_fsdp1(param):
        return "FSDP1 (FullyShardedDataParallel)"
    if hasattr(param, "ds_id") or hasattr(param, "_hp_mapping"):  # Stage 3's mark, and the lower stages'.
        return "DeepSpeed's ZeRO"
    return None


def reshard_fsdp1(module: Any) -> None:
    """Free an FSDP1 unit's gathered weights. Publicly, only a backward pass does so."""
    handle = module._handle
    if handle is not None and module._is_root is not None:  # Nothing is gathered before FSDP1's lazy start.
        handle.reshard(handle.uses_sharded_strategy)
        handle.post_reshard()


def composable_modules() -> list[torch.nn.Module]:
    """Every module given to `fully_shard` or its kin. Nothing public leads from a parameter to its module."""
    from torch.distributed._composable_state import _module_state_mapping

    return list(_module_state_mapping)


def gradient_hooks(param: Tensor) -> list[Callable[..., Any]]:
    """The hooks from `register_post_accumulate_grad_hook`, which nothing public lists."""
    return list((param._post_accumulate_grad_hooks or {}).values())


def add_gradient_hook(param: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """`register_post_accumulate_grad_hook`, mended for a parameter that went through `swap_tensors`.

    A swap keeps the dict of hooks but disconnects it from autograd. Assigning the dict connects it again.
    """
    handle = param.register_post_accumulate_grad_hook(hook)
    param._post_accumulate_grad_hooks = param._post_accumulate_grad_hooks
    return handle


# The public forms make an object for each call, which takes longer than the launch that they guard.
def current_raw_stream(device_index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device_index)


def exchange_device(device_index: int) -> int:
    return torch.cuda._exchange_device(device_index)


def restore_device(device_index: int) -> None:
    torch.cuda._maybe_exchange_device(device_index)


@contextmanager
def as_one_step(optimizer: Any) -> Iterator[None]:
    """Make step hooks and schedulers take a `with` block for a step. torch does that only for a function."""
    for hook in (*_global_optimizer_pre_hooks.values(), *optimizer._optimizer_step_pre_hooks.values()):
        hook(optimizer, (optimizer,), {})
    yield
    optimizer._opt_called = True
    for hook in (*optimizer._optimizer_step_post_hooks.values(), *_global_optimizer_post_hooks.values()):
        hook(optimizer, (optimizer,), {})
