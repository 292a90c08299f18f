"""Our classes under torch's names, for code that cannot be edited."""

import copyreg
import functools
import inspect
import sys
from abc import ABCMeta
from collections.abc import Iterator, Mapping, Sized
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from .._options import OPTIONS, options_of
from ..adam import Adam, AdamW
from ..muon import Muon
from ..sgd import SGD
from .lost_options import SubclassWatch, added_among, guard_libraries, pickled_with_check

TORCH_CLASSES: dict[Any, Any] = {
    SGD: torch.optim.SGD,
    Adam: torch.optim.Adam,
    AdamW: torch.optim.AdamW,
    Muon: torch.optim.Muon,
}
# Muon has arguments of these names too, but a value that was chosen for Adam or SGD would not suit it.
_NOT_FOR_MUON = ("eps", "momentum", "nesterov")

# Arguments that ask for a fused kernel, and those that rule it out. Where a call and a patch take opposite
# sides, the patch's argument is left out.
_FOR_A_KERNEL = [("fused", True), ("backend", "triton"), ("backend", "native")]
_AGAINST_A_KERNEL = [("fused", False), ("foreach", True), ("differentiable", True)]

_active: list["Patch"] = []  # Oldest first.
# For each of our classes that now stands in for torch's, what puts torch's class back.
_installed: dict[Any, ExitStack] = {}
_guards = ExitStack()  # Closing it ends `guard_libraries`.


class Patch(AbstractContextManager["Patch"]):
    """What `patch` returns. Leaving its `with` block undoes it."""

    def __init__(self, options: dict[str, Any], muon: bool) -> None:
        self._options, self._muon = options, muon

    def undo(self) -> None:
        """Withdraw these options, and put torch's classes back unless another patch is in force."""
        if self in _active:
            _active.remove(self)
            _install_what_is_in_force()

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch(*, muon: bool = False, **options: Any) -> Patch:
    """Put this package's SGD, Adam and AdamW in place of `torch.optim`'s, for code that cannot be edited.

    Call it before importing that code: a module that has already run `from torch.optim import AdamW` keeps
    torch's class. The patch holds for all threads. Optimizers that were made under it stay ours afterwards.
    Where a library or a subclass would step with code of its own, and so ignore the options, it gets a
    RuntimeError.

    Args:
        muon: replace `torch.optim.Muon` too. It gets the options as the other classes do, except for `eps`,
            `momentum`, `nesterov` and `state_bits=8`, which stay with the others.
        options: default arguments, such as `master_weights=True`. Each goes to the classes that have it,
            so `momentum=0.9` reaches only SGD. They override those of any patch that is already in force,
            and a constructor call's own arguments override them.

    Returns:
        A context manager, which undoes the patch at the end of its block. Its `undo()` does the same.

    Raises:
        TypeError: no class that is replaced has an option of that name.
        ValueError: no class accepts an option's value.

    Example:
        >>> model = torch.nn.Linear(8, 2).bfloat16()
        >>> with torch_ext_optim.patch(master_weights=True):
        ...     optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        >>> isinstance(optimizer, torch_ext_optim.AdamW)
        True
    """
    if muon not in (True, False):
        raise ValueError(f"muon must be True or False, not {muon!r}")
    with_muon = muon or Muon in _installed
    for name in options:
        check_option_name(name, with_muon)
    _check_values(_not_overruled(_options_in_force(), by=options) | options, with_muon)
    new = Patch(options, muon)
    _active.append(new)
    _install_what_is_in_force()
    return new


def check_option_name(name: str, muon: bool) -> None:
    """Raise TypeError unless one of the classes that a patch replaces has this option."""
    known = sorted({option for ours in _classes(muon) for option in _options_of(ours)})
    if name in known:
        return
    classes = "SGD, Adam, AdamW and Muon" if muon else "SGD, Adam and AdamW"
    if name in _options_of(Muon):
        raise TypeError(f"{classes} have no option {name!r}. It is Muon's, so add muon=True, or --muon")
    raise TypeError(f"{classes} have no option {name!r}. They have {', '.join(known)}")


def _classes(muon: bool) -> list[Any]:
    return [ours for ours in TORCH_CLASSES if muon or ours is not Muon]


def _check_values(options: Mapping[str, Any], muon: bool) -> None:
    """Make a bad value fail here, and not deep in the program. It is good if any class accepts it."""
    betas = options.get("betas", _options_of(Adam)["betas"])
    if not (isinstance(betas, Sized) and len(betas) == 2):  # torch indexes it without checking its length.
        raise ValueError(f"betas takes 2 values, such as (0.9, 0.999), not {betas!r}")
    accepted: set[str] = set()
    refusals = []
    for ours in _classes(muon):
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
    """The arguments that a patch can give to one of our classes, with their default values."""
    arguments = inspect.signature(ours).parameters.values()
    options = {each.name: each.default for each in arguments if each.default is not each.empty}
    options |= {name: OPTIONS[name].default for name in options_of(ours._family)}
    if ours is AdamW:  # It takes this argument, but has no choice in it.
        del options["decoupled_weight_decay"]
    if ours is Muon:
        return {name: value for name, value in options.items() if name not in _NOT_FOR_MUON}
    return options


