"""In-place foreach ops whose coefficient is a float, a 0-dim tensor, or one value a tensor."""

from typing import Any

import torch
from torch import Tensor

from .base import Packed, Scalar

FEW = 32  # With no more tensors in a CPU block, a pass over memory costs more than a call for each.


def _operand(coefficient: Scalar, tensors: list[Tensor]) -> Any:
    if not isinstance(coefficient, Tensor):
        if len(tensors) == 1 or not tensors[0].is_cpu:
            return coefficient
        # On a CPU, a float is made into a tensor anew for each op, which costs more than a small op.
        return torch.full((), coefficient, dtype=tensors[0].dtype, device="cpu")
    coefficient = coefficient.to(tensors[0].dtype)
    return coefficient.unbind() if coefficient.dim() else coefficient


def scaled(tensors: list[Tensor], factor: Scalar) -> list[Tensor]:
    return list(torch._foreach_mul(tensors, _operand(factor, tensors)))


def scale_(tensors: list[Tensor], factor: Scalar) -> None:
    torch._foreach_mul_(tensors, _operand(factor, tensors))


def shift_(tensors: list[Tensor], amount: Scalar) -> None:
    operand = _operand(amount, tensors)
    if isinstance(operand, Tensor):
        torch._foreach_add_(tensors, operand, alpha=1.0)  # Without alpha, torch would read it as a number.
    else:
        torch._foreach_add_(tensors, operand)


def shifted_roots(tensors: list[Tensor], amount: Scalar, spare: Packed | None) -> list[Tensor]:
    if spare is None or isinstance(amount, Tensor):
        roots = list(torch._foreach_sqrt(tensors))
        shift_(roots, amount)
        return roots
    if len(tensors) <= FEW:
        for tensor, view in zip(tensors, spare.views):
            torch.sqrt(tensor, out=view)
    else:  # Together they are large enough for all threads.
        torch._foreach_copy_(spare.views, tensors)
        spare.whole.sqrt_()
    spare.whole.add_(amount)
    return spare.views


def plus_scaled(tensors: list[Tensor], others: list[Tensor], factor: Scalar) -> list[Tensor]:
    if isinstance(factor, Tensor):
        return list(torch._foreach_add(tensors, scaled(others, factor)))
    return list(torch._foreach_add(tensors, others, alpha=factor))


def add_scaled_(tensors: list[Tensor], others: list[Tensor], factor: Scalar) -> None:
    if isinstance(factor, Tensor):
        torch._foreach_add_(tensors, scaled(others, factor))
    else:
        torch._foreach_add_(tensors, others, alpha=factor)


def accumulate_(tensors: list[Tensor], decay: Scalar, others: list[Tensor], gain: Scalar) -> None:
    """tensors = decay * tensors + gain * others"""
    # A subclass may not support `out=`.
    loops = len(tensors) <= FEW and type(tensors[0]) is type(others[0]) is Tensor and tensors[0].is_cpu
    if loops and isinstance(decay, float) and isinstance(gain, float) and gain == 1:
        for tensor, other in zip(tensors, others):
            torch.add(other, tensor, alpha=decay, out=tensor)
    else:
        scale_(tensors, decay)
        add_scaled_(tensors, others, gain)


def add_squares_(tensors: list[Tensor], others: list[Tensor], factor: Scalar) -> None:
    if isinstance(factor, Tensor):
        torch._foreach_addcmul_(tensors, scaled(others, factor), others)
    else:
        torch._foreach_addcmul_(tensors, others, others, factor)


def add_ratios_(tensors: list[Tensor], above: list[Tensor], below: list[Tensor], factor: Scalar) -> None:
    if isinstance(factor, Tensor):
        torch._foreach_addcdiv_(tensors, scaled(above, factor), below)
    else:
        torch._foreach_addcdiv_(tensors, above, below, factor)


def lerp_(tensors: list[Tensor], ends: list[Tensor], weight: Scalar) -> None:
    if isinstance(weight, Tensor):
        torch._foreach_lerp_(tensors, ends, [weight.to(tensors[0].dtype)] * len(tensors))
    else:
        torch._foreach_lerp_(tensors, ends, weight)
