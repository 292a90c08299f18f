"""All that our optimizers keep beside torch's `state` and `param_groups`."""

import warnings
from dataclasses import dataclass, field
from typing import Any, NoReturn

from .._options import Formats
from .._step.driver import Driver
from .._step.request import GroupSetup
from .choices import Choices
from .given_params import GivenParams

IN_BACKWARD, AVERAGED = "step_in_backward", "averaged_weights"


@dataclass
class Scope:
    """Which of the optimizer's `with` statements the program is in."""

    name: str | None = None  # IN_BACKWARD or AVERAGED.

    def refuse(self, action: str, only_inside: str | None = None) -> None:
        """Raise inside either statement. With `only_inside`, raise just inside the one of that name."""
        if self.name and only_inside in (None, self.name):
            raise RuntimeError(f"{action} cannot be used inside `with optimizer.{self.name}()`")


@dataclass
class FormatRecord:
    """The formats that the state is in. A dtype cannot tell, since the user may choose any."""

    by_param_id: dict[int, Formats] = field(default_factory=dict)
    by_group: list[Formats] = field(default_factory=list)  # For a parameter that takes another's place.
    # The param groups as the last step saw them. While they stay so, a step has no change to follow.
    setups: list[GroupSetup] | None = None
    sizes: list[int] = field(default_factory=list)
    param_ids: list[int] | None = None  # Kept only if parameters that traded groups would change formats.


@dataclass
class WrapperRecord:
    """The optimizer as we last left it, for noticing a load by a wrapper. See `loading/wrappers.py`."""

    state_ids: list[int]
    group_keys: list[dict[str, Any]]  # For each group, its keys that are options.


class Core:
    """One object, so that a wrapper which forwards only the reading of attributes shares all of it."""

    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        self.arguments = choices.stated  # Without those that came with another optimizer's param groups.
        self.driver = Driver(choices.in_force())
        self.scope = Scope()
        self.has_stepped = False
        self.stepped_in_backward = False  # The last step was a `step_in_backward()`.
        # How many parameters were trained when a backward was last seen to read no stepped weight.
        self.params_checked_for_late_reads = 0
        self.formats = FormatRecord()
        self.wrapper: WrapperRecord | None = None  # Set only under ZeroRedundancyOptimizer.
        self.given = GivenParams()
        self.is_untrained = True  # Nothing was loaded, and any step so far had a learning rate of zero.
        self.had_shard_group = False  # The loaded run had one.
        self.blank_momentum = False  # Setting masters or averages made the state, and no step has used it.
        # By id, the versions of the tensors that `state_dict()` gave out. See `loading/distributed.py`.
        self.given_out: dict[int, int] | None = None
        self._warned: set[str] = set()

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            warnings.warn(message, stacklevel=2)
            self._warned.add(message)

    def for_pickle(self) -> dict[str, Any]:
        """What a copy of the optimizer needs. Plans and ids would mean nothing there."""
        stated = dict(self.choices.stated)
        shard_group = stated.pop("shard_group", None)
        return {
            **self.choices._asdict(),
            "stated": stated,
            "shard_group": None if shard_group is None else _SharedGroup(shard_group),
            "skipped_steps": self.driver.monitor.skipped_steps,
            "under_zero": self.given.under_zero,
            "blank_momentum": self.blank_momentum,
        }

    def __reduce__(self) -> tuple[Any, ...]:
        """A subclass may copy or pickle its whole `__dict__`."""
        return restore_core, (self.for_pickle(),)


def restore_core(fields: dict[str, Any]) -> Core:
    """The reverse of `Core.for_pickle`. Pickles name this function, so it must stay here."""
    shard_group = {"shard_group": fields["shard_group"].group} if fields["shard_group"] else {}
    core = Core(Choices(fields["stated"] | shard_group, fields["loaded"], fields["loaded_keys"]))
    core.driver.monitor.skipped_before = fields["skipped_steps"]
    core.given = GivenParams(under_zero=fields.get("under_zero", False), ids=None)
    core.blank_momentum = fields["blank_momentum"]
    core.is_untrained = False
    return core


class _SharedGroup:
    """Lets a deep copy of an optimizer share its process group, which cannot be copied."""

    def __init__(self, group: Any) -> None:
        self.group = group

    def __deepcopy__(self, memo: dict[int, Any]) -> "_SharedGroup":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("An optimizer with a shard_group cannot be pickled: save its state_dict() instead")