def _options_in_force() -> dict[str, Any]:
    options: dict[str, Any] = {}
    for each in _active:
        options = _not_overruled(options, by=each._options) | each._options
    return options


def _not_overruled(options: Mapping[str, Any], by: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `options` that the arguments in `by` neither replace nor contradict."""
    for side, opposite in ((_FOR_A_KERNEL, _AGAINST_A_KERNEL), (_AGAINST_A_KERNEL, _FOR_A_KERNEL)):
        if any(argument in side for argument in by.items()):
            options = {name: value for name, value in options.items() if (name, value) not in opposite}
    return {name: value for name, value in options.items() if name not in by}


def _defaults_for(ours: Any, options: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that `options` add to a constructor call which has the `given` ones."""
    own = _options_of(ours)
    if ours is Muon and options.get("state_bits") == 8:  # That format holds Adam's two moments.
        del own["state_bits"]
    return {name: value for name, value in _not_overruled(options, by=given).items() if name in own}


def _a_group_rules_out_a_kernel(params: Any) -> bool:
    """`backend` applies to the whole optimizer, so one such group sets it aside for all of them."""
    if isinstance(params, torch.Tensor):  # The constructor will refuse it.
        return False
    groups = [group for group in params if isinstance(group, dict)]
    return any(group.get(name) == value for group in groups for name, value in _AGAINST_A_KERNEL)


def _throwaway(ours: Any, **options: Any) -> Any:
    return ours([torch.zeros(1, 1, device="cpu")], **options)


def _install_what_is_in_force() -> None:
    wanted = _classes(muon=any(each._muon for each in _active)) if _active else []
    _guards.close()
    options = {TORCH_CLASSES[ours]: _defaults_for(ours, _options_in_force(), {}) for ours in wanted}
    _guards.enter_context(guard_libraries(options))
    for ours in TORCH_CLASSES:
        if ours in wanted and ours not in _installed:
            _installed[ours] = _install(ours)
        elif ours in _installed and ours not in wanted:
            _installed.pop(ours).close()


def _install(ours: Any) -> ExitStack:
    """Put the class's stand-in under torch's names. Closing the result undoes each change."""
    original, restore = TORCH_CLASSES[ours], ExitStack()
    name = original.__name__
    for module in (torch.optim, sys.modules[original.__module__]):
        restore.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, _stand_in(ours))
    # Pickle would refuse torch's optimizers, as their class is no longer found under its own name.
    copyreg.pickle(original, functools.partial(_reduce, ours))
    restore.callback(copyreg.dispatch_table.pop, original)
    return restore


def _reduce(ours: Any, optimizer: Any) -> tuple[Any, ...]:
    """Pickle ours under its public name and torch's under torch's, so that both load without a patch."""
    named = ours if isinstance(optimizer, ours) else _stand_in(ours)
    return object.__new__, (named,), optimizer.__getstate__()


class _PassesForOriginal(ABCMeta):  # ABCMeta, so that a user's subclass may also derive from ABC.
    """Makes a stand-in answer for torch's class, which code imported at another time still holds.

    Equality and hashing serve libraries that look an optimizer's exact class up in a table, as DeepSpeed
    does. A user's subclass of a stand-in has no `_original` of its own, and behaves like any other class.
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


@functools.cache  # All patches share a stand-in, since a module imported under one patch keeps the class.
def _stand_in(ours: Any) -> Any:
    """A subclass of our class that has torch's name, and adds the options in force to each call."""
    original = TORCH_CLASSES[ours]

    class StandIn(ours, metaclass=_PassesForOriginal):
        __doc__ = ours.__doc__
        _original = original

        # It shows torch's signature, so that a config parser sees the class that it asked for.
        @functools.wraps(original.__init__)  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            if type(self) is StandIn and ours not in _installed:  # Imported under a patch that has ended.
                self.__class__ = original
                original.__init__(self, *args, **kwargs)
                return
            given = inspect.signature(ours).bind(*args, **kwargs).arguments
            given.update(given.pop("options", {}))
            defaults = _defaults_for(ours, _options_in_force(), given) if ours in _installed else {}
            if ("backend", defaults.get("backend")) in _FOR_A_KERNEL:
                if isinstance(given["params"], Iterator):  # Looking into it would use it up.
                    given["params"] = list(given["params"])
                if _a_group_rules_out_a_kernel(given["params"]):
                    del defaults["backend"]
            try:
                ours.__init__(self, **given, **defaults)
            except ValueError as error:
                if not defaults:
                    raise
                raise ValueError(f"{error} (torch_ext_optim's patch added {defaults})") from error
            if type(self) is not StandIn and (names := added_among(defaults)):
                SubclassWatch(self, names)

        def __reduce_ex__(self, protocol: Any) -> Any:
            if type(self) is StandIn:
                return _reduce(ours, self)
            return pickled_with_check(self, super().__reduce_ex__(protocol))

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
