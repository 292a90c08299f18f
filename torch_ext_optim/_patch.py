"""Our classes under torch's names, for code that cannot be edited."""

import copyreg
import functools
import inspect
import sys
from abc import ABCMeta
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from .adam import Adam, AdamW
from .sgd import SGD

TORCH_CLASSES: dict[Any, Any] = {
    SGD: torch.optim.SGD,
    Adam: torch.optim.Adam,
    AdamW: torch.optim.AdamW,
}

# Pairs that ask for different implementations. The call's half overrules the patch's.
_RIVALS = [
    (("fused", True), ("foreach", True)),
    (("fused", True), ("differentiable", True)),
    (("backend", "triton"), ("foreach", True)),
    (("backend", "triton"), ("fused", False)),
    (("backend", "triton"), ("differentiable", True)),
]

_active: list["Patch"] = []  # Oldest first.
_restore = ExitStack()


class Patch:
    """What `patch` returns. Leaving its `with` block undoes it."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options

    def undo(self) -> None:
        """Withdraw these options, and put torch's classes back unless another patch is in force."""
        if self in _active:
            _active.remove(self)
            if not _active:
                _restore.close()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch(**options: Any) -> Patch:
    """Put our SGD, Adam and AdamW in place of `torch.optim`'s, from now until the result is undone.

    Args:
        options: default arguments, each for the classes that have it. They go on top of those of any
            patch already in force, and a call's own arguments go on top of them.
    """
    check_names(options)
    _check_values(_beneath(options, _options_in_force()) | options)
    if not _active:
        _install()
    _active.append(Patch(options))
    return _active[-1]


def known_options() -> dict[str, Any]:
    """Every option of any class, with its usual value in one of them."""
    return {name: value for ours in TORCH_CLASSES for name, value in _options_of(ours).items()}


def check_names(options: Mapping[str, Any]) -> None:
    known = known_options()
    for name in options:
        if name not in known:
            raise TypeError(
                f"SGD, Adam and AdamW have no option {name!r}. They have {', '.join(sorted(known))}"
            )


def _check_values(options: Mapping[str, Any]) -> None:
    """A bad value fails here, and not deep in the program. One that suits any class is good."""
    accepted: set[str] = set()
    refusals = []
    for ours in TORCH_CLASSES:
        defaults = _defaults_for(ours, options, {})
        try:
            _throwaway(ours, **defaults)
            accepted.update(defaults)
        except ValueError as error:
            refusals.append((defaults, error))
    for defaults, refusal in refusals:
        if not accepted.issuperset(defaults):
            raise refusal


def _options_of(ours: Any) -> dict[str, Any]:
    arguments = inspect.signature(ours).parameters.values()
    options = {each.name: each.default for each in arguments if each.default is not each.empty}
    if ours is AdamW:  # It takes this argument, but has no choice in it.
        del options["decoupled_weight_decay"]
    return options


def _options_in_force() -> dict[str, Any]:
    options: dict[str, Any] = {}
    for each in _active:
        options = _beneath(each._options, options) | each._options
    return options


def _beneath(given: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `options` that the `given` ones leave room for."""
    open_names = options.keys() - given.keys()
    for pair in _RIVALS:
        for (given_name, given_value), (name, value) in (pair, pair[::-1]):
            if given.get(given_name) == given_value and options.get(name) == value:
                open_names.discard(name)
    return {name: value for name, value in options.items() if name in open_names}


def _defaults_for(ours: Any, options: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    own = _options_of(ours)
    return {name: value for name, value in _beneath(given, options).items() if name in own}


def _throwaway(ours: Any, **options: Any) -> Any:
    return ours([torch.zeros(1, device="cpu")], **options)


def _install() -> None:
    for ours, original in TORCH_CLASSES.items():
        name = original.__name__
        for module in (torch.optim, sys.modules[original.__module__]):
            _restore.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, _stand_in(ours))
        # Pickle refuses a class that is no longer found under its own name.
        copyreg.pickle(original, functools.partial(_reduce, ours))
        _restore.callback(copyreg.dispatch_table.pop, original)


def _reduce(ours: Any, optimizer: Any) -> tuple[Any, ...]:
    """Pickle ours under its public name and torch's under torch's, so that both load without a patch."""
    named = ours if isinstance(optimizer, ours) else _stand_in(ours)
    return object.__new__, (named,), optimizer.__getstate__()


class _PassesForOriginal(ABCMeta):  # ABCMeta, so that a user's subclass may also derive from ABC.
    """Makes a stand-in answer for torch's class, which code imported at another time still holds.

    Equality serves tables of exact classes, such as DeepSpeed's. Subclasses answer for themselves.
    """

    def __instancecheck__(cls, instance: Any) -> bool:
        original = vars(cls).get("_original")
        return isinstance(instance, original) if original else super().__instancecheck__(instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        original = vars(cls).get("_original")
        return issubclass(subclass, original) if original else super().__subclasscheck__(subclass)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is vars(cls).get("_original", cls)

    def __hash__(cls) -> int:
        return type.__hash__(vars(cls).get("_original", cls))


@functools.cache  # One for all patches, since a module imported under one keeps the class.
def _stand_in(ours: Any) -> Any:
    original = TORCH_CLASSES[ours]

    class StandIn(ours, metaclass=_PassesForOriginal):
        __doc__ = ours.__doc__
        _original = original

        # With our signature, a config parser would pass every added option, and so overrule the patch.
        @functools.wraps(original.__init__)  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            if type(self) is StandIn and not _active:
                self.__class__ = original
                original.__init__(self, *args, **kwargs)
                return
            given = inspect.signature(ours).bind(*args, **kwargs).arguments
            defaults = _defaults_for(ours, _options_in_force(), given)
            try:
                ours.__init__(self, *args, **kwargs, **defaults)
            except ValueError as error:
                if not defaults:
                    raise
                raise ValueError(f"{error} (torch_ext_optim's patch added {defaults})") from error

        def __reduce_ex__(self, protocol: Any) -> Any:
            return _reduce(ours, self) if type(self) is StandIn else super().__reduce_ex__(protocol)

        def __setstate__(self, state: dict[str, Any]) -> None:
            if vars(self):  # `load_state_dict` is the caller.
                super().__setstate__(state)
            elif type(self) is StandIn:  # Only a pickle of torch's own optimizer has this name.
                self.__class__ = original
                original.__setstate__(self, state)
            else:  # A subclass that was pickled without a patch lacks our part of the state.
                super().__setstate__({**_throwaway(ours).__getstate__(), **state})

    StandIn.__name__ = StandIn.__qualname__ = original.__name__
    StandIn.__module__ = original.__module__
    return StandIn
