"""What the decoders of quantised state share."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._tensors.unwrap import is_dtensor, local


def scale_blocks(values: Tensor, scales: Tensor, block_sizes: tuple[int, ...]) -> Tensor:
    """Multiply each block of the flat `values` by its scale, in place. The last block may be short."""
    count = values.numel()
    size = next((size for size in block_sizes if scales.shape == (-(count // -size),)), None)
    if size is None:
        raise ValueError(f"{count} quantised values have {scales.numel()} scales, not one for each block")
    whole = count // size
    values[: whole * size].view(whole, size).mul_(scales[:whole, None])
    values[whole * size :].mul_(scales[whole:])
    return values


def in_memory_order(tensor: Tensor) -> Tensor:
    """A flat view of a dense tensor, as a kernel that is given its address sees it."""
    return tensor.as_strided((tensor.numel(),), (1,))


def map_shard(recode: Callable[..., Tensor], first: Any, *others: Tensor) -> Tensor:
    """Each rank quantises its own shard, so a DTensor is decoded or encoded shard by shard."""
    values = recode(*map(local, (first, *others)))
    if not is_dtensor(first):
        return values
    mesh, placements = first.device_mesh, first.placements
    return type(first).from_local(values, mesh, placements, shape=first.shape, stride=first.stride())
