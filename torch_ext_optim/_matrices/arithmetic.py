"""Choose the precision and the form of the iteration: the fastest that `error_bound.py` shows to be safe.

Every choice goes by the device, the shape and torch's flags, and never by timing, so replicas choose alike.
"""

import functools
import warnings
from typing import Any, NamedTuple

import torch

from .._tensors.dtypes import at_least_fp32, widest_dtype
from .error_bound import Errors, Runs, Step, longest_safe_runs

_THIN = 32  # On a CPU, a matrix with no more rows or columns than this is faster in fp32 than in bf16.
# A further step of a run takes four small products, and a standard step takes one small and two long ones.
_GRAM_FORM_ABOVE = 1.5  # Columns for each row.
_REMEDY = "Give ns_coefficients a safety factor: for each step, use (a / 1.05, b / 1.05**3, c / 1.05**5)."


class Arithmetic(NamedTuple):
    """How a device multiplies matrices of one dtype."""

    dtype: torch.dtype
    rounding: float  # A product's relative error from 16-bit numbers: its result, factors or partial sums.
    longest_sum: int  # A longer sum is taken in blocks, because its error can grow with its length.

    def errors(self, short_side: int, long_side: int) -> Errors:
        per_term = torch.finfo(at_least_fp32(self.dtype)).eps / 2
        long = self.rounding + min(long_side, self.longest_sum) * per_term
        if long_side > self.longest_sum:  # The blocks are added up, and their total is rounded.
            long += long_side / self.longest_sum * per_term + torch.finfo(self.dtype).eps / 2
        return Errors(long, self.rounding + (short_side + 2) * per_term)


# cuBLAS may split a sum, and add up the parts in fp16. Eight roundings cover 16 parts.
FP16 = Arithmetic(torch.float16, rounding=8 * 2.0**-11, longest_sum=1 << 14)
BF16 = Arithmetic(torch.bfloat16, rounding=2.0**-8, longest_sum=1 << 14)
FP32 = Arithmetic(torch.float32, rounding=0.0, longest_sum=1 << 10)
FP64 = Arithmetic(torch.float64, rounding=0.0, longest_sum=1 << 14)
# `set_float32_matmul_precision` lets a device narrow both factors. TF32 may truncate them.
_NARROWED_FP32 = {"tf32": FP32._replace(rounding=2 * 2.0**-10), "bf16": FP32._replace(rounding=2 * 2.0**-8)}


class Method(NamedTuple):
    """How to iterate on matrices of one shape."""

    arithmetic: Arithmetic
    runs: Runs


def method_for(
    device: torch.device, dtype: torch.dtype, rows: int, columns: int, steps: tuple[Step, ...]
) -> Method:
    """The method for matrices that are stored as `dtype`. Raises RuntimeError if the device has none."""
    short_side, long_side = sorted((rows, columns))
    choices = (FP64,) if dtype is torch.float64 else arithmetics_of(device, short_side)
    method = _first_safe_method(choices, short_side, long_side, steps)
    if method is None:
        raise RuntimeError(f"No arithmetic on {device} is precise enough for Muon's iteration. {_REMEDY}")
    if device.type != "cpu" and dtype is not torch.float64 and method.arithmetic.dtype.itemsize > 2:
        warnings.warn(
            f"Muon iterates in {method.arithmetic.dtype} on {device}, which is many times slower than in 16 "
            f"bits, because there a rounding error could blow up. {_REMEDY} On NVIDIA GPUs, also leave "
            "allow_fp16_accumulation off.",
            stacklevel=1,
        )
    return method


@functools.lru_cache(maxsize=1024)
def _first_safe_method(
    choices: tuple[Arithmetic, ...], short_side: int, long_side: int, steps: tuple[Step, ...]
) -> Method | None:
    gram_form = long_side > _GRAM_FORM_ABOVE * short_side
    for arithmetic in choices:
        runs = longest_safe_runs(steps, arithmetic.errors(short_side, long_side), gram_form)
        if runs is not None:
            return Method(arithmetic, runs)
    return None


def arithmetics_of(device: torch.device, short_side: int) -> tuple[Arithmetic, ...]:
    """Those that the device has for matrices with this short side, the fastest first."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    fp32 = _NARROWED_FP32.get(backend.matmul.fp32_precision, FP32)
    wide = (fp32, FP64) if widest_dtype(device) is torch.float64 else (fp32,)
    if device.type == "cpu":
        return (BF16, *wide) if short_side > _THIN and _cpu_multiplies_bf16() else wide
    if device.type != "cuda" or torch.version.hip:  # AMD's MI200 takes fp16's subnormal numbers for zeros.
        return (BF16, *wide)
    # On NVIDIA GPUs, bf16 is too coarse for split sums, and so is fp16 if it is summed in fp16 throughout.
    return wide if backend.matmul.allow_fp16_accumulation else (FP16, *wide)


def _cpu_multiplies_bf16() -> bool:
    """Without bf16 instructions and oneDNN, bf16 products take tens of times as long as fp32's."""
    return _has_bf16_instructions() and bool(torch.backends.mkldnn.enabled)


@functools.cache
def _has_bf16_instructions() -> bool:
    torch_uses_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return (
        torch_uses_avx512
        and torch.backends.mkldnn.is_available()
        and torch.cpu.get_capabilities()["avx512_bf16"]
    )
