"""The noise of stochastic rounding. `_state/noise.py` is its twin, and describes it."""

import triton
import triton.language as tl

SPREAD = tl.constexpr(0x2C1B3C6D)
MIXERS = tl.constexpr((0x7FEB352D, 0x297A2D39, 0x1B873593, 0x45D9F3B5, 0x27D4EB2F))
STRIDES = tl.constexpr((0x6A09E667, 0x3EC05657, 0x61C88647, 0x4498517B, 0x6E1EF25B))


@triton.jit
def phases(seed: tl.tensor, span: tl.tuple) -> tl.tensor:
    mixed = (span[0].to(tl.int32) * SPREAD + seed) + span[1] * SPREAD
    return mixed ^ (mixed >> 16)


@triton.jit
def draw(noise: tl.tuple, STREAM: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Integers below 2**BITS. `noise` is (the elements' phases, the step)."""
    bits = noise[0] * MIXERS[STREAM] + noise[1] * STRIDES[STREAM]
    return (bits.to(tl.uint32, bitcast=True) >> (32 - BITS)).to(tl.int32, bitcast=True)
