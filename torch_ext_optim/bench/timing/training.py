"""Whole training steps, each contender on its own copy of a model."""

import contextlib
import copy
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from . import clocks, counters, machine, muon, small_updates
from .contenders import Contender, LeftOut, Task
from .models import Loss
from .modes import TRAINING_MODES
from .reference import CHECKED_STEPS
from .training_check import MAX_NORM, TrainingCheck
from .turns import Field, first_line, warm_allocator
from .workloads import count_elements, model_shapes

_PHASES = ("forward", "backward", "update")
_BURST_SECONDS = 0.05
_NOT_THE_COPY = "The loss must come from the model that the function is given, which is a copy of yours"


class Loop(NamedTuple):
    """The training loop that every contender runs."""

    model: nn.Module
    loss: Loss
    kind: str
    mode: str = "plain"
    layouts: muon.Layouts = {}  # noqa: RUF012 (never changed)


def _trainable(model: nn.Module) -> list[Tensor]:
    return [param for param in model.parameters() if param.requires_grad]


def _inputs_to_bf16(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    def cast(value: Any) -> Any:
        return value.bfloat16() if isinstance(value, Tensor) and value.is_floating_point() else value

    return tuple(map(cast, args)), {name: cast(value) for name, value in kwargs.items()}


def _copy_of(model: nn.Module, bf16: bool) -> nn.Module:
    twin = copy.deepcopy(model)
    if bf16:
        twin.bfloat16().register_forward_pre_hook(_inputs_to_bf16, with_kwargs=True)
    return twin


def check_loss(model: nn.Module, loss: Loss, bf16: bool = False) -> None:
    """Refuse a loss function that uses the user's own model in place of the copy that it is given.

    This runs one forward and backward pass on a copy. Hooks on the original raise before it can change.
    """

    def refuse(*args: Any) -> NoReturn:
        raise ValueError(_NOT_THE_COPY)

    twin = _copy_of(model, bf16)
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(refuse))
        value = loss(twin)
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
        raise ValueError("The loss function must return a tensor of one element that requires grad")
    with contextlib.ExitStack() as hooks:
        for param in _trainable(model):
            hooks.enter_context(param.register_hook(refuse))
        value.backward()
    if all(param.grad is None for param in _trainable(twin)):
        raise ValueError(_NOT_THE_COPY)


class Trainee:
    """A copy of the model, and one contender's optimizer over it."""

    def __init__(self, contender: Contender, loop: Loop) -> None:
        mode = TRAINING_MODES[loop.mode]
        if mode.clips and contender.in_backward:
            raise LeftOut("a step during backward cannot clip by the whole norm")
        self._contender, self._loss = contender, loop.loss
        self._model = _copy_of(loop.model, contender.bf16)
        self._params = _trainable(self._model)
        self._device = self._params[0].device
        self._task = Task(loop.kind, self._params, MAX_NORM if mode.clips else None, mode, loop.layouts)
        self._built = contender.build(self._task)
        self._grad_bytes, self._burst = 0, 1
        self.peak_bytes: int | None = None
        self.moved_share: float | None = None
        self.is_right = False

    def _step(self, watch: clocks.Stopwatch, before_update: Callable[[], None] = lambda: None) -> None:
        loss = self._loss(self._model)
        watch.mark()
        if self._contender.in_backward:
            with self._built.optimizer.step_in_backward():
                loss.backward()
            watch.mark()
        else:
            loss.backward()
            watch.mark()
            before_update()
            self._built.step()
            for param in self._params:
                param.grad = None
        watch.mark()

    def passes_check(self) -> bool:
        """Takes this trainee's first steps. The check alters their gradients, so time another trainee."""
        check = TrainingCheck(self._task)
        for _ in range(CHECKED_STEPS):
            with check.watching_a_step():
                self._step(clocks.Stopwatch(self._device), check.before_update)
        return check.passed(self._contender, self._built)

    def share_that_moves(self) -> float:
        return small_updates.share_that_moves(self._contender, self._task.kind, self._params)

    def take_first_steps(self) -> None:
        """They make the state, and show how large the gradients are and how long a step takes."""

        def count_grads() -> None:
            self._grad_bytes = counters.held_bytes([param.grad for param in self._params], set())

        step = partial(self._step, clocks.Stopwatch(self._device), count_grads)
        step()
        seconds = clocks.time_alone(step, self._device)
        self._burst = clocks.steps_to_fill(_BURST_SECONDS, seconds, self._device)

    def turn(self) -> list[float]:
        """Seconds a step in each phase."""
        watch = clocks.Stopwatch(self._device)
        clocks.synchronize(self._device)
        watch.mark()
        for _ in range(self._burst):
            self._step(watch)
        laps = watch.laps()
        return [statistics.mean(laps[phase :: len(_PHASES)]) for phase in range(len(_PHASES))]

    def summary(self, turns: list[list[float]]) -> dict[str, Any]:
        phases = {
            f"{phase}_ms": clocks.milliseconds(statistics.median(times))
            for phase, times in zip(_PHASES, zip(*turns))
        }
        if self._contender.in_backward:
            phases["update_ms"] = None
        totals = clocks.median_and_noise(list(map(sum, turns)))
        held = sum(param.nbytes for param in self._params) + self._grad_bytes + self._built.state_bytes()
        return {
            **phases,
            **totals,
            "steps_per_s": round(1e3 / totals["wall_ms"], 3),
            "peak_bytes": self.peak_bytes,
            "bytes_per_parameter": round(held / sum(param.numel() for param in self._params), 2),
            "moved_share": self.moved_share,
            "right": self.is_right,
            "differs": self._contender.differs,
        }


