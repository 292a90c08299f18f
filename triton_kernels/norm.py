"""The global gradient norm, and what follows from it. There are no atomics, so it repeats bit for bit."""

import triton
import triton.language as tl

from .memory import WIDE, from_bits, load, load_or, widen
from .tables import FIRST_NORM_BLOCK, locate_block


@triton.jit
def _sum_squares(
    address: tl.tensor, span: tl.tuple, DTYPE: tl.constexpr, ARITHMETIC: tl.constexpr, ACCESS: tl.constexpr
) -> tl.tensor:
    grad = widen(load(address, span, DTYPE, ACCESS), ARITHMETIC)
    return tl.sum(grad * grad).to(tl.float64)


@triton.jit(do_not_specialize=["update_blocks", "first_block"])
def norm_kernel(
    rows: tl.tensor,
    owners: tl.tensor,
    inputs: tl.tensor,
    sums: tl.tensor,
    update_blocks: tl.int32,
    first_block: tl.int32,
    GRAD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each block's sum of squared gradients."""
    block = first_block + tl.program_id(0)
    tensor, _row, start, remaining = locate_block(
        rows, owners + update_blocks, block, FIRST_NORM_BLOCK, BLOCK
    )
    address = tl.load(inputs + tensor)
    span = (start, tl.arange(0, BLOCK), remaining)
    arithmetic: tl.constexpr = tl.float64 if GRAD.is_fp64() else tl.float32
    if (remaining == BLOCK) & (address % 16 == 0):
        total = _sum_squares(address, span, GRAD, arithmetic, WIDE)
    else:
        total = _sum_squares(address, span, GRAD, arithmetic, 0)
    # Finite gradients can overflow fp32 when squared, and must not pass for infinite ones.
    can_overflow: tl.constexpr = GRAD.is_fp32() or GRAD.is_bf16()
    if can_overflow and total == float("inf"):
        total = tl.zeros((), tl.float64)
        for done in range(0, BLOCK, BLOCK // 8):
            part = (start + done, tl.arange(0, BLOCK // 8), remaining - done)
            total += _sum_squares(address, part, GRAD, tl.float64, 0)
    tl.store(sums + block, total)


@triton.jit(do_not_specialize=["blocks", "is_first", "is_last", "unscale", "overflow", "max_norm"])
def decide_kernel(
    sums: tl.tensor,
    norm: tl.tensor,
    clip: tl.tensor,
    skip: tl.tensor,
    skipped: tl.tensor,
    blocks: tl.int32,
    is_first: tl.int32,
    is_last: tl.int32,
    unscale: tl.int64,
    overflow: tl.int64,
    max_norm: tl.int64,
    SKIP_NONFINITE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program adds a batch's sums to `norm`. After the last batch it takes the root, and decides.

    `unscale` and `overflow` are the addresses of a loss scaler's fp64 factor and its flag, or 0.
    """
    partial = tl.zeros((BLOCK,), tl.float64)
    done = 0
    while done < blocks:
        lane = done + tl.arange(0, BLOCK)
        partial += tl.load(sums + lane, mask=lane < blocks, other=0.0)
        done += BLOCK
    total = tl.sum(partial) + tl.where(is_first != 0, 0, tl.load(norm))
    skipped_before = tl.load(skipped)
    tl.debug_barrier()  # Every warp reads these cells, and one writes them.
    if is_last != 0:
        total = tl.sqrt(total) * load_or(unscale, 1.0, tl.float64)
        # The 1e-6 is `clip_grad_norm_`'s. A NaN norm gives a NaN factor, as it does there.
        factor = from_bits(max_norm) / (total + tl.full((), 1e-6, tl.float64))
        tl.store(clip, tl.where(factor > 1, 1, factor))
        skips = load_or(overflow, 0, tl.int8) != 0
        if SKIP_NONFINITE:
            skips = tl.where(total < float("inf"), skips, True)
        tl.store(skip, skips)
        tl.store(skipped, skipped_before + skips.to(tl.int64))
    tl.store(norm, total)
