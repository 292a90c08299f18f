"""Adam and AdamW in tensor ops. `triton_kernels/adam.py` is the twin."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from . import ops
from .base import Hyper, Packed, Rule, Scalar, read_scalar


class AdamRule(Rule):
    kernel = "adam"
    sparse_refusal = "Adam does not support sparse gradients, please consider SparseAdam instead"
    required_keys = ("step", "exp_avg", "exp_avg_sq")
    counting = "saved"
    uses_spare = True

    def __init__(self, amsgrad: bool) -> None:
        self.amsgrad = amsgrad
        self.slots = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if amsgrad else ("exp_avg", "exp_avg_sq")

    def apply(
        self,
        targets: list[Tensor],
        grads: list[Tensor],
        states: list[list[Tensor]],
        hyper: Hyper,
        count: Scalar,
        spare: Packed | None,
    ) -> None:
        beta1, beta2, eps, eps_hat = hyper.own
        means, squares = states[:2]
        ops.lerp_(means, grads, 1 - beta1)
        ops.scale_(squares, beta2)
        ops.add_squares_(squares, grads, 1 - beta2)
        if self.amsgrad:
            torch._foreach_maximum_(states[2], squares)
        # Scaling eps and the step size saves dividing every element by the correction.
        root_correction2 = (1 - beta2**count) ** 0.5
        roots = ops.shifted_roots(states[-1], eps if eps_hat else eps * root_correction2, spare)
        ops.add_ratios_(targets, means, roots, -hyper.lr * root_correction2 / (1 - beta1**count))

    def apply_aten(
        self,
        weights: list[Tensor],
        grads: list[Tensor],
        states: list[list[Tensor]],
        hyper: Hyper,
        count: float,
    ) -> None:
        beta1, beta2, eps, eps_hat = map(float, hyper.own)
        single_pass = torch._fused_adamw_ if hyper.decoupled else torch._fused_adam_
        single_pass(
            weights,
            grads,
            states[0],
            states[1],
            states[2] if self.amsgrad else [],
            [torch.full((), count, dtype=torch.float32, device="cpu")] * len(weights),
            lr=float(hyper.lr),
            beta1=beta1,
            beta2=beta2,
            weight_decay=float(hyper.weight_decay),
            eps=eps / (1 - beta2**count) ** 0.5 if eps_hat else eps,
            amsgrad=self.amsgrad,
            maximize=bool(hyper.maximize),
        )


_VARIANTS = {amsgrad: AdamRule(amsgrad) for amsgrad in (False, True)}


def read_group(group: Mapping[str, Any], eps_hat: bool) -> tuple[Rule, Hyper]:
    beta1, beta2 = group["betas"]
    betas = read_scalar("betas[0]", beta1), read_scalar("betas[1]", beta2)
    for index, beta in enumerate(betas):
        if isinstance(beta, float) and not 0 <= beta < 1:
            raise ValueError(f"Invalid beta parameter at index {index}: {beta}")
    hyper = Hyper(
        read_scalar("lr", group["lr"]),
        read_scalar("weight_decay", group["weight_decay"]),
        1.0 if group["decoupled_weight_decay"] else 0.0,
        1.0 if group["maximize"] else 0.0,
        (*betas, read_scalar("eps", group["eps"]), float(eps_hat)),
    )
    return _VARIANTS[bool(group["amsgrad"])], hyper
