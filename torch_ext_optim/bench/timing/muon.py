"""What is particular to timing Muon: which parameters it takes, and how the rivals are set up."""

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_ext_optim

# With `match_rms_adamw`, this rate moves a matrix as far as the benchmark's AdamW moves its weights.
LR = 5e-3
MOMENTUM, WEIGHT_DECAY = 0.95, 0.01
COEFFICIENTS, ITERATIONS = (3.4445, -4.7750, 2.0315), 5
# A rival is left out if one step of its products would take longer than this.
LONGEST_STEP_SECONDS = 10
# The benchmark sets these itself, alike for every row. They do not change how long a step takes.
_HYPERPARAMETERS = ("lr", "weight_decay", "momentum", "nesterov", "adjust_lr_fn", "betas", "eps")


class Layout(NamedTuple):
    """Where a parameter's matrices are. The fields are `Muon`'s group keys."""

    flatten: bool = True
    transposed: bool = False
    split_sizes: tuple[int, ...] | None = None


Layouts = Mapping[int, Layout]  # For each parameter that Muon takes, by its index.
Overrides = Mapping[str, Mapping[str, Any]]  # As for `muon_groups`.
MakeRival = Callable[[list[Tensor], Any], torch.optim.Optimizer]  # From the matrices and the rate.


def layouts_of(model: torch.nn.Module, overrides: Overrides | None = None) -> Layouts:
    """As `muon_groups` routes the model's trainable parameters."""
    groups = torch_ext_optim.muon_groups(model, overrides=overrides)
    for pattern, keys in (overrides or {}).items():
        if others := sorted(keys.keys() - {"use_muon", *Layout._fields, *_HYPERPARAMETERS}):
            raise ValueError(
                f"The benchmark cannot time {others[0]!r} in the overrides for {pattern!r}: "
                "each row has its own format, and all take the standard iteration"
            )
    trainable = (param for param in model.parameters() if param.requires_grad)
    index_of = {param: index for index, param in enumerate(trainable)}
    layouts = {}
    for group in groups:
        if group["use_muon"]:
            sizes = group.get("split_sizes")
            layout = Layout(
                group.get("flatten", True), group.get("transposed", False), sizes and tuple(sizes)
            )
            layouts.update({index_of[param]: layout for param in group["params"]})
    return layouts


def as_matrices(tensor: Tensor, layout: Layout) -> list[Tensor]:
    """Views of the matrices that a parameter or its gradient holds."""
    if tensor.ndim == 2:
        matrices = [tensor]
    elif layout.flatten:
        matrices = [tensor.view(len(tensor), -1)]
    else:
        matrices = list(tensor.view(-1, *tensor.shape[-2:]))
    if layout.split_sizes is None:
        return matrices
    output_dim = 1 if layout.transposed else 0
    return [block for matrix in matrices for block in matrix.split(list(layout.split_sizes), output_dim)]


def standard_flops(shapes: Sequence[Sequence[int]], layouts: Layouts) -> int:
    """The flops in the products of one step, when the iteration has its standard form, as torch's has."""
    flops = 0
    for index, layout in layouts.items():
        for matrix in as_matrices(torch.empty(shapes[index], device="meta"), layout):
            short, long = sorted(matrix.shape)
            flops += ITERATIONS * 2 * short**2 * (2 * long + short)
    return flops


def rate_factor(matrix: Tensor) -> float:
    """What `match_rms_adamw` multiplies the rate by."""
    return 0.2 * math.sqrt(max(matrix.shape))


