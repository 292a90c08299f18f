"""Choose cases and their contenders, run them, and report as they finish."""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch

from .output import text
from .output.files import write_json
from .timing import clocks, contenders, floors, machine, muon, sharding, steps, training, unsteady
from .timing.contenders import ELEMENTWISE, OPTIMIZERS, Contender, LeftOut, Task
from .timing.models import Loss
from .timing.modes import MODES, TRAINING_MODES
from .timing.turns import first_line
from .timing.workloads import COUNT_SWEEP, SIZE_SWEEP, Workload, count_elements, model_workload


class Suite(NamedTuple):
    """What a `--suite` runs, where no other flag says."""

    workloads: Sequence[str]
    optimizers: Sequence[str] = ("AdamW",)
    modes: Sequence[str] = ()
    peers: bool = False


_MODELS = ("gpt2", "resnet50", "lora", "tiny")
_CORE_MODES = ("fp32", "bf16", "clip", "master", "changing", "ema", "graph", "fp16")
SUITES = {
    "core": Suite((*_MODELS, "llama"), ELEMENTWISE, _CORE_MODES),
    "muon": Suite(("block256", "lora", "tiny"), ("Muon",), ("fp32", "clip", "dtensor")),
    "peers": Suite(_MODELS, modes=("fp32",), peers=True),
    "sweep": Suite(tuple(dict.fromkeys(COUNT_SWEEP + SIZE_SWEEP)), modes=("fp32",)),
    "memory": Suite(("gpt2", "lora"), modes=("low-memory",), peers=True),
    "sharded": Suite(("300x256", "lora", "gpt2"), modes=("dtensor", "dtensor-clip")),
    "training": Suite(("transformer", "lora"), modes=("plain",)),
    "unsteady": Suite(tuple(unsteady.SCENARIOS), ("AdamW", "SGD")),
    "host": Suite(tuple(unsteady.SCENARIOS), ("AdamW", "SGD")),
}


def _check_names(given: Iterable[str], known: Collection[str], what: str) -> None:
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"Unknown {what} {unknown}: the names are {list(known)}")


def _left_out(contender: Contender, why: str) -> Contender:
    def refuse(task: Task) -> NoReturn:
        raise LeftOut(why)

    return replace(contender, build=refuse)


class Planned(NamedTuple):
    """A case that is ready to be measured."""

    title: str
    measure: Callable[[], dict[str, Any]]
    count_launches: Callable[[dict[str, Any]], None] | None = None


