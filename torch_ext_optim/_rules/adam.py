"""Adam and AdamW. The Triton and C kernels have twins, in their `rules/` folders.

m and v are running averages of the gradient and of its square. Both start at zero, so after t steps they are
too small by the factors c1 = 1 - beta1**t and c2 = 1 - beta2**t. The paper's update corrects for that::

    w = w - lr * (m / c1) / (sqrt(v / c2) + eps)

We compute the same value with the corrections moved into two scalars, which saves two divisions an element::

    w = w - (lr * sqrt(c2) / c1) * m / (sqrt(v) + eps * sqrt(c2))

`eps_hat` leaves the last factor off eps, as Keras does. AdamW differs only in its weight decay, which
`apply_rule` has applied before the rule runs.
"""

from collections.abc import Collection, Mapping
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from .base import Hyper, Inputs, ListOps, Rule, Scalar, TensorMismatch, is_set, read_scalar

STATE_KEYS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_FLAGS = ("decoupled_weight_decay", "maximize", "amsgrad")
_GROUP_VALUES = itemgetter("lr", "weight_decay", "eps", "betas", *_FLAGS)
_REQUIRED_KEYS = ("step", "exp_avg", "exp_avg_sq")


class AdamRule(Rule):
    """Its own hyperparameters are beta1, beta2, eps, and the `eps_hat` flag, which only the kernels read."""

    name = "adam"
    kernel = "torch_ext_optim.triton_kernels.rules.adam"
    c_file = "rules/adam.h"
    sparse_refusal = "Adam does not support sparse gradients, please consider SparseAdam instead"
    state_keys = STATE_KEYS
    optional_in_checkpoints = _FLAGS
    counts_steps = True

    def __init__(self, amsgrad: bool, eps_hat: bool) -> None:
        self.amsgrad, self.eps_hat = amsgrad, eps_hat
        self.states = STATE_KEYS if amsgrad else STATE_KEYS[:2]

    def apply(self, ops: ListOps, inputs: Inputs) -> None:
        weights, grads, states, hyper, count = inputs
        beta1, beta2, eps, _eps_hat = hyper.own
        means, squares = states[:2]
        ops.lerp_(means, grads, 1 - beta1)
        ops.scale_(squares, beta2)
        ops.add_squares_(squares, grads, 1 - beta2)
        if self.amsgrad:  # Divide by the largest v so far, so that no element's rate ever grows.
            torch._foreach_maximum_(states[2], squares)
            squares = states[2]
        root_correction2 = (1 - beta2**count) ** 0.5
        if not self.eps_hat:
            eps = _scaled_eps(eps, root_correction2, squares[0].dtype)
        roots = ops.shifted_roots(squares, eps)
        ops.add_ratios_(weights, means, roots, -hyper.lr * root_correction2 / (1 - beta1**count))

    def check_state(self, held: Collection[str]) -> None:
        """State must be whole or absent: beside a late count, a new moment would go uncorrected."""
        missing = [key for key in _REQUIRED_KEYS if key not in held]
        if 0 < len(missing) < len(_REQUIRED_KEYS):
            raise TensorMismatch(f"its state lacks {', '.join(missing)}; it has {', '.join(map(str, held))}")

    def has_single_pass(self, host_reads_counts: bool) -> bool:
        # The op has no `eps_hat`. We imitate it by scaling eps, for which the host must know the step.
        return host_reads_counts or not self.eps_hat

    def apply_single_pass(self, inputs: Inputs, **amp: Tensor) -> None:
        weights, grads, states, hyper, count = inputs
        beta1, beta2, eps, _ = map(float, hyper.own)
        if isinstance(count, Tensor):  # The op wants an fp32 count for each tensor, and only reads them.
            counts = list(count.float().unbind())
        else:
            counts = [torch.full((), count, dtype=torch.float32, device=weights[0].device)] * len(weights)
        single_pass: Any = torch._fused_adamw_ if hyper.decoupled else torch._fused_adam_
        single_pass(
            weights,
            grads,
            states[0],
            states[1],
            states[2] if self.amsgrad else [],
            counts,
            lr=hyper.lr,
            beta1=beta1,
            beta2=beta2,
            weight_decay=hyper.weight_decay,
            eps=eps / (1 - beta2**count) ** 0.5 if self.eps_hat else eps,
            amsgrad=self.amsgrad,
            maximize=hyper.maximize,
            **amp,
        )


def _scaled_eps(eps: Scalar, factor: Scalar, dtype: torch.dtype) -> Scalar:
    """`eps * factor`, kept from underflowing, which would turn a zero gradient into 0 / 0."""
    scaled, tiny = eps * factor, 2.0**-1022 if dtype is torch.float64 else 2.0**-126
    if isinstance(scaled, float):
        return scaled if scaled >= tiny else min(float(eps), tiny)
    return (
        scaled.clamp(min=eps.clamp(max=tiny)) if isinstance(eps, Tensor) else scaled.clamp(min=min(eps, tiny))
    )


_VARIANTS = {
    (amsgrad, eps_hat): AdamRule(amsgrad, eps_hat) for amsgrad in (False, True) for eps_hat in (False, True)
}


def _read_beta(index: int, value: Any) -> Scalar:
    beta = read_scalar(f"betas[{index}]", value)
    if isinstance(beta, float) and not 0 <= beta < 1:
        raise ValueError(f"Invalid beta parameter at index {index}: {beta}")
    return beta


def read_group(group: Mapping[str, Any], eps_hat: bool) -> tuple[Rule, Hyper]:
    """The variant and the hyperparameters that a param group asks for at this step."""
    lr, weight_decay, eps, betas, decoupled, maximize, amsgrad = _GROUP_VALUES(group)
    try:
        beta1, beta2 = betas
    except (TypeError, ValueError):
        raise ValueError(f"betas must be two numbers, such as (0.9, 0.999), not {betas!r}") from None
    # This runs for every group on every step, and mostly finds nothing to convert or refuse.
    all_floats = type(lr) is type(weight_decay) is type(eps) is type(beta1) is type(beta2) is float
    if not (all_floats and 0 <= beta1 < 1 and 0 <= beta2 < 1):
        beta1, beta2 = _read_beta(0, beta1), _read_beta(1, beta2)
        lr, eps = read_scalar("lr", lr), read_scalar("eps", eps)
        weight_decay = read_scalar("weight_decay", weight_decay)
    if not type(decoupled) is type(maximize) is type(amsgrad) is bool:
        decoupled, maximize, amsgrad = (is_set(group, name) for name in _FLAGS)
    hyper = Hyper(lr, weight_decay, decoupled, maximize, (beta1, beta2, eps, float(eps_hat)))
    return _VARIANTS[amsgrad, eps_hat], hyper


def check_betas_fit_8_bits(rule: Rule, hyper: Hyper) -> None:
    """The 8-bit word holds m only up to 31.5 * sqrt(v). Refuse betas whose steady moments pass that."""
    beta1, beta2, *_ = hyper.own
    can_read = isinstance(rule, AdamRule) and isinstance(beta1, float) and isinstance(beta2, float)
    if can_read and 1 - beta1 > 1024 * (1 - beta2) * (1 + beta1):
        raise TensorMismatch(
            f"state_bits=8 cannot hold the moments of betas=({beta1}, {beta2}), since beta2 is too near 1 "
            "beside beta1. Use state_bits=16"
        )
