"""One workload, optimizer and mode: check every contender's result, then time them in turns."""

import gc
import itertools
import math
import statistics
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import measure
from .contenders import HYPERPARAMETERS, LR, Built, Contender, LeftOut, Task
from .workloads import Shapes

MODES = ("fp32", "bf16", "clip", "master", "changing")
_CHECKED_STEPS = 2
_BURST_SECONDS = 0.02


@dataclass(frozen=True)
class Case:
    workload: str
    optimizer: str
    mode: str

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.mode in ("bf16", "master") else torch.float32

    @property
    def bytes_per_element(self) -> int:
        """The least traffic: read the gradient, and read and write the weight and its state."""
        slots, size = 1 if self.optimizer == "SGD" else 2, self.dtype.itemsize
        read_and_written = 4 * (1 + slots) if self.mode == "master" else size * (1 + slots)
        return size * (2 if self.mode == "clip" else 1) + 2 * read_and_written


class Tensors:
    """The weights and gradients that all contenders share, and the result that they should reach."""

    def __init__(self, case: Case, shapes: Shapes, device: torch.device) -> None:
        self.case, self.device = case, device
        self.weights = [torch.empty(shape, dtype=case.dtype, device=device) for shape in shapes]
        self.grads = list(map(torch.empty_like, self.weights))
        # Some contenders overwrite their gradients, to clip them or as scratch. Those get these.
        self.spare_grads = list(map(torch.empty_like, self.weights))
        generator = torch.Generator(device).manual_seed(0)
        for weight, grad in zip(self.weights, self.grads):
            weight.normal_(0, 0.02, generator=generator)
            grad.normal_(generator=generator)
        self._start = [sample.clone() for sample in _samples(self.weights)]
        norm = torch.stack([grad.float().square().sum() for grad in self.grads]).sum().sqrt().item()
        self.max_norm = norm / 2 if case.mode == "clip" else None

        truth = _joined(self._start)
        truth.grad = _joined(_samples(self.grads)) * (0.5 if case.mode == "clip" else 1)
        optimizer = getattr(torch.optim, case.optimizer)(
            [truth], lr=LR, foreach=False, **HYPERPARAMETERS[case.optimizer]
        )
        for _ in range(_CHECKED_STEPS):
            optimizer.step()
        self._expected = truth

    def reset(self) -> None:
        torch._foreach_copy_(_samples(self.weights), self._start)
        self.refill_spare_grads()

    def refill_spare_grads(self) -> None:
        torch._foreach_copy_(self.spare_grads, self.grads)

    def is_right(self) -> bool:
        error = (_joined(_samples(self.weights)) - self._expected).norm() / (
            self._expected - _joined(self._start)
        ).norm()
        return bool(error < (1e-3 if self.case.dtype is torch.float32 else 0.1))


def _samples(tensors: list[Tensor]) -> list[Tensor]:
    """Views of elements spread through each tensor. The rules work on each element alone."""
    return [tensor.view(-1)[:: (tensor.numel() // 1000) | 1] for tensor in tensors]


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors).to("cpu", torch.float32).double()


class Entrant:
    """A contender, built and checked."""

    def __init__(self, contender: Contender, tensors: Tensors) -> None:
        if not contender.runs_on(tensors.device):
            raise LeftOut("it runs only on cuda")
        case = tensors.case
        tensors.reset()
        self.contender = contender
        self._params: list[Tensor] = [torch.nn.Parameter(weight) for weight in tensors.weights]
        self._set_grads(tensors.grads if contender.is_ours else tensors.spare_grads)
        self._next_grads = (
            itertools.cycle([tensors.spare_grads, tensors.grads]) if case.mode == "changing" else None
        )
        # Rates that a cosine schedule would set. A scheduler's own time is no part of the step.
        self._rates = itertools.cycle([LR * (1 + math.cos(step / 32)) / 20 for step in range(97)])

        self.built: Built = contender.build(
            Task(case.optimizer, self._params, tensors.max_norm, case.mode == "master")
        )
        self.first_step = measure.time_alone(self.built.step, tensors.device)
        for _ in range(_CHECKED_STEPS - 1):
            tensors.refill_spare_grads()
            later_step = measure.time_alone(self.built.step, tensors.device)
        self.is_right = tensors.is_right()
        self.burst = max(1 if tensors.device.type == "cpu" else 3, round(_BURST_SECONDS / later_step))
        self.times: list[tuple[float, float]] = []

    def _set_grads(self, grads: list[Tensor]) -> None:
        for param, grad in zip(self._params, grads):
            param.grad = grad

    def between_steps(self) -> None:
        group = self.built.optimizer.param_groups[0]
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(next(self._rates))
        else:
            group["lr"] = next(self._rates)
        if self._next_grads:
            self._set_grads(next(self._next_grads))


def run_case(
    case: Case, shapes: Shapes, contenders: list[Contender], device: torch.device, rounds: int
) -> dict[str, Any]:
    if any(contender.compiles for contender in contenders):
        torch.compiler.reset()
    tensors = Tensors(case, shapes, device)
    entrants, left_out = [], {}
    for contender in contenders:
        try:
            entrants.append(Entrant(contender, tensors))
        except Exception as error:
            if contender.is_ours:
                raise
            why = str(error) if isinstance(error, LeftOut) else f"{type(error).__name__}: {error}"
            left_out[contender.name] = why.splitlines()[0][:160]
    for entrant in entrants:
        if entrant.contender.is_ours and not entrant.is_right:
            raise AssertionError(f"{entrant.contender.name} gave a wrong result on {case}")

    gc.collect()
    for _ in range(rounds + 1):
        for entrant in entrants:
            entrant.times.append(
                measure.time_burst(entrant.built.step, entrant.between_steps, entrant.burst, device)
            )
    elements = sum(map(math.prod, shapes))
    return {
        **vars(case),
        "tensors": len(shapes),
        "elements": elements,
        "bytes": elements * case.bytes_per_element,
        "results": {entrant.contender.name: _summary(entrant, elements, device) for entrant in entrants},
        "left_out": left_out,
    }


def _summary(entrant: Entrant, elements: int, device: torch.device) -> dict[str, Any]:
    walls, hosts = zip(*entrant.times[1:])  # The first round warms up.
    low, wall, high = statistics.quantiles(walls, n=4, method="inclusive")
    host, built = statistics.median(hosts), entrant.built
    state_bytes = measure.held_bytes([dict(built.optimizer.state), built.masters], set())
    times = {
        "wall": wall,
        "spread": high - low,
        "host": host,
        "device": measure.device_time(built.step, entrant.between_steps, host)
        if device.type == "cuda"
        else None,
        "first_step": entrant.first_step,
    }
    return {
        **{f"{name}_ms": None if value is None else round(value * 1e3, 4) for name, value in times.items()},
        "launches": None,
        "extra_bytes": measure.peak_extra_bytes(built.step, device),
        "state_bytes_per_element": round(state_bytes / elements, 2),
        "right": entrant.is_right,
        "differs": entrant.contender.differs,
    }


def add_launch_counts(
    record: dict[str, Any], shapes: Shapes, contenders: list[Contender], device: torch.device
) -> None:
    """Call after all timing: once the profiler has run, launches stay slower."""
    tensors = Tensors(Case(record["workload"], record["optimizer"], record["mode"]), shapes, device)
    for contender in contenders:
        if contender.name in record["results"] and not contender.compiles:
            step = Entrant(contender, tensors).built.step
            record["results"][contender.name]["launches"] = measure.count_launches(step)
