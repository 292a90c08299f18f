"""The one step behind every optimizer and functional call: plan, stage, and run."""

import threading
from typing import get_args

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.nn.parameter import is_lazy

from .._backends import graph_capture
from .._backends.interface import CompileError, Controls, GradWrite
from .._backends.tensor_ops.gradients import write_any_grads
from .._options import Options
from .._routing import Route
from .._rules.base import TensorMismatch
from .._state.masters import full_weight, master_to_take_over
from .._state.slots import ADDED_KEYS, UPDATE, WEIGHT
from .._tensors.memory_layout import is_addressable
from .._tensors.sharding import misplaced_grads
from .._tensors.unwrap import local
from .._torch_private import is_fake, is_yet_to_be_copied, ops_are_intercepted, without_autocast
from .gradient_norm import GradientMonitor
from .misplaced_grads import describe_moves, move_grads, with_room_for_grads
from .muon.agreement import RankAgreement
from .muon.sites import with_gathering
from .planner import Planner, Work, group_numbers
from .request import NO_SCALING, Request, Scaling
from .router import Router


class Driver:
    """Takes an optimizer's steps, and keeps what makes the next one fast: plans, tables and kernels."""

    def __init__(self, options: Options) -> None:
        self.monitor = GradientMonitor(options)
        # Plans, tables and scratch serve one step at a time. Callers take the lock before they read state.
        self.lock = threading.RLock()
        self._agreement = RankAgreement()
        self.set_options(options)

    def set_options(self, options: Options) -> None:
        """Kernels and plans are made for one set of options, so this drops them."""
        self.options = self.monitor.options = options
        self._router = Router(options)
        self._planner = Planner(options, self._router)
        # The controls of a step that neither measures nor unscales its gradients.
        self._usual_controls = {
            write: Controls(grad_write=write, max_grad_value=options.max_grad_value)
            for write in get_args(GradWrite)
        }

    def step(self, given: Request, scaling: Scaling = NO_SCALING, keep_grads: bool = False) -> None:
        """Update the request's parameters. With `keep_grads`, `zero_grads` does not apply."""
        wanted: GradWrite = "keep" if scaling.scale is None else "unscale"
        if self.options.zero_grads and not keep_grads:
            wanted = "zero"
        monitored = self.options.needs_norm or scaling is not NO_SCALING
        intercepted, captured = ops_are_intercepted(), graph_capture.capturing_device()

        with torch.set_grad_enabled(False), without_autocast():
            misplaced = misplaced_grads(given.params, given.grads)
            setups = given.groups.setups
            must_agree = setups and setups[0].rule.ranks_must_agree  # All an optimizer's rules say the same.
            try:
                if must_agree:
                    self._agreement.refuse_flat_shards(given)
                request = with_room_for_grads(given, misplaced) if misplaced else given
                in_pass = "keep" if misplaced else wanted
                work, grad_write = self._prepare(request, in_pass, monitored, intercepted, captured)
            except Exception:
                if must_agree:
                    self.announce_refusal(given.all_params)
                raise
            if must_agree:
                exchanges = describe_moves(given, misplaced) + work.plan.exchanges
                self._agreement.confirm(request, exchanges, self.options.needs_norm)

            if misplaced:  # The step's first collective, apart from the agreement's own.
                move_grads(given, request, misplaced)
            controls = self._usual_controls[grad_write]
            if monitored:
                controls = self.monitor.controls(
                    work, request, scaling, controls, intercepted, bool(captured)
                )
            _run(work, request, controls, intercepted)
            if wanted != grad_write:  # The runners could not rewrite the gradients as they read them.
                write_any_grads(list(map(local, given.grads)), controls._replace(grad_write=wanted))
            if wanted != "keep":
                increment_version(given.grads)
        if not (intercepted or captured or work.first_steps):
            self._planner.keep(request, work.plan)

    def announce_refusal(self, params: list[Tensor]) -> None:
        """Tell any ranks that wait to compare this step that this rank will not take it."""
        self._agreement.refuse(params)

    def _prepare(
        self,
        request: Request,
        wanted: GradWrite,
        monitored: bool,
        intercepted: bool,
        captured: torch.device | None,
    ) -> tuple[Work, GradWrite]:
        """Plan and stage, where every refusal lies. Also returns what runners will do to the gradients."""
        while True:
            try:
                work = self._plan(request, monitored, intercepted, captured)
                grad_write = wanted if wanted == "keep" or work.plan.can_rewrite_grads(request) else "keep"
                for each_round in work.plan.rounds:
                    each_round.stage(work.hypers, grad_write)
                return work, grad_write
            except CompileError as error:  # Nothing has changed yet, so plan again without those kernels.
                self._router.give_up(error)
                self._planner = Planner(self.options, self._router)

    def _plan(
        self, request: Request, monitored: bool, intercepted: bool, captured: torch.device | None
    ) -> Work:
        # Under a dispatch mode the tensors may be fakes, so even the verdicts must not outlive this step.
        planner = Planner(self.options, self._router, intercepted=True) if intercepted else self._planner
        if not captured:
            return planner.reuse(request) or planner.build(request)
        _refuse_waiting_copies(request)
        # A graph gets a plan of its own, whose tables every replay fills. No eager step can disturb them.
        work = planner.build(request)
        _refuse_unreplayable(work, request, captured)
        if monitored and not self.monitor.has_decision_for(work.plan, intercepted=False):
            raise graph_capture.refusal("every replay would reset the count of skipped steps")
        graph_capture.keep_for_replays(self.monitor.decision)
        return work

    def explain(self, request: Request) -> list[Route]:
        """The path that a step would take for each parameter. Here a request's gradients may be None."""
        routes, misplaced = [], set(misplaced_grads(request.params, request.grads))
        for row, group in enumerate(group_numbers(request)):
            name, param = request.describe(request.positions[row]), request.params[row]
            if is_lazy(param):
                routes.append(Route(name, "foreach", "it is not initialised yet"))
                continue
            setup, grad = request.groups.setups[group], None if row in misplaced else request.grads[row]
            try:
                path, reason = self._planner.inspector.foresee(setup, param, grad, request.states[row] or {})
            except TensorMismatch as mismatch:
                if param.requires_grad or grad is not None:
                    raise request.refusal(row, mismatch) from None
                routes.append(Route(name, "none", f"it is frozen, and a step would refuse it: {mismatch}"))
            else:
                routes.append(with_gathering(Route(name, path, reason), param, setup.rule.recipe))
        return routes


