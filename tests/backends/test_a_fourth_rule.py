"""Lion, added from outside the package as docs/design.md describes, with no edit to the core."""

from pathlib import Path

import pytest
import torch
from support import HAS_TRITON, NATIVE, assert_close, needs_c, through_file
from support.internals import FusedOptimizer, rules

if HAS_TRITON:
    import triton
    import triton.language as tl

    @triton.jit
    def derive(lr, hypers, count, tiny):
        return -lr, hypers[0], hypers[1]

    @triton.jit
    def apply(grad, states, coefficients, EXACT: tl.constexpr):
        direction = coefficients[1] * states[0] + (1 - coefficients[1]) * grad
        change = coefficients[0] * tl.where(direction > 0, 1.0, tl.where(direction < 0, -1.0, 0.0))
        return change, (coefficients[2] * states[0] + (1 - coefficients[2]) * grad,)


class LionRule(rules.Rule):
    name, kernel = "lion", __name__
    states = state_keys = ("exp_avg",)
    c_file = str(Path(__file__).with_name("lion.h"))

    def apply(self, ops, inputs):
        weights, grads, states, hyper, _ = inputs
        beta1, beta2 = hyper.own
        directions = ops.plus_scaled(ops.scaled(states[0], beta1), grads, 1 - beta1)
        ops.add_scaled_(weights, [direction.sign() for direction in directions], -hyper.lr)
        ops.lerp_(states[0], grads, 1 - beta2)


class Lion(FusedOptimizer):
    _rule = LionRule()

    def __init__(self, params, fused=None, **options):
        self._construct(
            params, {"lr": 0.125, "betas": (0.5, 0.75), "weight_decay": 0.25, "fused": fused}, options
        )

    def _construct_in_torch(self, params, defaults):
        torch.optim.Optimizer.__init__(self, params, defaults)

    def _read_group(self, group, options):
        return self._rule, rules.Hyper(group["lr"], group["weight_decay"], True, False, group["betas"])


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {"master_weights": True, "max_grad_value": 1.0, "skip_nonfinite": True}),
    ],
    ids=str,
)
def test_it_steps_and_resumes_on_every_backend(impl, dtype, options):
    params = [impl.param(1100, dtype=dtype), impl.param(3, 2, dtype=dtype)]
    weights, means = [param.detach().double() for param in params], [0, 0]
    optimizer = Lion(params, **impl.flags, **options)
    assert optimizer.explain()[0].path == ("foreach" if impl.path == "aten" else impl.path)
    for _ in range(3):
        saved, optimizer = through_file(optimizer.state_dict()), Lion(params, **impl.flags, **options)
        optimizer.load_state_dict(saved)
        impl.train(optimizer, params, 1)
        for index, param in enumerate(params):
            grad = param.grad.double().clamp(-1, 1) if options else param.grad.double()
            weights[index] = weights[index] * (1 - 0.125 * 0.25) - 0.125 * (means[index] + grad).sign()
            means[index] = 0.75 * means[index] + 0.25 * grad
    assert_close(optimizer.get_master_weights(), [weight.float() for weight in weights])


def assert_rounded_without_bias(rounded, exact, gap):
    """`exact` lies between two bf16 values that are `gap` apart."""
    lower = exact // gap * gap
    assert rounded.dtype == torch.bfloat16
    assert rounded.unique().tolist() == [lower, lower + gap]
    assert rounded.double().mean().item() == pytest.approx(exact, abs=0.04 * gap)


def test_it_gets_the_formats_for_nothing(impl):
    start = 1.5 + 2.0**-4
    param = impl.full(2048, start, torch.bfloat16)
    param.grad = torch.full_like(param, 1 + 2.0**-7)
    optimizer = Lion([param], stochastic_rounding=True, ema_decay=0.5, **impl.flags)
    optimizer.state[param]["exp_avg"] = torch.full_like(param, 1.5)
    optimizer.step()
    weight = start * (1 - 0.125 * 0.25) - 0.125
    assert_rounded_without_bias(param, weight, gap=2.0**-7)
    assert_rounded_without_bias(
        optimizer.state[param]["exp_avg"], 0.75 * 1.5 + 0.25 * (1 + 2.0**-7), gap=2.0**-7
    )
    assert_close(optimizer.get_averaged_weights(), [torch.full((2048,), (start + weight) / 2)])


@needs_c
def test_without_a_c_twin_it_steps_on_tensor_ops_and_says_why():
    class RuleWithoutC(LionRule):
        c_file = None

    class LionWithoutC(Lion):
        _rule = RuleWithoutC()

    param = NATIVE.full(3, 2.0, torch.bfloat16)
    param.grad = torch.ones_like(param)
    optimizer = LionWithoutC([param])
    optimizer.step()
    assert param.tolist() == [2 * (1 - 0.125 * 0.25) - 0.125] * 3
    (route,) = optimizer.explain()
    assert route.path == "foreach"
    assert "the rule has no C kernel" in route.reason
