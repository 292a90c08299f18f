"""The layout of the tables through which the host describes a batch of tensors to the kernels."""

import triton
import triton.language as tl

# `rows`: int64, one row a tensor, written once.
NUMEL = tl.constexpr(0)
FIRST_BLOCK = tl.constexpr(1)
FIRST_NORM_BLOCK = tl.constexpr(2)
GROUP = tl.constexpr(3)
COUNT = tl.constexpr(4)  # This column and the later ones hold addresses, or 0 for none.
PARAM = tl.constexpr(5)
MASTER = tl.constexpr(6)
UPDATE = tl.constexpr(7)
FIRST_STATE = tl.constexpr(8)
ROW_WIDTH = tl.constexpr(12)

# `inputs`: int64, rewritten when it changes. One gradient address a tensor, then for each group
# HYPER_WIDTH fp64 literals and HYPER_WIDTH addresses. A non-zero address overrides its literal.
NO_GRAD = tl.constexpr(-1)
FP64_TAG = tl.constexpr(1)  # Added to the address of an fp64 hyperparameter. Untagged ones are fp32.
LR = tl.constexpr(0)
WEIGHT_DECAY = tl.constexpr(1)
DECOUPLED = tl.constexpr(2)
MAXIMIZE = tl.constexpr(3)
FIRST_RULE_HYPER = tl.constexpr(4)
MAX_GRAD_VALUE = tl.constexpr(8)
HYPER_WIDTH = tl.constexpr(9)
# The first groups' lr literals are launch arguments instead, so that a scheduler causes no upload.
INLINE_RATES = tl.constexpr(4)

# `coefficients`: in the arithmetic's dtype, one row a tensor, written by the preparing kernel.
LIVE = tl.constexpr(0)
UNSCALE = tl.constexpr(1)
GRAD_FACTOR = tl.constexpr(2)
GRAD_LIMIT = tl.constexpr(3)
L2 = tl.constexpr(4)
KEEP = tl.constexpr(5)
SHRINK = tl.constexpr(6)
FIRST_RULE_COEFFICIENT = tl.constexpr(7)
RULE_COEFFICIENTS = tl.constexpr(5)
COEFFICIENT_WIDTH = tl.constexpr(16)


@triton.jit
def locate_block(rows: tl.tensor, owners: tl.tensor, FIRST: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's tensor, its row, the block's first element, and how many lie from there on."""
    tensor = tl.load(owners + tl.program_id(0))
    row = rows + tensor * ROW_WIDTH
    start = (tl.program_id(0) - tl.load(row + FIRST)) * BLOCK
    remaining = tl.minimum(tl.load(row + NUMEL) - start, BLOCK).to(tl.int32)
    return tensor, row, start, remaining
