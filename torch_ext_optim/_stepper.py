"""The one step behind every optimizer and functional call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ._backends import cuda
from ._backends.base import CompileError
from ._backends.foreach import write_grads
from ._batch import Operands
from ._gradients import GradientMonitor, GradWriteCheck, Scaling
from ._inputs import GradWrite, StepInputs
from ._options import Options
from ._plan import Plan, build_plan, explain_routes
from ._routing import Route, Router
from ._unwrap import local, misplaced_grads


class Stepper:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.monitor = GradientMonitor(options)
        self._router = Router(options)
        self._plan: Plan | None = None
        self._write_check = GradWriteCheck()

    def step(self, inputs: StepInputs, scaling: Scaling) -> None:
        with torch.set_grad_enabled(False), torch._C._DisableAutocast():
            self._step(inputs, scaling)

    def _step(self, given: StepInputs, scaling: Scaling) -> None:
        """All that can fail comes before the first write."""
        inputs, plan, capturing = given, self._plan, cuda.is_capturing()
        # A plan of plain tensors that still holds proves that there is no DTensor to look for.
        gathered = plan.gather(given) if plan and not plan.wrapped else None
        if gathered is None:
            # Before planning, which each rank does in its own time: these collectives must match up.
            inputs = _replacing_misplaced(
                given, lambda param, grad: grad.redistribute(placements=param.placements)
            )
            gathered = plan.gather(inputs) if plan and plan.wrapped else None
        wanted: GradWrite = (
            "zero" if self.options.zero_grads else "keep" if scaling.scale is None else "unscale"
        )
        while True:
            if plan is None or gathered is None:
                plan, gathered = self._replan(inputs, capturing)
            if self.options.needs_norm or scaling.scale is not None or scaling.found_inf is not None:
                self._settle_monitor(inputs, capturing)
            if capturing:
                self._prepare_capture(plan, gathered)
            in_pass = wanted == "keep" or (
                inputs is given and self._write_check.allows(plan, gathered, inputs)
            )
            grad_write: GradWrite = wanted if in_pass else "keep"
            if self._stage(plan, gathered, inputs, grad_write):
                break
            plan = None

        controls = self.monitor.controls(plan, gathered, scaling, grad_write)
        for job, operands in zip(plan.jobs, gathered):
            job.runner.update(operands, inputs.hypers, controls)
        if wanted != "keep":
            grads = [grad for grad in given.grads if grad is not None]
            if not in_pass:
                write_grads(list(map(local, grads)), controls._replace(grad_write=wanted), mixed=True)
            increment_version(grads)
        _mark_written(plan, gathered, given)

    def _stage(self, plan: Plan, gathered: list[Operands], inputs: StepInputs, grad_write: GradWrite) -> bool:
        """False if a kernel variant that is new to this step does not compile, so that the plan is void."""
        try:
            for job, operands in zip(plan.jobs, gathered):
                job.runner.stage(operands, inputs.hypers, grad_write)
        except CompileError as error:
            self._router.give_up_triton(error.device, str(error))
            return False
        return True

    def explain(self, inputs: StepInputs) -> list[Route]:
        return explain_routes(
            _replacing_misplaced(inputs, lambda param, grad: None), self.options, self._router
        )

    def _replan(self, inputs: StepInputs, capturing: bool) -> tuple[Plan, list[Operands]]:
        self._plan = None
        self._write_check = GradWriteCheck()
        # State made in inference mode could never be updated outside it.
        with torch.inference_mode(False), torch.no_grad():
            plan, growing = build_plan(inputs, self.options, self._router)
        if capturing and growing:
            raise cuda.capture_refusal(
                f"every replay would reset the state of {inputs.describe(growing[0].index)}"
            )
        for entry in growing:
            inputs.states[entry.index] = inputs.adopt(entry.index, entry.additions)
        gathered = plan.gather(inputs)
        if gathered is None:
            raise RuntimeError("The parameters or their state changed while the step was being planned")
        # Tables uploaded during a capture hold nothing until a replay, so no eager step may use them.
        self._plan = None if capturing else plan
        return plan, gathered

    def _settle_monitor(self, inputs: StepInputs, capturing: bool) -> None:
        home = inputs.params[0].device if inputs.params else torch.device("cpu")
        if not self.monitor.is_settled(home):
            if capturing:
                raise cuda.capture_refusal("every replay would reset the count of skipped steps")
            self.monitor.settle(home)

    def _prepare_capture(self, plan: Plan, gathered: list[Operands]) -> None:
        for operands in gathered:
            if not operands.params[0].is_cuda:
                device = operands.params[0].device
                raise RuntimeError(f"A CUDA graph would not replay the update of the parameters on {device}")
        cuda.keep_for_replays(plan, self.monitor.norm, self.monitor.skipped)


def _mark_written(plan: Plan, gathered: list[Operands], inputs: StepInputs) -> None:
    """Tell autograd about the raw writes."""
    for job, operands in zip(plan.jobs, gathered):
        if inputs.setups[0].writes_updates:
            increment_version(operands.slots[-1])
            continue
        increment_version(_stepped(operands.params, operands))
        if job.batch.wrapped:
            increment_version(_stepped(job.batch.pick(inputs.params), operands))


def _replacing_misplaced(inputs: StepInputs, replacement: Callable[[Any, Any], Tensor | None]) -> StepInputs:
    misplaced = misplaced_grads(inputs.params, inputs.grads)
    if not misplaced:
        return inputs
    grads = list(inputs.grads)
    for index in misplaced:
        grads[index] = replacement(inputs.params[index], grads[index])
    return inputs._replace(grads=grads)


def _stepped(params: list[Tensor], operands: Operands) -> list[Tensor]:
    if operands.complete:
        return params
    return [param for param, grad in zip(params, operands.grads) if grad is not None]
