"""The parameter shapes that are timed. Only shapes matter to an optimizer, so no model is built."""

import math
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from . import muon

Shapes = list[tuple[int, ...]]

# The most that a workload's name may ask for.
MAX_TENSORS, MAX_ELEMENTS = 100_000, 100_000_000_000
COUNT_SWEEP = tuple(f"{count}x256" for count in (10, 100, 1000, 10_000))
SIZE_SWEEP = tuple(f"100x{size}" for size in (256, 4096, 65_536, 1_048_576))


class Workload(NamedTuple):
    shapes: Shapes
    layouts: muon.Layouts  # The parameters that Muon takes. The rest go to its AdamW.


def _transformer_block(width: int) -> Shapes:
    shapes: Shapes = [(width,)] * 4  # Two layer norms.
    for inputs, outputs in [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]:
        shapes += [(inputs, outputs), (outputs,)]
    return shapes


def gpt2() -> Shapes:
    width = 768
    return [(50257, width), (1024, width), *12 * _transformer_block(width), (width,), (width,)]


def resnet50() -> Shapes:
    def convolution(inputs: int, outputs: int, kernel: int) -> Shapes:
        return [(outputs, inputs, kernel, kernel), (outputs,), (outputs,)]

    shapes, channels = convolution(3, 64, 7), 64
    for width, depth in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        shapes += convolution(channels, 4 * width, 1)
        for _ in range(depth):
            shapes += (
                convolution(channels, width, 1)
                + convolution(width, width, 3)
                + convolution(width, 4 * width, 1)
            )
            channels = 4 * width
    return [*shapes, (1000, channels), (1000,)]


def lora() -> Shapes:
    return [(8, 768), (768, 8)] * 200


def tiny() -> Shapes:
    return 250 * [(16,), (64,), (100,), (16, 16)]


def llama() -> Shapes:
    width, hidden, keys, vocabulary = 2048, 5632, 256, 32000
    attention: Shapes = [(width,), (width, width), (keys, width), (keys, width), (width, width)]
    feed_forward: Shapes = [(width,), (hidden, width), (hidden, width), (width, hidden)]
    return [(vocabulary, width), *22 * (attention + feed_forward), (width,), (vocabulary, width)]


WORKLOADS: dict[str, Callable[[], Shapes]] = {
    shapes.__name__: shapes for shapes in (gpt2, resnet50, lora, tiny, llama)
}
# The positions of the embeddings, the first convolution and the head, which Muon leaves to AdamW.
_OUTER_LAYERS = {"gpt2": (0, 1), "resnet50": (0, -2), "llama": (0, -1)}


def _check_size(name: str, tensors: int, elements: int) -> None:
    if tensors > MAX_TENSORS or elements > MAX_ELEMENTS:
        raise ValueError(
            f"The workload {name} is too large: the limits are {MAX_TENSORS:,} tensors "
            f"and {MAX_ELEMENTS:,} parameters"
        )


def shapes_of(name: str) -> Shapes:
    """A named workload, COUNTxSIZE for vectors, COUNTxROWSxCOLUMNS for matrices, or blockWIDTH."""
    if name in WORKLOADS:
        return WORKLOADS[name]()
    if match := re.fullmatch(r"block([1-9]\d*)", name):
        shapes = _transformer_block(int(match[1]))
        _check_size(name, len(shapes), count_elements(shapes))
        return shapes
    if re.fullmatch(r"[1-9]\d*(x[1-9]\d*){1,2}", name):
        count, *shape = map(int, name.split("x"))
        _check_size(name, count, count * math.prod(shape))
        return [tuple(shape)] * count
    raise ValueError(
        f"Unknown workload {name!r}: use one of {', '.join(WORKLOADS)}, COUNTxSIZE such as 100x4096, "
        "COUNTxROWSxCOLUMNS such as 8x256x256, or blockWIDTH such as block768"
    )


def _layouts_by_shape(shapes: Shapes) -> dict[int, muon.Layout]:
    return {index: muon.Layout() for index, shape in enumerate(shapes) if len(shape) >= 2}


def named_workload(name: str) -> Workload:
    shapes = shapes_of(name)
    layouts = _layouts_by_shape(shapes)
    for position in _OUTER_LAYERS.get(name, ()):
        del layouts[position % len(shapes)]
    return Workload(shapes, layouts)


def model_workload(
    model: torch.nn.Module | Iterable[torch.Tensor], for_muon: bool, overrides: muon.Overrides | None = None
) -> Workload:
    """Muon takes what `muon_groups` gives it. Of bare parameters, it takes all but vectors and scalars."""
    shapes = model_shapes(model)
    if for_muon and isinstance(model, torch.nn.Module):
        return Workload(shapes, muon.layouts_of(model, overrides))
    if overrides:
        raise ValueError("overrides need Muon among the optimizers, and a torch.nn.Module to match names in")
    return Workload(shapes, _layouts_by_shape(shapes))


def model_shapes(model: torch.nn.Module | Iterable[torch.Tensor]) -> Shapes:
    params = (
        [p for p in model.parameters() if p.requires_grad] if isinstance(model, torch.nn.Module) else model
    )
    shapes = [tuple(param.shape) for param in params]
    if not count_elements(shapes):
        raise ValueError("The model has no trainable parameters")
    return shapes


def count_elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))
