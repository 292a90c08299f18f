"""A load and a store for each format. `_state/formats.py` and `_state/packed_moments.py` are the twins.

A load turns a tuple of addresses into a tuple of values, and a store does the reverse. `DTYPE` is that
of the first stored tensor. A store's noise streams are numbered from `STREAM`.
"""

import triton
import triton.language as tl

from .memory import at_most, load, narrow, store, widen
from .noise import draw

_LEAST_NORMAL_FP16 = tl.constexpr(2.0**-14)
_GREATEST_FP16 = tl.constexpr(65504.0)
_LEAST_SQUARE_BITS = tl.constexpr(31 << 23)
_LEAST_SQUARE = tl.constexpr(2.0**-96)
_GREATEST_SQUARE = tl.constexpr(1.75 * 2.0**31)


@triton.jit
def load_plain(addresses: tl.tuple, span: tl.tuple, DTYPE: tl.constexpr, ACCESS: tl.constexpr) -> tl.tuple:
    values: tl.tuple = ()
    for index in tl.static_range(len(addresses)):
        values += (load(addresses[index], span, DTYPE, ACCESS),)
    return values


@triton.jit
def store_plain(
    addresses: tl.tuple, span: tl.tuple, values: tl.tuple, noise: tl.tensor,
    STREAM: tl.constexpr, DTYPE: tl.constexpr, ACCESS: tl.constexpr,
) -> None:  # fmt: skip
    for index in tl.static_range(len(addresses)):
        store(addresses[index], span, values[index], DTYPE, ACCESS)


@triton.jit
def store_stochastic(
    addresses: tl.tuple, span: tl.tuple, values: tl.tuple, noise: tl.tensor,
    STREAM: tl.constexpr, DTYPE: tl.constexpr, ACCESS: tl.constexpr,
) -> None:  # fmt: skip
    for index in tl.static_range(len(addresses)):
        value = values[index].to(tl.float32)
        high = (value.to(tl.int32, bitcast=True) + draw(noise, STREAM + index, 16)) >> 16
        store(addresses[index], span, tl.where(value != value, 0x7FC0, high), tl.int16, ACCESS)


@triton.jit
def store_stochastic_fp16(
    addresses: tl.tuple, span: tl.tuple, values: tl.tuple, noise: tl.tensor,
    STREAM: tl.constexpr, DTYPE: tl.constexpr, ACCESS: tl.constexpr,
) -> None:  # fmt: skip
    weight = values[0]
    magnitude = tl.abs(weight)
    lifted = magnitude + tl.maximum(magnitude, _LEAST_NORMAL_FP16)
    bits = (lifted.to(tl.int32, bitcast=True) + draw(noise, STREAM, 13)) & -(1 << 13)
    lifted = bits.to(tl.float32, bitcast=True)
    rounded = tl.minimum(lifted - _LEAST_NORMAL_FP16, lifted * 0.5)
    signed = rounded.to(tl.int32, bitcast=True) | (weight.to(tl.int32, bitcast=True) & -0x80000000)
    in_range = magnitude <= _GREATEST_FP16  # False for NaN.
    store(addresses[0], span, tl.where(in_range, signed.to(tl.float32, bitcast=True), weight), DTYPE, ACCESS)


@triton.jit
def load_residual(addresses: tl.tuple, span: tl.tuple, DTYPE: tl.constexpr, ACCESS: tl.constexpr) -> tl.tuple:
    high = load(addresses[0], span, tl.int16, ACCESS).to(tl.int32) << 16
    residual = load(addresses[1], span, tl.int16, ACCESS).to(tl.int32)
    magnitude = high & 0x7FFFFFFF
    finite_and_nonzero = (magnitude != 0) & (magnitude < 0x7F800000)
    return ((high + tl.where(finite_and_nonzero, residual, 0)).to(tl.float32, bitcast=True),)


@triton.jit
def store_residual(
    addresses: tl.tuple, span: tl.tuple, values: tl.tuple, noise: tl.tensor,
    STREAM: tl.constexpr, DTYPE: tl.constexpr, ACCESS: tl.constexpr,
) -> None:  # fmt: skip
    weight = values[0]
    bits = weight.to(tl.int32, bitcast=True)
    store(addresses[0], span, tl.where(weight != weight, 0x7FC0, (bits + 0x8000) >> 16), tl.int16, ACCESS)
    store(addresses[1], span, bits, tl.int16, ACCESS)


