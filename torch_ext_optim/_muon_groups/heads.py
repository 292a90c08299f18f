"""Find the layers that make a model's outputs. Like embeddings, those train better with AdamW.

The model is never run, so apart from the heads that it declares, this goes by its layers' order and widths.
"""

import inspect
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from .modules import CONVOLUTIONS, Place, class_names, is_from_transformers, is_gpt2_linear

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


class _Layer(NamedTuple):
    """A linear layer or a convolution."""

    place: Place
    inputs: int
    outputs: int

    @property
    def is_convolution(self) -> bool:
        return isinstance(self.place.module, CONVOLUTIONS)


def find_heads(places: list[Place]) -> dict[nn.Module, str]:
    """Each head, with the sign by which it was found."""
    layers = [layer for layer in map(_as_layer, places) if layer is not None]
    declared, has_declared_head = _declared_heads(places, layers)
    input_widths = {layer.inputs for layer in layers}  # An output of another width feeds no layer.
    guessed = dict(_heads_by_width(places, layers, input_widths, declared))
    last = _last_layer(layers)
    if last is not None and last not in has_declared_head:
        guessed[last] = "head: the last layer"
    in_blocks = _layers_in_blocks(layers)
    heads = {module: sign for module, sign in guessed.items() if module not in in_blocks} | declared

    # An auxiliary head has as many outputs as the main head.
    head_widths = {layer.outputs for layer in layers if layer.place.module in heads} - input_widths
    for layer in layers:
        if layer.outputs in head_widths and layer.place.module not in in_blocks:
            heads.setdefault(layer.place.module, "head: as wide as another head")
    return heads


def _declared_heads(places: list[Place], layers: list[_Layer]) -> tuple[dict[nn.Module, str], set[nn.Module]]:
    """The heads that models of transformers and timm declare, and all the modules of those models."""
    layer_of = {layer.place.module: layer for layer in layers}
    heads: dict[nn.Module, str] = {}
    covered: set[nn.Module] = set()
    # Every module is asked, since wrappers such as DDP do not pass the question on.
    for module in dict.fromkeys(place.module for place in places):
        for head in _ask(module, "get_output_embeddings"):
            heads[head] = "head: get_output_embeddings()"
            covered.update(module.modules())
        # A classifier may be an MLP, a list of heads, or an Identity.
        for classifier in _ask(module, "get_classifier"):
            inside = [layer_of[part] for part in classifier.modules() if part in layer_of]
            ends = [layer.place.module for layer in inside if layer.outputs == inside[-1].outputs]
            heads |= dict.fromkeys(ends, "head: get_classifier()")
            if ends or not list(classifier.parameters()):  # Otherwise the method has made a new layer.
                covered.update(module.modules())
    return heads, covered


def _ask(module: nn.Module, method_name: str) -> list[nn.Module]:
    """The modules that a method returns, if the module has that method."""
    method = getattr(module, method_name, None)
    if not callable(method):
        return []
    try:
        inspect.signature(method).bind()
    except TypeError:  # It needs arguments, so it only shares the name.
        return []
    answer = method()
    answers = answer if isinstance(answer, list | tuple) else [answer]
    return [each for each in answers if isinstance(each, nn.Module)]


def _as_layer(place: Place) -> _Layer | None:
    module = place.module
    if isinstance(module, nn.Linear):
        return _Layer(place, module.in_features, module.out_features)
    if isinstance(module, CONVOLUTIONS):
        return _Layer(place, module.in_channels, module.out_channels)
    if is_gpt2_linear(module):
        return _Layer(place, vars(module).get("nx", 0), vars(module)["nf"])
    return None


def _last_layer(layers: list[_Layer]) -> nn.Module | None:
    """A last convolution is a head if it narrows, as in a UNet. A backbone's makes features, and does not."""
    if layers and (layers[-1].outputs < layers[-1].inputs or layers[-1].place.is_outside_base_model):
        return layers[-1].place.module
    return next((layer.place.module for layer in reversed(layers) if not layer.is_convolution), None)


def _heads_by_width(
    places: list[Place], layers: list[_Layer], input_widths: set[int], declared: dict[nn.Module, str]
) -> Iterator[tuple[nn.Module, str]]:
    """A model may have several heads, and need not declare them last."""
    tables = [place.module for place in places if isinstance(place.module, EMBEDDINGS)]
    table_shapes = {(table.num_embeddings, table.embedding_dim) for table in tables}
    vocabularies = {table.num_embeddings for table in tables}
    holds_a_head = {place.ancestors[-1] for place in places if place.ancestors and place.module in declared}
    configs = [
        getattr(place.module, "config", None) for place in places if is_from_transformers(place.module)
    ]
    class_counts = [
        getattr(config, name, None) for config in configs for name in ("vocab_size", "num_labels")
    ]
    configured_widths = {count for count in class_counts if isinstance(count, int)} - input_widths
    for layer in layers:
        place = layer.place
        if (layer.outputs, layer.inputs) in table_shapes and layer.outputs not in input_widths:
            yield place.module, "head: as wide as the vocabulary"
        elif layer.outputs in configured_widths:
            yield place.module, "head: vocab_size or num_labels wide"
        elif place.is_outside_base_model:
            # An x-vector model widens its features, and then joins their mean and their deviation.
            is_pooled = layer.outputs > layer.inputs and 2 * layer.outputs in input_widths
            if layer.outputs not in input_widths and not is_pooled:
                yield place.module, "head: outside base_model"
            # MobileBERT keeps a part of its head's matrix in a second layer, transposed.
            takes_a_vocabulary = layer.inputs in vocabularies and layer.inputs > layer.outputs
            if takes_a_vocabulary and place.ancestors[-1] in holds_a_head:
                yield place.module, "head: as wide as the vocabulary"


def _layers_in_blocks(layers: list[_Layer]) -> set[nn.Module]:
    """The layers of repeated blocks. A pipeline's stage may hold only one such block."""
    roles = [list(_roles(layer)) for layer in layers]
    repeats = Counter(role for each in roles for role in each)
    found = {layer.place.module for layer, each in zip(layers, roles) if any(repeats[r] > 1 for r in each)}

    members: dict[tuple[nn.Module, nn.Module], list[_Layer]] = {}
    for layer in layers:
        ancestors = layer.place.ancestors
        for container, name, block in zip(ancestors, layer.place.plain_path, ancestors[1:]):
            if name.isdigit():
                members.setdefault((container, block), []).append(layer)
    for (container, block), inside in members.items():
        if _is_a_block_even_alone(container, block, inside):
            found.update(layer.place.module for layer in inside)
    return found


def _roles(layer: _Layer) -> Iterator[tuple]:
    """What a layer has in common with its counterparts in each numbered series of modules around it."""
    path = layer.place.plain_path
    for depth, name in enumerate(path[:-1]):
        if (series := re.sub(r"\d+$", "", name)) != name:
            yield path[:depth], series, path[depth + 1 :], layer.inputs, layer.outputs


def _is_a_block_even_alone(container: nn.Module, block: nn.Module, layers: list[_Layer]) -> bool:
    if "GradientCheckpointingLayer" in class_names(block):  # The base of transformers' blocks.
        return True
    # A block gives back the width that it takes. So may a small head at the end of a Sequential.
    fewest_layers = 3 if isinstance(container, nn.Sequential) else 2
    return len(layers) >= fewest_layers and layers[0].inputs == layers[-1].outputs
