"""Where the matrices are in a parameter, judging by the module that holds it.

Names would miss an embedding that is called `wte`, and shapes cannot tell an embedding from a linear layer.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor, nn

from .modules import CONVOLUTIONS, class_names, is_gpt2_linear

Keys = dict[str, Any]

STACK = "stack of matrices"
_ATTENTION_WEIGHTS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
# Most experts in transformers have `is_transposed`, for weights stored inputs by outputs. These lack it.
_IS_TRANSPOSED_BY_CLASS = {
    "InklingSharedExperts": False,
    "JetMoeParallelExperts": False,
    "Llama4TextExperts": True,
}


class Layout(NamedTuple):
    description: str
    keys: Keys  # The group keys that show Muon the matrices.

    def has_one_row_or_column(self, param: Tensor) -> bool:
        if self.keys.get("flatten"):
            rows, columns = param.shape[0], math.prod(param.shape[1:])
        else:
            rows, columns = param.shape[-2:]
        return 1 in (rows, columns, *self.keys.get("split_sizes", ()))


def layout_of(module: nn.Module, name: str, param: Tensor) -> Layout | None:
    """The layout of a parameter that `module` holds directly, or None if it is unknown."""
    if isinstance(module, nn.MultiheadAttention) and name in _ATTENTION_WEIGHTS:
        return Layout("attention projection", {})
    if layout := _stack_layout(module, name, param):
        return layout
    if name != "weight":  # A parametrized weight's parts have other names, and need not be linear maps.
        return None
    if isinstance(module, nn.Linear) and param.ndim == 2:
        return Layout("linear layer", {})
    if is_gpt2_linear(module):
        return Layout("linear layer", {"transposed": True})
    if not isinstance(module, CONVOLUTIONS):
        return None
    if module.groups == 1:
        keys = {"flatten": True, "transposed": True} if module.transposed else {"flatten": True}
        return Layout("convolution", keys)
    if module.transposed:  # Its groups divide the stored inputs, and `split_sizes` divides only outputs.
        return None
    # Each group of channels is a linear map of its own.
    split_sizes = (module.out_channels // module.groups,) * module.groups
    return Layout("convolution", {"flatten": True, "split_sizes": split_sizes})


def _stack_layout(module: nn.Module, name: str, param: Tensor) -> Layout | None:
    # DBRX joins its experts' rows. Its `w2` is joined along the inputs, which `split_sizes` cannot cut.
    if name in ("w1", "v1") and "DbrxExpertGLU" in class_names(module):
        attributes = vars(module)
        return Layout(
            STACK, {"split_sizes": (attributes["ffn_hidden_size"],) * attributes["moe_num_experts"]}
        )
    if param.ndim < 3 or not (name == "weight" or name.endswith("_proj")):
        return None
    is_transposed = _experts_are_transposed(module)
    # torchtitan's `Linear` and `GroupedLinear` stack their matrices, and describe each as `nn.Linear` does.
    features = getattr(module, "out_features", None), getattr(module, "in_features", None)
    if is_transposed is None and param.shape[-2:] != features:
        return None
    return Layout(STACK, {"flatten": False, "transposed": True} if is_transposed else {"flatten": False})


def _experts_are_transposed(module: nn.Module) -> bool | None:
    """None for a module that is not known to hold experts."""
    if hasattr(module, "is_transposed") and hasattr(module, "has_gate"):
        return bool(module.is_transposed)
    known = (_IS_TRANSPOSED_BY_CLASS[name] for name in class_names(module) if name in _IS_TRANSPOSED_BY_CLASS)
    return next(known, None)


def is_bias_of_a_stack(module: nn.Module, name: str, param: Tensor) -> bool:
    """Such a bias has a row for each matrix, and so looks like a matrix itself."""
    if not name.endswith("bias") or param.ndim < 2:
        return False
    return any(_stack_layout(module, *named) for named in module.named_parameters(recurse=False))


def is_depthwise(module: nn.Module) -> bool:
    return isinstance(module, CONVOLUTIONS) and 1 < module.groups == module.in_channels
