"""What our optimizers share: the bridge from `torch.optim.Optimizer` to the step."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, ClassVar, overload

import torch
from torch import Tensor, nn

from .._convert.record import Record, with_record
from .._options import Options, left_open, options_of, read_options
from .._routing import Route
from .._rules.adam import check_betas_fit_8_bits
from .._rules.base import Hyper, Rule, TensorMismatch
from .._state.slots import storage_for
from .._step.request import NO_SCALING
from .._tensors.dtypes import DTYPES
from .._torch_private import disable_dynamo
from . import (
    averaging,
    backward_checks,
    choices,
    formats,
    master_weights,
    misuse,
    old_pickles,
    saving,
    stepping,
)
from .context import Context
from .core import AVERAGED, IN_BACKWARD, Core, restore_core
from .grad_norms import norms_by_name
from .group_keys import TORCHS_KEYS, check_group, plain_values
from .in_backward import stepping_in_backward
from .loading import checkpoint, distributed, wrappers
from .old_pickles import Phase  # noqa: F401
from .requests import all_params, make_request, param_names
from .weight_matching import Weights

_PICKLE_KEY = "torch_ext_optim"


class FusedOptimizer(torch.optim.Optimizer):
    """The base of our optimizers. List it before the `torch.optim` class, if any, among a class's bases."""

    _torch_class: ClassVar[type[torch.optim.Optimizer]]  # The class that a subclass stands in for.
    _family: ClassVar[str | None] = None  # Selects the options that only some optimizers have.
    _optional_keys: ClassVar[tuple[str, ...]] = ()  # Group keys that it reads, and that have no default.

    @staticmethod
    def _read_group(group: Mapping[str, Any], options: Options) -> tuple[Rule, Hyper]:
        """The variant of the rule that a param group asks for, and its hyperparameters for this step."""
        raise NotImplementedError

    @cached_property
    def _core(self) -> Core:
        """The constructor sets this attribute, unless an old pickle of a whole `__dict__` took its place."""
        if "_step_driver" not in vars(self):
            # Lightning's wrapper subclasses us without calling `__init__`, and forwards what it lacks.
            raise AttributeError("_core")
        return old_pickles.core_among(vars(self))

    def _context(self) -> Context:
        return Context(self, self._core, self._read_group, self._family)

    def _construct(self, params: Any, defaults: dict[str, Any], options: Mapping[str, Any]) -> None:
        """Take the options that we add, and give the other arguments to torch's constructor."""
        if unknown := options.keys() - options_of(self._family):
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {min(unknown)!r}")
        first_group = params[0] if isinstance(params, list | tuple) and params else None
        self._core = Core(choices.from_arguments(options, first_group, self._family))
        self._core.arguments = read_options(options)
        defaults = plain_values(defaults, defaults, self._tensor_keys(defaults))
        if not defaults.get("differentiable"):  # Our errors name the argument where torch's would not.
            self._read_group(defaults, self._core.driver.options)
        self._construct_in_torch(params, defaults)

    def _construct_in_torch(self, params: Any, defaults: dict[str, Any]) -> None:
        self._torch_class.__init__(self, params, **defaults)

    def _tensor_keys(self, group: Mapping[str, Any]) -> tuple[str, ...]:
        """The hyperparameters of this group that stay tensors if they are given so."""
        return "lr", "betas", "eps", "weight_decay", "momentum", "dampening"

    def _plain_values(self, group: Mapping[str, Any]) -> dict[str, Any]:
        known = {*(self.defaults.keys() & TORCHS_KEYS), *self._optional_keys}  # A subclass may add defaults.
        return plain_values(group, known, self._tensor_keys(group))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a param group, as in torch.

        Beside torch's keys, a group may set `master_weights`, `stochastic_rounding`, `state_bits` and
        `ema_decay` for its own parameters. A key that it leaves out follows the constructor's argument.
        If these keys are changed later, the next step or `state_dict()` converts the group's state.

        Example:
            >>> optimizer.add_param_group({"params": embedding.parameters(), "state_bits": 32})
        """
        context, core = self._context(), self._core
        core.scope.refuse("add_param_group()", only_inside=IN_BACKWARD)
        if isinstance(param_group, dict):  # Otherwise torch raises its own error.
            keys = self._inherited_keys(param_group) | self._plain_values(param_group)
            check_group(self.defaults | param_group | keys, context.options, self._read_group)
            param_group.update(keys)
        super().add_param_group(param_group)
        try:  # This check comes last, because only torch's method turns `params` into a list of tensors.
            self._check_group_params(self.param_groups[-1])
        except TensorMismatch as mismatch:
            self.param_groups.pop()
            raise ValueError(str(mismatch)) from None
        param_group["params"] = choices.ParamList(param_group["params"], core.choices, self._family)
        core.given.note_new_group(self.param_groups)
        wrappers.remember_new_group(context)

    def _inherited_keys(self, group: dict[str, Any]) -> dict[str, Any]:
        """If the group was taken from another optimizer, the options in which that one differs from ours."""
        if (inherited := choices.inherited_by(group, self._family)) is None:
            return {}
        theirs = Options().for_groups | inherited.merged()
        undecided = left_open(left_open(theirs, by=self._core.arguments), by=group)
        options = self._core.driver.options
        return {name: value for name, value in undecided.items() if value != getattr(options, name)}

    def _check_group_params(self, group: dict[str, Any]) -> None:
        if group.get("differentiable"):
            return
        context = self._context()
        rule, group_formats = context.rule_and_formats(group)
        if group_formats.state_bits == 8:
            check_betas_fit_8_bits(*self._read_group(group, context.options))
        # A frozen parameter may be of any dtype. If it is trained later, that step refuses it.
        for dtype in {param.dtype for param in group["params"] if param.requires_grad} & set(DTYPES):
            storage_for(rule, dtype, group_formats)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether a GradScaler is to call `step()` even after an overflow, and leave the unscaling to it.

        `fused=True` asks for that, as in torch. `zero_grads` needs it, or an infinite gradient would never
        be zeroed. And a `step_in_backward()` block cannot see a scaler, so the next `step()` must refuse it.
        """
        core = self._core
        by_options = bool(self.defaults.get("fused") or core.driver.options.zero_grads)
        return vars(self).get("_step_supports_amp_scaling", by_options) or core.stepped_in_backward

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:  # torch's constructors and subclasses set it.
        vars(self)["_step_supports_amp_scaling"] = value

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's global gradient norm, unscaled and before clipping.

        It is None before the first step, and without `max_grad_norm` or `skip_nonfinite`. To measure the
        norm without clipping, pass `max_grad_norm=math.inf`.
        """
        return self._core.driver.monitor.last_norm(all_params(self))

    def grad_norms(self) -> dict[str, float]:
        """The last step's gradient norm for each parameter that had a gradient, unscaled and before clipping.

        It needs `max_grad_norm` or `skip_nonfinite`. It reads no gradient again, but waits for the device.
        With DTensors, or under FSDP1, it sums over the shards, so every rank must call it.

        Example:
            >>> for name, norm in optimizer.grad_norms().items():
            ...     print(name, norm)
        """
        return norms_by_name(self._context())

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped for non-finite gradients. Reading it waits for the device."""
        return self._core.driver.monitor.skipped_steps

    @property
    def shard_group(self) -> Any:
        """The process group whose ranks hold different parts of the model, or None. It can be set.

        `max_grad_norm` and `skip_nonfinite` need it under ZeRO, FSDP1 and pipelines, but not for DTensors.
        """
        return self._core.driver.options.shard_group

    @shard_group.setter
    def shard_group(self, group: Any) -> None:
        wrappers.follow_load(self._context())  # The load may have brought the option that needs the group.
        present = self._core.choices
        stated = present.stated | read_options({"shard_group": group})
        self._context().choose(present._replace(stated=stated))

    @property
    def ema_decay(self) -> float | None:
        """The decay of the weight average for param groups without an "ema_decay" key, or None."""
        return self._core.driver.options.ema_decay

    @ema_decay.setter
    def ema_decay(self, decay: Any) -> None:
        # Behind a wrapper such as Accelerate's, an assignment would silently miss the optimizer.
        raise AttributeError(
            'ema_decay cannot be assigned. Set the key in each param group: group["ema_decay"] = decay'
        )

    def explain(self) -> list[Route]:
        """For each parameter: its `name`, the `path` that a step would now take for it, and the `reason`.

        Example:
            >>> for route in optimizer.explain():
            ...     print(route.name, route.path, route.reason)
        """
        if self.defaults.get("differentiable"):
            return [Route(name, "torch", "differentiable=True was asked for") for name in param_names(self)]
        with torch.no_grad(), self._core.driver.lock:
            context, params = self._context(), all_params(self)
            request = make_request(self, context.read_groups(), params, tuple(range(len(params))))
            return self._core.driver.explain(request)

    @overload
    def get_master_weights(self, model: nn.Module) -> dict[str, Any]: ...
    @overload
    def get_master_weights(self, model: None = None) -> list[Tensor]: ...
    def get_master_weights(self, model: nn.Module | None = None) -> Any:
        """A copy of `model.state_dict()` at full precision, fp32 at least.

        A tensor with no master gives its own value. Inside `averaged_weights()` these are the averages.
        Without a model, the result is a list of the parameters' weights, in the order of the param groups.

        Example:
            >>> torch.save(optimizer.get_master_weights(model), "fp32.pt")
        """
        return master_weights.export(self._context(), model, averaged=self._core.scope.name == AVERAGED)

    def set_master_weights(self, weights: Weights, model: nn.Module | None = None) -> None:
        """Load a full-precision state dict into the model, and into the masters of its parameters.

        It needs `master_weights=True`, from the constructor or in some param group. A parameter that keeps
        no master gets its weight rounded to its own dtype. Without a model, `weights` is a list with a
        tensor for each parameter, in the order of the param groups.

        Example:
            >>> weights = model.state_dict()
            >>> optimizer = AdamW(model.bfloat16().parameters(), master_weights=True)
            >>> optimizer.set_master_weights(weights, model)  # The cast has lost nothing.
        """
        context = self._context()
        context.core.scope.refuse("set_master_weights()")
        if not any(context.rule_and_formats(group)[1].master_weights for group in self.param_groups):
            raise RuntimeError(
                "set_master_weights needs master_weights=True, or the extra precision would be lost"
            )
        master_weights.set_masters(context, weights, model)
        wrappers.remember(context)

    @overload
    def get_averaged_weights(self, model: nn.Module) -> dict[str, Any]: ...
    @overload
    def get_averaged_weights(self, model: None = None) -> list[Tensor]: ...
    def get_averaged_weights(self, model: nn.Module | None = None) -> Any:
        """A copy of `model.state_dict()` with the averages in it, fp32 at least.

        It needs `ema_decay`. A tensor with no average gives its own value. Without a model, the result is a
        list of the parameters' averages, in the order of the param groups.

        Example:
            >>> torch.save(optimizer.get_averaged_weights(model), "averaged.pt")
        """
        self._require_average("get_averaged_weights()")
        return master_weights.export(self._context(), model, averaged=True)

    def set_averaged_weights(self, weights: Weights, model: nn.Module | None = None) -> None:
        """Set the averages from a state dict of the model, or from a list in the order of the param groups.

        It needs `ema_decay`. The model does not change, so buffers and weights that are not averaged are
        ignored.

        Example:
            >>> optimizer.set_averaged_weights(model.state_dict(), model)  # Starts the average again.
        """
        self._require_average("set_averaged_weights()")
        context = self._context()
        context.core.scope.refuse("set_averaged_weights()")
        master_weights.set_averages(context, weights, model)
        context.core.is_untrained = False
        wrappers.remember(context)

    def averaged_weights(self, model: nn.Module | None = None) -> AbstractContextManager[None]:
        """Within this block the parameters hold their averages. Afterwards they are exactly as before.

        It needs `ema_decay`, and memory for a copy of the parameters. Buffers are not averaged. A model's
        `state_dict()` from inside the block keeps the averages afterwards. Inside the block, stepping, saving
        and loading the optimizer are refused.

        Args:
            model: the whole model, with its FSDP wrappers if it has any. FSDP1 needs it. Without it, the
                block takes a second copy of the parameters. Under FSDP, every rank must enter the block.

        Example:
            >>> with optimizer.averaged_weights(model), torch.no_grad():
            ...     predictions = model(inputs)
        """
        self._require_average("averaged_weights()")
        if model is not None and not isinstance(model, nn.Module):
            raise TypeError(f"averaged_weights() takes a torch.nn.Module, not a {type(model).__name__}")
        return averaging.lend_to_model(self._context(), model)

    def _require_average(self, action: str) -> None:
        context = self._context()
        has_average = (context.rule_and_formats(group)[1].keeps_average for group in self.param_groups)
        if context.options.ema_decay is None and not any(has_average):
            raise RuntimeError(f"{action} needs ema_decay, from the constructor or in some param group")

    def step_in_backward(self) -> AbstractContextManager[None]:
        """Within this block, `backward()` uses and frees each gradient soon after it is made.

        The block stands for `backward(); step(); zero_grad()`, and gives the same bits with less memory.
        Muon's results are the same only to the rounding of its iteration. Schedulers and step hooks count the
        block as one step. It cannot go with anything that needs all gradients at once: `max_grad_norm`,
        `skip_nonfinite`, a GradScaler, or clipping of your own.

        The first block raises an error if backward reads a weight that it has stepped, as when a model also
        uses that weight detached. A `step()` after the block is refused. So is the block itself if a subclass
        or Lightning has a `step()` of its own: use `step(closure, in_backward=True)` there.

        If the block raises, the parameters that have been stepped stay so, with no `.grad`. The others keep
        their weights and their gradients.

        Example:
            >>> loss = model(inputs).square().mean()
            >>> with optimizer.step_in_backward():
            ...     loss.backward()
        """
        backward_checks.refuse_bypassed_step(self, FusedOptimizer.step)
        return stepping_in_backward(self._context(), run_step_hooks=True)

    # A step is only a few launches, so tracing it gains nothing, and would recompile for every new lr.
    @disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None, *, in_backward: bool = False) -> Any:
        """Update every parameter that has a gradient, and return the closure's result.

        Args:
            closure: a function that computes the loss, calls `backward()` and returns the loss.
            in_backward: run the closure as if inside `step_in_backward()`, which is then the whole step.
                This suits a trainer that counts its calls of `step`, as Lightning does.

        Example:
            >>> model(inputs).square().mean().backward()
            >>> optimizer.step()
            >>> optimizer.zero_grad()
        """
        if in_backward:
            return self._step_during(closure)
        if self.defaults.get("differentiable"):
            return self._torch_step(closure)
        context = self._context()
        core, driver = context.core, context.core.driver
        if core.scope.name:
            core.scope.refuse("step()")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        scaled = hasattr(self, "found_inf") or hasattr(self, "grad_scale")
        with driver.lock:
            try:
                if core.stepped_in_backward:
                    backward_checks.check_next_step(context, scaled)
                scaling = misuse.read_scaling(context) if scaled else NO_SCALING
                groups = stepping.begin(context)
            except Exception:
                stepping.announce_refusal(context)
                raise
            driver.step(make_request(self, groups, all_params(self)), scaling)
            stepping.end(context, groups)
        return loss

    def _step_during(self, closure: Callable[[], Any] | None) -> Any:
        if closure is None or hasattr(self, "found_inf"):
            raise RuntimeError(
                "step(in_backward=True) needs a closure that calls backward(), and cannot go with a "
                "GradScaler, which fp16 mixed precision uses. Use bf16, or an ordinary step()."
            )
        with stepping_in_backward(self._context(), run_step_hooks=False), torch.enable_grad():
            return closure()

    def _torch_step(self, closure: Callable[[], Any] | None) -> Any:
        for group in self.param_groups:  # An option may have been written into a group since.
            check_group(group, self._core.driver.options, self._read_group)
        step: Any = self._torch_class.step
        while getattr(step, "hooked", False):  # Skip torch's wrapper: ours has already run the step hooks.
            step = step.__wrapped__
        return step(self, closure)

    @disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        """The state and the param groups, in torch's layout. Masters and averages are in the state.

        The dict's `_metadata` attribute records the added options, and `torch.save` keeps it.

        Example:
            >>> torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "run.pt")
        """
        context = self._context()
        context.core.scope.refuse("state_dict()", only_inside=AVERAGED)
        formats.follow_changes(context)
        distributed.note_versions(context)
        records: list[Record] = []

        def finish(_: Any, state_dict: dict[str, Any]) -> None:
            for group in state_dict["param_groups"]:
                group.update(saving.numpy_scalars_as_numbers(group) | self._plain_values(group))
            records.append(saving.make_record(context, state_dict))

        with self.register_state_dict_post_hook(finish, prepend=True):  # The user's hooks see the result.
            return with_record(super().state_dict(), records[0])

    @disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this optimizer, or of its `torch.optim` counterpart, and continue its run.

        The hyperparameters come from the checkpoint. So does each added option that this optimizer was not
        given. One that it was given wins, and the state is converted to suit. `backend`, `zero_grads`,
        `shard_group` and flags such as `fused` always stay as they are.

        The state is copied. A checkpoint that does not fit raises ValueError and changes nothing. For
        another library's checkpoint, see `convert_state_dict`.

        Example:
            >>> optimizer.load_state_dict(torch.load("run.pt")["optimizer"])
        """
        context = self._context()
        context.core.scope.refuse("load_state_dict()")
        checkpoint.load(context, state_dict, super().load_state_dict)
        wrappers.remember(context)

    def __repr__(self) -> str:
        """torch's description, with a line for the added options if any is in force."""
        options = ", ".join(f"{name}={value!r}" for name, value in added_options(self).items())
        described = super().__repr__()
        return f"{described.removesuffix(')')}Added options: {options}\n)" if options else described

    def __getstate__(self) -> dict[str, Any]:
        self._core.scope.refuse("Copying or pickling the optimizer", only_inside=AVERAGED)
        formats.follow_changes(self._context())
        return {**super().__getstate__(), _PICKLE_KEY: self._core.for_pickle()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = state.get(_PICKLE_KEY)  # Absent when `load_state_dict` is the caller.
        super().__setstate__({key: value for key, value in state.items() if key != _PICKLE_KEY})
        if own is not None:
            own = own if "stated" in own else old_pickles.migrated(own)
            self._core = restore_core(own)
        if own is not None or "_core" in state or "_step_driver" in state:
            context = self._context()
            context.choose(context.core.choices)
            formats.record_as_they_are(context)
        self._core.given.note_groups(self.param_groups)


def added_options(ours: FusedOptimizer) -> dict[str, Any]:
    """The added options that differ from their defaults, for `repr` and for the launcher's report."""
    return ours._core.driver.options.in_use()


def has_stepped(ours: FusedOptimizer) -> bool:
    """Whether our own code has taken a step, which a subclass's `step()` need not let it."""
    return ours._core.has_stepped
