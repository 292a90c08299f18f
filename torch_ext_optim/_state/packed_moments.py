"""Both of Adam's moments in one 16-bit word. docs/checkpoints.md specifies it, and it can never change.

Bit 15 is the sign of m. Bits 14 to 9 are c, with abs(m) = (32 / (64 - c) - 0.5) * sqrt(v). Bits 8 to 0
are q, and v is the fp32 whose bits are (q << 21) + (31 << 23).
"""

import torch
from torch import Tensor

from .formats import Format, Slot
from .noise import Draw

_LEAST_SQUARE_BITS = 31 << 23
_LEAST_SQUARE, _GREATEST_SQUARE = 2.0**-96, 1.75 * 2.0**31


class _PackedMoments(Format):
    name = "packed"
    slot = Slot("packed_moments", torch.bfloat16, raw=True)
    stochastic = True
    needs_exact_arithmetic = False  # Six bits cannot show the difference, and a GPU cannot afford it.
    holds = ("exp_avg", "exp_avg_sq")

    def decode(self, stored: list[Tensor]) -> list[Tensor]:
        word = stored[0].int()
        square = _square_of(word & 511)
        code = (word >> 9).bitwise_and_(63).float()
        mean = square.sqrt().mul_(code).div_(code.mul_(-2).add_(128))
        mean.view(torch.int32).bitwise_or_(word.bitwise_and_(-0x80000000))
        return [mean, square]

    def encode(self, values: list[Tensor], draw: Draw) -> list[Tensor]:
        mean, square = (value.float() for value in values)
        word = square.nan_to_num_(_GREATEST_SQUARE).clamp_(_LEAST_SQUARE, _GREATEST_SQUARE).view(torch.int32)
        word.add_(draw(1, 21)).sub_(_LEAST_SQUARE_BITS).bitwise_right_shift_(21)
        sign = (mean.view(torch.int32) >> 16).bitwise_and_(0x8000)

        # The levels are 1 / k. Choose between the two around `level`, so that they average to it.
        level = mean.abs_().div_(_square_of(word).sqrt_()).mul_(1 / 32).add_(1 / 64)
        level.nan_to_num_(1.0).clamp_(max=1.0)
        lower = level.reciprocal().floor_()
        chance = level.mul_(lower + 1).sub_(1).mul_(lower)
        takes_lower = chance.mul_(1 << 23).gt_(draw(0, 23))
        code = takes_lower.sub_(lower).add_(63).clamp_(min=0).int()
        return [word.add_(code, alpha=512).bitwise_or_(sign).to(torch.int16)]


def _square_of(code: Tensor) -> Tensor:
    return (code << 21).add_(_LEAST_SQUARE_BITS).view(torch.float32)


PACKED_MOMENTS = _PackedMoments()
