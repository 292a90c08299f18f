"""Working copies of a block's lists, each in one tensor."""

import threading
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ..._tensors.memory_layout import Form, is_opaque
from ..._torch_private import views_like, without_torch_function

CPU_BLOCK = 1 << 19

_Key = tuple[str, torch.dtype]


class Packed(NamedTuple):
    """A list of tensors in one run of memory, so that one op can work on them all."""

    whole: Tensor  # Flat, or for a list of one, that one.
    views: list[Tensor]


class _Buffers(threading.local):
    """Shared by a thread's optimizers, and kept between steps, since new memory has to fault in."""

    def __init__(self) -> None:
        self.by_key: dict[_Key, Tensor] = {}


_buffers = _Buffers()


class Pool:
    """One runner's views of the CPU's buffers. A view costs more to make than a small tensor to update."""

    def __init__(self, tensors: int) -> None:
        self._most_rows = 4 * tensors + 16  # Sparse gradients make ever new blocks.
        self._rows = 0
        self._thread = _buffers.by_key
        self._by_forms: dict[tuple[Form, ...], dict[_Key, Packed]] = {}

    def lists_for(self, forms: tuple[Form, ...]) -> dict[_Key, Packed]:
        if self._rows > self._most_rows or self._thread is not _buffers.by_key:
            self._by_forms, self._rows, self._thread = {}, 0, _buffers.by_key
        lists = self._by_forms.get(forms)
        if lists is None:
            lists = self._by_forms[forms] = {}
            self._rows += len(forms)
        return lists


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if len(targets) == 1:
        targets[0].copy_(sources[0])
    else:
        torch._foreach_copy_(targets, sources)


class Scratch:
    """A pool is for blocks of CPU memory, while no op is intercepted."""

    def __init__(self, like: list[Tensor], forms: Sequence[Form], pool: Pool | None) -> None:
        self._like, self._forms, self._pooled = like, forms, pool is not None
        self._packed = pool.lists_for(tuple(forms)) if pool else {}

    def load(self, name: str, tensors: list[Tensor], dtype: torch.dtype, copy: bool = False) -> Packed:
        """The tensors as `dtype`, until this name is loaded again.

        A lone tensor that has the dtype is returned itself, unless `copy` is set.
        """
        needs_copy = copy or tensors[0].dtype is not dtype
        if len(tensors) == 1 and not (needs_copy and self._pooled) and not is_opaque(tensors[0]):
            whole = tensors[0].to(dtype, copy=copy)
            return Packed(whole, [whole])
        packed = self.reserve(name, dtype)
        copy_all(packed.views, tensors)
        return packed

    def reserve(self, name: str, dtype: torch.dtype) -> Packed:
        """Room for a list, holding anything."""
        key = name, dtype
        if key not in self._packed:
            # Plain tensors, whatever the block's are: any later step may get them.
            with torch.inference_mode(False), without_torch_function():
                whole = self._allocate(key)
                views = self._views(whole)
            self._packed[key] = Packed(views[0] if len(views) == 1 else whole, views)
        return self._packed[key]

    def split(self, whole: Tensor) -> list[Tensor]:
        """The views that go with a tensor that is like a list's `whole`."""
        for packed in self._packed.values():
            if packed.whole is whole:
                return packed.views
        return [whole] if len(self._forms) == 1 else self._views(whole)

    def as_whole(self, flat: Tensor) -> Tensor:
        return self._views(flat)[0] if len(self._forms) == 1 else flat

    def _views(self, flat: Tensor) -> list[Tensor]:
        if len(self._forms) > 1 and not any(form.strides for form in self._forms):
            return views_like(flat, self._like)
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
        if key not in _buffers.by_key or len(_buffers.by_key[key]) < size:
            length = -(-max(size, 1) // CPU_BLOCK) * CPU_BLOCK
            _buffers.by_key[key] = torch.empty(length, dtype=key[1], device=device)
        return _buffers.by_key[key][:size]
