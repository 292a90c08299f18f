"""The tables' columns as Triton constants, and the way from a block to its tensor's row.

Import these constants by name. Triton's disk cache does not notice a change to one that is reached
as `tables.X`.
"""

import triton
import triton.language as tl

from . import layout

NUMEL = tl.constexpr(layout.NUMEL)
FIRST_BLOCK = tl.constexpr(layout.FIRST_BLOCK)
FIRST_NORM_BLOCK = tl.constexpr(layout.FIRST_NORM_BLOCK)
GROUP = tl.constexpr(layout.GROUP)
FIRST_ELEMENT = tl.constexpr(layout.FIRST_ELEMENT)
COUNT_ADDRESS = tl.constexpr(layout.COUNT_ADDRESS)
UPDATE_ADDRESS = tl.constexpr(layout.UPDATE_ADDRESS)
AVERAGE_ADDRESS = tl.constexpr(layout.AVERAGE_ADDRESS)
WEIGHT_ADDRESSES = tl.constexpr(layout.WEIGHT_ADDRESSES)
STATE_ADDRESSES = tl.constexpr(layout.STATE_ADDRESSES)
ROW_WIDTH = tl.constexpr(layout.ROW_WIDTH)
FIRST_RULE_HYPER = tl.constexpr(layout.FIRST_RULE_HYPER)
HYPER_WIDTH = tl.constexpr(layout.HYPER_WIDTH)
FP64_TAG = tl.constexpr(layout.FP64_TAG)
INLINE_RATES = tl.constexpr(layout.INLINE_RATES)
COEFFICIENT_WIDTH = tl.constexpr(layout.COEFFICIENT_WIDTH)

# `coefficients`: in the arithmetic's dtype, one row a tensor, written by the preparing kernel.
LIVE = tl.constexpr(0)  # 0 if the step is skipped.
NOISE_STEP = tl.constexpr(1)  # The cell holds an int32.
UNSCALE = tl.constexpr(2)  # The inverse of a GradScaler's scale.
GRAD_FACTOR = tl.constexpr(3)  # Unscaling, clipping by norm and `maximize`, in one.
GRAD_LIMIT = tl.constexpr(4)  # `max_grad_value`.
L2 = tl.constexpr(5)  # The weight decay, if it is added to the gradient.
SHRINK = tl.constexpr(6)  # The share of the weight that decoupled decay takes away.
KEEP = tl.constexpr(7)  # 1 - SHRINK.
AVERAGE_GAIN = tl.constexpr(8)  # 1 - `ema_decay`.
FIRST_RULE_COEFFICIENT = tl.constexpr(9)  # The rest are what the rule's `derive` returns.


# `owners`: int32, the row of each block, written by this kernel once for each batch.
@triton.jit(do_not_specialize=["tensors", "halvings", "blocks", "norm_blocks"])
def owners_kernel(
    rows: tl.tensor,
    owners: tl.tensor,
    tensors: tl.int32,
    halvings: tl.int32,
    blocks: tl.int32,
    norm_blocks: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """The update's blocks come first, then the norm's. `halvings` is the bit length of `tensors`."""
    lane = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    block = tl.where(lane < blocks, lane, lane - blocks)
    firsts = rows + tl.where(lane < blocks, FIRST_BLOCK, FIRST_NORM_BLOCK)
    # The last row that starts no later than the block, which passes over empty tensors.
    owner = tl.zeros_like(lane)
    while halvings > 0:
        halvings -= 1
        later = tl.minimum(owner + (1 << halvings), tensors - 1)
        owner = tl.where(tl.load(firsts + later * ROW_WIDTH) <= block, later, owner)
    tl.store(owners + lane, owner, mask=lane < blocks + norm_blocks)


@triton.jit
def locate_block(
    rows: tl.tensor, owners: tl.tensor, block: tl.tensor, FIRST: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """The block's tensor, its row, the block's first element, and how many lie from there on."""
    tensor = tl.load(owners + block)
    row = rows + tensor * ROW_WIDTH
    start = (block - tl.load(row + FIRST)) * BLOCK
    remaining = tl.minimum(tl.load(row + NUMEL) - start, BLOCK).to(tl.int32)
    return tensor, row, start, remaining
