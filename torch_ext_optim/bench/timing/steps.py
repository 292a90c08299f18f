"""The optimizer step alone, on random tensors: check every contender's result, then time them in turns."""

import contextlib
import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from . import clocks, counters, floors, muon, reference, sharding
from .contenders import LR, Built, Contender, Task, elementwise_rule, is_ours
from .modes import MODES, Mode
from .reference import Expectation
from .turns import Field, Figures, warm_allocator
from .workloads import Shapes, count_elements

_PASS = "memory pass"
_SPIKE = -4  # A power of two, so that it can be undone exactly.


@dataclasses.dataclass(frozen=True)
class Case:
    """One table's worth of work: which shapes, which rule, and which kind of step."""

    workload: str
    optimizer: str
    mode: str
    layouts: muon.Layouts = dataclasses.field(default_factory=dict)  # Empty for any rule but Muon.

    @property
    def traits(self) -> Mode:
        return MODES[self.mode]

    @property
    def gradient_bytes_per_element(self) -> int:
        """Clipping reads the gradient once more, for its norm."""
        return self.traits.dtype.itemsize * (2 if self.traits.clips else 1)

    @property
    def bytes_per_element(self) -> int:
        """An elementwise rule's least traffic: read the gradient, and read and write all the rest."""
        moments = 1 if self.optimizer == "SGD" else 2
        averages = 1 if self.traits.ema_decay else 0
        width = 4 if self.traits.master_weights else self.traits.dtype.itemsize
        return self.gradient_bytes_per_element + 2 * width * (1 + moments + averages)


