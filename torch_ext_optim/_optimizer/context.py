"""What the helpers in this package are given of an optimizer, and how they read its param groups."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._backends import graph_capture
from .._options import OPTIONS, Formats, Options, overruled, read_options
from .._rules.adam import check_betas_fit_8_bits
from .._rules.base import Hyper, Rule, TensorMismatch
from .._state.slots import Storage, storage_for
from .._step.request import GroupSetup, GroupSnapshot
from .choices import Choices, ParamList
from .core import Core
from .old_pickles import Phase  # noqa: F401

ParamGroup = Mapping[str, Any]
ReadRule = Callable[[ParamGroup, Options], tuple[Rule, Hyper]]

_sets_no_option = frozenset(OPTIONS).isdisjoint


@dataclass(slots=True)
class Context:
    """An optimizer together with our part of it. Helpers use only the public attributes of `optimizer`.

    A context is made for each call. Storing it on the optimizer would form a reference cycle, and a
    dropped optimizer's state would then stay in memory until the next garbage collection.
    """

    optimizer: Optimizer
    core: Core
    read_rule: ReadRule
    family: str | None  # Says which of the options that only some optimizers have are this one's.

    @property
    def options(self) -> Options:
        return self.core.driver.options

    def choose(self, choices: Choices) -> None:
        """Put these choices in force."""
        if (options := choices.in_force()) != self.options:
            self.core.driver.set_options(options)
        self.core.choices, self.core.formats.setups = choices, None
        for group in self.optimizer.param_groups:
            if isinstance(group["params"], ParamList):
                group["params"].choices = choices
            else:
                group["params"] = ParamList(group["params"], choices, self.family)

    def read_groups(self) -> GroupSnapshot:
        """Read the param groups as they are now, since any key may change between steps."""
        if graph_capture.capturing_device():
            self._check_capturable()
        options, read_rule = self.core.driver.options, self.read_rule
        usual = options.formats, options.ema_decay
        setups, sizes, hypers, last_keys = [], [], [], None
        for group in self.optimizer.param_groups:
            rule, hyper = read_rule(group, options)
            formats, decay = usual if _sets_no_option(group) else read_formats(group, options)
            if formats.state_bits == 8:
                check_betas_fit_8_bits(rule, hyper)
            foreach, fused, capturable = group.get("foreach"), group.get("fused"), group.get("capturable")
            keys = rule, formats, foreach, fused, capturable
            if keys != last_keys:  # Most groups repeat the one before, and can share its setup.
                sync_free = bool(fused or options.skip_nonfinite or options.zero_grads)
                setup, last_keys = (
                    GroupSetup(rule, formats, foreach, fused, bool(capturable), sync_free),
                    keys,
                )
            setups.append(setup)
            sizes.append(len(group["params"]))
            hypers.append(hyper if decay is None else hyper.with_ema_decay(decay))
        return GroupSnapshot(setups, sizes, hypers)

    def rule_and_formats(self, group: ParamGroup) -> tuple[Rule, Formats]:
        return self.read_rule(group, self.options)[0], read_formats(group, self.options)[0]

    def params_with_storage(self) -> list[tuple[Tensor, Storage]]:
        """Every parameter, in the order of the param groups, with the tensors that are stored for it."""
        pairs = []
        for group in self.optimizer.param_groups:
            rule, formats = self.rule_and_formats(group)
            pairs += [(param, storage_at_rest(rule, param, formats)) for param in group["params"]]
        return pairs

    def _check_capturable(self) -> None:
        optimizer = self.optimizer
        for group in optimizer.param_groups:
            if not group.get("capturable", True):
                raise RuntimeError(
                    f"Attempting CUDA graph capture of step() for an instance of {type(optimizer).__name__} "
                    "but param_groups' capturable is False."
                )
            keys = *optimizer.defaults, "betas"  # Muon's AdamW groups have betas, but its defaults do not.
            graph_capture.refuse_host_tensors({key: group[key] for key in keys if key in group})


def read_formats(group: ParamGroup, options: Options) -> tuple[Formats, float | None]:
    """A group's formats and the decay of its average: its own keys, or else the optimizer's options."""
    own = read_options(group)
    for name, value in own.items():
        # An equal value passes, since ZeroRedundancyOptimizer copies the arguments into every group.
        if not OPTIONS[name].by_group and value != getattr(options, name):
            if family := OPTIONS[name].only_for:
                raise ValueError(f"{name} is an argument of {family}'s constructor, and no param group's key")
            raise ValueError(f"{name} applies to the whole optimizer, so a param group cannot set it")
    values = overruled(options.for_groups, by=own)
    return Formats.of(values), values["ema_decay"]


def storage_at_rest(rule: Rule, param: Tensor, formats: Formats) -> Storage:
    """Like `storage_for`, but never raises: a parameter that the formats do not suit may be frozen."""
    try:
        return storage_for(rule, param.dtype, formats)
    except TensorMismatch:
        return storage_for(rule, param.dtype, Formats())