@triton.jit
def load_copy(addresses: tl.tuple, span: tl.tuple, DTYPE: tl.constexpr, ACCESS: tl.constexpr) -> tl.tuple:
    visible = widen(load(addresses[0], span, DTYPE, ACCESS), tl.float32)
    exact = load(addresses[1], span, tl.float32, ACCESS)
    return (tl.where(widen(narrow(exact, DTYPE), tl.float32) == visible, exact, visible),)


@triton.jit
def store_copy(
    addresses: tl.tuple, span: tl.tuple, values: tl.tuple, noise: tl.tensor,
    STREAM: tl.constexpr, DTYPE: tl.constexpr, ACCESS: tl.constexpr,
) -> None:  # fmt: skip
    store(addresses[0], span, values[0], DTYPE, ACCESS)
    store(addresses[1], span, values[0], tl.float32, ACCESS)


@triton.jit
def load_packed(addresses: tl.tuple, span: tl.tuple, DTYPE: tl.constexpr, ACCESS: tl.constexpr) -> tl.tuple:
    word = load(addresses[0], span, tl.int16, ACCESS).to(tl.int32)
    square = (((word & 511) << 21) + _LEAST_SQUARE_BITS).to(tl.float32, bitcast=True)
    code = (word & (63 * 512)).to(tl.float32)  # 512 c
    # c / (128 - 2 c) * sqrt(v), rearranged to need one slow instruction and not two.
    below = tl.fma(code, -2.0, 128.0 * 512)
    size = code * square * tl.rsqrt(below * below * square)
    return (size.to(tl.int32, bitcast=True) | (word & -0x80000000)).to(tl.float32, bitcast=True), square


@triton.jit
def store_packed(
    addresses: tl.tuple, span: tl.tuple, values: tl.tuple, noise: tl.tensor,
    STREAM: tl.constexpr, DTYPE: tl.constexpr, ACCESS: tl.constexpr,
) -> None:  # fmt: skip
    mean, square = values[0].to(tl.float32), values[1].to(tl.float32)
    square = tl.maximum(at_most(square, _GREATEST_SQUARE), _LEAST_SQUARE)  # NaN becomes the greatest.
    square_bits = (square.to(tl.int32, bitcast=True) + draw(noise, STREAM + 1, 21)) & -(1 << 21)

    # `level` is (abs(m) / sqrt(v) + 0.5) / 32, and code c stands for the level 1 / (64 - c).
    # Choose at random between the two nearest codes, so that their mean level is `level`.
    inverse_root = tl.rsqrt(square_bits.to(tl.float32, bitcast=True))
    level = at_most(tl.fma(tl.abs(mean) * 0.03125, inverse_root, 0.015625), 1.0)
    lower = tl.rsqrt(level * level).to(tl.int32)
    whole = lower.to(tl.float32)
    one_plus_chance = tl.fma(tl.fma(level, whole + 1, -1.0), whole, 1.0)
    one_plus_noise = (draw(noise, STREAM, 23) | 0x3F800000).to(tl.float32, bitcast=True)
    # The level is at least 1 / 64, so where `lower` is 64 the chance is at least 1, and no code is negative.
    mean_code = tl.where(one_plus_noise < one_plus_chance, 64, 63) - lower
    # The word is built in the upper 16 bits, where the sign already is. That saves a shift.
    magnitude = (mean_code << 25) + (square_bits >> 5) - (_LEAST_SQUARE_BITS >> 5)
    sign = mean.to(tl.int32, bitcast=True) & -0x80000000
    store(addresses[0], span, (sign | magnitude) >> 16, tl.int16, ACCESS)


FORMATS = {
    "plain": (load_plain, store_plain),
    "stochastic": (load_plain, store_stochastic),
    "stochastic_fp16": (load_plain, store_stochastic_fp16),
    "residual": (load_residual, store_residual),
    "copy": (load_copy, store_copy),
    "packed": (load_packed, store_packed),
}
