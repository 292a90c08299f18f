"""Before the update: advance the step counts, and turn hyperparameters into coefficients.

It is a launch of its own because the update's blocks would race on the counts, and so that
the fp64 arithmetic is done once a tensor.
"""

import triton
import triton.language as tl

from .memory import from_bits, load_or
from .tables import (
    AVERAGE_GAIN,
    COEFFICIENT_WIDTH,
    COUNT_ADDRESS,
    FIRST_RULE_COEFFICIENT,
    FIRST_RULE_HYPER,
    FP64_TAG,
    GRAD_FACTOR,
    GRAD_LIMIT,
    GROUP,
    HYPER_WIDTH,
    INLINE_RATES,
    KEEP,
    L2,
    LIVE,
    NOISE_STEP,
    ROW_WIDTH,
    SHRINK,
    UNSCALE,
)


@triton.jit
def _hyper(group: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    """A hyperparameter as fp64: the table's own value, unless the table has the address of a tensor."""
    literal = tl.load(group + COLUMN).to(tl.float64, bitcast=True)
    tagged = tl.load(group + HYPER_WIDTH + COLUMN)
    tag = tagged & FP64_TAG
    is_fp64 = tag != 0
    is_fp32 = (tagged != 0) & (tag == 0)
    from_fp64 = tl.load((tagged - tag).to(tl.pointer_type(tl.float64)), mask=is_fp64, other=0.0)
    from_fp32 = tl.load(tagged.to(tl.pointer_type(tl.float32)), mask=is_fp32, other=0.0)
    return tl.where(is_fp64, from_fp64, tl.where(is_fp32, from_fp32.to(tl.float64), literal))


@triton.jit
def _advance(cell: tl.tensor, by: tl.tensor, live: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    pointer = tl.load(cell).to(tl.pointer_type(DTYPE))
    count = tl.load(pointer, mask=live, other=1) + by.to(DTYPE)
    tl.store(pointer, count, mask=live)
    return count.to(tl.float64)


@triton.jit(
    do_not_specialize=["tensors", "advance", "unscale", "clip", "skip", "limit", "lr0", "lr1", "lr2", "lr3"]
)
def prepare_kernel(
    rows: tl.tensor,
    inputs: tl.tensor,
    coefficients: tl.tensor,
    tensors: tl.int32,
    advance: tl.int32,
    unscale: tl.int64,
    clip: tl.int64,
    skip: tl.int64,
    limit: tl.int64,
    lr0: tl.int64,
    lr1: tl.int64,
    lr2: tl.int64,
    lr3: tl.int64,
    DERIVE: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`unscale`, `clip` and `skip` are addresses, or 0. The arguments after them are the bits of fp64 values.

    `advance`, 0 or 1, is added to the step counts. `COUNT` is their dtype, or None where there are none.
    """
    lane = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    in_range = lane < tensors
    tensor = tl.minimum(lane, tensors - 1)
    row = rows + tensor * ROW_WIDTH
    number = tl.load(row + GROUP)
    group = inputs + tensors + number * (2 * HYPER_WIDTH)
    out = coefficients + tensor * COEFFICIENT_WIDTH
    # Loaded by every lane: the interpreter gives a mask the wrong dtype if a scalar goes into it.
    every_lane = tl.zeros_like(number)
    live = in_range & (load_or(skip + every_lane, 0, tl.int8) == 0)

    count = tl.zeros((BLOCK,), tl.float64)
    if COUNT is not None:
        count = _advance(row + COUNT_ADDRESS, advance, live, COUNT)
        noise_step = (out + NOISE_STEP).to(tl.pointer_type(tl.int32), bitcast=True)
        tl.store(noise_step, count.to(tl.int64).to(tl.int32), mask=in_range)

    inline_rates = (lr0, lr1, lr2, lr3)
    inline_bits = every_lane
    for index in tl.static_range(INLINE_RATES):
        inline_bits = tl.where(number == index, inline_rates[index].to(tl.int64), inline_bits)
    shared_hypers: tl.tuple = ()
    for column in tl.static_range(FIRST_RULE_HYPER):
        shared_hypers += (_hyper(group, column),)
    table_lr, weight_decay, decoupled, maximize, ema_decay = shared_hypers
    rule_hypers: tl.tuple = ()
    for column in tl.static_range(FIRST_RULE_HYPER, HYPER_WIDTH):
        rule_hypers += (_hyper(group, column),)
    lr = table_lr + from_bits(inline_bits)  # One of the two is zero.
    tiny: tl.constexpr = 2.0**-1022 if coefficients.dtype.element_ty.is_fp64() else 2.0**-126
    derived = DERIVE(lr, rule_hypers, count, tl.full((), tiny, tl.float64))

    inverse_scale = load_or(unscale + every_lane, 1.0, tl.float64)
    grad_factor = (1 - 2 * maximize) * inverse_scale * load_or(clip + every_lane, 1.0, tl.float64)
    shrink = tl.where(decoupled != 0, lr * weight_decay, 0)
    tl.store(out + LIVE, tl.where(live, 1.0, 0.0), mask=in_range)
    tl.store(out + UNSCALE, inverse_scale, mask=in_range)
    tl.store(out + GRAD_FACTOR, grad_factor, mask=in_range)
    tl.store(out + GRAD_LIMIT, from_bits(limit), mask=in_range)
    tl.store(out + L2, tl.where(decoupled != 0, 0, weight_decay), mask=in_range)
    tl.store(out + SHRINK, shrink, mask=in_range)
    tl.store(out + KEEP, 1 - shrink, mask=in_range)
    tl.store(out + AVERAGE_GAIN, 1 - ema_decay, mask=in_range)
    for index in tl.static_range(len(derived)):
        tl.store(out + FIRST_RULE_COEFFICIENT + index, derived[index], mask=in_range)
