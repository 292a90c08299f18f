"""The noise of stochastic rounding. The Triton and C kernels have twins. It is no part of any format.

An element's noise is a hash of its index in the parameter, the step's number and its gradient's bits. No
generator is involved, so replicas, shards and resumed runs all draw the same noise. The gradient is there
so that the noise does not repeat when a new optimizer starts counting from 1 again. The parameter's place
in the optimizer is left out, so that tied copies on two pipeline stages round alike.

Each value that an element stores has a stream of its own: the top bits of the hash times a constant.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..triton_kernels.layout import INDEX_STRIDE, MIXER, STEP_STRIDE, STREAM_MULTIPLIERS

# From a stream's number and a number of bits, an int32 tensor of integers with that many bits.
# The next draw may overwrite it.
Draw = Callable[[int, int], Tensor]


class Noise:
    """One step's noise as tensor ops, for one block after another. It keeps what the blocks can share.

    An element's *counter* is what is hashed: its gradient's bits, plus multiples of its index and step.
    """

    def __init__(self, device: torch.device) -> None:
        self._index_terms = torch.empty(0, dtype=torch.int32, device=device)
        # Given a Python number, an op would make an int32 tensor of it on every call.
        self._constant = functools.cache(lambda value: torch.full((), value, dtype=torch.int32, device="cpu"))

    def index_terms(self, size: int) -> Tensor:
        """What the indices from 0 to `size` add to their counters."""
        if len(self._index_terms) < size:
            indices = torch.arange(size, dtype=torch.int32, device=self._index_terms.device)
            self._index_terms = indices.mul_(INDEX_STRIDE)
        return self._index_terms[:size]

    def draws(self, counters: Tensor, spare: Tensor) -> Draw:
        """Overwrites both tensors, which have one shape. No op allocates, which would spoil the cache."""
        constant = self._constant

        def top_bits(values: Tensor, bits: int) -> Tensor:
            """torch has no unsigned shift of 32 bits."""
            torch.bitwise_right_shift(values, constant(32 - bits), out=spare)
            return spare.bitwise_and_(constant((1 << bits) - 1))

        def draw(stream: int, bits: int) -> Tensor:
            return top_bits(torch.mul(hashes, constant(STREAM_MULTIPLIERS[stream]), out=spare), bits)

        mixed = counters.bitwise_xor_(top_bits(counters, 16)).mul_(constant(MIXER))
        hashes = mixed.bitwise_xor_(top_bits(mixed, 17))
        return draw


def advance_counters_(counters: list[Tensor], elements: list[int], steps: list[float] | Tensor) -> None:
    """Move each tensor of counters on by its number of elements and of steps."""
    offsets = [count * INDEX_STRIDE for count in elements]
    if isinstance(steps, Tensor):
        torch._foreach_add_(counters, steps.long().int().mul_(STEP_STRIDE).unbind())
    else:
        offsets = [offset + int(step) * STEP_STRIDE for offset, step in zip(offsets, steps)]
    torch._foreach_add_(counters, list(map(_as_int32, offsets)))


def _as_int32(value: int) -> int:
    return (value + (1 << 31)) % (1 << 32) - (1 << 31)
