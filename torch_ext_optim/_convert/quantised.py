"""What the decoders of quantised state share."""

from collections.abc import Callable

from torch import Tensor

from .base import Unconvertible


def scale_blocks(values: Tensor, scales: Tensor, block_sizes: tuple[int, ...]) -> Tensor:
    """Multiply each block of the flat `values` by its scale, in place. The last block may be short."""
    count = values.numel()
    size = next((size for size in block_sizes if scales.shape == (-(count // -size),)), None)
    if size is None:
        raise Unconvertible(
            f"{count} quantised values have {scales.numel()} scales, "
            f"which does not fit blocks of {' or '.join(map(str, block_sizes))}"
        )
    whole = count // size
    values[: whole * size].view(whole, size).mul_(scales[:whole, None])
    values[whole * size :].mul_(scales[whole:])
    return values


def in_memory_order(tensor: Tensor) -> Tensor:
    """A flat view of a dense tensor, as a kernel that is given its address sees it."""
    return tensor.as_strided((tensor.numel(),), (1,))


def decode_locally(decode: Callable[..., Tensor], codes: Tensor, *others: Tensor) -> Tensor:
    """Each rank quantises its own shard, so a DTensor is decoded shard by shard."""
    if not hasattr(codes, "device_mesh"):
        return decode(codes, *others)
    from torch.distributed.tensor import DTensor  # Slow to import, and absent from some builds.

    assert isinstance(codes, DTensor)
    shards = [tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in (codes, *others)]
    return DTensor.from_local(
        decode(*shards), codes.device_mesh, codes.placements, shape=codes.shape, stride=codes.stride()
    )