def model_device(model: nn.Module) -> torch.device:
    devices = {param.device for param in _trainable(model)}
    if len(devices) != 1 or torch.device("meta") in devices:
        raise ValueError(
            f"The trainable parameters must be on one real device, not {sorted(map(str, devices))}"
        )
    return devices.pop()


def run_case(name: str, loop: Loop, contenders: list[Contender], rounds: int) -> dict[str, Any]:
    model, loss = loop.model, loop.loss
    shapes, device = model_shapes(model), model_device(model)
    # These passes also allocate workspaces such as cuBLAS's, which the first contender would be charged for.
    _, pass_bytes = counters.peak_bytes(lambda: None, lambda _: check_loss(model, loss), device)
    bf16_obstacle = None
    try:
        if any(contender.bf16 for contender in contenders):
            check_loss(model, loss, bf16=True)
    except Exception as error:
        bf16_obstacle = f"the model or its loss fails in bf16 ({first_line(error)})"

    field: Field[Trainee] = Field()

    def enter(contender: Contender) -> None:
        contender.check_device(device)
        if contender.bf16 and bf16_obstacle:
            raise LeftOut(bf16_obstacle)
        make = partial(Trainee, contender, loop)
        checked = make()
        moved_share, is_right = checked.share_that_moves(), checked.passes_check()
        del checked  # Make room for the one that is timed.
        trainee, peak = counters.peak_bytes(make, Trainee.take_first_steps, device)
        trainee.is_right, trainee.peak_bytes, trainee.moved_share = is_right, peak, moved_share
        field.entrants[contender.name] = trainee

    # As many contenders take turns together as fit in memory. With a large model they run one by one.
    state_bytes = (20 if TRAINING_MODES[loop.mode].ema_decay else 16) * count_elements(shapes)
    copy_bytes = sum(param.nbytes for param in model.parameters()) + state_bytes
    together = max(1, (machine.available_bytes(device) - 2 * (pass_bytes or 0)) // copy_bytes)
    for first in range(0, len(contenders), together):
        for contender in contenders[first : first + together]:
            with field.attempt(contender.name):
                enter(contender)
        with warm_allocator(pass_bytes or 0, device):
            field.summarize(field.take_turns(Trainee.turn, rounds), Trainee.summary)
        field.entrants.clear()
    return {**field.record(name, loop.kind, "training", shapes), "training_mode": loop.mode}
