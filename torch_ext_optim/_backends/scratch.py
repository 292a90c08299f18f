"""Working copies of a block's columns, each in one tensor."""

import threading
from typing import NamedTuple

import torch
from torch import Tensor

from .blocks import unpack

CPU_BLOCK = 1 << 19
_MAX_VIEWS = 30_000  # About 20 MB. Gradients that come and go make ever new blocks.

_Key = tuple[int, torch.dtype]


class Packed(NamedTuple):
    whole: Tensor
    views: list[Tensor]  # Of `whole`, shaped as the block's tensors.


class _CpuPool(threading.local):
    """Kept between steps, since a view costs more to make than a small tensor costs to update."""

    def __init__(self) -> None:
        self.buffers: dict[_Key, Tensor] = {}
        self.by_shapes: dict[tuple[torch.Size, ...], dict[_Key, Packed]] = {}
        self.views = 0


_pool = _CpuPool()


class Scratch:
    def __init__(self, like: list[Tensor]) -> None:
        self._like = like
        self._packed: dict[_Key, Packed] = {}
        if len(like) > 1 and like[0].is_cpu:
            if _pool.views > _MAX_VIEWS:
                _pool.by_shapes, _pool.views = {}, 0
            self._packed = _pool.by_shapes.setdefault(tuple([tensor.shape for tensor in like]), {})

    def load(self, column: int, tensors: list[Tensor], dtype: torch.dtype, copy: bool = False) -> Packed:
        """The tensors as `dtype`, until this column is loaded again.

        A lone tensor that has the dtype is returned itself, unless `copy` is set.
        """
        if len(tensors) == 1:
            whole = tensors[0].to(dtype, copy=copy)
            return Packed(whole, [whole])
        if (column, dtype) not in self._packed:
            with torch.inference_mode(False):
                whole = self._allocate((column, dtype))
                self._packed[column, dtype] = Packed(whole, unpack(whole, self._like))
        packed = self._packed[column, dtype]
        torch._foreach_copy_(packed.views, tensors)
        return packed

    def _allocate(self, key: _Key) -> Tensor:
        size, device = sum(map(Tensor.numel, self._like)), self._like[0].device
        if device.type != "cpu":
            return torch.empty(size, dtype=key[1], device=device)
        if key not in _pool.buffers:
            _pool.buffers[key] = torch.empty(CPU_BLOCK, dtype=key[1], device=device)
        _pool.views += len(self._like)
        return _pool.buffers[key][:size]
