"""Working copies of a block's lists of tensors. Each list is packed into one tensor, so one op serves it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ..._tensors.memory_layout import Form, is_opaque
from ..._torch_private import views_like, without_torch_function

_Key = tuple[str, torch.dtype]  # What a working copy is for, and its dtype.
Buffers = dict[_Key, Tensor]


class Packed(NamedTuple):
    """A list of tensors in one run of memory, so that one op can work on them all."""

    whole: Tensor  # Flat, unless the list has one tensor: then it is that tensor's view.
    views: list[Tensor]


class Pool(NamedTuple):
    """The memory and the views that a CPU batch reuses on every step.

    Making a view costs more than updating a small tensor. All batches of one kind share the buffers.
    """

    buffers: Buffers
    lists_by_block: dict[tuple[Form, ...], dict[_Key, Packed]]


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if len(targets) == 1:  # A wrapper subclass, which always comes alone, may know no foreach op.
        targets[0].copy_(sources[0])
    else:
        torch._foreach_copy_(targets, sources)


class Scratch:
    """Room for one block's working copies."""

    def __init__(
        self, like: list[Tensor], forms: Sequence[Form], pool: Pool | None, lone_pool: Pool | None = None
    ) -> None:
        """A lone tensor needs no views, so it is not worth lasting memory. `lone_pool` lasts for one step."""
        self._like, self._forms = like, forms
        self._pool = pool if len(forms) > 1 else lone_pool
        self._packed = self._pool.lists_by_block.setdefault(tuple(forms), {}) if self._pool else {}

    def load(self, name: str, tensors: list[Tensor], dtype: torch.dtype, copy: bool = False) -> Packed:
        """The tensors as `dtype`, until this name is loaded again.

        A lone tensor that has the dtype is returned itself, unless `copy` is set.
        """
        is_lone = len(tensors) == 1 and not is_opaque(tensors[0])
        if is_lone and (self._pool is None or (tensors[0].dtype is dtype and not copy)):
            whole = tensors[0].to(dtype, copy=copy)
            return Packed(whole, [whole])
        packed = self.reserve(name, dtype)
        copy_all(packed.views, tensors)
        return packed

    def reserve(self, name: str, dtype: torch.dtype) -> Packed:
        """Uninitialised room for a list."""
        key = name, dtype
        if key not in self._packed:
            # A later step may get these, so they must not take on this one's subclass or inference mode.
            with torch.inference_mode(False), without_torch_function():
                whole = self._allocate(key)
                views = self._views(whole)
            self._packed[key] = Packed(views[0] if len(views) == 1 else whole, views)
        return self._packed[key]

    def split(self, whole: Tensor) -> list[Tensor]:
        """A view for each of the block's tensors, of a tensor that is laid out like a `Packed.whole`."""
        for packed in self._packed.values():
            if packed.whole is whole:
                return packed.views
        return [whole] if len(self._forms) == 1 else self._views(whole)

    def as_whole(self, flat: Tensor) -> Tensor:
        """A flat tensor, in memory order, shaped like a `Packed.whole`."""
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
        buffers = self._pool.buffers if self._pool else {}
        if key not in buffers or len(buffers[key]) < size:
            # Views keep an outgrown buffer alive, so pooled buffers grow in few, doubling steps.
            length = 1 << (size - 1).bit_length() if self._pool else size
            buffers[key] = torch.empty(length, dtype=key[1], device=device)
        return buffers[key][:size]
