"""Whether a contender's format keeps updates as small as fine-tuning's.

The timed steps cannot show this. They are few, and at their rate even plain bf16 moves almost every weight.
So the contender also takes many small steps on a sample of the model's weights, which is cheap for any model.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import muon
from .contenders import LR, Contender, Task

STEPS, SMALL_LR = 200, 1e-5
_SIDE = 64  # The sample is a square matrix, so that Muon can step it too.


def _evenly_spread(params: Sequence[Tensor], count: int) -> Tensor:
    """`count` of the weights, to which each tensor contributes in proportion to its size."""
    total = sum(param.numel() for param in params)
    positions = torch.arange(count) * total // count
    parts, start = [], 0
    for param in params:
        own = positions[(start <= positions) & (positions < start + param.numel())] - start
        parts.append(param.detach().take(own.to(param.device)).float())
        start += param.numel()
    return torch.cat(parts)


def _steady_gradient() -> Tensor:
    """A Hadamard matrix, scaled so that each of our rules moves every weight by about the rate.

    Its entries have one size, and its rows are orthogonal, so Muon's iteration leaves them so.
    """
    signs = torch.ones(1, 1)
    while len(signs) < _SIDE:
        signs = torch.kron(signs, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return 0.1 * signs  # SGD's momentum multiplies this by ten.


def share_that_moves(contender: Contender, kind: str, params: Sequence[Tensor]) -> float:
    """The share of the weights that have changed after `STEPS` steps at `SMALL_LR`."""
    dtype = max(params, key=Tensor.numel).dtype
    start = _evenly_spread(params, _SIDE * _SIDE).view(_SIDE, _SIDE).to(dtype)
    weight, gradient = torch.nn.Parameter(start.clone()), _steady_gradient().to(start)
    built = contender.build(Task(kind, [weight], layouts={0: muon.Layout()} if kind == "Muon" else {}))
    for group in built.optimizer.param_groups:
        group["lr"] *= SMALL_LR / LR
    for _ in range(STEPS):
        weight.grad = gradient.clone()  # Some optimizers overwrite it.
        built.step()
    return round((weight != start).float().mean().item(), 3)
