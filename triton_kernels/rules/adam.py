"""Adam's arithmetic. `_rules/adam.py` is its twin in tensor ops."""

import triton
import triton.language as tl


@triton.jit
def derive(lr: tl.tensor, hypers: tl.tuple, count: tl.tensor, tiny: tl.tensor) -> tl.tuple:
    """A tensor's coefficients for this step, in fp64. `tiny` is the least normal number that `apply` has."""
    beta1, beta2, eps, eps_hat = hypers
    correction1 = 1 - tl.exp(count * tl.log(beta1))
    root_correction2 = tl.sqrt(1 - tl.exp(count * tl.log(beta2)))
    # Scaling eps and the step size saves dividing every element by the correction.
    # An eps that underflowed on the way would turn a zero gradient into 0 / 0.
    scaled_eps = tl.where(eps_hat != 0, eps, tl.maximum(eps * root_correction2, tl.minimum(eps, tiny)))
    return -lr * root_correction2 / correction1, scaled_eps, 1 - beta1, beta2, 1 - beta2


@triton.jit
def apply(grad: tl.tensor, states: tl.tuple, coefficients: tl.tuple, EXACT: tl.constexpr) -> tl.tuple:
    """The change to the weight, and the new states. A third state means AMSGrad."""
    step_size, eps, gain1, beta2, gain2 = coefficients
    # Interpolating from the nearer end is exact when beta1 is 0.
    near_old = gain1 < 0.5
    start, share = tl.where(near_old, states[0], grad), tl.where(near_old, gain1, gain1 - 1)
    mean = _multiply_add(share, grad - states[0], start, EXACT)
    square = _multiply_add(beta2, states[1], gain2 * grad * grad, EXACT)
    if len(states) == 3:
        peak = tl.maximum(states[2], square, propagate_nan=tl.PropagateNan.ALL)
        change = _divide_by_root(step_size * mean, peak, eps, EXACT)
        new_states: tl.tuple = (mean, square, peak)
    else:
        change = _divide_by_root(step_size * mean, square, eps, EXACT)
        new_states = (mean, square)
    return change, new_states


@triton.jit
def _multiply_add(factor: tl.tensor, values: tl.tensor, addend: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """Two roundings give the C kernel's bits. Where those are not needed, one instruction does both."""
    return factor * values + addend if EXACT else tl.fma(factor, values, addend)


@triton.jit
def _divide_by_root(
    numerator: tl.tensor, square: tl.tensor, eps: tl.tensor, EXACT: tl.constexpr
) -> tl.tensor:
    # In fp32, `/` and `tl.sqrt` are approximate. The exact forms reject fp64.
    if square.dtype.is_fp64():
        quotient = numerator / (tl.sqrt(square) + eps)
    elif EXACT:
        quotient = tl.div_rn(numerator, tl.sqrt_rn(square) + eps)
    else:
        # Multiplying twice by this divides by sqrt(v) + eps. Even the approximate `/` takes 7 instructions.
        inverse_root = tl.rsqrt(tl.sqrt(square) + eps)
        quotient = numerator * inverse_root * inverse_root
    return quotient
