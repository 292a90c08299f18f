"""The update: find the block, load it, apply the rule, store it."""

import triton
import triton.language as tl

from .memory import WIDE, load, store, widen
from .noise import hash_elements
from .tables import (
    AVERAGE_ADDRESS,
    AVERAGE_GAIN,
    COEFFICIENT_WIDTH,
    FIRST_BLOCK,
    FIRST_ELEMENT,
    FIRST_RULE_COEFFICIENT,
    GRAD_FACTOR,
    GRAD_LIMIT,
    KEEP,
    L2,
    LIVE,
    NOISE_STEP,
    SHRINK,
    STATE_ADDRESSES,
    UNSCALE,
    UPDATE_ADDRESS,
    WEIGHT_ADDRESSES,
    locate_block,
)


@triton.jit(do_not_specialize=["first_block"])
def update_kernel(
    rows: tl.tensor,
    owners: tl.tensor,
    inputs: tl.tensor,
    coefficients: tl.tensor,
    first_block: tl.int32,
    APPLY: tl.constexpr,
    EXACT: tl.constexpr,
    LOAD_WEIGHT: tl.constexpr,
    STORE_WEIGHT: tl.constexpr,
    LOAD_STATES: tl.constexpr,
    STORE_STATES: tl.constexpr,
    WEIGHT_TENSORS: tl.constexpr,
    STATE_TENSORS: tl.constexpr,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    STATE: tl.constexpr,
    UPDATE: tl.constexpr,
    AVERAGE: tl.constexpr,
    GREATEST_GRAD: tl.constexpr,
    CLAMP: tl.constexpr,
    GRAD_WRITE: tl.constexpr,
    HINTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    """`PARAM` to `AVERAGE` are dtypes. `STATE`, `UPDATE` and `AVERAGE` are None without such a tensor.

    `GREATEST_GRAD` is the state format's limit on gradients, or None. `CLAMP` is for `max_grad_value`.
    """
    block = first_block + tl.program_id(0)
    tensor, row, start, remaining = locate_block(rows, owners, block, FIRST_BLOCK, BLOCK)
    span = (start, tl.arange(0, BLOCK), remaining)
    coefficient_row = coefficients + tensor * COEFFICIENT_WIDTH
    grad = tl.load(inputs + tensor)
    # Where there is no such tensor, the gradient's address stands in, and is never used.
    update = grad if UPDATE is None else tl.load(row + UPDATE_ADDRESS)
    average = grad if AVERAGE is None else tl.load(row + AVERAGE_ADDRESS)
    # Alignment is tested here, on the very addresses in use, so the host cannot promise it wrongly.
    address_bits = grad | update | average
    weights: tl.tuple = ()
    for index in tl.static_range(WEIGHT_TENSORS):
        weights += (tl.load(row + WEIGHT_ADDRESSES + index),)
        address_bits |= weights[index]
    states: tl.tuple = ()
    for index in tl.static_range(STATE_TENSORS):
        states += (tl.load(row + STATE_ADDRESSES + index),)
        address_bits |= states[index]
    addresses = (grad, update, average)

    live = tl.load(coefficient_row + LIVE) != 0
    if live & (remaining == BLOCK) & (address_bits % 16 == 0):
        _update_block(
            addresses, weights, states, row, coefficient_row, span,
            APPLY, EXACT, LOAD_WEIGHT, STORE_WEIGHT, LOAD_STATES, STORE_STATES,
            PARAM, GRAD, STATE, UPDATE, AVERAGE, GREATEST_GRAD, CLAMP, GRAD_WRITE, WIDE + HINTS,
        )  # fmt: skip
    elif live:
        # A tail or a misaligned block. Taken whole, it would need more registers than the wide path.
        done = 0
        while done < remaining:
            part = (start + done, tl.arange(0, PART), remaining - done)
            _update_block(
                addresses, weights, states, row, coefficient_row, part,
                APPLY, EXACT, LOAD_WEIGHT, STORE_WEIGHT, LOAD_STATES, STORE_STATES,
                PARAM, GRAD, STATE, UPDATE, AVERAGE, GREATEST_GRAD, CLAMP, GRAD_WRITE, HINTS,
            )  # fmt: skip
            done += PART
    else:  # The step is skipped.
        if GRAD_WRITE == "zero":
            store(grad, span, tl.zeros((BLOCK,), tl.float32), GRAD, HINTS)
        if UPDATE is not None:
            store(update, span, tl.zeros((BLOCK,), tl.float32), UPDATE, HINTS)


@triton.jit
def _update_block(
    addresses: tl.tuple,
    weight_addresses: tl.tuple,
    state_addresses: tl.tuple,
    row: tl.tensor,
    coefficient_row: tl.tensor,
    span: tl.tuple,
    APPLY: tl.constexpr,
    EXACT: tl.constexpr,
    LOAD_WEIGHT: tl.constexpr,
    STORE_WEIGHT: tl.constexpr,
    LOAD_STATES: tl.constexpr,
    STORE_STATES: tl.constexpr,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    STATE: tl.constexpr,
    UPDATE: tl.constexpr,
    AVERAGE: tl.constexpr,
    GREATEST_GRAD: tl.constexpr,
    CLAMP: tl.constexpr,
    GRAD_WRITE: tl.constexpr,
    ACCESS: tl.constexpr,
) -> None:
    grad_address, update_address, average_address = addresses
    arithmetic: tl.constexpr = coefficient_row.dtype.element_ty
    raw_grad = widen(load(grad_address, span, GRAD, ACCESS), arithmetic)
    weight = widen(LOAD_WEIGHT(weight_addresses, span, PARAM, ACCESS)[0], arithmetic)
    states: tl.tuple = ()
    if STATE is not None:
        stored = LOAD_STATES(state_addresses, span, STATE, ACCESS)
        for index in tl.static_range(len(stored)):
            states += (widen(stored[index], arithmetic),)
    if AVERAGE is not None:
        average = load(average_address, span, AVERAGE, ACCESS)
    # All loads come before the first store, which could otherwise be taken to change them.
    unscale = tl.load(coefficient_row + UNSCALE)
    grad_factor = tl.load(coefficient_row + GRAD_FACTOR)
    grad_limit = tl.load(coefficient_row + GRAD_LIMIT)
    l2 = tl.load(coefficient_row + L2)
    keep = tl.load(coefficient_row + KEEP)
    shrink = tl.load(coefficient_row + SHRINK)
    average_gain = tl.load(coefficient_row + AVERAGE_GAIN)
    rule_coefficients: tl.tuple = ()
    for column in tl.static_range(FIRST_RULE_COEFFICIENT, COEFFICIENT_WIDTH):
        rule_coefficients += (tl.load(coefficient_row + column),)
    # The compiler drops this where no format rounds stochastically.
    noise_step = tl.load((coefficient_row + NOISE_STEP).to(tl.pointer_type(tl.int32), bitcast=True))
    noise = hash_elements(tl.load(row + FIRST_ELEMENT), span, noise_step, raw_grad)

    grad = raw_grad * grad_factor
    if CLAMP:
        # A NaN fails both comparisons, and so stays NaN.
        grad = tl.where(grad > grad_limit, grad_limit, tl.where(grad < -grad_limit, -grad_limit, grad))
    # Fused as in torch, since Adam magnifies what is left when the two cancel. And 0 * inf would be NaN.
    grad = tl.where(l2 != 0, tl.fma(l2, weight, grad), grad)
    if GREATEST_GRAD is not None:
        # 0 * infinity is NaN, so a gradient that is not finite still shows in the weight.
        greatest = tl.full((), GREATEST_GRAD, arithmetic)
        grad = tl.fma(grad, 0.0, tl.clamp(grad, -greatest, greatest))
    change, new_states = APPLY(grad, states, rule_coefficients, EXACT)

    if UPDATE is None:
        weight = weight * keep + change
        STORE_WEIGHT(weight_addresses, span, (weight,), noise, 0, PARAM, ACCESS)
    else:
        store(update_address, span, tl.where(shrink != 0, change - shrink * weight, change), UPDATE, ACCESS)
    if STATE is not None:
        STORE_STATES(state_addresses, span, new_states, noise, 1, STATE, ACCESS)
    if AVERAGE is not None:
        near_old = average_gain < 0.5  # Interpolating from the nearer end is exact when the decay is 0.
        share = tl.where(near_old, average_gain, average_gain - 1)
        average = tl.where(near_old, average, weight) + share * (weight - average)
        store(average_address, span, average, AVERAGE, ACCESS)
    if GRAD_WRITE == "zero":
        # Zeros depend on no load, so Triton may give an element to another warp than the one that reads it.
        tl.debug_barrier()
        store(grad_address, span, tl.zeros_like(grad), GRAD, ACCESS)
    if GRAD_WRITE == "unscale":
        store(grad_address, span, raw_grad * unscale, GRAD, ACCESS)
