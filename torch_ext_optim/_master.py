"""How an fp32 master weight is kept beside a 16-bit parameter. `triton_kernels/formats.py` is the twin.

In both formats all-zero state is valid, and a weight that the user overwrites wins over its master.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor


class MasterFormat(ABC):
    name: str
    key: str
    saved_dtype: torch.dtype  # The dtype in the optimizer's state.
    dtype: torch.dtype  # The dtype as which `decode` and `encode` see those bytes.

    @abstractmethod
    def decode(self, param: Tensor, stored: Tensor) -> Tensor:
        """The fp32 weight, in a new tensor."""

    @abstractmethod
    def encode(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The values for the parameter and for the stored tensor."""


class _Residual(MasterFormat):
    """bf16: the master's bits are the parameter's, shifted up, plus a signed 16-bit residual.

    Ties round away from zero, since ties to even would need 65,537 residual values.
    """

    name = "residual"
    key = "master_residual"
    # gloo and NCCL cannot carry int16, and `torch.optim` would cast it to the parameter's dtype.
    saved_dtype = torch.bfloat16
    dtype = torch.int16

    def decode(self, param: Tensor, stored: Tensor) -> Tensor:
        weight = param.float()
        # A stale residual would turn a zero or an infinity into NaN.
        magnitude = param.view(torch.int16) & 0x7FFF
        usable = torch.minimum(magnitude, 0x7F80 - magnitude).clamp_(0, 1)  # Faster than comparisons.
        weight.view(torch.int32).add_(usable.mul_(stored))
        return weight

    def encode(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        # Rounding would carry some NaN patterns into the sign, so all become the usual one.
        bits = weight.nan_to_num(torch.nan, torch.inf, -torch.inf).view(torch.int32)
        residual = bits.to(torch.int16)
        return bits.add_(0x8000).bitwise_right_shift_(16).to(torch.int16).view(torch.bfloat16), residual


class _Copy(MasterFormat):
    """fp16: a whole fp32 copy, trusted wherever it still rounds to the parameter."""

    name = "copy"
    key = "master_weight"
    saved_dtype = dtype = torch.float32

    def decode(self, param: Tensor, stored: Tensor) -> Tensor:
        return torch.where(stored.to(param.dtype) == param, stored, param)

    def encode(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return weight.half(), weight


FORMATS: dict[torch.dtype, MasterFormat] = {torch.bfloat16: _Residual(), torch.float16: _Copy()}
MASTER_KEYS = tuple(master.key for master in FORMATS.values())


def master_format(param: Tensor, master_weights: bool) -> MasterFormat | None:
    return FORMATS.get(param.dtype) if master_weights else None
