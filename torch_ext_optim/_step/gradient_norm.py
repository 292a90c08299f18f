"""What a step does about its gradients as a whole: loss scaling, the norm, clipping and skipping."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._backends.interface import Controls, Decision, Squares
from .._options import Options
from .._tensors.dtypes import arithmetic_dtype, widest_dtype
from .._tensors.memory_layout import is_addressable
from .._tensors.rank_sum import add_up
from .._tensors.unwrap import local
from .measurements import LastMeasurement, Measurement
from .plan import Plan
from .planner import Work
from .request import NO_SCALING, Request, Scaling
from .skip_watch import SkipWatch

_CPU = torch.device("cpu")


class GradientMonitor:
    """Turns a step's gradients into `Controls`, without reading anything back from a device."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.decision: Decision | None = None
        self.skipped_before = 0  # Skipped steps that `decision` does not count, as before unpickling.
        self._last: LastMeasurement | None = None
        self._watch = SkipWatch()

    @property
    def skipped_steps(self) -> int:
        counted = self.decision is not None and is_addressable(self.decision.skipped)
        return self.skipped_before + (int(self.decision.skipped) if self.decision and counted else 0)

    def last_norm(self, params: Sequence[Tensor]) -> Tensor | None:
        """A copy of the norm: fp64 for an fp64 model, and otherwise fp32."""
        if self.decision is None or not self.options.needs_norm:
            return None
        dtype = arithmetic_dtype(params[0].dtype.to_real()) if params else torch.float32
        return self.decision.norm.to(dtype, copy=True)

    def last_measurement(self) -> Measurement | None:
        """What the last step or replay read of its gradients. After a capture, this waits for the device."""
        return self._last.get() if self._last else None

    def has_decision_for(self, plan: Plan, intercepted: bool) -> bool:
        """Whether `decision` exists, is no fake left by a dry run, and is on one of the plan's devices."""
        if self.decision is None or self._last is None:
            return False
        if not intercepted and type(self.decision.norm) is not Tensor:
            return False
        return self.decision.norm.device in plan.devices or not plan.devices

    def _make_decision(self, plan: Plan, request: Request) -> None:
        real = (param.device for param in request.all_params if not param.is_meta)
        device = plan.batches[0].kind.device if plan.batches else next(real, _CPU)
        self.skipped_before = self.skipped_steps
        dtypes = (widest_dtype(device), widest_dtype(device), torch.bool, torch.int64)
        with torch.inference_mode(False):
            self.decision = Decision(*(torch.zeros((), dtype=dtype, device=device) for dtype in dtypes))
            self._last, self._watch = LastMeasurement(device), SkipWatch()

    def controls(
        self,
        work: Work,
        request: Request,
        scaling: Scaling,
        usual: Controls,
        intercepted: bool,
        captured: bool,
    ) -> Controls:
        """Measure the gradients if the options need that, and add scaling and skipping to `usual`."""
        plan, options = work.plan, self.options
        if not self.has_decision_for(plan, intercepted):
            self._make_decision(plan, request)
        decision, last = self.decision, self._last
        assert decision is not None
        assert last is not None
        unscale = clip = skip = measurement = None
        if scaling.scale is not None:
            unscale = local(scaling.scale).to(decision.norm).reshape(()).reciprocal()
        if scaling.found_inf is not None:
            skip = local(scaling.found_inf).to(decision.norm.device).reshape(()) != 0

        if options.needs_norm:
            if _can_decide_in_kernels(plan):
                squares, clip, skip = self._decide_in_kernels(plan, decision, Controls(unscale, None, skip))
            else:
                squares = [batch.runner.sum_squares(work.operands[batch]) for batch in plan.batches]
                total = _total(plan, request, squares, decision.norm)
                clip, skip = self._decide(total, decision, Controls(unscale, None, skip))
            rows = [batch.rows for batch in plan.batches]
            measurement = Measurement(request.groups.sizes, request.positions, rows, squares, unscale)
        elif skip is not None:
            decision.skipped.add_(skip)

        if captured:
            last.record_replays(measurement)
        elif not intercepted or all(map(is_addressable, measurement.tensors() if measurement else ())):
            last.record(measurement)
        # Replays skip without our seeing them, so after a capture the share of skipped steps is unknown.
        if skip is not None and not intercepted and not last.has_graphs:
            self._watch.follow(decision.skipped, skip, measurement, request, scaling is not NO_SCALING)
        return Controls(unscale, clip, skip, usual.grad_write, usual.max_grad_value)

    @property
    def _clips(self) -> bool:
        """With an infinite limit, the norm is only measured."""
        return self.options.max_grad_norm not in (None, torch.inf)

    def _decide_in_kernels(
        self, plan: Plan, decision: Decision, scaler: Controls
    ) -> tuple[list[Squares], Tensor | None, Tensor | None]:
        """Each batch's squares, the clip factor, and the skip flag."""
        first, last = plan.deciders[0], plan.deciders[-1]
        squares = [each.decide(decision, scaler, each is first, each is last) for each in plan.deciders]
        skip = decision.skip if self.options.skip_nonfinite else scaler.skip
        return squares, decision.clip if self._clips else None, skip

    def _decide(
        self, total: Tensor, decision: Decision, scaler: Controls
    ) -> tuple[Tensor | None, Tensor | None]:
        """The clip factor and the skip flag, by tensor ops, from the sum of all squares."""
        clip, skip = None, scaler.skip
        norm = torch.sqrt(total, out=decision.norm)
        if scaler.unscale is not None:
            norm.mul_(scaler.unscale)
        if self._clips:  # The 1e-6 is `clip_grad_norm_`'s.
            clip = (norm + 1e-6).reciprocal_().mul_(self.options.max_grad_norm).clamp_(max=1.0)  # type: ignore[arg-type]
        if self.options.skip_nonfinite:
            nonfinite = (norm < torch.inf).logical_not_()
            skip = nonfinite if skip is None else skip | nonfinite
        if skip is not None:
            decision.skipped.add_(skip)
        return clip, skip


def _can_decide_in_kernels(plan: Plan) -> bool:
    """Kernels can finish the norm only if all gradients are theirs, on one device of one rank."""
    return plan.rank_sum is None and len(plan.devices) == 1 and len(plan.deciders) == len(plan.batches)


def _total(plan: Plan, request: Request, squares: list[Squares], like: Tensor) -> Tensor:
    """The sum over all batches and ranks, with the dtype and device of `like`."""
    # Only a copy to the host has to wait for its value.
    parts = [each.total().to(like, non_blocking=not like.is_cpu) for each in squares]
    if plan.rank_sum is None:
        return add_up(parts, like)
    total = plan.rank_sum.total(zip((batch.kind.sharding for batch in plan.batches), parts), like)
    if plan.rank_sum.objection:  # Raised only now, so that no other rank is left waiting for the sum.
        position, reason = plan.rank_sum.objection
        raise RuntimeError(f"Cannot take the gradient norm with {request.describe(position)}: {reason}")
    return total
