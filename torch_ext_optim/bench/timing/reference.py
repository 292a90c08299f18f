"""What a contender's weights should be after its first steps, in fp64, on a sample of their elements.

The truth is `torch.optim` for the elementwise rules, and the standard Newton-Schulz iteration for Muon.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import muon
from .contenders import EIGHT_BITS, HYPERPARAMETERS, LR, Contender

CHECKED_STEPS = 2


def _spacing(tensor: Tensor) -> int:
    return (tensor.numel() // 1000) | 1


def sample(tensors: Sequence[Tensor]) -> Tensor:
    """Up to 2,000 elements spread through each tensor."""
    parts = [t.detach().take(torch.arange(0, t.numel(), _spacing(t), device=t.device)) for t in tensors]
    return torch.cat(parts).cpu().double()


def sample_view(tensor: Tensor) -> Tensor:
    """The elements of a contiguous tensor that `sample` reads."""
    return tensor.view(-1)[:: _spacing(tensor)]


def checked_matrices(params: Sequence[Tensor], layouts: muon.Layouts) -> list[int]:
    """The indices of the first and the last of each shape and layout, since the fp64 iteration is slow."""
    by_kind: dict[tuple[torch.Size, muon.Layout], list[int]] = {}
    for index, layout in layouts.items():
        by_kind.setdefault((params[index].shape, layout), []).append(index)
    return sorted({index for indices in by_kind.values() for index in (indices[0], indices[-1])})


def expected_weights(kind: str, start: Tensor, grads: Sequence[Tensor]) -> list[Tensor]:
    """A sample of the weights at the start and after each step, from samples of the gradients."""
    weight = start.clone()
    optimizer = getattr(torch.optim, kind)([weight], lr=LR, foreach=False, **HYPERPARAMETERS[kind])
    history = [start]
    for grad in grads:
        weight.grad = grad
        optimizer.step()
        history.append(weight.clone())
    return history


def _orthogonalized(matrix: Tensor) -> Tensor:
    rows, columns = matrix.shape
    wide = matrix.T if rows > columns else matrix
    wide = wide / wide.norm().clamp(min=1e-7)
    a, b, c = muon.COEFFICIENTS
    for _ in range(muon.ITERATIONS):
        gram = wide @ wide.T
        wide = a * wide + (b * gram + c * gram @ gram) @ wide
    return wide.T if rows > columns else wide


def expected_matrix(start: Tensor, grads: Sequence[Tensor], layout: muon.Layout) -> list[Tensor]:
    """As `expected_weights`, for one of Muon's parameters. It needs the whole gradients."""
    device = grads[0].device if grads[0].is_cuda else "cpu"  # Some other devices have no fp64.
    momentum = torch.zeros(grads[0].shape, dtype=torch.float64, device=device)
    history = [start]
    for grad in grads:
        grad = grad.to(device).double().contiguous()
        momentum.lerp_(grad, 1 - muon.MOMENTUM)
        update = grad.lerp(momentum, muon.MOMENTUM)
        for matrix in muon.as_matrices(update, layout):
            matrix.copy_(muon.rate_factor(matrix) * _orthogonalized(matrix))
        history.append(history[-1] * (1 - muon.LR * muon.WEIGHT_DECAY) - muon.LR * sample([update]))
    return history


def agrees(got: Tensor, expected: Tensor, start: Tensor, share: float, slack: Tensor | float = 0.0) -> bool:
    """Whether the error beyond `slack` is at most `share` of the distance from `start` to `expected`."""
    error = ((got - expected).abs() - slack).clamp(min=0)
    return bool(error.norm() <= share * (expected - start).norm())


class Expectation(NamedTuple):
    """Where some of the parameters should go. They all follow one rule."""

    indices: Sequence[int]
    history: Sequence[Tensor]  # Their sample at the start, and after each step.
    is_orthogonalized: bool = False

    def tolerance(self, contender: Contender, dtype: torch.dtype) -> float:
        """The error allowed, as a share of the distance that the weights should have moved."""
        if self.is_orthogonalized:
            return contender.iteration_tolerance
        if contender.differs == EIGHT_BITS:
            return 0.25
        return 1e-3 if dtype.itemsize >= 4 else 0.1

    def holds_for_weights(self, params: Sequence[Tensor], tolerance: float, rounding: float = 0.0) -> bool:
        """`rounding` excuses that share of each weight, for an update that rounding can swallow whole."""
        got, expected = sample([params[index] for index in self.indices]), self.history[-1]
        return agrees(got, expected, self.history[0], tolerance, rounding * expected.abs())

    def holds_for_averages(
        self, averages: Sequence[Tensor], decay: float, tolerance: float, rounding: float = 0.0
    ) -> bool:
        start, *stepped = self.history
        expected = start
        for weights in stepped:
            expected = expected.lerp(weights, 1 - decay)
        # The average is fp32, and moves a thousandth as far as the weights, so its own rounding shows.
        own_rounding = torch.finfo(torch.float32).eps
        slack = len(stepped) * (own_rounding + (1 - decay) * rounding) * expected.abs()
        got = sample([averages[index] for index in self.indices])
        return agrees(got, expected, start, tolerance, slack)
