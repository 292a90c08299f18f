"""Cut parallel lists of tensors into blocks of bounded size, and pack a block into one tensor."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

Columns = list[list[Tensor]]


def blocks(columns: Columns, limit: int | None) -> Iterator[tuple[Sequence[int], Columns]]:
    """Yield (positions, columns) with at most `limit` elements a column.

    Small tensors travel together. A large one travels alone, as views.
    """
    if limit is None:
        yield range(len(columns[0])), columns
        return
    start = filled = 0
    for position, size in enumerate(map(Tensor.numel, columns[0])):
        if filled + size > limit and position > start:
            yield range(start, position), [column[start:position] for column in columns]
            start, filled = position, 0
        if size > limit:
            for piece in _pieces([column[position] for column in columns], limit):
                yield (position,), [[tensor] for tensor in piece]
            start = position + 1
        else:
            filled += size
    if start < len(columns[0]):
        yield range(start, len(columns[0])), [column[start:] for column in columns]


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


def pack(tensors: list[Tensor]) -> Tensor:
    """The tensors' elements in one tensor. A lone tensor is returned itself, not a copy."""
    return tensors[0] if len(tensors) == 1 else torch._utils._flatten_dense_tensors(tensors)


def unpack(packed: Tensor, like: list[Tensor]) -> list[Tensor]:
    """Views of a packed tensor, shaped as the tensors that went in."""
    return [packed] if len(like) == 1 else torch._utils._unflatten_dense_tensors(packed, like)
