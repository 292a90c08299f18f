"""What SGD, Adam and AdamW share: the bridge from `torch.optim.Optimizer` to the step."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, fields
from itertools import chain
from operator import attrgetter, is_
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from . import _checkpoint, _weights
from ._backends import cuda
from ._gradients import Scaling
from ._inputs import GroupSetup, State, StepInputs
from ._options import Options
from ._routing import Route, check_backend_flags, triton_backend
from ._rules.base import Hyper, Rule
from ._state import without_unstarted
from ._stepper import Stepper

_PICKLE_KEY = "torch_ext_optim"
_get_grad = attrgetter("grad")


class FusedOptimizer(torch.optim.Optimizer):
    """Goes before a `torch.optim` class among a subclass's bases."""

    _torch_class: ClassVar[type[torch.optim.Optimizer]]
    _slot_keys: ClassVar[tuple[str, ...]]  # Of all variants.
    # No class-level default: Lightning's wrapper subclasses us, and must fall through to the real instance.
    _stepper: Stepper

    def _read_group(self, group: Mapping[str, Any]) -> tuple[Rule, Hyper]:
        raise NotImplementedError

    def _set_options(self, options: Options, shard_group: Any) -> None:
        """Call before torch's constructor, which adds the param groups."""
        if options.backend == "triton":
            try:
                triton_backend()
            except ImportError as error:
                raise RuntimeError(
                    f'backend="triton" needs Triton, which cannot be imported: {error}'
                ) from error
        self._stepper = Stepper(options)
        self.shard_group = shard_group
        self._declare_amp_support(fused=False)

    def _declare_amp_support(self, fused: bool) -> None:
        # Otherwise GradScaler does not call step() after an overflow, and the inf would never be zeroed.
        if fused or self._stepper.options.zero_grads:
            self._step_supports_amp_scaling = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._check_group({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def _check_group(self, group: dict[str, Any]) -> None:
        options = self._stepper.options
        check_backend_flags(options.backend, group["foreach"], group["fused"])
        for field in fields(options):
            # ZeroRedundancyOptimizer copies the constructor's arguments into every group.
            if field.name in group and group[field.name] != getattr(options, field.name):
                raise ValueError(
                    f"{field.name} applies to the whole optimizer, so a param group cannot set it"
                )
        if group["differentiable"]:
            conflicts = options.in_use() + (['backend="triton"'] if options.backend == "triton" else [])
            if conflicts:
                raise ValueError(f"differentiable=True cannot go with {', '.join(conflicts)}")
        else:
            self._read_group(group)

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's global gradient norm, unscaled and before clipping.

        None before the first step, and without `max_grad_norm` or `skip_nonfinite`.
        """
        return self._stepper.monitor.last_norm(self._params())

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped for non-finite gradients. Reading it waits for the device."""
        return int(self._stepper.monitor.skipped)

    @property
    def shard_group(self) -> Any:
        """The process group whose ranks hold different parts of the model, or None."""
        return self._stepper.monitor.shard_group

    @shard_group.setter
    def shard_group(self, group: Any) -> None:
        if group is not None:
            if not torch.distributed.is_available() or not isinstance(group, torch.distributed.ProcessGroup):
                raise TypeError(f"shard_group must be a torch.distributed process group, not {group!r}")
            if not self._stepper.options.needs_norm:
                raise ValueError("shard_group has no effect without max_grad_norm or skip_nonfinite")
        self._stepper.monitor.shard_group = group

    def explain(self) -> list[Route]:
        """For each parameter: its `name`, the `path` that a step would now take for it, and the `reason`."""
        if self._is_differentiable():
            return [
                Route(self._describe(index), "torch", "differentiable=True was asked for")
                for index in range(len(self._params()))
            ]
        with torch.no_grad():
            return self._stepper.explain(self._step_inputs())

    def get_master_weights(self) -> list[Tensor]:
        """A copy of every parameter at full precision, in the order of the param groups."""
        return _weights.export_weights(self._params(), self.state, self._stepper.options.master_weights)

    def set_master_weights(self, weights: Iterable[Tensor]) -> None:
        """Set every parameter and its master from full-precision weights, in the same order."""
        master_weights = self._stepper.options.master_weights
        rules = [
            rule
            for group in self.param_groups
            for rule in [self._read_group(group)[0]] * len(group["params"])
        ]
        _weights.import_weights(
            self._params(), list(weights), rules, self.state, master_weights, self._describe
        )

    # The step is a few launches already. Tracing it would only recompile whenever a scheduler moves.
    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Returns the closure's loss."""
        if self._is_differentiable():
            return self._torch_step(closure)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if cuda.is_capturing():
            self._check_capturable()
        found_inf = getattr(self, "found_inf", None)  # The integer 0 when there are no gradients.
        scaling = Scaling(
            getattr(self, "grad_scale", None), found_inf if isinstance(found_inf, Tensor) else None
        )
        self._stepper.step(self._step_inputs(), scaling)
        return loss

    def _is_differentiable(self) -> bool:
        return bool(self.defaults["differentiable"])

    def _torch_step(self, closure: Callable[[], Any] | None) -> Any:
        step: Any = self._torch_class.step
        while getattr(step, "hooked", False):  # The step hooks have already been fired.
            step = step.__wrapped__
        return step(self, closure)

    def _check_capturable(self) -> None:
        for group in self.param_groups:
            if not group.get("capturable", True):
                raise RuntimeError(
                    f"Attempting CUDA graph capture of step() for an instance of {type(self).__name__} "
                    "but param_groups' capturable is False."
                )
            cuda.refuse_host_tensors({key: value for key, value in group.items() if key in self.defaults})

    def _params(self) -> list[Tensor]:
        return list(chain.from_iterable([group["params"] for group in self.param_groups]))

    def _step_inputs(self) -> StepInputs:
        options = self._stepper.options
        setups, hypers = [], []
        for group in self.param_groups:
            rule, hyper = self._read_group(group)
            fused = group["fused"]
            sync_free = bool(fused or options.skip_nonfinite or options.zero_grads)
            capturable = bool(group.get("capturable"))
            setups.append(
                GroupSetup(rule, len(group["params"]), group["foreach"], fused, capturable, sync_free)
            )
            hypers.append(hyper)
        params, state = self._params(), self.state
        # Hashing a tensor is a Python call, so look-ups are avoided while the state is in parameter order.
        in_order = len(state) == len(params) and all(map(is_, state, params))
        no_states: list[State | None] = [None] * len(params)
        states = list(state.values() if in_order else map(state.get, params)) if state else no_states

        def adopt(index: int, additions: State) -> State:
            own = state.setdefault(params[index], {})
            own.update(additions)
            return own

        return StepInputs(setups, hypers, params, list(map(_get_grad, params)), states, self._describe, adopt)

    def _describe(self, index: int) -> str:
        for number, group in enumerate(self.param_groups):
            if index < len(group["params"]):
                names = group.get("param_names", ())
                return names[index] if index < len(names) else f"parameter {index} of group {number}"
            index -= len(group["params"])
        raise IndexError(index)

    @torch._disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        if "state" in saved:  # A hook may have made it anything.
            saved["state"] = without_unstarted(saved["state"])
        return saved

    @torch._disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        slots: list[tuple[Tensor, State]] = []

        def check(_: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
            accepted = _checkpoint.accept(
                state_dict,
                self.param_groups,
                self._slot_keys,
                lambda group: self._read_group(group)[0],
                self._stepper.options.master_weights,
                self._describe,
            )
            slots.extend(accepted.slots)
            return accepted.for_torch

        def install(_: Any) -> None:
            for param, converted in slots:
                self.state[param].update(converted)

        # Last before the load and first after it, so that the user's hooks see whole checkpoints.
        with (
            self.register_load_state_dict_pre_hook(check),
            self.register_load_state_dict_post_hook(install, True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        own = {"options": asdict(self._stepper.options), "skipped_steps": self.skipped_steps}
        if self.shard_group is not None:
            own["shard_group"] = _Shared(self.shard_group)
        started = without_unstarted(self.state)
        state = (
            self.state if all(map(is_, started.values(), self.state.values())) else defaultdict(dict, started)
        )
        return {**super().__getstate__(), "state": state, _PICKLE_KEY: own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = state.get(_PICKLE_KEY)  # Absent when `load_state_dict` is the caller.
        super().__setstate__({key: value for key, value in state.items() if key != _PICKLE_KEY})
        if own is not None:
            self._stepper = Stepper(Options(**own["options"]))
            self._stepper.monitor.skipped += own["skipped_steps"]
            self.shard_group = own["shard_group"].group if "shard_group" in own else None
            self._declare_amp_support(self.defaults["fused"])


class _Shared:
    """Lets a deep copy share a process group, which cannot be copied."""

    def __init__(self, group: Any) -> None:
        self.group = group

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Shared":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("An optimizer with a shard_group cannot be pickled: save its state_dict() instead")
