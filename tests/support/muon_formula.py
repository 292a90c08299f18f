"""Muon as its definition has it, in fp64 and by singular values, and ways of holding ours to it."""

import math

import torch
from torch import nn

import torch_ext_optim

from . import everything, params_of

FP64, BF16, FP16 = torch.float64, torch.bfloat16, torch.float16
# Five steps in bf16, the coarsest arithmetic that any device iterates in, stay this near on Gaussian input.
NARROW_ITERATION = 0.05


def iterated(matrix, group):
    """The iteration keeps a matrix's singular vectors, and applies its polynomials to the singular values."""
    left, values, right = torch.linalg.svd(matrix.cpu(), full_matrices=False)
    values = values / max(values.norm(), group["eps"])
    polynomials = torch.tensor(group["ns_coefficients"], dtype=FP64).expand(group["ns_steps"], 3)
    for a, b, c in polynomials:
        values = values * (a + values**2 * (b + values**2 * c))
    outputs, inputs = matrix.shape
    factor = {
        "original": math.sqrt(max(outputs, inputs) / inputs),
        "match_rms_adamw": math.sqrt(max(outputs, inputs)) / 5,
        "spectral_unclamped": math.sqrt(outputs / inputs),
    }[group["adjust_lr_fn"] or "original"]
    return factor * (left @ values.diag() @ right).to(matrix.device)


def orthogonalised(tensor, group):
    if tensor.ndim > 2 and group["flatten"]:
        return orthogonalised(tensor.flatten(1), group).reshape(tensor.shape)
    if tensor.ndim > 2:
        return torch.stack([orthogonalised(part, group) for part in tensor])
    matrix = tensor.T if group.get("transposed") else tensor
    blocks = matrix.split(list(group.get("split_sizes") or [len(matrix)]))
    result = torch.cat([iterated(block, group) for block in blocks])
    return result.T if group.get("transposed") else result


class Formula(torch.optim.Optimizer):
    """Keeps fp64 state, and steps one parameter after another."""

    def __init__(self, params, max_grad_norm=math.inf, max_grad_value=math.inf, iterates=True, **options):
        defaults = torch.optim.Muon([torch.zeros(1, 1)]).defaults
        super().__init__(params, defaults | options)
        self.max_grad_norm, self.max_grad_value, self.iterates = max_grad_norm, max_grad_value, iterates

    @torch.no_grad()
    def step(self):
        grads = [param.grad.double().flatten().cpu() for param in params_of(self) if param.grad is not None]
        clip = min(1, self.max_grad_norm / (torch.cat(grads).norm().item() + 1e-6))
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                grad = (clip * param.grad.double()).clamp(-self.max_grad_value, self.max_grad_value)
                rule = self._muon if group.get("use_muon", True) else self._adamw
                move = rule(-grad if group.get("maximize") else grad, self.state[param], group)
                lr = float(group["lr"])
                param.copy_(param.double() * (1 - lr * group["weight_decay"]) - lr * move)

    def _muon(self, grad, state, group):
        momentum = float(group["momentum"])
        state["momentum_buffer"] = momentum * state.get("momentum_buffer", 0) + (1 - momentum) * grad
        direction = state["momentum_buffer"]
        if group["nesterov"]:
            direction = momentum * direction + (1 - momentum) * grad
        return orthogonalised(direction, group) if self.iterates else direction

    def _adamw(self, grad, state, group):
        count = state["step"] = state.get("step", torch.zeros((), dtype=FP64)) + 1
        beta = group["momentum"] if "max_momentum" in group else 0.9  # A scheduler may cycle it.
        mean = state["exp_avg"] = beta * state.get("exp_avg", 0) + (1 - beta) * grad
        square = state["exp_avg_sq"] = 0.999 * state.get("exp_avg_sq", 0) + 0.001 * grad**2
        return mean / (1 - beta**count) / ((square / (1 - 0.999**count)).sqrt() + 1e-8)


def make_muon(impl, params, **options):
    """Our Muon on `impl`, or the formula if `impl` is the truth. Only a group can ask Muon for `fused`."""
    if impl.is_truth:
        return Formula(params, **{"lr": 0.1, **options})
    groups = params if isinstance(params[0], dict) else [{"params": params}]
    group_flags = {name: value for name, value in impl.flags.items() if name != "backend"}
    options = {"lr": 0.1, "backend": impl.flags.get("backend", "auto"), **options}
    return torch_ext_optim.Muon([group | group_flags for group in groups], **options)


def only_ours(side, **options):
    """Options that the formula does not take."""
    return {} if side.is_truth else options


def by_rule(params, **adamw):
    """A Muon group of the matrices, and an AdamW group of the vectors."""
    return [
        {"params": [param for param in params if param.ndim > 1], "flatten": False},
        {"params": [param for param in params if param.ndim == 1], "use_muon": False, **adamw},
    ]


def small_model(impl, dtype=FP64):
    """Two matrices that can be stacked, one that cannot, and a vector."""
    return [impl.param(*shape, dtype=dtype) for shape in [(5, 12), (5, 12), (9, 4), (7,)]]


def stored_as(tensor, order):
    """A parameter with these values, whose dimensions lie in memory in this order, the outermost first."""
    back = [order.index(dim) for dim in range(tensor.ndim)]
    return nn.Parameter(tensor.detach().permute(order).contiguous().permute(back))


def assert_follows(impl, story, tolerance=1e-9):
    """Play one seeded story with `impl` and with the formula. The story returns its optimizer.

    fp64 parameters iterate in fp64 on every device, so by default the comparison is tight.
    """
    results = []
    for side in (impl, impl.truth):
        torch.manual_seed(1)
        results.append([tensor.double().cpu() for tensor in everything(story(side))])
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def relative_error(got, want):
    return ((got.double() - want).norm() / want.norm()).item()
