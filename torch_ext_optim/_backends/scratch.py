"""Working copies of a block's columns, each in one tensor."""

import functools
import threading
from itertools import accumulate

import torch
from torch import Tensor

from .._rules.base import Packed
from .blocks import Block, Form

CPU_BLOCK = 1 << 19
_MAX_VIEWS = 30_000  # About 20 MB. Gradients that come and go make ever new blocks.

_Key = tuple[int, torch.dtype]


class _CpuPool(threading.local):
    """Kept between steps: a view costs more than a small tensor's update, and new memory faults in."""

    def __init__(self) -> None:
        self.buffers: dict[_Key, Tensor] = {}
        self.by_forms: dict[tuple[Form, ...], dict[_Key, Packed]] = {}
        self.views = 0


_pool = _CpuPool()


@functools.cache
def keep_temporaries_mapped() -> None:
    """Stop each block's temporaries from faulting in anew, which can make a step three times slower.

    glibc unmaps free memory beyond twice the largest allocation that it has seen freed. So free one.
    """
    torch.empty(4 * CPU_BLOCK, dtype=torch.float32, device="cpu")


class Scratch:
    """`pooled` is for at most `CPU_BLOCK` elements of CPU memory, while no op is intercepted."""

    def __init__(self, block: Block, pooled: bool) -> None:
        self._like, self._forms, self._pooled = block.columns[0], block.forms, pooled
        self._packed: dict[_Key, Packed] = {}
        if pooled:
            if _pool.views > _MAX_VIEWS:
                _pool.by_forms, _pool.views = {}, 0
            known = _pool.by_forms.setdefault(tuple(block.forms), self._packed)
            if known is self._packed:
                _pool.views += len(block.forms)  # A key takes room even if it never gets a view.
            self._packed = known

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
        if key not in _pool.buffers:
            _pool.buffers[key] = torch.empty(CPU_BLOCK, dtype=key[1], device=device)
        _pool.views += len(self._forms)
        return _pool.buffers[key][:size]
