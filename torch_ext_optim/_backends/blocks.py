"""Cut parallel lists of tensors into blocks of bounded size."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._layout import is_dense

Columns = list[list[Tensor]]


@dataclass(frozen=True, eq=False)
class Form:
    """How a working copy of a tensor is laid out. Equal forms are one object, which hashes fast."""

    shape: torch.Size
    strides: tuple[int, ...] | None  # None if contiguous.
    size: int


def form_of(tensor: Tensor) -> Form:
    # Ops between tensors whose elements are in different orders are several times slower.
    return _form(tensor.shape, None if tensor.is_contiguous() or not is_dense(tensor) else tensor.stride())


@functools.lru_cache(maxsize=4096)
def _form(shape: torch.Size, strides: tuple[int, ...] | None) -> Form:
    return Form(shape, strides, shape.numel())


class Block(NamedTuple):
    rows: slice  # Where its tensors come from in the lists that were cut.
    columns: Columns
    forms: Sequence[Form]


def blocks(columns: Columns, forms: Sequence[Form], limit: int | None) -> Iterator[Block]:
    """At most `limit` elements a column. Small tensors travel together, and a large one alone, as views."""

    def between(start: int, stop: int) -> Block:
        return Block(slice(start, stop), [column[start:stop] for column in columns], forms[start:stop])

    if limit is None:
        yield Block(slice(None), columns, forms)
        return
    start = filled = 0
    for row, form in enumerate(forms):
        filled += form.size
        if filled <= limit:
            continue
        if row > start:
            yield between(start, row)
        start, filled = row, form.size
        if form.size > limit:
            for piece in _pieces([column[row] for column in columns], limit):
                yield Block(slice(row, row + 1), [[tensor] for tensor in piece], [form_of(piece[0])])
            start, filled = row + 1, 0
    if start < len(forms):
        yield between(start, len(forms))


def _pieces(tensors: Sequence[Tensor], limit: int) -> Iterator[Sequence[Tensor]]:
    first = tensors[0]
    if first.numel() <= limit:
        yield tensors
        return
    # Cutting the dimension that moves slowest through memory keeps the pieces dense.
    dim = max((dim for dim in range(first.dim()) if first.size(dim) > 1), key=first.stride)
    longest = max(1, limit * first.size(dim) // first.numel())
    cuts = -(-first.size(dim) // longest)
    for piece in zip(*(tensor.tensor_split(cuts, dim) for tensor in tensors)):
        yield from _pieces(piece, limit)
