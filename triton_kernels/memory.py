"""Loads and stores of one block at a raw address.

`span` is (the block's first element, the lanes' offsets, the number of lanes in range).
`ACCESS` is a sum of the flags below.
"""

import triton
import triton.language as tl

WIDE = tl.constexpr(1)  # The block is full and its address is a multiple of 16.
EVICT_LOADS_FIRST = tl.constexpr(2)
STREAM_STORES = tl.constexpr(4)
# A wide access moves four elements, even of a 16-bit tensor, which could move eight. Threads then hold the
# same elements of 16-bit and fp32 tensors. Otherwise Triton regroups the values through shared memory.
FOUR_ELEMENTS = tl.constexpr(8)

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _pointers(address: tl.tensor, span: tl.tuple, DTYPE: tl.constexpr, ACCESS: tl.constexpr) -> tl.tensor:
    base = address.to(tl.pointer_type(DTYPE))
    if WIDE & ACCESS:
        alignment: tl.constexpr = 8 if FOUR_ELEMENTS & ACCESS and DTYPE.primitive_bitwidth == 16 else 16
        base = tl.multiple_of(base, alignment)
    return base + span[0] + span[1]


@triton.jit
def load(address: tl.tensor, span: tl.tuple, DTYPE: tl.constexpr, ACCESS: tl.constexpr) -> tl.tensor:
    pointers = _pointers(address, span, DTYPE, ACCESS)
    policy: tl.constexpr = "evict_first" if EVICT_LOADS_FIRST & ACCESS else ""
    # A mask, even one that is always true, would break a 128-bit access into scalar ones.
    if WIDE & ACCESS:
        values = tl.load(pointers, eviction_policy=policy)
    else:
        values = tl.load(pointers, mask=span[1] < span[2], other=0.0, eviction_policy=policy)
    return values


@triton.jit
def narrow(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round to the nearest `DTYPE`, ties to even."""
    if DTYPE.primitive_bitwidth == 16 and values.dtype.is_fp64():
        values = values.to(tl.float32)
    if _INTERPRETED and DTYPE.is_bf16():
        # The interpreter's own conversion truncates.
        bits = values.to(tl.int32, bitcast=True)
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        narrowed = tl.where(values != values, 0x7FC0, nearest).to(tl.int16).to(DTYPE, bitcast=True)
    else:
        narrowed = values.to(DTYPE)
    return narrowed


@triton.jit
def at_most(values: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """NaN becomes the limit too."""
    if _INTERPRETED:  # Unlike a GPU, the interpreter of Triton 3.6 keeps NaN in a minimum.
        values = tl.where(values != values, LIMIT, values)
    return tl.minimum(values, LIMIT)


@triton.jit
def widen(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if values.dtype.is_bf16():
        # A shift is all that a GPU does here, and the interpreter's own conversion loses subnormals.
        values = (values.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return values.to(DTYPE)


@triton.jit
def store(
    address: tl.tensor, span: tl.tuple, values: tl.tensor, DTYPE: tl.constexpr, ACCESS: tl.constexpr
) -> None:
    pointers = _pointers(address, span, DTYPE, ACCESS)
    modifier: tl.constexpr = ".cs" if STREAM_STORES & ACCESS else ""
    if WIDE & ACCESS:
        tl.store(pointers, narrow(values, DTYPE), cache_modifier=modifier)
    else:
        tl.store(pointers, narrow(values, DTYPE), mask=span[1] < span[2], cache_modifier=modifier)


@triton.jit
def load_or(address: tl.tensor, default: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """The value at each address, or the default where the address is 0."""
    address = address.to(tl.int64)
    return tl.load(address.to(tl.pointer_type(DTYPE)), mask=address != 0, other=default)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    """An fp64 argument, which travels as an integer: Triton would pass a float as fp32."""
    return bits.to(tl.int64).to(tl.float64, bitcast=True)
