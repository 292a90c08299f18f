"""Notice when code around the optimizer would make a step silently wrong."""

import warnings
from typing import TYPE_CHECKING

import torch.distributed as dist
from torch import Tensor

from .._step.request import NO_SCALING, Scaling
from .._torch_private import is_sharded_by_fsdp1
from .requests import all_params

if TYPE_CHECKING:
    from .base import FusedOptimizer


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def read_scaling(optimizer: "FusedOptimizer") -> Scaling:
    scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    # A scale beside the flag means that `unscale_`, where ShardedGradScaler's ranks agree, was not called.
    if scale is not None and found_inf is not None and _holds_only_its_part(optimizer):
        raise RuntimeError(
            "With fused=True or zero_grads=True, a GradScaler or ShardedGradScaler would let each rank skip "
            "and rescale on its own. Use ShardedGradScaler, and call scaler.unscale_(optimizer) before "
            "scaler.step(optimizer)."
        )
    found_inf = found_inf if isinstance(found_inf, Tensor) else None  # The integer 0 with no gradients.
    return NO_SCALING if scale is None and found_inf is None else Scaling(scale, found_inf)


def _holds_only_its_part(optimizer: "FusedOptimizer") -> bool:
    if not in_process_group() or dist.get_world_size() == 1:
        return False
    if optimizer.shard_group is not None:
        return dist.get_world_size(optimizer.shard_group) > 1
    return any(map(is_sharded_by_fsdp1, all_params(optimizer)))


def notice_hidden_groups(optimizer: "FusedOptimizer") -> None:
    """It only warns, since groups may also have been removed for good."""
    names = [name for name in optimizer._driver.options.in_use() if name in _NEED_ALL_GROUPS]
    if names:
        warnings.warn(
            f"This step sees {len(optimizer.param_groups)} of the optimizer's {optimizer._phase.groups} "
            f"param groups, and so do {' and '.join(names)}. If a wrapper steps the groups one at a time, "
            "as DeepSpeed's ZeRO does, there is no global norm: use the wrapper's own clipping and skipping.",
            stacklevel=2,
        )
    optimizer._phase.groups = len(optimizer.param_groups)


_NEED_ALL_GROUPS = ("max_grad_norm", "skip_nonfinite")
