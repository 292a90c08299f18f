"""Each block's sum of squared gradients. There are no atomics, so the norm repeats bit for bit."""

import triton
import triton.language as tl

from . import tables
from .memory import WIDE, load, widen


@triton.jit
def _sum_squares(
    address: tl.tensor, span: tl.tuple, DTYPE: tl.constexpr, ARITHMETIC: tl.constexpr, ACCESS: tl.constexpr
) -> tl.tensor:
    grad = widen(load(address, span, DTYPE, ACCESS), ARITHMETIC)
    return tl.sum(grad * grad).to(tl.float64)


@triton.jit
def norm_kernel(
    rows: tl.tensor,
    owners: tl.tensor,
    inputs: tl.tensor,
    sums: tl.tensor,
    GRAD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tensor, _row, start, remaining = tables.locate_block(rows, owners, tables.FIRST_NORM_BLOCK, BLOCK)
    address = tl.load(inputs + tensor)
    span = (start, tl.arange(0, BLOCK), remaining)
    arithmetic: tl.constexpr = tl.float64 if GRAD.is_fp64() else tl.float32
    total = tl.zeros((), tl.float64)
    if address != tables.NO_GRAD:
        if (remaining == BLOCK) & (address % 16 == 0):
            total = _sum_squares(address, span, GRAD, arithmetic, WIDE)
        else:
            total = _sum_squares(address, span, GRAD, arithmetic, 0)
        if total == float("inf"):
            # Finite gradients can overflow fp32 when squared, and must not pass for infinite ones.
            total = tl.zeros((), tl.float64)
            for done in range(0, BLOCK, BLOCK // 8):
                part = (start + done, tl.arange(0, BLOCK // 8), remaining - done)
                total += _sum_squares(address, part, GRAD, tl.float64, 0)
    tl.store(sums + tl.program_id(0), total)
