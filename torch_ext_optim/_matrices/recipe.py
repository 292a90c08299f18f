"""Where a parameter's matrices are, and how each is orthogonalised and scaled."""

import math
import reprlib
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from .arithmetic import method_for
from .error_bound import Step
from .newton_schulz import orthogonalise_

# For each `adjust_lr_fn`, the factor on the learning rate of a matrix with so many outputs and inputs.
RATE_FACTORS: dict[str | None, Callable[[int, int], float]] = {
    None: lambda outputs, inputs: math.sqrt(max(1, outputs / inputs)),
    "original": lambda outputs, inputs: math.sqrt(max(1, outputs / inputs)),
    "match_rms_adamw": lambda outputs, inputs: 0.2 * math.sqrt(max(outputs, inputs)),
    "spectral_unclamped": lambda outputs, inputs: math.sqrt(outputs / inputs),
}


class Recipe(NamedTuple):
    """A param group's choices. `Muon`'s docstring describes the keys of these names."""

    flatten: bool | None
    transposed: bool
    split_sizes: tuple[int, ...] | None
    steps: tuple[Step, ...]
    eps: float
    adjust_lr_fn: str | None

    def stacked_dims(self, shape: Sequence[int]) -> int:
        """How many leading dimensions only count matrices, as in a stack of experts."""
        return 0 if self.flatten else len(shape) - 2

    def stored_matrix(self, shape: Sequence[int]) -> tuple[int, int]:
        """The rows and columns of each matrix in such a tensor, before any transposing or splitting."""
        rows, *rest = shape[self.stacked_dims(shape) :]
        return rows, math.prod(rest)

    def split_dims(self, shape: Sequence[int]) -> range:
        """The dimensions of such a tensor along which `split_sizes` counts, if it is set."""
        rows = self.stacked_dims(shape)
        if self.split_sizes is None:
            return range(0)
        return range(rows + 1, len(shape)) if self.transposed else range(rows, rows + 1)

    def misfit(self, shape: Sequence[int]) -> str | None:
        """Why this recipe does not say where the matrices are in a tensor of this shape, if it does not."""
        if len(shape) < 2:
            return (
                f"it has shape {tuple(shape)}, and Muon steps only matrices. Put vectors in a param group "
                "with use_muon=False, as muon_groups(model) does. If DeepSpeed's ZeRO or FSDP1 has flattened "
                "the matrices, Muon cannot step them: use FSDP2"
            )
        if len(shape) > 2 and self.flatten is None:
            return (
                f"it has shape {tuple(shape)}, so its param group must set flatten. True suits a "
                "convolution: the first dimension by all the rest. False suits a stack of matrices in the "
                "last two"
            )
        rows, columns = self.stored_matrix(shape)
        outputs = columns if self.transposed else rows
        if self.split_sizes is not None and sum(self.split_sizes) != outputs:
            return f"split_sizes={reprlib.repr(self.split_sizes)} do not add up to its {outputs} outputs"
        return None

    def work(self, shape: Sequence[int]) -> int:
        """About how many multiplications a step of the iteration takes for a tensor of this shape."""
        matrices = math.prod(shape[: self.stacked_dims(shape)])
        return matrices * sum(short * short * (2 * long + short) for short, long in self._block_sides(shape))

    def iterates_in_16_bits(self, shape: Sequence[int], device: torch.device, dtype: torch.dtype) -> bool:
        """Whether all of such a tensor's blocks do. Raises RuntimeError if the device cannot iterate."""
        sides = set(self._block_sides(shape)) if math.prod(shape) else set()
        methods = [method_for(device, dtype, *each, self.steps) for each in sides]
        return bool(methods) and all(method.arithmetic.dtype.itemsize == 2 for method in methods)

    def _block_sides(self, shape: Sequence[int]) -> list[tuple[int, int]]:
        """The short side and the long side of each block of a matrix."""
        rows, columns = self.stored_matrix(shape)
        outputs, inputs = (columns, rows) if self.transposed else (rows, columns)
        return [(min(size, inputs), max(size, inputs)) for size in self.split_sizes or (outputs,)]

    def orthogonalise_(self, tensors: Tensor) -> None:
        """Orthogonalise and scale every matrix, in place. `tensors` is a contiguous stack of like tensors."""
        if not tensors.numel():
            return
        for blocks in self._blocks(tensors):
            factor = RATE_FACTORS[self.adjust_lr_fn](*blocks.shape[-2:])
            # The iteration commutes with transposing, and is fastest on matrices as they lie in memory.
            orthogonalise_(blocks.mT if self.transposed else blocks, self.steps, self.eps, factor)

    def _blocks(self, tensors: Tensor) -> Iterator[Tensor]:
        """Views whose last two dimensions are outputs by inputs. Adjacent blocks of a size share a view."""
        matrices = tensors.view(-1, *self.stored_matrix(tensors.shape[1:]))
        if self.transposed:
            matrices = matrices.mT
        if self.split_sizes is None:
            yield matrices
            return
        start = 0
        for size, equal_sizes in groupby(self.split_sizes):
            count = len(list(equal_sizes))
            yield matrices.narrow(1, start, count * size).unflatten(1, (count, size))
            start += count * size
