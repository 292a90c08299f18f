"""Refuse a patch's options where other code than our `step` would update the weights, and so ignore them."""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._optimizer.base import FusedOptimizer, added_options, has_stepped
from .._optimizer.requests import all_params
from .._options import OPTIONS
from .._tensors.memory_layout import sample_of
from .._tensors.unwrap import local
from .._torch_private import disable_dynamo

_CHOOSE_ONLY_THE_CODE = ("backend", "foreach", "fused")  # No result depends on them.


def added_among(options: Mapping[str, Any]) -> list[str]:
    """The names of those options that only our `step` knows, and that ask something of it."""
    added = options.keys() & OPTIONS.keys() - set(_CHOOSE_ONLY_THE_CODE)
    return sorted(name for name in added if options[name] != OPTIONS[name].default)


def _refuse(names: Iterable[str], cause: str, remedy: str) -> NoReturn:
    raise RuntimeError(f"torch_ext_optim cannot apply {' and '.join(names)}, because {cause}. {remedy}.")


def guard_libraries(options_by_class: Mapping[Any, Mapping[str, Any]]) -> ExitStack:
    """Watch the libraries that step in place of torch's classes, given the options for each class.

    Closing the result undoes that.
    """
    restore = ExitStack()
    for original, options in options_by_class.items():
        names = added_among(options) + sorted(options.keys() - {*OPTIONS, *_CHOOSE_ONLY_THE_CODE})
        if names and torch.distributed.is_available():
            _guard_functional_twin(original, names, restore)
    if added := sorted({name for options in options_by_class.values() for name in added_among(options)}):

        def refuse_deepspeeds_own(optimizer: Optimizer, *_: Any) -> None:
            if type(optimizer).__module__.startswith("deepspeed.ops."):
                _refuse(
                    added,
                    f"{type(optimizer).__name__} takes the steps",
                    'Give DeepSpeed\'s config no "optimizer" section, and with offloading add '
                    '"zero_force_ds_cpu_optimizer": false',
                )

        restore.enter_context(register_optimizer_step_pre_hook(refuse_deepspeeds_own))
    return restore


def _guard_functional_twin(original: Any, names: list[str], restore: ExitStack) -> None:
    """To step during DDP's backward, torch looks the class up in this table, and never constructs it."""
    with warnings.catch_warnings():  # The import is slow, and warns of torch's own use of TorchScript.
        warnings.simplefilter("ignore")
        from torch.distributed.optim.utils import functional_optim_map

    def refuse(*args: Any, _allow_empty_param_list: bool = False, **kwargs: Any) -> NoReturn:
        cause = f"torch would step with a functional {original.__name__} of its own"
        _refuse(names, cause, "Leave out overlap_with_ddp=True, or these options")

    if original in functional_optim_map:
        restore.callback(functional_optim_map.__setitem__, original, functional_optim_map[original])
        functional_optim_map[original] = refuse  # type: ignore[assignment]


class SubclassWatch:
    """Raises once a subclass's `step()` has changed weights without ever having called ours.

    No earlier sign is sure: a subclass may call its base only on some steps, as when it accumulates.
    """

    def __init__(self, optimizer: FusedOptimizer, names: list[str]) -> None:
        self._names = names
        self._samples: list[torch.Tensor] = []
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)

    @disable_dynamo
    def _before_step(self, optimizer: Any, *_: Any) -> None:
        self._samples = [] if has_stepped(optimizer) else _sample_weights(optimizer)

    @disable_dynamo
    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if has_stepped(optimizer):
            return
        if not all(map(torch.equal, self._samples, _sample_weights(optimizer))):
            cause = f"{type(optimizer).__name__}.step() has updated the weights without calling its base's"
            _refuse(self._names, cause, "Call super().step(), or leave out these options")


def _sample_weights(optimizer: Optimizer) -> list[torch.Tensor]:
    """Version counters would miss an update through `.data`."""
    trained = [param for param in all_params(optimizer) if param.requires_grad and not is_lazy(param)]
    return [sample_of(local(param)).nan_to_num() for param in trained]


def pickled_with_check(optimizer: FusedOptimizer, reduced: Any) -> Any:
    """A subclass's pickle, made to refuse loading where that subclass would derive from torch's class."""
    names = added_among(added_options(optimizer))
    if not names or type(optimizer).__reduce__ is not object.__reduce__:
        return reduced
    return new_if_ours, (type(optimizer), names), *reduced[2:]


def new_if_ours(cls: Any, names: list[str]) -> Any:
    """Pickles name this function, so it must stay here."""
    if not issubclass(cls, FusedOptimizer):
        cause = f"this {cls.__name__} was pickled under a patch, and now derives from torch's class"
        _refuse(names, cause, "Call patch() before its module is imported")
    return object.__new__(cls)
