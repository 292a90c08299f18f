"""The update: find the block, load it, apply the rule, store it."""

import triton
import triton.language as tl

from . import tables
from .memory import WIDE, load, store, widen


@triton.jit
def update_kernel(
    rows: tl.tensor,
    owners: tl.tensor,
    inputs: tl.tensor,
    coefficients: tl.tensor,
    APPLY: tl.constexpr,
    LOAD_WEIGHT: tl.constexpr,
    STORE_WEIGHT: tl.constexpr,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    STATE: tl.constexpr,
    STATES: tl.constexpr,
    UPDATE: tl.constexpr,
    CLAMP: tl.constexpr,
    GRAD_WRITE: tl.constexpr,
    HINTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    """`PARAM`, `GRAD`, `STATE` and `UPDATE` are dtypes. `UPDATE` is None for an update in place."""
    tensor, row, start, remaining = tables.locate_block(rows, owners, tables.FIRST_BLOCK, BLOCK)
    span = (start, tl.arange(0, BLOCK), remaining)
    own = coefficients + tensor * tables.COEFFICIENT_WIDTH
    grad = tl.load(inputs + tensor)
    param = tl.load(row + tables.PARAM)
    master = tl.load(row + tables.MASTER)
    update = tl.load(row + tables.UPDATE)
    # Alignment is tested here, on the very addresses in use, so the host cannot promise it wrongly.
    address_bits = grad | param | master | update
    states: tl.tuple = ()
    for index in tl.static_range(STATES):
        states += (tl.load(row + tables.FIRST_STATE + index),)
        address_bits |= states[index]
    addresses = (grad, param, master, update)

    live = tl.load(own + tables.LIVE) != 0
    if live & (remaining == BLOCK) & (address_bits % 16 == 0):
        _update_block(
            addresses, states, own, span, APPLY, LOAD_WEIGHT, STORE_WEIGHT,
            PARAM, GRAD, STATE, UPDATE, CLAMP, GRAD_WRITE, WIDE + HINTS,
        )  # fmt: skip
    elif live:
        # A tail or a misaligned block. Taken whole, it would need more registers than the wide path.
        done = 0
        while done < remaining:
            part = (start + done, tl.arange(0, PART), remaining - done)
            _update_block(
                addresses, states, own, part, APPLY, LOAD_WEIGHT, STORE_WEIGHT,
                PARAM, GRAD, STATE, UPDATE, CLAMP, GRAD_WRITE, HINTS,
            )  # fmt: skip
            done += PART
    elif grad != tables.NO_GRAD:  # The step is skipped.
        if GRAD_WRITE == "zero":
            store(grad, span, tl.zeros((BLOCK,), tl.float32), GRAD, HINTS)
        if UPDATE is not None:
            store(update, span, tl.zeros((BLOCK,), tl.float32), UPDATE, HINTS)


@triton.jit
def _update_block(
    addresses: tl.tuple,
    state_addresses: tl.tuple,
    own: tl.tensor,
    span: tl.tuple,
    APPLY: tl.constexpr,
    LOAD_WEIGHT: tl.constexpr,
    STORE_WEIGHT: tl.constexpr,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    STATE: tl.constexpr,
    UPDATE: tl.constexpr,
    CLAMP: tl.constexpr,
    GRAD_WRITE: tl.constexpr,
    ACCESS: tl.constexpr,
) -> None:
    grad_address, param_address, master_address, update_address = addresses
    arithmetic: tl.constexpr = own.dtype.element_ty
    raw_grad = widen(load(grad_address, span, GRAD, ACCESS), arithmetic)
    weight = widen(LOAD_WEIGHT(param_address, master_address, span, PARAM, ACCESS), arithmetic)
    states: tl.tuple = ()
    for index in tl.static_range(len(state_addresses)):
        states += (widen(load(state_addresses[index], span, STATE, ACCESS), arithmetic),)
    coefficients: tl.tuple = ()
    for index in tl.static_range(tables.RULE_COEFFICIENTS):
        coefficients += (tl.load(own + tables.FIRST_RULE_COEFFICIENT + index),)

    grad = raw_grad * tl.load(own + tables.GRAD_FACTOR)
    if CLAMP:
        limit = tl.load(own + tables.GRAD_LIMIT)
        grad = tl.where(grad > limit, limit, tl.where(grad < -limit, -limit, grad))  # Keeps NaN.
    l2 = tl.load(own + tables.L2)
    # Fused as in torch, since Adam magnifies what is left when the two cancel. And 0 * inf would be NaN.
    grad = tl.where(l2 != 0, tl.fma(l2, weight, grad), grad)
    change, new_states = APPLY(grad, states, coefficients)

    if UPDATE is None:
        weight = weight * tl.load(own + tables.KEEP) + change
        STORE_WEIGHT(param_address, master_address, span, weight, PARAM, ACCESS)
    else:
        shrink = tl.load(own + tables.SHRINK)
        store(update_address, span, tl.where(shrink != 0, change - shrink * weight, change), UPDATE, ACCESS)
    for index in tl.static_range(len(state_addresses)):
        store(state_addresses[index], span, new_states[index], STATE, ACCESS)
    if GRAD_WRITE == "zero":
        # Zeros depend on no load, so Triton may give an element to another warp than the one that reads it.
        tl.debug_barrier()
        store(grad_address, span, tl.zeros_like(grad), GRAD, ACCESS)
    if GRAD_WRITE == "unscale":
        store(grad_address, span, raw_grad * tl.load(own + tables.UNSCALE), GRAD, ACCESS)
