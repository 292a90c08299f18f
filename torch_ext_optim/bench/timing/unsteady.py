"""What a step costs when training is not a steady loop. Only `step()` is timed."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import torch_ext_optim

from . import clocks, reference
from .contenders import HYPERPARAMETERS, LR, is_ours
from .turns import Field, warm_allocator

_SIZE = 256
Make = Callable[[Sequence[Any]], torch.optim.Optimizer]
# A scenario yields, before each step, the optimizers to step and the parameters that get a gradient.
Steps = Iterator[tuple[list[torch.optim.Optimizer], list[Tensor]]]


def _steady(make: Make, params: list[Tensor], groups: Sequence[Any] = ()) -> Steps:
    optimizer = make(groups or params)
    while True:
        optimizer.param_groups[0]["lr"] *= 0.999
        yield [optimizer], params


def _group_each(make: Make, params: list[Tensor]) -> Steps:
    return _steady(make, params, [{"params": [p], "lr": LR * 0.99**i} for i, p in enumerate(params)])


def _optimizer_each(make: Make, params: list[Tensor]) -> Steps:
    return itertools.repeat(([make([param]) for param in params], params))


def _weights_move(count: int | None) -> Callable[[Make, list[Tensor]], Steps]:
    def steps(make: Make, params: list[Tensor]) -> Steps:
        for step in itertools.repeat(([make(params)], params)):
            for param in params[:count]:
                param.data = param.data.clone()
            yield step

    return steps


def _state_moves(make: Make, params: list[Tensor]) -> Steps:
    optimizer = make(params)
    while True:
        yield [optimizer], params
        for state in optimizer.state.values():
            for key in state:
                state[key] = state[key].clone()


def _few_active(make: Make, params: list[Tensor]) -> Steps:
    optimizer = make(params)
    yield [optimizer], params
    for first in itertools.cycle(range(100)):
        yield [optimizer], params[first::100]


def _late_gradients(make: Make, params: list[Tensor]) -> Steps:
    half = len(params) // 2
    while True:
        optimizer = make(params)
        yield [optimizer], params[:half]
        for first in range(half, len(params), 16):
            yield [optimizer], params[first : first + 16]


def _first_steps(make: Make, params: list[Tensor]) -> Steps:
    while True:
        yield [make(params)], params


class Scenario(NamedTuple):
    tensors: int
    steps: Callable[[Make, list[Tensor]], Steps]
    turns_per_round: int = 2


SCENARIOS = {
    "thousand-tensors": Scenario(1000, _steady, 5),
    "ten-tensors": Scenario(10, _steady, 25),
    "one-weight-moves": Scenario(300, _weights_move(1)),
    "every-weight-moves": Scenario(300, _weights_move(None)),
    "state-is-offloaded": Scenario(300, _state_moves),
    "few-are-active": Scenario(3000, _few_active),
    "late-first-gradients": Scenario(4000, _late_gradients, 1),
    "first-step": Scenario(300, _first_steps, 1),
    "a-group-each": Scenario(300, _group_each),
    "an-optimizer-each": Scenario(100, _optimizer_each),
}


def contender_flags(device: torch.device, host: bool) -> dict[str, dict[str, Any]]:
    if host:
        return {"ours": {"backend": "triton"}, "torch fused": {"fused": True}}
    second = {} if device.type == "cuda" else {"ours fused": {"fused": True}}
    return {"ours": {}, **second, "torch default": {}, "torch fused": {"fused": True}}


def _without_torchs_kernels() -> contextlib.AbstractContextManager[Any]:
    ops = ("_fused_sgd_", "_fused_adam_", "_fused_adamw_", "_foreach_add_")
    stubs: dict[str, Any] = dict.fromkeys(ops, lambda *args, **kwargs: None)
    return mock.patch.multiple(torch, **stubs)


class Player:
    """One contender going through a scenario, on parameters of its own."""

    def __init__(
        self, scenario: Scenario, cls: Any, flags: dict[str, Any], device: torch.device, stubbed: bool = False
    ) -> None:
        weights, self._grads = torch.randn(
            2, scenario.tensors, _SIZE, generator=torch.Generator().manual_seed(0), device="cpu"
        ).to(device)
        self.params: list[Tensor] = [torch.nn.Parameter(0.02 * weight) for weight in weights]
        self._steps = scenario.steps(lambda params: cls(params, lr=LR, **flags), self.params)
        self._device, self._stubbed = device, stubbed

    def turn(self) -> float:
        optimizers, active = next(self._steps)
        for param in self.params:
            param.grad = None
        for param, grad in zip(active, self._grads):
            param.grad = grad.clone()
        with _without_torchs_kernels() if self._stubbed else contextlib.nullcontext():
            return clocks.time_alone(lambda: [optimizer.step() for optimizer in optimizers], self._device)


def run_case(
    name: str, kind: str, contenders: dict[str, dict[str, Any]], device: torch.device, rounds: int, host: bool
) -> dict[str, Any]:
    """Time one scenario. With `host`, no kernel runs, which leaves the Python that a GPU would wait for."""
    scenario, usual = SCENARIOS[name], HYPERPARAMETERS[kind]
    field: Field[Player] = Field()
    for contender, flags in contenders.items():
        cls = getattr(torch_ext_optim if is_ours(contender) else torch.optim, kind)
        stubbed = host and not is_ours(contender)
        with field.attempt(contender):
            field.entrants[contender] = Player(scenario, cls, {**usual, **flags}, device, stubbed)
    turns = rounds * scenario.turns_per_round + 1  # One more is dropped, as a second step is not yet typical.

    with warm_allocator(0, device), contextlib.ExitStack() as stack:
        if host:
            from .recording import recorded_launches  # It needs Triton.

            launches = stack.enter_context(recorded_launches())
        taken = field.take_turns(Player.turn, turns)
    if host and "ours" in taken and not launches:
        del taken["ours"]
        field.left_out["ours"] = field.failed["ours"] = "it launched no kernel"

    if not host:
        truth = Player(scenario, getattr(torch.optim, kind), {**usual, "foreach": False}, device)
        start = reference.sample(truth.params)
        for _ in range(turns + 1):
            truth.turn()
        expected = reference.sample(truth.params)

    def summary(player: Player, times: list[float]) -> dict[str, Any]:
        right = None if host else reference.agrees(reference.sample(player.params), expected, start, 1e-3)
        return {**clocks.median_and_noise(times[1:]), "right": right, "differs": None}

    field.summarize(taken, summary)
    return field.record(name, kind, "host" if host else "unsteady", [(_SIZE,)] * scenario.tensors)
