"""List a model's modules, with what their surroundings say about each.

Other libraries' classes are recognised by name, so that none of those libraries has to be imported.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

# `torch.compile` and `checkpoint_wrapper` hold the module that they wrap under these names.
_WRAPPED_MODULE_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")
_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
# peft replaces a layer with a wrapper, which keeps that layer under one of these names beside the adapters.
_ADAPTED_LAYER_NAMES = ("base_layer", "original_module")


class Place(NamedTuple):
    """A module at one place in the model. A shared module has several places."""

    module: nn.Module
    path: tuple[str, ...] = ()
    wrappers: tuple[int, ...] = ()  # The positions in `path` of the names that only a wrapper has added.
    ancestors: tuple[nn.Module, ...] = ()  # The module that holds each name of the plain path.
    peft_wrapper: nn.Module | None = None  # The outermost that contains the module.
    adapts_experts: bool = False  # It is an adapter that serves a whole stack of experts.
    is_outside_base_model: bool = False  # A model of transformers has added it to its body, for a task.

    @property
    def plain_path(self) -> tuple[str, ...]:
        """The path as it would be without DDP, `torch.compile` and checkpointing."""
        return tuple(name for position, name in enumerate(self.path) if position not in self.wrappers)

    def spellings(self) -> list[tuple[str, ...]]:
        """The whole path, and the path without each choice of the kinds of wrapper on it."""
        omissions: list[set[int]] = [set()]
        for kind in dict.fromkeys(self.path[position] for position in self.wrappers):
            positions = {position for position in self.wrappers if self.path[position] == kind}
            omissions += [omitted | positions for omitted in omissions]
        return [
            tuple(name for position, name in enumerate(self.path) if position not in omitted)
            for omitted in omissions
        ]


def places_in(model: nn.Module) -> list[Place]:
    """In the order of `named_modules(remove_duplicate=False)`."""
    places: dict[str, Place] = {}
    base_models: dict[nn.Module, nn.Module | None] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        parent_path, _, name = path.rpartition(".")
        place = _child_place(places[parent_path], name, module, base_models) if path else Place(module)
        if place.peft_wrapper is None and _is_peft_wrapper(module):
            place = place._replace(peft_wrapper=module)
        places[path], base_models[module] = place, _base_model(module)
    return list(places.values())


def _child_place(
    parent: Place, name: str, module: nn.Module, base_models: dict[nn.Module, nn.Module | None]
) -> Place:
    place = parent._replace(module=module, path=(*parent.path, name))
    if name in _WRAPPED_MODULE_NAMES or (name == "module" and isinstance(parent.module, _DATA_PARALLEL)):
        return place._replace(wrappers=(*parent.wrappers, len(parent.path)))
    place = place._replace(ancestors=(*parent.ancestors, parent.module))
    if (base_model := base_models[parent.module]) is not None:
        place = place._replace(is_outside_base_model=module is not base_model)
    # With peft's `target_parameters`, one pair of linear layers holds the factors of all the experts.
    has_experts = parent.peft_wrapper is not None and vars(parent.module).get("num_experts", 1) != 1
    if has_experts and name not in _ADAPTED_LAYER_NAMES and _is_peft_wrapper(parent.module):
        place = place._replace(adapts_experts=True)
    return place


def is_from_transformers(module: nn.Module) -> bool:
    """Whether this is a whole model. Its class is asked, because wrappers pass on a module's attributes."""
    return hasattr(type(module), "base_model_prefix")


def _base_model(module: nn.Module) -> nn.Module | None:
    """The body of a model of transformers, if that model has anything around a body."""
    if not is_from_transformers(module):
        return None
    return dict(module.named_children()).get(str(module.base_model_prefix))


def _is_peft_wrapper(module: nn.Module) -> bool:
    is_from_peft = any(base.__module__.startswith("peft.") for base in type(module).__mro__)
    return is_from_peft and any(name in _ADAPTED_LAYER_NAMES for name, _ in module.named_children())


def class_names(module: nn.Module) -> Iterator[str]:
    return (base.__name__ for base in type(module).__mro__)


def is_gpt2_linear(module: nn.Module) -> bool:
    """Whether this is the `Conv1D` of transformers, a linear layer that is stored inputs by outputs."""
    return "Conv1D" in class_names(module) and hasattr(module, "nf")
