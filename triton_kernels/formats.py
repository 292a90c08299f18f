"""A load and a store for each way of keeping a weight. `_master.py` describes the formats."""

import triton
import triton.language as tl

from .memory import load, narrow, store, widen


@triton.jit
def load_plain(
    param: tl.tensor, master: tl.tensor, span: tl.tuple, DTYPE: tl.constexpr, ACCESS: tl.constexpr
) -> tl.tensor:
    return load(param, span, DTYPE, ACCESS)


@triton.jit
def store_plain(
    param: tl.tensor,
    master: tl.tensor,
    span: tl.tuple,
    weight: tl.tensor,
    DTYPE: tl.constexpr,
    ACCESS: tl.constexpr,
) -> None:
    store(param, span, weight, DTYPE, ACCESS)


@triton.jit
def load_residual(
    param: tl.tensor, master: tl.tensor, span: tl.tuple, DTYPE: tl.constexpr, ACCESS: tl.constexpr
) -> tl.tensor:
    high = load(param, span, tl.int16, ACCESS).to(tl.int32) << 16
    residual = load(master, span, tl.int16, ACCESS).to(tl.int32)
    magnitude = high & 0x7FFFFFFF
    finite_and_nonzero = (magnitude != 0) & (magnitude < 0x7F800000)
    return (high + tl.where(finite_and_nonzero, residual, 0)).to(tl.float32, bitcast=True)


@triton.jit
def store_residual(
    param: tl.tensor,
    master: tl.tensor,
    span: tl.tuple,
    weight: tl.tensor,
    DTYPE: tl.constexpr,
    ACCESS: tl.constexpr,
) -> None:
    bits = weight.to(tl.int32, bitcast=True)
    store(param, span, tl.where(weight != weight, 0x7FC0, (bits + 0x8000) >> 16), tl.int16, ACCESS)
    store(master, span, bits, tl.int16, ACCESS)


@triton.jit
def load_copy(
    param: tl.tensor, master: tl.tensor, span: tl.tuple, DTYPE: tl.constexpr, ACCESS: tl.constexpr
) -> tl.tensor:
    visible = widen(load(param, span, DTYPE, ACCESS), tl.float32)
    exact = load(master, span, tl.float32, ACCESS)
    return tl.where(widen(narrow(exact, DTYPE), tl.float32) == visible, exact, visible)


@triton.jit
def store_copy(
    param: tl.tensor,
    master: tl.tensor,
    span: tl.tuple,
    weight: tl.tensor,
    DTYPE: tl.constexpr,
    ACCESS: tl.constexpr,
) -> None:
    store(param, span, weight, DTYPE, ACCESS)
    store(master, span, weight, tl.float32, ACCESS)


FORMATS = {
    "plain": (load_plain, store_plain),
    "residual": (load_residual, store_residual),
    "copy": (load_copy, store_copy),
}