def build_ours(
    params: Sequence[Tensor], layouts: Layouts, lr: Any, adamw: Mapping[str, Any], options: Mapping[str, Any]
) -> torch.optim.Optimizer:
    """`options` are written as for our AdamW. Those that Muon's constructor lacks go to its AdamW group."""
    shared, adamw_keys = dict(options), dict(adamw)
    if shared.pop("foreach", False):
        shared["backend"] = "foreach"
    if shared.pop("fused", False):
        adamw_keys["fused"] = True
    if shared.get("state_bits") == 8:
        adamw_keys["state_bits"] = shared.pop("state_bits")

    groups: list[dict[str, Any]] = []
    for layout in dict.fromkeys(layouts.values()):
        matrices = [params[index] for index in layouts if layouts[index] == layout]
        groups.append({"params": matrices, **layout._asdict()})
    others = [param for index, param in enumerate(params) if index not in layouts]
    groups.append({"params": others, "use_muon": False, **adamw_keys})
    return torch_ext_optim.Muon(
        [group for group in groups if group["params"]],
        lr=lr,
        weight_decay=WEIGHT_DECAY,
        momentum=MOMENTUM,
        adjust_lr_fn="match_rms_adamw",
        **shared,
    )


def torch_muon(matrices: list[Tensor], lr: Any) -> torch.optim.Optimizer:
    return torch.optim.Muon(
        matrices, lr=lr, weight_decay=WEIGHT_DECAY, momentum=MOMENTUM, adjust_lr_fn="match_rms_adamw"
    )


def timm_muon(matrices: list[Tensor], lr: Any) -> torch.optim.Optimizer:
    return importlib.import_module("timm.optim").Muon(
        [{"params": matrices, "use_muon": True}],
        lr=lr,
        weight_decay=WEIGHT_DECAY,
        momentum=MOMENTUM,
        nesterov=True,
        ns_coefficients="original",
        adjust_lr_fn="match_rms_adamw",
    )


def dion_muon(matrices: list[Tensor], lr: Any) -> torch.optim.Optimizer:
    """Dion has no argument for the coefficients. Its own take the same products."""
    return importlib.import_module("dion").Muon(
        matrices,
        distributed_mesh=getattr(matrices[0], "device_mesh", None),
        lr=lr,
        weight_decay=WEIGHT_DECAY,
        mu=MOMENTUM,
        nesterov=True,
        adjust_lr="rms_norm",
        use_triton=matrices[0].is_cuda,
    )


def gram_muon(matrices: list[Tensor], lr: Any) -> torch.optim.Optimizer:
    return importlib.import_module("gram_newton_schulz").Muon(
        matrices,
        lr=lr,
        weight_decay=WEIGHT_DECAY,
        momentum=MOMENTUM,
        adjust_lr="rms_norm",
        ns_coefficients=[COEFFICIENTS] * ITERATIONS,
        ns_use_kernels=matrices[0].is_cuda,
        gram_newton_schulz_restart_iterations=[2],
    )


class BesideAdamW:
    """Another library's Muon for the matrices, and an AdamW for the other parameters, as one optimizer.

    torch's Muon takes only two dimensions, so every rival gets views of a convolution, a stack or
    the blocks of a split matrix.
    """

    def __init__(
        self,
        params: Sequence[Tensor],
        layouts: Layouts,
        make_muon: Callable[[list[Tensor]], torch.optim.Optimizer],
        make_adamw: Callable[[list[Tensor]], torch.optim.Optimizer],
    ) -> None:
        matrices: list[Tensor] = []
        self._viewed: list[tuple[Tensor, Layout, list[Tensor]]] = []
        for index, layout in layouts.items():
            param = params[index]
            if param.ndim == 2 and layout.split_sizes is None:
                matrices.append(param)
            else:
                views = [view.detach() for view in as_matrices(param.detach(), layout)]
                self._viewed.append((param, layout, views))
                matrices += views
        self._optimizers = [make_muon(matrices)]
        if others := [param for index, param in enumerate(params) if index not in layouts]:
            self._optimizers.append(make_adamw(others))

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> dict[Tensor, Any]:
        return {param: state for optimizer in self._optimizers for param, state in optimizer.state.items()}

    def step(self) -> None:
        for param, layout, views in self._viewed:
            if param.grad is not None:
                for view, grad in zip(views, as_matrices(param.grad.contiguous(), layout)):
                    view.grad = grad
        for optimizer in self._optimizers:
            optimizer.step()
        for _, _, views in self._viewed:
            for view in views:
                view.grad = None
