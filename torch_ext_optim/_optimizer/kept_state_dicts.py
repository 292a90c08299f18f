"""Make a model's `state_dict()` from inside `averaged_weights()` keep the averages afterwards.

Such a dict would share the parameters' memory, and the raw weights must return to that very memory, because
CUDA graphs and FSDP hold its addresses.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from .._tensors.memory_layout import is_addressable
from .._tensors.unwrap import local
from .._torch_private import is_sharded_by_fsdp1


@contextmanager
def state_dicts_as_copies(modules: list[nn.Module], params: list[Tensor]) -> Iterator[None]:
    """Hook the modules that hold these parameters. A parameter that none of them holds takes more memory."""
    lent = {id(param): param for param in params if not is_sharded_by_fsdp1(param)}  # FSDP1 gives copies.
    hook, unhooked = _CopyIntoStateDict(set(lent)), dict(lent)
    with ExitStack() as stack:
        for module in modules:
            if isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                continue
            if own := [id(param) for param in module.parameters(recurse=False) if id(param) in lent]:
                handle = stack.enter_context(module.register_state_dict_post_hook(hook))
                handle.hooks_dict_ref().move_to_end(handle.id, last=False)  # Another hook may rename keys.
                for key in own:
                    unhooked.pop(key, None)
        for param in unhooked.values():
            if is_addressable(local(param)):
                stack.enter_context(_moved_to_a_copy(local(param)))
        yield


class _CopyIntoStateDict:
    """A module's state-dict hook, which replaces the chosen parameters' entries by copies."""

    def __init__(self, param_ids: set[int]) -> None:
        self._param_ids = param_ids
        self._copies: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # Tied weights share one.

    @torch.no_grad()
    def __call__(self, module: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            entry = state_dict.get(prefix + name)  # With `keep_vars=True`, it must stay the parameter.
            if id(param) in self._param_ids and isinstance(entry, Tensor) and entry is not param:
                copy = self._copies.get(id(param))
                if copy is None or (copy.dtype, copy.device) != (entry.dtype, entry.device):
                    copy = self._copies[id(param)] = torch.empty_like(entry)
                state_dict[prefix + name] = copy.copy_(entry)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled model gets a hook that does nothing, and that loads without this package."""
        return getattr, (nullcontext(), "__exit__")


@contextmanager
def _moved_to_a_copy(weight: Tensor) -> Iterator[None]:
    """For a weight whose module is unknown. A CUDA graph still finds the average at the old address."""
    home = weight.data
    with torch.inference_mode(False):
        copy = home.clone()
    try:
        weight.data = copy
        yield
    finally:
        if (weight.dtype, weight.device) == (home.dtype, home.device):  # The user's cast or move stays.
            weight.data = home
