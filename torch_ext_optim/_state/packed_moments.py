"""Both of Adam's moments in one 16-bit word. docs/checkpoints.md specifies it, and it can never change.

Bit 15 is the sign of m. Bits 14 to 9 are c, with abs(m) = (32 / (64 - c) - 0.5) * sqrt(v). Bits 8 to 0
are q, and v is the fp32 whose bits are (q << 21) + (31 << 23).
"""

import torch
from torch import Tensor

from .formats import Format, Slot, halfway
from .noise import Draw

_LEAST_SQUARE_BITS = 31 << 23
_LEAST_SQUARE, _GREATEST_SQUARE = 2.0**-96, 1.75 * 2.0**31


class _PackedMoments(Format):
    name = "packed"
    slot = Slot("packed_moments", torch.bfloat16, raw=True)
    stochastic = True
    needs_exact_arithmetic = False  # Six bits cannot show the difference, and a GPU cannot afford it.
    # Its square is just under the greatest v. If v saturated while m went on growing, so would the steps.
    greatest_grad = 60_000
    holds = ("exp_avg", "exp_avg_sq")

    def decode(self, stored: list[Tensor]) -> list[Tensor]:
        word = stored[0].int()
        square = (word & 511).bitwise_left_shift_(21).add_(_LEAST_SQUARE_BITS).view(torch.float32)
        code = (word & 63 * 512).float()  # 512 c
        mean = square.sqrt().mul_(code).div_(code.sub_(64 * 512).mul_(-2))
        return [mean.copysign_(stored[0]), square]

    def encode(self, values: list[Tensor], draw: Draw) -> list[Tensor]:
        mean, square = (value.float() for value in values)
        square.nan_to_num_(_GREATEST_SQUARE).clamp_(_LEAST_SQUARE, _GREATEST_SQUARE)
        bits = square.view(torch.int32).add_(draw(1, 21)).bitwise_and_(-(1 << 21))
        root = square.sqrt()
        word = bits.sub_(_LEAST_SQUARE_BITS).bitwise_right_shift_(21)
        word.add_(mean.view(torch.int32) >> 31, alpha=0x8000)

        # `level` is (abs(m) / sqrt(v) + 0.5) / 32, and code c stands for the level 1 / (64 - c).
        # Choose at random between the two nearest codes, so that their mean level is `level`.
        level = mean.abs_().div_(root).add_(0.5).mul_(1 / 32).nan_to_num_(1.0).clamp_(max=1.0)
        lower = torch.reciprocal(level, out=root).floor_()
        chance = level.mul_(lower + 1).sub_(1).mul_(lower)
        takes_lower = chance.mul_(1 << 23).gt_(draw(0, 23))
        code = takes_lower.sub_(lower).add_(63).clamp_(min=0)
        return [word.add_(code.int(), alpha=512)]

    def nearest(self, mean: Tensor, square: Tensor) -> Tensor:
        """The words for moments from another format. If v is too large, m shrinks too, to keep the step."""
        mean, square = mean.float(), square.to(torch.float32, copy=True)
        shrink = (_GREATEST_SQUARE / square).clamp_(max=1).sqrt_()
        return self.encode([mean * shrink, square], halfway)[0]


PACKED_MOMENTS = _PackedMoments()
