"""The Newton-Schulz iteration, which brings a matrix's singular values near 1 and keeps its singular vectors.

The standard form is from Jordan et al., "Muon" (2024). With R = X Xᵀ, each step does::

    Z = b R + c R²
    X = (a I + Z) X

The Gram form is from Zhang, Amsel, Chen and Dao, "Gram Newton-Schulz" (2026). It takes a run of such steps on
R alone, which is small if X is long, and multiplies X once, by the product Q of the steps' factors::

    Q = (a I + Z) Q
    R = (a I + Z) R (a I + Z)

Each step of a run multiplies R's rounding error by about a². `error_bound.py` says how long a run may be.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._tensors.dtypes import at_least_fp32
from .arithmetic import Arithmetic, method_for
from .error_bound import Step
from .products import gram_matrix, product, symmetric_product


def orthogonalise_(matrices: Tensor, steps: tuple[Step, ...], eps: float, factor: float = 1.0) -> None:
    """Replace each matrix in the last two dimensions with `factor` times the iteration's result."""
    *_, rows, columns = matrices.shape
    arithmetic, runs = method_for(matrices.device, matrices.dtype, rows, columns, steps)
    dtype = arithmetic.dtype
    norms, divisors = _rescale_and_measure_(matrices, eps, arithmetic)
    factors: Tensor | float = factor
    if dtype is torch.float16:
        # A matrix that is far smaller than eps would underflow. The iteration is linear for such a matrix,
        # so it can be enlarged beforehand, and its result shrunk by as much.
        smaller = divisors.minimum(norms / _linear_up_to(steps))
        divisors, factors = smaller, smaller / divisors * factor
    x = torch.div(matrices, divisors, out=torch.empty_like(matrices, dtype=dtype)).reshape(-1, rows, columns)

    is_tall = rows > columns
    if is_tall:
        x = x.mT
    for run in runs:
        r = gram_matrix(x, arithmetic.longest_sum)
        x = _standard_step(x, r, *run) if len(run) == 1 else _gram_steps(x, r, run)

    matrices.copy_((x.mT if is_tall else x).reshape(matrices.shape))
    if isinstance(factors, Tensor) or factors != 1:
        matrices.mul_(factors)  # In the matrices' dtype, which may be wider than the iteration's.


def _standard_step(x: Tensor, r: Tensor, step: Step) -> Tensor:
    a, b, c = step
    return product(_z(r, b, c), x, beta=a)


def _gram_steps(x: Tensor, r: Tensor, steps: Sequence[Step]) -> Tensor:
    """`a I + Z` is applied as a product and a sum, because rounding it would lose most of a small Z."""
    for number, (a, b, c) in enumerate(steps):
        z = _z(r, b, c)
        if number == 0:
            q = z.clone()
            q.diagonal(dim1=1, dim2=2).add_(a)
        else:  # After rounding, Z and Q do not commute well enough for their product to count as symmetric.
            q = product(z, q, beta=a)
        if number < len(steps) - 1:
            half = symmetric_product(z, r, plus=r, beta=a)
            r = symmetric_product(half, z, plus=half, beta=a)
    return product(q, x)


def _z(r: Tensor, b: float, c: float) -> Tensor:
    # A cubic step needs no product. Besides, on a CPU torch's bf16 `baddbmm` is wrong for an alpha of 0.
    return symmetric_product(r, r, alpha=c, plus=r, beta=b) if c else b * r


def _rescale_and_measure_(matrices: Tensor, eps: float, arithmetic: Arithmetic) -> tuple[Tensor, Tensor]:
    """Bring each matrix's largest element near 1, so that its squares neither overflow nor underflow.

    Returns the new Frobenius norms, and what to divide by: those norms, or eps on their scale if it is more.
    """
    wide, both = at_least_fp32(arithmetic.dtype), (-2, -1)
    tiny = torch.finfo(at_least_fp32(matrices.dtype)).tiny
    largest = torch.maximum(matrices.amax(both, keepdim=True), -matrices.amin(both, keepdim=True))
    scales = largest.to(wide).clamp_(tiny, 1 / tiny).log2_().floor_().exp2_()  # Powers of two round nothing.
    matrices.div_(scales.to(matrices.dtype))

    blocks = matrices.split(arithmetic.longest_sum, dim=-1)
    row_norms = torch.cat([torch.linalg.vector_norm(block, dim=-1, dtype=wide) for block in blocks], dim=-1)
    # `sum` adds in a tree, so its error does not grow with the number of rows, as `vector_norm`'s does.
    norms = row_norms.square_().sum(-1).sqrt_().clamp_(min=tiny).view(scales.shape)
    return norms, norms.maximum(eps / scales)


def _linear_up_to(steps: Sequence[Step]) -> float:
    """The Frobenius norm up to which every step only multiplies a matrix by a, to within 1%."""
    limit, gain = 1.0, 1.0
    for a, b, c in steps:
        if b or c:
            limit = min(limit, math.sqrt(0.01 * abs(a) / (abs(b) + abs(c))) / gain)
        gain *= max(1.0, abs(a))
    return limit