@dataclass
class Run:
    """Cases are checked as they are added, and nothing is timed until `execute`."""

    device: torch.device
    rounds: int
    peers: bool = False
    without: Sequence[str] = ()
    only: Sequence[str] = ()
    errors: list[Exception] = field(default_factory=list)  # Those that cost a whole case.
    _planned: list[Planned] = field(default_factory=list)
    _skipped: dict[str, str] = field(default_factory=dict)
    _needs_bandwidth: bool = False

    def __post_init__(self) -> None:
        if self.rounds < 2:
            raise ValueError(f"A spread needs at least 2 rounds, not {self.rounds}")
        everyone = contenders.core_contenders(self.device) + contenders.peer_contenders(self.device)
        everyone += contenders.training_contenders(self.device, peers=True)
        names = dict.fromkeys(contender.name for contender in everyone)
        _check_names([*self.without, *self.only], names, "contenders")

    def _wants(self, name: str) -> bool:
        return name not in self.without and (not self.only or name in self.only)

    def _entered(self, candidates: list[Contender], kind: str, workload: Workload) -> list[Contender]:
        entered = [each for each in candidates if self._wants(each.name) and kind in each.kinds]
        if kind != "Muon" or self.device.type != "cpu":
            return entered
        # Every rival iterates in 16 bits, which takes hours on a CPU that has no instructions for that.
        seconds_a_flop = floors.matrix_product(torch.bfloat16, self.device)()
        if muon.standard_flops(*workload) * seconds_a_flop <= muon.LONGEST_STEP_SECONDS:
            return entered
        why = f"this CPU would take over {muon.LONGEST_STEP_SECONDS} s a step for its 16-bit products"
        return [each if contenders.is_ours(each.name) else _left_out(each, why) for each in entered]

    def _step_contenders(self, mode: str) -> list[Contender]:
        if mode == "graph":
            return [contenders.OURS, contenders.TORCH_FUSED]
        if mode == "low-memory":
            return contenders.low_memory_contenders(self.peers)
        peers = contenders.peer_contenders(self.device) if self.peers else []
        return contenders.core_contenders(self.device) + peers

    def _lacks_matrices(self, name: str, kind: str, workload: Workload) -> bool:
        lacks = kind == "Muon" and not workload.layouts
        if lacks:
            self._skipped[f"Muon on {name}"] = "it has no matrix that Muon would take"
        return lacks

    def _has_room(self, name: str, mode: str, workload: Workload, entered: list[Contender]) -> bool:
        shared_bytes = 16  # For each element: the weight, two gradients, and temporaries.
        state_bytes = 6 if mode == "low-memory" else 12
        running = sum(contender.runs_on(self.device) for contender in entered)
        needed = count_elements(workload.shapes) * (shared_bytes + state_bytes * running)
        available = machine.available_bytes(self.device)
        if needed > available:
            self._skipped[name] = (
                f"it needs about {needed / 1e9:.0f} GB, and {available / 1e9:.0f} GB are free"
            )
        return needed <= available

    def _can_run(self, mode: str) -> bool:
        if MODES[mode].graphed and self.device.type != "cuda":
            self._skipped[mode] = "it needs a GPU"
        elif MODES[mode].sharded and (obstacle := sharding.obstacle()):
            self._skipped[mode] = obstacle
        return mode not in self._skipped

    def add_steps(
        self,
        workloads: Mapping[str, Workload],
        kinds: Sequence[str],
        modes: Sequence[str],
        brief: bool = False,
    ) -> None:
        """Plan the step alone. `brief` times Adam only in fp32, since it runs the same code as AdamW."""
        _check_names(kinds, OPTIMIZERS, "optimizers")
        _check_names(modes, MODES, "modes of the step alone")
        self._needs_bandwidth = True
        for kind, mode, (name, workload) in product(kinds, modes, workloads.items()):
            if brief and kind == "Adam" and mode != "fp32":
                continue
            if not self._can_run(mode) or self._lacks_matrices(name, kind, workload):
                continue
            entered = self._entered(self._step_contenders(mode), kind, workload)
            if self._has_room(name, mode, workload, entered):
                self._plan_steps(name, kind, mode, workload, entered)

    def _plan_steps(
        self, name: str, kind: str, mode: str, workload: Workload, entered: list[Contender]
    ) -> None:
        case = steps.Case(name, kind, mode, workload.layouts if kind == "Muon" else {})
        arguments = (case, workload.shapes, entered, self.device)
        measure = partial(steps.run_case, *arguments, self.rounds)
        count = partial(steps.add_launch_counts, *arguments) if self.device.type == "cuda" else None
        self._planned.append(Planned(f"{name} {kind} {mode}", measure, count))

    def add_training(
        self,
        name: str,
        model: torch.nn.Module,
        loss: Loss,
        kinds: Sequence[str],
        modes: Sequence[str],
        overrides: muon.Overrides | None = None,
    ) -> None:
        _check_names(kinds, OPTIMIZERS, "optimizers")
        _check_names(modes, TRAINING_MODES, "modes of whole training steps")
        workload = model_workload(model, "Muon" in kinds, overrides)
        dtypes = {param.dtype for param in model.parameters() if param.is_floating_point()}
        if dtypes == {torch.bfloat16}:
            candidates = contenders.bf16_training_contenders(self.peers)
        else:
            candidates = contenders.training_contenders(self.device, self.peers)
        for kind, mode in product(kinds, modes):
            if self._lacks_matrices(name, kind, workload):
                continue
            entered = self._entered(candidates, kind, workload)
            loop = training.Loop(model, loss, kind, mode, workload.layouts if kind == "Muon" else {})
            title = f"{name} {kind} training" + ("" if mode == "plain" else f" {mode}")
            self._planned.append(Planned(title, partial(training.run_case, name, loop, entered, self.rounds)))

    def add_unsteady(self, scenarios: Sequence[str], kinds: Sequence[str], host: bool) -> None:
        _check_names(kinds, ELEMENTWISE, "optimizers of the unsteady cases")
        _check_names(scenarios, unsteady.SCENARIOS, "scenarios")
        flags = unsteady.contender_flags(self.device, host)
        entered = {name: flags[name] for name in filter(self._wants, flags)}
        for kind, name in product(kinds, scenarios):
            measure = partial(unsteady.run_case, name, kind, entered, self.device, self.rounds, host)
            self._planned.append(Planned(f"{name} {kind}", measure))

    def _measure(self, planned: Planned, results: dict[str, Any]) -> dict[str, Any] | None:
        """Add the case to `results` and print it. None if the whole case failed."""
        try:
            record = planned.measure()
            clocks.synchronize(self.device)  # Raises if a dropped rival broke the GPU's context.
        except Exception as error:
            self.errors.append(error)
            results["failed"][planned.title] = first_line(error)
            print(f"{planned.title} failed: {first_line(error)}", flush=True)
            return None
        results["cases"].append(record)
        for name, why in record["failed"].items():
            results["failed"][f"{name} in {planned.title}"] = why
        print(text.case_text(record, results["machine"]), flush=True)
        return record

    def execute(self, json_path: Path | None = None, command: str | None = None) -> dict[str, Any]:
        """A case that fails, or a row of ours, is named under "failed", and the others still run."""
        described = {**machine.describe_machine(self.device), "rounds": self.rounds}
        results: dict[str, Any] = {"machine": described, "command": command, "cases": []}
        results.update(skipped=self._skipped, failed={})
        print(text.opening(results), flush=True)
        uncounted = []
        with torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext():
            if self._needs_bandwidth:
                described["copy_gb_per_s"] = round(machine.copy_bandwidth(self.device) / 1e9, 1)
                if self.device.type != "cpu":
                    print(f"Copy bandwidth: {described['copy_gb_per_s']:,} GB/s", flush=True)
            for number, planned in enumerate(self._planned, 1):
                print(f"[{number}/{len(self._planned)}] timing {planned.title}", file=sys.stderr)
                record = self._measure(planned, results)
                if record and planned.count_launches:
                    uncounted.append((planned.count_launches, record))
                write_json(results, json_path)  # So that an interrupted run leaves what it has.
            for count_launches, record in uncounted:
                count_launches(record)
                print(text.launches_text(record), flush=True)
                write_json(results, json_path)
        write_json(results, json_path)
        print(text.legend(results), flush=True)
        return results
