"""Reach the plain, real, local tensor behind a DTensor or a complex tensor."""

import sys
from typing import Any

import torch
from torch import Tensor


def is_dtensor(value: Any) -> bool:
    # The import is slow, and no DTensor can exist before it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def needs_unwrapping(param: Tensor, grad: Tensor | None) -> bool:
    return param.is_complex() or is_dtensor(param) or (grad is not None and grad.layout is not torch.strided)


def local(tensor: Any) -> Tensor:
    if not is_dtensor(tensor):
        return tensor
    shard = tensor._local_tensor
    # The result of an asynchronous collective is a wrapper too.
    return shard.wait() if hasattr(shard, "wait") else shard


def unwrap(tensor: Tensor) -> Tensor:
    """A view of the tensor's own memory."""
    tensor = local(tensor)
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def misplaced_grads(params: list[Any], grads: list[Any]) -> list[int]:
    """The indices of DTensor gradients that are placed unlike their parameters, such as partial sums."""
    module = sys.modules.get("torch.distributed.tensor")
    if module is None or module.DTensor not in map(type, grads):
        return []
    return [
        index
        for index, (param, grad) in enumerate(zip(params, grads))
        if is_dtensor(grad) and is_dtensor(param) and grad.placements != param.placements
    ]


def unwrap_grad(grad: Tensor) -> Tensor:
    """The gradient's values, matching `unwrap(param)`. It may be a copy, and sparse COO stays sparse."""
    grad = local(grad)
    if grad.is_sparse and not grad.is_complex():
        return grad.coalesce()
    if grad.layout is not torch.strided:
        grad = grad.to_dense()
    return unwrap(grad.resolve_conj())


def unwraps_to_view(grad: Tensor) -> bool:
    """Whether writing to `unwrap_grad(grad)` writes to the gradient."""
    return grad.layout is torch.strided and not local(grad).is_conj()