class Tensors:
    """The weights and gradients that all contenders share, and the result that they should reach."""

    def __init__(self, case: Case, shapes: Shapes, device: torch.device, wrap: sharding.Wrap) -> None:
        self.wrap = wrap  # Makes what an optimizer is given: the plain tensor, or a DTensor over it.
        self.case, self.device, self.elements = case, device, count_elements(shapes)
        self.weights = [torch.empty(shape, dtype=case.traits.dtype, device=device) for shape in shapes]
        self.grads = list(map(torch.empty_like, self.weights))
        # Rivals get these copies, since some overwrite their gradients, to clip them or as scratch.
        self.spare_grads = list(map(torch.empty_like, self.weights))
        generator = torch.Generator(device).manual_seed(0)
        for weight, grad in zip(self.weights, self.grads):
            weight.normal_(0, 0.02, generator=generator)
            grad.normal_(generator=generator)
        self._checked = list(map(reference.sample_view, self.weights))
        self._first_values = [view.clone() for view in self._checked]
        self.max_norm = self._gradient_norm() / 2 if case.traits.clips else None  # So every step is clipped.
        self._expectations = self._expect()

    def _gradient_norm(self) -> float:
        return torch.stack([grad.square().sum() for grad in self.grads]).sum().sqrt().item()

    @contextlib.contextmanager
    def first_gradients(self) -> Iterator[None]:
        """In a mode that clips, half of each gradient spikes during the first step.

        Adam and Muon ignore a scale that never changes, so equal gradients would hide missing clipping.
        """
        halves = [grad.view(-1)[: grad.numel() // 2] for grad in self.grads] if self.case.traits.clips else []
        for half in halves:
            half.mul_(_SPIKE)
        try:
            yield
        finally:
            for half in halves:
                half.div_(_SPIKE)

    def _expect(self) -> list[Expectation]:
        layouts = self.case.layouts
        matrices = reference.checked_matrices(self.weights, layouts)
        others = [index for index in range(len(self.weights)) if index not in layouts]

        def clipped_gradients() -> dict[int, Tensor]:
            """Whole for a matrix, and otherwise a sample."""
            scale = self.max_norm / self._gradient_norm() if self.max_norm else 1.0
            grads = {index: scale * self.grads[index] for index in matrices}
            return grads | {index: scale * reference.sample([self.grads[index]]) for index in others}

        with self.first_gradients():
            by_step = [clipped_gradients()]
        by_step += [clipped_gradients()] * (reference.CHECKED_STEPS - 1)

        expectations = []
        if others:
            start = reference.sample([self.weights[index] for index in others])
            samples = [torch.cat([grads[index] for index in others]) for grads in by_step]
            history = reference.expected_weights(elementwise_rule(self.case.optimizer), start, samples)
            expectations.append(Expectation(others, history))
        for index in matrices:
            start = reference.sample([self.weights[index]])
            history = reference.expected_matrix(start, [grads[index] for grads in by_step], layouts[index])
            expectations.append(Expectation([index], history, is_orthogonalized=True))
        return expectations

    def reset_weights(self) -> None:
        torch._foreach_copy_(self._checked, self._first_values)

    def refill_spare_grads(self) -> None:
        torch._foreach_copy_(self.spare_grads, self.grads)

    def are_right(self, contender: Contender, built: Built) -> bool:
        """Whether the checked steps left the weights, and any averages, where they should be."""
        decay = self.case.traits.ema_decay
        averages = built.get_averages() if decay else []
        for expectation in self._expectations:
            tolerance = expectation.tolerance(contender, self.case.traits.dtype)
            if not expectation.holds_for_weights(self.weights, tolerance):
                return False
            if decay and not expectation.holds_for_averages(averages, decay, tolerance):
                return False
        return True


@contextlib.contextmanager
def _tensors_for(case: Case, shapes: Shapes, device: torch.device) -> Iterator[Tensors]:
    plain = contextlib.nullcontext(Tensor.detach)
    with sharding.one_rank(device) if case.traits.sharded else plain as wrap:
        yield Tensors(case, shapes, device, wrap)


def capture(step: clocks.Step) -> clocks.Step:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


class Entrant:
    """A contender's optimizer over the shared tensors. Making it takes the steps that check its result."""

    def __init__(self, contender: Contender, tensors: Tensors) -> None:
        case, device = tensors.case, tensors.device
        contender.check_device(device)
        tensors.reset_weights()
        self._contender, self._tensors = contender, tensors
        self._params: list[Tensor] = [torch.nn.Parameter(tensors.wrap(weight)) for weight in tensors.weights]
        grads = tensors.grads if is_ours(contender.name) else tensors.spare_grads
        self._grads = itertools.cycle(
            [tensors.spare_grads, tensors.grads] if case.mode == "changing" else [grads]
        )
        self._set_grads(grads)
        # Rates that a cosine schedule would set. A scheduler's own time is no part of the step.
        self._rates = itertools.cycle([LR * (1 + math.cos(step / 32)) / 20 for step in range(97)])

        task = Task(case.optimizer, self._params, tensors.max_norm, case.traits, case.layouts)
        self._built = contender.build(task)
        with tensors.first_gradients():
            tensors.refill_spare_grads()
            self._first_step = clocks.time_alone(self._built.step, device)
        self.step = capture(self._built.step) if case.traits.graphed else self._built.step
        for _ in range(reference.CHECKED_STEPS - 1):
            tensors.refill_spare_grads()
            later_step = clocks.time_alone(self.step, device)
        self._is_right = tensors.are_right(contender, self._built)
        self._burst = clocks.steps_to_fill(clocks.BURST_SECONDS, later_step, device)

        # The profiler cannot see the products inside a compiled kernel or a graph.
        self.product_flops: dict[torch.dtype, int] = {}
        if case.layouts and not (contender.compiles or case.traits.graphed):
            self.product_flops = counters.count_product_flops(self.step)

    def bytes_moved(self) -> int:
        """The least that an elementwise step must read and write, in this contender's format."""
        case, elements = self._tensors.case, self._tensors.elements
        if not self._contender.differs:
            return elements * case.bytes_per_element
        kept = elements * case.traits.dtype.itemsize + self._built.state_bytes()
        return elements * case.gradient_bytes_per_element + 2 * kept

    def bytes_read(self) -> int:
        """All but the gradient is written as well as read."""
        gradient_bytes = self._tensors.elements * self._tensors.case.gradient_bytes_per_element
        return gradient_bytes + (self.bytes_moved() - gradient_bytes) // 2

    def _set_grads(self, grads: list[Tensor]) -> None:
        for param, grad in zip(self._params, grads):
            param.grad = self._tensors.wrap(grad)  # A new object, as after `zero_grad()` and a backward pass.

    def between_steps(self) -> None:
        group = self._built.optimizer.param_groups[0]
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(next(self._rates))
        else:
            group["lr"] = next(self._rates)
        if not self._tensors.case.traits.graphed:
            self._set_grads(next(self._grads))

    def turn(self) -> clocks.Burst:
        burst = clocks.time_burst(self.step, self.between_steps, self._burst, self._tensors.device)
        if not self._contender.name.startswith(("ours", "torch ")):
            self._tensors.refill_spare_grads()  # Another library may have left its scratch values in them.
        return burst

    def summary(self, bursts: list[clocks.Burst]) -> dict[str, Any]:
        case, device, elements = self._tensors.case, self._tensors.device, self._tensors.elements
        host = statistics.median(burst.host for burst in bursts)
        on_device = clocks.device_time(self.step, self.between_steps, host) if device.type == "cuda" else None
        state_bytes = self._built.state_bytes()
        result = {
            **clocks.median_and_noise([burst.wall for burst in bursts], at_least=max(on_device or 0, host)),
            "host_ms": clocks.milliseconds(host),
            "device_ms": clocks.milliseconds(on_device),
            "first_step_ms": clocks.milliseconds(self._first_step),
            "launches": None,
            "extra_bytes": counters.peak_extra_bytes(self.step, device),
            "state_bytes_per_element": round(state_bytes / elements, 2),
            "right": self._is_right,
            "differs": self._contender.differs,
        }
        if self.product_flops:
            result["product_flops"] = sum(self.product_flops.values())
        if self._contender.differs and not case.layouts:
            result["bytes"] = self.bytes_moved()
        return result


def _yardsticks(entrants: list[Entrant], case: Case, device: torch.device) -> dict[str, floors.Yardstick]:
    if case.layouts:
        dtypes = dict.fromkeys(dtype for entrant in entrants for dtype in entrant.product_flops)
        return {_name_of(dtype): floors.matrix_product(dtype, device) for dtype in dtypes}
    if entrants and device.type == "cpu":
        # The smallest, since a pass that overflowed a cache which the step fits in would be no floor.
        return {_PASS: floors.memory_pass(min(entrant.bytes_read() for entrant in entrants), device)}
    return {}


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _floor_seconds(entrant: Entrant, field: Field[Entrant]) -> float | None:
    if _PASS in field.yardsticks:
        return entrant.bytes_read() * field.reading(_PASS)
    seconds = [flops * field.reading(_name_of(dtype)) for dtype, flops in entrant.product_flops.items()]
    return sum(seconds) if seconds else None


def run_case(
    case: Case, shapes: Shapes, contenders: list[Contender], device: torch.device, rounds: int
) -> dict[str, Any]:
    if any(contender.compiles for contender in contenders):
        torch.compiler.reset()
    field: Field[Entrant] = Field()

    def summary(entrant: Entrant, bursts: list[clocks.Burst]) -> Figures:
        return {**entrant.summary(bursts), "floor_ms": clocks.milliseconds(_floor_seconds(entrant, field))}

    with _tensors_for(case, shapes, device) as tensors:
        for contender in contenders:
            with field.attempt(contender.name):
                field.entrants[contender.name] = Entrant(contender, tensors)
        tensors.refill_spare_grads()
        field.yardsticks = _yardsticks(list(field.entrants.values()), case, device)
        with warm_allocator(8 * tensors.elements, device):
            field.summarize(field.take_turns(Entrant.turn, rounds), summary)
    record = field.record(case.workload, case.optimizer, case.mode, shapes)
    if case.layouts:
        record["gflop_per_s"] = {name: round(1e-9 / field.reading(name), 1) for name in field.yardsticks}
    else:
        record["bytes"] = tensors.elements * case.bytes_per_element
    return record


def add_launch_counts(
    case: Case, shapes: Shapes, contenders: list[Contender], device: torch.device, record: dict[str, Any]
) -> None:
    """Call after all timing: once the profiler has watched a GPU, launches stay slower."""
    with _tensors_for(case, shapes, device) as tensors:
        for contender in contenders:
            if contender.name in record["results"] and not contender.compiles:
                with Field[Entrant]().attempt(contender.name):
                    # A CUDA graph does not keep the optimizer's state alive, so this name must.
                    entrant = Entrant(contender, tensors)
                    record["results"][contender.name]["launches"] = counters.count_launches(entrant.step)
                    del entrant
