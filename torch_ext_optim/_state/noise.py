"""The noise of stochastic rounding. `triton_kernels/noise.py` is the twin. It is no part of any format.

Each element has a phase, hashed from its index and its parameter's position. A stream multiplies the phase
by one constant and adds the step times another, modulo 2**32. So elements are independent, and each one's
noise is spread more evenly over time than random numbers would be.
"""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

SPREAD = 0x2C1B3C6D
# One of each for the weight, and for each of a rule's states. As fractions of 2**32, the strides are
# far from simple ratios and from one another's multiples.
MIXERS = (0x7FEB352D, 0x297A2D39, 0x1B873593, 0x45D9F3B5, 0x27D4EB2F)
STRIDES = (0x6A09E667, 0x3EC05657, 0x61C88647, 0x4498517B, 0x6E1EF25B)

# From a stream's number and a number of bits, a new int32 tensor of integers with that many bits.
Draw = Callable[[int, int], Tensor]


def wrapped(value: int) -> int:
    """The int32 with the same low bits."""
    return (value + (1 << 31)) % (1 << 32) - (1 << 31)


def seed_of(position: int, first_element: int) -> int:
    """What to add to `index * SPREAD`, for a parameter's elements from `first_element` on."""
    mixed = (position + 1) * 0x9E3779B97F4A7C15 % (1 << 64)
    mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 % (1 << 64)
    return wrapped((mixed >> 32) + first_element * SPREAD)


def noise_for(sizes: list[int], seeds: list[int], step: float | Tensor, device: torch.device) -> Draw:
    """For tensors of these sizes, laid end to end. `step` is one count for all, or a vector of counts."""
    phases = torch.arange(sum(sizes), dtype=torch.int32, device=device).mul_(SPREAD)
    starts = accumulate(sizes, initial=0)
    offsets = [wrapped(seed - start * SPREAD) for seed, start in zip(seeds, starts)]
    torch._foreach_add_(phases.split(sizes), offsets)
    phases.bitwise_xor_(phases >> 16)
    if isinstance(step, Tensor):
        steps = step.long().int().unsqueeze(1).unbind()
        step = torch.cat([own.expand(size) for own, size in zip(steps, sizes)])

    def draw(stream: int, bits: int) -> Tensor:
        if isinstance(step, Tensor):
            advance = step * STRIDES[stream]
        else:
            advance = torch.full((), wrapped(int(step) * STRIDES[stream]), dtype=torch.int32, device=device)
        noise = advance.add(phases, alpha=MIXERS[stream])
        return noise.bitwise_right_shift_(32 - bits).bitwise_and_((1 << bits) - 1)

    return draw
