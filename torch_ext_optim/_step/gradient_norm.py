"""What a step does about its gradients as a whole: loss scaling, the norm, clipping and skipping."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._backends.interface import Controls, Decision
from .._options import Options
from .._tensors.dtypes import arithmetic_dtype, widest_dtype
from .._tensors.memory_layout import is_addressable
from .._tensors.sharding import sum_over_group, sum_over_shards
from .._tensors.unwrap import local
from .plan import Plan
from .planner import Work
from .request import Request, Scaling

_CPU = torch.device("cpu")


class GradientMonitor:
    """Turns a step's gradients into `Controls`, without reading anything back from a device."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.decision: Decision | None = None
        self.skipped_before = 0  # Skipped steps that `decision` does not count, as before unpickling.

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

    def has_decision_for(self, plan: Plan, intercepted: bool) -> bool:
        """Whether `decision` exists, is no fake left by a dry run, and is on one of the plan's devices."""
        if self.decision is None or not (intercepted or type(self.decision.norm) is Tensor):
            return False
        return self.decision.norm.device in plan.devices or not plan.devices

    def _make_decision(self, plan: Plan, request: Request) -> None:
        real = (param.device for param in request.all_params if not param.is_meta)
        device = plan.batches[0].kind.device if plan.batches else next(real, _CPU)
        self.skipped_before = self.skipped_steps
        dtypes = (widest_dtype(device), widest_dtype(device), torch.bool, torch.int64)
        with torch.inference_mode(False):
            self.decision = Decision(*(torch.zeros((), dtype=dtype, device=device) for dtype in dtypes))

    def controls(
        self, work: Work, request: Request, scaling: Scaling, usual: Controls, intercepted: bool
    ) -> Controls:
        """Measure the gradients if the options need that, and add scaling and skipping to `usual`."""
        plan = work.plan
        if not self.has_decision_for(plan, intercepted):
            self._make_decision(plan, request)
        decision, options = self.decision, self.options
        assert decision is not None
        max_norm = options.max_grad_norm or torch.inf  # With an infinite limit, the norm is only measured.
        unscale = clip = skip = None
        if scaling.scale is not None:
            unscale = local(scaling.scale).to(decision.norm).reshape(()).reciprocal()
        if scaling.found_inf is not None:
            skip = local(scaling.found_inf).to(decision.norm.device).reshape(()) != 0

        if options.needs_norm and self._decides_in_kernels(plan):
            scaler = Controls(unscale, None, skip)
            for runner in plan.deciders:
                runner.decide(decision, scaler, runner is plan.deciders[0], runner is plan.deciders[-1])
            clip = decision.clip if max_norm < torch.inf else None
            skip = decision.skip if options.skip_nonfinite else skip
            return Controls(unscale, clip, skip, usual.grad_write, usual.max_grad_value)

        if options.needs_norm:
            norm = torch.sqrt(self._sum_squares(work, decision.norm), out=decision.norm)
            if unscale is not None:
                norm.mul_(unscale)
            if max_norm < torch.inf:
                # The 1e-6 is `clip_grad_norm_`'s.
                clip = (norm + 1e-6).reciprocal_().mul_(max_norm).clamp_(max=1.0)
            if options.skip_nonfinite:
                nonfinite = (norm < torch.inf).logical_not_()
                skip = nonfinite if skip is None else skip | nonfinite
        if skip is not None:
            decision.skipped.add_(skip)
        return Controls(unscale, clip, skip, usual.grad_write, usual.max_grad_value)

    def _decides_in_kernels(self, plan: Plan) -> bool:
        """Kernels can finish the norm only if all gradients are theirs, on one device of one rank."""
        is_local = self.options.shard_group is None and not any(plan.shardings)
        return is_local and len(plan.devices) == 1 and len(plan.deciders) == len(plan.batches)

    def _sum_squares(self, work: Work, like: Tensor) -> Tensor:
        """Over all batches and ranks, with the dtype and device of `like`."""
        parts: dict[Any, list[Tensor]] = {sharding: [] for sharding in work.plan.shardings}
        for batch, operands in work.operands.items():
            # Only a copy to the host has to wait for its value.
            part = batch.runner.sum_squares(operands).to(like, non_blocking=not like.is_cpu)
            parts.setdefault(batch.kind.sharding, []).append(part)
        total = _add([sum_over_shards(_add(sums, like), sharding) for sharding, sums in parts.items()], like)
        return total if self.options.shard_group is None else sum_over_group(total, self.options.shard_group)


def _add(values: list[Tensor], like: Tensor) -> Tensor:
    if not values:
        return torch.zeros_like(like)
    return values[0] if len(values) == 1 else torch.stack(values).sum()
