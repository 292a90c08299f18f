"""Questions about how tensors lie in memory."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

_NO_DISPATCH = Tensor.__torch_dispatch__


def is_addressable(tensor: Tensor) -> bool:
    """Whether the tensor's elements are ordinary memory that starts at `data_ptr()`."""
    return (
        type(tensor).__torch_dispatch__ is _NO_DISPATCH
        and tensor.layout is torch.strided
        and tensor.device.type not in ("meta", "xla", "lazy")
        and not torch._is_functional_tensor(tensor)
    )


def addresses(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one run of memory, in any order of the dimensions."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def same_order(tensor: Tensor, other: Tensor) -> bool:
    """Whether two tensors of one shape keep each element at the same offset."""
    if tensor.is_contiguous():
        return other.is_contiguous()
    return all(a == b or size == 1 for a, b, size in zip(tensor.stride(), other.stride(), tensor.shape))


def repeats_elements(tensor: Tensor) -> bool:
    """Whether the tensor is expanded, so that several elements are one memory location."""
    if tensor.is_contiguous():
        return False
    return any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape))


def without_repeats(tensor: Tensor) -> Tensor:
    """A view that has each memory location of an expanded tensor once."""
    if tensor.layout is not torch.strided or not repeats_elements(tensor):
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def extent(tensor: Tensor) -> int:
    """The bytes from the start of the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return (
        1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    ) * tensor.itemsize


def storage_was_freed(tensor: Tensor) -> bool:
    needed = extent(tensor)
    return (
        needed > 0 and tensor.untyped_storage().nbytes() < needed + tensor.storage_offset() * tensor.itemsize
    )


def overlapping_runs(tensors: Sequence[Tensor]) -> list[list[int]]:
    """The positions of the tensors whose address ranges run into one another, a list for each run."""
    starts = addresses(tensors)
    runs: list[list[int]] = []
    run: list[int] = []
    end = 0
    for position in sorted(range(len(tensors)), key=starts.__getitem__):
        size = extent(tensors[position])
        if not size:
            continue
        if starts[position] >= end:
            run = []
        run.append(position)
        end = max(end, starts[position] + size)
        if len(run) == 2:
            runs.append(run)
    return runs


def assign_waves(written: Sequence[Sequence[Tensor]]) -> list[int]:
    """Number the items so that any two that write the same memory run one after the other, in order."""
    owners = [item for item, tensors in enumerate(written) for _ in tensors]
    predecessors: dict[int, list[int]] = defaultdict(list)
    for run in overlapping_runs([tensor for tensors in written for tensor in tensors]):
        items = sorted({owners[position] for position in run})
        for earlier, later in pairwise(items):
            predecessors[later].append(earlier)
    waves = [0] * len(written)
    for item in sorted(predecessors):
        waves[item] = 1 + max(waves[earlier] for earlier in predecessors[item])
    return waves


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
