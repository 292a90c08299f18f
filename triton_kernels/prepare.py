"""Before the update: advance the step counts, and turn hyperparameters into coefficients.

It is a launch of its own because the update's blocks would race on the counts, and so that
the fp64 arithmetic is done once a tensor.
"""

import triton
import triton.language as tl

from . import tables


@triton.jit
def _hyper(group: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    literal = tl.load(group + COLUMN).to(tl.float64, bitcast=True)
    tagged = tl.load(group + tables.HYPER_WIDTH + COLUMN)
    tag = tagged & tables.FP64_TAG
    is_fp64 = tag != 0
    is_fp32 = (tagged != 0) & (tag == 0)
    from_fp64 = tl.load((tagged - tag).to(tl.pointer_type(tl.float64)), mask=is_fp64, other=0.0)
    from_fp32 = tl.load(tagged.to(tl.pointer_type(tl.float32)), mask=is_fp32, other=0.0)
    return tl.where(is_fp64, from_fp64, tl.where(is_fp32, from_fp32.to(tl.float64), literal))


@triton.jit(do_not_specialize=["tensors", "lr0", "lr1", "lr2", "lr3"])
def prepare_kernel(
    rows: tl.tensor,
    inputs: tl.tensor,
    coefficients: tl.tensor,
    tensors: tl.int32,
    unscale: tl.tensor,
    clip: tl.tensor,
    skip: tl.tensor,
    lr0: tl.int64,
    lr1: tl.int64,
    lr2: tl.int64,
    lr3: tl.int64,
    DERIVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`lr0` to `lr3` hold the bits of fp64 values: Triton would pass a float as fp32."""
    lane = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    in_range = lane < tensors
    tensor = tl.minimum(lane, tensors - 1)
    row = rows + tensor * tables.ROW_WIDTH
    number = tl.load(row + tables.GROUP)
    group = inputs + tensors + number * (2 * tables.HYPER_WIDTH)
    # Loaded by every lane: the interpreter gives a mask the wrong dtype if a scalar goes into it.
    skipped = tl.load(skip + tl.zeros_like(lane))
    live = in_range & (tl.load(inputs + tensor) != tables.NO_GRAD) & (skipped == 0)

    count_address = tl.load(row + tables.COUNT)
    count_pointer = count_address.to(tl.pointer_type(tl.float32))
    counted = live & (count_address != 0)
    # A tensor without a count is past its first step.
    count = tl.load(count_pointer, mask=counted, other=1.0) + 1
    tl.store(count_pointer, count, mask=counted)

    inline_rates = (lr0, lr1, lr2, lr3)
    inline_bits = tl.zeros_like(number)
    for index in tl.static_range(tables.INLINE_RATES):
        inline_bits = tl.where(number == index, inline_rates[index].to(tl.int64), inline_bits)
    lr = _hyper(group, tables.LR) + inline_bits.to(tl.float64, bitcast=True)  # One of the two is zero.
    weight_decay = _hyper(group, tables.WEIGHT_DECAY)
    decoupled = _hyper(group, tables.DECOUPLED) != 0
    shrink = tl.where(decoupled, lr * weight_decay, 0)
    sign = 1 - 2 * _hyper(group, tables.MAXIMIZE)
    rule_hypers: tl.tuple = ()
    for column in tl.static_range(tables.FIRST_RULE_HYPER, tables.MAX_GRAD_VALUE):
        rule_hypers += (_hyper(group, column),)
    derived = DERIVE(lr, rule_hypers, count.to(tl.float64))

    out = coefficients + tensor * tables.COEFFICIENT_WIDTH
    tl.store(out + tables.LIVE, tl.where(live, 1.0, 0.0), mask=in_range)
    tl.store(out + tables.UNSCALE, tl.load(unscale), mask=in_range)
    tl.store(out + tables.GRAD_FACTOR, sign * tl.load(unscale) * tl.load(clip), mask=in_range)
    tl.store(out + tables.GRAD_LIMIT, _hyper(group, tables.MAX_GRAD_VALUE), mask=in_range)
    tl.store(out + tables.L2, tl.where(decoupled, 0, weight_decay), mask=in_range)
    tl.store(out + tables.KEEP, 1 - shrink, mask=in_range)
    tl.store(out + tables.SHRINK, shrink, mask=in_range)
    for index in tl.static_range(tables.RULE_COEFFICIENTS):
        tl.store(out + tables.FIRST_RULE_COEFFICIENT + index, derived[index], mask=in_range)
