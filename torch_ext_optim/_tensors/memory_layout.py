"""How a tensor lies in memory."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat
from operator import add, ge, mul

import torch
from torch import Tensor, UntypedStorage

from .._torch_private import is_fake, is_transformed, is_zero_tensor

_NO_DISPATCH = Tensor.__torch_dispatch__


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a subclass decides what each op on the tensor means."""
    return type(tensor).__torch_dispatch__ is not _NO_DISPATCH


def is_opaque(tensor: Tensor) -> bool:
    """Whether it is a wrapper, such as a quantised weight, that may support no op but copying."""
    return is_wrapper(tensor) and not is_fake(tensor)


def is_addressable(tensor: Tensor) -> bool:
    """Whether the tensor's elements are ordinary memory."""
    return (
        not is_wrapper(tensor)
        and tensor.layout is torch.strided
        and tensor.device.type not in ("meta", "xla", "lazy")
        and not is_transformed(tensor)
        and not is_zero_tensor(tensor)
    )


def sample_of(tensor: Tensor, size: int = 64) -> Tensor:
    """A copy of evenly spaced elements, to recognise a tensor's value by. Empty if it is not addressable."""
    if not is_addressable(tensor):
        return torch.zeros(0)
    return tensor.detach().flatten()[:: tensor.numel() // size + 1].clone()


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
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.itemsize


def first_freed(tensors: Sequence[Tensor], extents: Sequence[int]) -> int | None:
    """The index of the first tensor whose storage is too small for it. All must have one dtype."""
    sizes = map(UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
    offsets = list(map(Tensor.storage_offset, tensors))
    ends = map(add, extents, map(mul, offsets, repeat(tensors[0].itemsize))) if any(offsets) else extents
    fits = list(map(ge, sizes, ends))
    if all(fits):
        return None
    return next((index for index, fit in enumerate(fits) if extents[index] and not fit), None)


@dataclass(frozen=True, eq=False)
class Form:
    """How a working copy of a tensor is laid out. Equal forms share an object, so they hash by identity."""

    shape: torch.Size
    strides: tuple[int, ...] | None  # None if contiguous.
    size: int


def form_of(tensor: Tensor) -> Form:
    # Ops between tensors whose elements are in different orders are several times slower.
    is_row_major = tensor.is_contiguous() or not is_dense(tensor)
    return form_with(tensor.shape, None if is_row_major else tensor.stride())


@functools.lru_cache(maxsize=4096)
def form_with(shape: tuple[int, ...], strides: tuple[int, ...] | None) -> Form:
    return Form(torch.Size(shape), strides, math.prod(shape))
