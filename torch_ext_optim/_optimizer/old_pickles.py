"""Read our part of an optimizer that version 0.4 or an earlier one has pickled."""

from collections.abc import Mapping
from typing import Any

from .._options import OPTIONS, read_options
from .core import Core, restore_core


class Phase:
    """Such a pickle names this class, in `base.py` or `context.py`, if it holds a whole `__dict__`."""


def migrated(old: Mapping[str, Any]) -> dict[str, Any]:
    """What `__getstate__` wrote then, in the form of `Core.for_pickle`."""
    values = dict(old["options"])
    if old.get("ema_decay") is not None:  # The decay could be assigned between steps.
        values["ema_decay"] = old["ema_decay"]
    # Every option was stored, whether it was stated or not, and False was `stochastic_rounding`'s default.
    stated = {name: value for name, value in read_options(values).items() if value or name == "ema_decay"}
    return {
        "stated": {name: value for name, value in stated.items() if value != OPTIONS[name].default},
        "loaded": {},
        "loaded_keys": [],
        "shard_group": None,
        "skipped_steps": old["skipped_steps"],
        "blank_momentum": False,
    }


def core_among(attributes: dict[str, Any]) -> Core:
    """Take the old objects out of an optimizer's `__dict__`, which a subclass had pickled whole."""
    driver, phase = attributes.pop("_step_driver"), attributes.pop("_step_phase")
    old = {
        "options": vars(driver.options) | dict(driver.options.rule_flags),
        "ema_decay": vars(driver).get("ema_decay"),
        "skipped_steps": driver.monitor.skipped_before,
    }
    core = restore_core(migrated(old))
    core.driver.monitor.decision = driver.monitor.decision
    core.blank_momentum = getattr(phase, "blank_momentum", False)
    return core
