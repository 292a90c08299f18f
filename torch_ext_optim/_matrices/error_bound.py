"""A bound on the singular values that the iteration can give after rounding, and the runs that keep it low.

The bound takes each product to be off by at most a known share of its norm, which `arithmetic.py` supplies.
Let Y be the iterate, R the computed stand-in for Y Yᵀ, and f(r) = a + b r + c r², so that a step makes
f(R) Y. Two numbers are carried from step to step: `top` ≥ ‖Y‖, and `drift` ≥ ‖R - Y Yᵀ‖.

- R's eigenvalues lie between -drift and top² + drift, and Y Yᵀ ≤ R + drift I. Since f(R) commutes with R,
  the next top² is at most the largest f(r)² (r + drift) on that interval. The step's roundings are added.
- Computing R from Y leaves a drift of one product's error. Within a run of the Gram form, R becomes
  f(R) R f(R), so each step multiplies the drift by ‖f(R)‖², which is about a². That is what ends a run.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

Step = tuple[float, float, float]  # The coefficients a, b and c.
Runs = tuple[tuple[Step, ...], ...]  # R is computed afresh for each run. A run of one is a standard step.

_ALLOWED_EXCESS = 1.1  # Over the largest singular value that the exact iteration can give.
_LONGEST_RUN = 8
_BLOWN_UP = 10.0  # Below this, R² fits fp16.


class Errors(NamedTuple):
    """The most that a product can be off, as a share of its norm."""

    long: float  # Of X Xᵀ, whose sums run along the matrix's long side.
    short: float  # Of every other product.


_EXACT = Errors(0.0, 0.0)
_FP64 = Errors(1e-10, 1e-10)  # More than any matrix that fits in memory can have.


def longest_safe_runs(steps: tuple[Step, ...], errors: Errors, gram_form: bool) -> Runs | None:
    """The steps in as few runs as the bound allows, or None if it does not even allow the standard form."""
    exact = largest_singular_value(_cut_from_the_end(steps, 1), _EXACT)
    for length in range(min(len(steps), _LONGEST_RUN) if gram_form and steps else 1, 0, -1):
        runs = _cut_from_the_end(steps, length)
        if largest_singular_value(runs, errors) <= _ALLOWED_EXCESS * exact < math.inf:
            return runs
    return None


def blows_up(steps: tuple[Step, ...]) -> bool:
    """Whether singular values can grow out of range, in exact arithmetic or after fp64's roundings."""
    return longest_safe_runs(steps, _FP64, gram_form=False) is None


def _cut_from_the_end(steps: tuple[Step, ...], length: int) -> Runs:
    """The last run is a whole one, since no later step can magnify its error."""
    return tuple(steps[max(0, end - length) : end] for end in range(len(steps), 0, -length))[::-1]


def largest_singular_value(runs: Runs, errors: Errors) -> float:
    """The bound on the result, for any matrix. It is infinite if the iteration can blow up."""
    top = 1 + errors.long / 2 + errors.short  # The norm's own sum is inexact, and the quotient is rounded.
    for run in runs:
        drift, q_times_x = errors.long * top**2, top  # The second bounds ‖Q‖ ‖X‖.
        for a, b, c in run:
            low, high = -drift, top**2 + drift
            f_norm = _largest_magnitude((a, b, c), low, high)
            z_error = errors.short * _largest_magnitude((0.0, b, c), low, high)
            q_times_x *= f_norm
            # The Gram form rounds Q, whose error X then multiplies. A standard step has no Q.
            y_error = errors.short * q_times_x if len(run) > 1 else 0.0
            new_top = _largest_image((a, b, c), drift, high) + z_error * top + y_error
            top = new_top * (1 + errors.short)
            if not top < _BLOWN_UP:
                return math.inf
            # Z's error enters f(R) R f(R) on both sides, and each of the two products is rounded.
            r_error = 3 * f_norm * z_error * high + errors.short * (f_norm + 1) * top**2
            drift = f_norm**2 * drift + r_error + 2 * top * y_error
    return top


def _largest_magnitude(step: Step, low: float, high: float) -> float:
    """The most that |f(r)| can be between `low` and `high`."""
    a, b, c = step
    turning_points = [-b / (2 * c)] if c else []
    return max(abs(a + (b + c * r) * r) for r in _within(low, high, turning_points))


def _largest_image(step: Step, drift: float, high: float) -> float:
    """The most that |f(r)| sqrt(r + drift) can be between `-drift` and `high`."""
    a, b, c = step
    turning_points = _roots(5 * c, 3 * b + 4 * c * drift, a + 2 * b * drift)
    points = _within(-drift, high, turning_points)
    return max(abs(a + (b + c * r) * r) * math.sqrt(r + drift) for r in points)


def _within(low: float, high: float, points: Sequence[float]) -> list[float]:
    return [low, high, *(point for point in points if low < point < high)]


def _roots(square: float, linear: float, constant: float) -> list[float]:
    """The real roots of a polynomial of degree two or less, by the formula that avoids cancellation."""
    discriminant = linear * linear - 4 * square * constant
    if discriminant < 0:
        return []
    half = -(linear + math.copysign(math.sqrt(discriminant), linear)) / 2
    return ([half / square] if square else []) + ([constant / half] if half else [])
