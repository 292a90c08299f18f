"""Working copies of a block's columns, each in one tensor."""

import functools
import threading
from itertools import accumulate

import torch
from torch import Tensor

from .._rules.base import Packed
from .blocks import Block, Form

CPU_BLOCK = 1 << 19

_Key = tuple[int, torch.dtype]


class _Buffers(threading.local):
    """Shared by a thread's optimizers, and kept between steps, since new memory has to fault in."""

    def __init__(self) -> None:
        self.by_key: dict[_Key, Tensor] = {}


_buffers = _Buffers()


class Pool:
    """One runner's views of the CPU's buffers. A view costs more to make than a small tensor to update."""

    def __init__(self, tensors: int) -> None:
        self._most_rows = 4 * tensors + 16  # Gradients that come and go make ever new blocks.
        self._rows = 0
        self._thread = _buffers.by_key
        self._by_forms: dict[tuple[Form, ...], dict[_Key, Packed]] = {}

    def columns_for(self, forms: tuple[Form, ...]) -> dict[_Key, Packed]:
        if self._rows > self._most_rows or self._thread is not _buffers.by_key:
            self._by_forms, self._rows, self._thread = {}, 0, _buffers.by_key
        columns = self._by_forms.get(forms)
        if columns is None:
            columns = self._by_forms[forms] = {}
            self._rows += len(forms)
        return columns


@functools.cache
def keep_temporaries_mapped() -> None:
    """Stop each block's temporaries from faulting in anew, which can make a step three times slower.

    glibc unmaps free memory beyond twice the largest allocation that it has seen freed. So free one.
    """
    torch.empty(4 * CPU_BLOCK, dtype=torch.float32, device="cpu")


class Scratch:
    """A pool is for at most `CPU_BLOCK` elements of CPU memory, while no op is intercepted."""

    def __init__(self, block: Block, pool: Pool | None) -> None:
        self._like, self._forms, self._pooled = block.columns[0], block.forms, pool is not None
        self._packed = pool.columns_for(tuple(block.forms)) if pool else {}

    def load(self, column: int, tensors: list[Tensor], dtype: torch.dtype, copy: bool = False) -> Packed:
        """The tensors as `dtype`, until this column is loaded again.

        A lone tensor that has the dtype is returned itself, unless `copy` is set.
        """
        needs_copy = copy or tensors[0].dtype is not dtype
        if len(tensors) == 1 and not (needs_copy and self._pooled):
            whole = tensors[0].to(dtype, copy=copy)
            return Packed(whole, [whole])
        packed = self.reserve(column, dtype)
        torch._foreach_copy_(packed.views, tensors)
        return packed

    def reserve(self, column: int, dtype: torch.dtype) -> Packed:
        """Room for a column, holding anything."""
        key = column, dtype
        if key not in self._packed:
            # Plain tensors, whatever the block's are: any later step may get them.
            with torch.inference_mode(False), torch._C.DisableTorchFunction():
                whole = self._allocate(key)
                views = self._views(whole)
            self._packed[key] = Packed(views[0] if len(views) == 1 else whole, views)
        return self._packed[key]

    def split(self, whole: Tensor) -> list[Tensor]:
        """The views that go with a tensor that is like a column's `whole`."""
        return [whole] if len(self._forms) == 1 else self._views(whole)

    def _views(self, flat: Tensor) -> list[Tensor]:
        if not any(form.strides for form in self._forms):
            return torch._utils._unflatten_dense_tensors(flat, self._like)
        starts = accumulate((form.size for form in self._forms), initial=0)
        parts = [flat[start : start + form.size] for start, form in zip(starts, self._forms)]
        return [
            part.as_strided(form.shape, form.strides) if form.strides else part.view(form.shape)
            for part, form in zip(parts, self._forms)
        ]

    def _allocate(self, key: _Key) -> Tensor:
        size, device = sum(form.size for form in self._forms), self._like[0].device
        if not self._pooled:
            return torch.empty(size, dtype=key[1], device=device)
        if key not in _buffers.by_key:
            _buffers.by_key[key] = torch.empty(CPU_BLOCK, dtype=key[1], device=device)
        return _buffers.by_key[key][:size]
