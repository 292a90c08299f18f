"""What a step does about its gradients as a whole: loss scaling, the norm, skipping and rewriting."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._batch import Operands
from ._inputs import Controls, GradWrite, StepInputs
from ._layout import arithmetic_dtype, overlapping_runs, widest_dtype
from ._options import Options
from ._plan import Plan
from ._sharding import sum_over_group, sum_over_shards
from ._unwrap import local, unwraps_to_view


class Scaling(NamedTuple):
    """What `GradScaler` hands to an optimizer that unscales and skips for itself."""

    scale: Tensor | None = None
    found_inf: Tensor | None = None


class GradientMonitor:
    """Turns a step's gradients into `Controls`, without reading anything back from a device.

    The norm and the skip count are updated in place, so that a CUDA graph's replays show in them.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self.shard_group: Any = None
        self.norm: Tensor | None = None
        self.skipped = torch.zeros((), dtype=torch.int64, device="cpu")

    def is_settled(self, device: torch.device) -> bool:
        return self.skipped.device == device and (self.norm is not None or not self._options.needs_norm)

    def settle(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            # Filled and not copied, since a copy from the host would wait for the device.
            self.skipped = torch.full((), int(self.skipped), dtype=torch.int64, device=device)
            if self._options.needs_norm:
                self.norm = torch.zeros((), dtype=widest_dtype(device), device=device)

    def last_norm(self, params: Sequence[Tensor]) -> Tensor | None:
        """A copy of the norm: fp64 for an fp64 model, and otherwise fp32."""
        if self.norm is None:
            return None
        return self.norm.to(
            arithmetic_dtype(params[0].dtype.to_real()) if params else torch.float32, copy=True
        )

    def controls(
        self, plan: Plan, gathered: list[Operands], scaling: Scaling, grad_write: GradWrite
    ) -> Controls:
        device = self.skipped.device
        unscale = clip = skip = None
        if scaling.scale is not None:
            unscale = scaling.scale.to(device, widest_dtype(device)).reshape(()).reciprocal()
        if scaling.found_inf is not None:
            skip = local(scaling.found_inf).to(device).reshape(()) != 0
        if self.norm is not None:
            torch.sqrt(self._sum_squares(plan, gathered, self.norm), out=self.norm)
            if unscale is not None:
                self.norm.mul_(unscale)
            if self._options.max_grad_norm is not None:
                # The 1e-6 is `clip_grad_norm_`'s.
                clip = (self.norm + 1e-6).reciprocal_().mul_(self._options.max_grad_norm).clamp_(max=1.0)
            if self._options.skip_nonfinite:
                nonfinite = (self.norm < torch.inf).logical_not_()
                skip = nonfinite if skip is None else skip | nonfinite
        if skip is not None:
            self.skipped.add_(skip)
        return Controls(unscale, clip, skip, grad_write)

    def _sum_squares(self, plan: Plan, gathered: list[Operands], like: Tensor) -> Tensor:
        parts: dict[Any, list[Tensor]] = {sharding: [] for sharding in plan.shardings}
        for job, operands in zip(plan.jobs, gathered):
            parts.setdefault(job.sharding, []).append(to_device(job.runner.sum_squares(operands), like))
        total = _add([sum_over_shards(_add(sums, like), sharding) for sharding, sums in parts.items()], like)
        return total if self.shard_group is None else sum_over_group(total, self.shard_group)


def to_device(value: Tensor, like: Tensor) -> Tensor:
    # Only a copy to the host has to wait for its value.
    return value.to(like.device, like.dtype, non_blocking=not like.is_cpu)


def _add(values: list[Tensor], like: Tensor) -> Tensor:
    if not values:
        return torch.zeros_like(like)
    return values[0] if len(values) == 1 else torch.stack(values).sum()


class GradWriteCheck:
    """Decides whether gradients may be rewritten in the same pass that reads them.

    They may not if two share memory, as autograd can leave them, or if a runner is given a copy.
    """

    def __init__(self) -> None:
        self._addresses: list[int] | None = None
        self._disjoint = False

    def allows(self, plan: Plan, gathered: list[Operands], inputs: StepInputs) -> bool:
        for job in plan.jobs:
            if not job.batch.addressable:
                return False
            given = job.batch.pick(inputs.grads) if job.batch.wrapped else ()
            if not all(grad is None or unwraps_to_view(grad) for grad in given):
                return False
        addresses = [
            0 if grad is None else grad.data_ptr() for operands in gathered for grad in operands.grads
        ]
        if addresses != self._addresses:
            grads = [grad for operands in gathered for grad in operands.grads if grad is not None]
            self._addresses, self._disjoint = addresses, not overlapping_runs(grads)
        return self._disjoint
