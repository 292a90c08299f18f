"""Notice when tensors stop looking as they did, without keeping them alive."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._layout import addresses, is_addressable


def signature(tensor: Tensor, dtype: torch.dtype | None = None) -> Hashable:
    """All that a plan assumes of a tensor, other than its address."""
    strides = None if tensor.layout is not torch.strided or tensor.is_contiguous() else tensor.stride()
    kind = type(tensor).__torch_dispatch__, tensor.layout, tensor.is_neg()
    return kind, dtype or tensor.dtype, tensor.device, tensor.shape, strides


def _never(*tensors: Any) -> bool:
    return False


def _native_check(tensors: Sequence[Any]) -> Callable[..., bool]:
    """Dynamo's C++ test that tensors keep their type, dispatch keys, dtype, device, sizes and strides.

    It is about eight times faster than `signature`. It is private to torch, so it is only a shortcut.
    """
    if not all(tensor is not None and is_addressable(tensor) for tensor in tensors):
        return _never
    try:
        guards: Any = torch._C._dynamo.guards.TensorGuards
        return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (AttributeError, TypeError):
        return _never


class Watch:
    def __init__(
        self, signatures: list[Hashable], starts: list[int] | None = None, optional: bool = False
    ) -> None:
        distinct: dict[Hashable, Hashable] = {}
        self._signatures = [distinct.setdefault(each, each) for each in signatures]  # Few differ.
        self._starts = starts  # The addresses, if those matter.
        self._optional = optional  # Whether None may stand in for a tensor.
        self._shortcut: Callable[..., bool] = _never
        self.complete = True  # Whether none was None, the last time that they held.

    def holds(self, tensors: Sequence[Any]) -> bool:
        return self._signatures_hold(tensors) and (self._starts is None or addresses(tensors) == self._starts)

    def _signatures_hold(self, tensors: Sequence[Any]) -> bool:
        self.complete = True
        if self._shortcut(*tensors):
            return True
        for tensor, expected in zip(tensors, self._signatures, strict=True):
            if tensor is None and self._optional:
                self.complete = False
            elif not isinstance(tensor, Tensor) or signature(tensor) != expected:
                return False
        if self.complete:
            self._shortcut = _native_check(tensors)
        return True
