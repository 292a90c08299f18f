"""How values become stored tensors, and back. The Triton and C kernels have twins, named `formats`.

In every format, state that is all zeros is valid. If the user overwrites a weight, the new value counts, and
not the old master.
"""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .noise import Draw


class Slot(NamedTuple):
    """A tensor in a parameter's state, with the parameter's shape."""

    key: str
    dtype: torch.dtype | None  # None means that it is made in the parameter's dtype, and may keep any other.
    # A raw slot holds int16 bits. The tensor is labelled bf16, since gloo and NCCL cannot carry int16.
    raw: bool = False

    def bits(self, tensor: Tensor) -> Tensor:
        return tensor.view(torch.int16) if self.raw else tensor


class Format:
    """The plain format: each value is a tensor, rounded to its dtype's nearest."""

    name: ClassVar[str] = "plain"  # Its key among the kernels' formats.
    slot: ClassVar[Slot | None] = None  # Stored beside the weight, or in place of all the rule's states.
    stochastic: ClassVar[bool] = False
    needs_exact_arithmetic: ClassVar[bool] = True
    # If state in this format cannot follow larger gradients, finite ones are clamped to this, after L2 decay.
    greatest_grad: ClassVar[int | None] = None

    def decode(self, stored: list[Tensor]) -> list[Tensor]:
        """The values, which may be changed in place. A format without a slot is given widened tensors."""
        return stored

    def encode(self, values: list[Tensor], draw: Draw) -> list[Tensor]:
        """What to copy to the stored tensors. It may overwrite `values`."""
        return values


class _Stochastic(Format):
    """bf16, rounded up or down at random, so that the mean is the value."""

    name = "stochastic"
    stochastic = True

    def encode(self, values: list[Tensor], draw: Draw) -> list[Tensor]:
        return [
            _bits_of(value).add_(draw(stream, 16)).bitwise_and_(-0x10000).view(torch.float32)
            for stream, value in enumerate(values)
        ]


class _StochasticFp16(Format):
    """The same for fp16, whose range is narrow enough that both its ends need care.

    Below 2**-14, fp16's spacing stops shrinking and fp32's does not. So a magnitude x is lifted to
    x + max(x, 2**-14), where fp16 always drops the last 13 bits. Beyond the largest finite value there is no
    upper neighbour, so such a value is rounded to the nearest.
    """

    name = "stochastic_fp16"
    stochastic = True

    def encode(self, values: list[Tensor], draw: Draw) -> list[Tensor]:
        (value,), limits = values, torch.finfo(torch.float16)
        magnitude = value.abs()
        in_range = magnitude.clamp(max=limits.max)
        excess = magnitude.sub_(in_range)  # This also carries infinity and NaN past the rounding.
        lifted = in_range.clamp(min=limits.smallest_normal).add_(in_range)
        lifted.view(torch.int32).add_(draw(0, 13)).bitwise_and_(-(1 << 13))
        rounded = torch.minimum(lifted - limits.smallest_normal, lifted.mul_(0.5), out=in_range)
        return [rounded.add_(excess).copysign_(value)]


class _Residual(Format):
    """A bf16 weight's master: its bits are the parameter's, shifted up, plus a signed 16-bit residual.

    Ties round away from zero, since ties to even would need 65,537 residual values.
    """

    name = "residual"
    slot = Slot("master_residual", torch.bfloat16, raw=True)

    def decode(self, stored: list[Tensor]) -> list[Tensor]:
        param, residual = stored
        weight = param.float()
        # If the user has set a weight to zero or infinity, adding its old residual could make it NaN.
        magnitude = param.view(torch.int16) & 0x7FFF
        usable = torch.minimum(magnitude, 0x7F80 - magnitude).clamp_(0, 1)  # Faster than comparisons.
        weight.view(torch.int32).add_(usable.mul_(residual))
        return [weight]

    def encode(self, values: list[Tensor], draw: Draw) -> list[Tensor]:
        bits = _bits_of(values[0])
        residual = bits.to(torch.int16)
        return [bits.add_(0x8000).bitwise_right_shift_(16).to(torch.int16).view(torch.bfloat16), residual]


class _Copy(Format):
    """An fp16 weight's master: a whole fp32 copy, trusted wherever it still rounds to the parameter."""

    name = "copy"
    slot = Slot("master_weight", torch.float32)

    def decode(self, stored: list[Tensor]) -> list[Tensor]:
        param, master = stored
        return [torch.where(master.to(param.dtype) == param, master, param)]

    def encode(self, values: list[Tensor], draw: Draw) -> list[Tensor]:
        return [values[0].half(), values[0]]


def _bits_of(value: Tensor) -> Tensor:
    # Rounding would turn some NaN patterns into numbers, so every NaN becomes the usual one first.
    return value.float().nan_to_num_(torch.nan, torch.inf, -torch.inf).view(torch.int32)


def halfway(stream: int, bits: int) -> Tensor:
    """A `Draw` that gives half its range in place of noise, so that a format rounds to the nearest."""
    return torch.full((), 1 << (bits - 1), dtype=torch.int32, device="cpu")


PLAIN, STOCHASTIC = Format(), _Stochastic()
STOCHASTIC_WEIGHTS: dict[torch.dtype, Format] = {torch.bfloat16: STOCHASTIC, torch.float16: _StochasticFp16()}
MASTERS: dict[torch.dtype, Format] = {torch.bfloat16: _Residual(), torch.float16: _Copy()}