def _refuse_waiting_copies(request: Request) -> None:
    """Loading puts off its copy of state that is on a GPU. Reading the address would make that copy."""
    for row, (state, group) in enumerate(zip(request.states, group_numbers(request))):
        keys = *request.groups.setups[group].rule.states, *ADDED_KEYS
        values = map((state or {}).get, keys)
        if any(isinstance(value, Tensor) and is_yet_to_be_copied(local(value)) for value in values):
            name = request.describe(request.positions[row])
            raise graph_capture.refusal(f"every replay would copy the loaded state of {name} again")


def _refuse_unreplayable(work: Work, request: Request, device: torch.device) -> None:
    if others := work.plan.devices - {device}:
        raise RuntimeError(f"This CUDA graph would not replay the update of the parameters on {others.pop()}")
    for kind in (batch.kind for batch in work.plan.batches if batch.kind.storage.saves_count):
        if kind.host_reads_counts:
            raise RuntimeError(
                "This CUDA graph would freeze a step count that the host reads. Set capturable=True in the "
                "param group, and keep the count out of shared memory"
            )
        if kind.count_device != device:  # A step under a dispatch mode leaves the counts where they are.
            raise graph_capture.refusal(f"no replay would advance a step count on {kind.count_device}")
    if work.growing:
        name = request.describe(request.positions[min(work.growing)])
        raise graph_capture.refusal(f"every replay would reset the state of {name}")


def _run(work: Work, request: Request, controls: Controls, intercepted: bool) -> None:
    """The first write to anything of the user's is here. Every check has passed by now."""
    if work.growing:
        _hand_over_state(work, request, controls.skip, intercepted)
    for each_round in work.plan.rounds:
        each_round.update(work.operands, work.hypers, controls)
    for batch, operands in work.operands.items():
        # Autograd cannot see a kernel's writes, but must know that tensors which it saved have changed.
        increment_version(operands[UPDATE if UPDATE in operands else WEIGHT])
        if batch.kind.unwrapped and UPDATE not in operands:
            increment_version(batch.pick(request.params))  # The operands were only their views or shards.


def _hand_over_state(work: Work, request: Request, skip: Tensor | None, intercepted: bool) -> None:
    """Give parameters the state that was made for them."""
    # After a skipped step, the next one must again count as a first step, so such state is not handed over.
    # Finding out makes the host wait for the device.
    is_skipped = bool(work.first_steps) and skip is not None and is_addressable(skip) and bool(skip)
    for row, (storage, changes, _) in work.growing.items():
        param, state = request.params[row], request.states[row]
        if state and master_to_take_over(param, state, storage):
            param.copy_(full_weight(param, state, storage))
        if is_skipped:
            changes = {key: new for key, new in changes.items() if key not in work.first_steps.get(row, ())}
        # A dry run on fake tensors must leave a real parameter able to take a real step.
        if not intercepted or is_fake(param) or not any(map(is_fake, changes.values())):
            request.adopt(request.positions[row], changes)
