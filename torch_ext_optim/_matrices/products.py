"""Products of stacks of matrices."""

import torch
from torch import Tensor

from .._tensors.dtypes import at_least_fp32

_BAND = 128  # The fewest rows in a band of a symmetric product. Smaller products run too slowly.
_MOST_BANDS = 8


def gram_matrix(x: Tensor, longest_sum: int) -> Tensor:
    """x xᵀ. Longer rows than `longest_sum` are taken in blocks, which are added up in fp32 or wider."""
    if x.size(2) <= longest_sum:
        return symmetric_product(x, x.mT)
    first, *others = x.split(longest_sum, dim=2)
    total = symmetric_product(first, first.mT).to(at_least_fp32(x.dtype))
    for block in others:
        total.add_(symmetric_product(block, block.mT))
    return total.to(x.dtype)


def product(square: Tensor, x: Tensor, beta: float = 0.0) -> Tensor:
    """beta x + square x, laid out as `x` is, so that a tall matrix is never transposed in memory."""
    if not x.is_contiguous() and x.mT.is_contiguous():
        return _product(x.mT, square.mT, 1.0, x.mT if beta else None, beta).mT
    return _product(square, x, 1.0, x if beta else None, beta)


def symmetric_product(
    left: Tensor, right: Tensor, alpha: float = 1.0, plus: Tensor | None = None, beta: float = 0.0
) -> Tensor:
    """alpha left right + beta plus, where the result is known to be symmetric.

    A CPU computes each band of rows only from the diagonal onwards, and mirrors the band into its columns.
    Its bf16 products are so fast that the mirroring would take longer than it saves.
    """
    count, size, _ = left.shape
    bands = min(size // _BAND, _MOST_BANDS) if left.is_cpu and left.itemsize > 2 else 1
    if bands < 2:
        return _product(left, right, alpha, plus, beta)
    result = left.new_empty(count, size, size)
    height = -(-size // bands)
    for start in range(0, size, height):
        rows, onwards = slice(start, start + height), slice(start, None)
        added = None if plus is None else plus[:, rows, onwards]
        band = _product(left[:, rows], right[:, :, onwards], alpha, added, beta)
        result[:, rows, onwards] = band
        result[:, start + height :, rows] = band[:, :, height:].mT
    return result


def _product(left: Tensor, right: Tensor, alpha: float, plus: Tensor | None, beta: float) -> Tensor:
    if plus is not None:
        return torch.baddbmm(plus, left, right, beta=beta, alpha=alpha)
    return torch.bmm(left, right) if alpha == 1 else torch.bmm(left, right).mul_(alpha)
