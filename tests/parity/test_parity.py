"""The same results as `torch.optim`, for every argument that it takes."""

import inspect

import numpy as np
import pytest
import torch
from support import assert_agrees, assert_close, assert_same_bits, clones, everything, refused
from torch import nn
from torch.optim import lr_scheduler

import torch_ext_optim

SGD_OPTIONS = [
    {"momentum": 0},
    {"momentum": 0, "weight_decay": 0.1, "maximize": True},
    {"dampening": 0.3},
    {"nesterov": True, "weight_decay": 0.1},
    {"dampening": 0.3, "weight_decay": 0.1, "maximize": True},
    {"lr": torch.tensor(0.05), "weight_decay": torch.tensor(0.125)},
]
ADAM_OPTIONS = [
    {},
    {"weight_decay": 0.1, "maximize": True},
    {"amsgrad": True, "betas": (0.3, 0.5), "eps": 0.1},
    {"betas": (0.0, 0.0), "weight_decay": 0.0},
    {
        "lr": torch.tensor(0.05, dtype=torch.float64),
        "betas": tuple(torch.tensor([0.75, 0.875], dtype=torch.float64)),
    },
]
VARIANTS = [
    *(("SGD", options) for options in SGD_OPTIONS),
    *((kind, options) for kind in ("Adam", "AdamW") for options in ADAM_OPTIONS),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
]
variants = pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)


def test_fixed_vector(impl):
    param = nn.Parameter(torch.tensor([1.0, 2.0], device=impl.device))
    optimizer = impl.make("Adam", [param], lr=0.1)
    for expected in ([0.9, 2.1], [0.8, 2.2]):
        param.grad = torch.tensor([0.5, -0.5], device=impl.device)
        optimizer.step()
        assert param.tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("name", "expected"), [("SGD", 1.95), ("Adam", 1.9), ("AdamW", 2.0)])
def test_one_step_is_one_update(impl, name, expected):
    param = impl.full(5000, 2.0)
    param.grad = torch.full_like(param, -0.5)
    impl.make(name, [param], weight_decay=0.5).step()
    assert_close([param], [torch.full_like(param, expected)])


@variants
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
def test_weights_and_state_match(impl, name, options, dtype):
    def story(side):
        params = [side.param(*shape, dtype=dtype) for shape in [(3, 5), (2051,), ()]]
        optimizer = side.make(name, params, **options)
        side.train(optimizer, params)
        return everything(optimizer)

    assert_agrees(impl, story)


@variants
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_is_fp32_arithmetic_rounded_once(impl, name, options, dtype):
    if name == "Adam" and options.get("weight_decay"):
        # A 16-bit gradient can cancel 0.1 * weight, and Adam then magnifies the reference's own rounding.
        # This decay fits neither 16-bit dtype, yet its products with them are exact in fp32.
        options = {**options, "weight_decay": 3277 / 32768}
    params = [impl.param(size, dtype=dtype) for size in (67, 4099)]
    wide = clones(params, torch.float32)
    ours = impl.make(name, params, stochastic_rounding=False, **options)
    truth = impl.truth.make(name, wide, **options)
    for _ in range(3):
        impl.give_grads(params)
        for param, twin in zip(params, wide):
            twin.grad = param.grad.float()
        ours.step()
        truth.step()
        for param, twin in zip(params, wide):
            pairs = [
                (param, twin),
                *((ours.state[param][k], v) for k, v in truth.state[twin].items() if k != "step"),
            ]
            for narrow, exact in pairs:
                assert narrow.dtype == dtype
                best_error = (exact.to(dtype).float() - exact).abs()
                assert ((narrow.float() - exact).abs() <= best_error + 2e-6 * (1 + exact.abs())).all()
                exact.data.copy_(narrow)


def test_bf16_decay_factor_is_not_rounded(impl):
    param = nn.Parameter(torch.linspace(1, 2, 129, device=impl.device)[:-1].bfloat16())
    expected = (param.double() * 0.998).bfloat16()
    param.grad = torch.zeros_like(param)
    impl.make("AdamW", [param], lr=0.02, weight_decay=0.1, stochastic_rounding=False).step()
    assert_same_bits([param], [expected])


def test_fp16_zero_gradient_stays_finite(impl):
    param = impl.full(40, 1.0, torch.float16)
    param.grad = torch.zeros_like(param)
    impl.make("Adam", [param]).step()
    assert (param == 1).all()


@pytest.mark.slow  # It builds 16 variants of the kernels.
def test_mixed_dtypes_and_gradient_dtypes(impl, kind):
    dtypes = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
    params = []
    for dtype in dtypes:
        for grad_dtype in dtypes:
            param = impl.full(67, 2.0, dtype)
            param.grad_dtype = grad_dtype
            param.grad = torch.ones(67, dtype=grad_dtype, device=impl.device)
            params.append(param)
    impl.make(kind, params, lr=0.5, weight_decay=0).step()
    for param in params:
        assert param.tolist() == pytest.approx([1.5] * 67, abs=1e-6)


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1}], ids=str)
def test_nan_and_inf_spread_as_in_torch(impl, kind, options):
    def story(side):
        param = nn.Parameter(torch.tensor([1, 1, 1, torch.inf, torch.nan], device=side.device))
        extra = {} if kind == "SGD" else {"amsgrad": True}
        optimizer = side.make(kind, [param], **extra, **options)
        for grad in ([1, torch.nan, 1e-30, 1, 1], [1.0] * 5):
            param.grad = torch.tensor(grad, device=side.device)
            optimizer.step()
        return [param.isfinite(), param[0], param[2]]

    assert_agrees(impl, story)


def test_groups_and_gradients_that_come_and_go(impl, kind):
    def story(side):
        params = [side.param(9) for _ in range(5)]
        own = {"dampening": 0.5} if kind == "SGD" else {"amsgrad": True}
        groups = [
            {"params": params[:2], "lr": 0.01, "maximize": True},
            {"params": []},
            {"params": params[2:4], **own},
        ]
        optimizer = side.make(kind, groups, weight_decay=0.1)
        for number, live in enumerate([[0, 2], [0, 1, 2, 3], [1], [], [3, 4], [0, 1, 2, 3, 4]]):
            if number == 4:
                optimizer.add_param_group({"params": params[4], "weight_decay": 0})
            optimizer.zero_grad()
            side.train(optimizer, [params[index] for index in live], 1)
        return everything(optimizer)

    assert_agrees(impl, story)


SCHEDULERS = {
    "one_cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, step_size_up=2),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 4),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.25, total_iters=3), lr_scheduler.CosineAnnealingLR(o, 9)], [3]
    ),
}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("tensor_lr", [False, True])
def test_schedulers(impl, kind, scheduler, tensor_lr):
    def story(side):
        params = [side.param(9)]
        lr = torch.tensor(0.1, device=side.device) if tensor_lr and not side.is_truth else 0.1
        optimizer = side.make(kind, params, lr=lr)
        schedule = SCHEDULERS[scheduler](optimizer)
        for _ in range(6):
            side.train(optimizer, params, 1)
            schedule.step()
        return params

    assert_agrees(impl, story)


def test_any_kind_of_number_is_a_learning_rate(impl, kind):
    def story(side):
        params = [side.param(9)]
        optimizer = side.make(kind, params, lr=0.0)
        for lr in (0.0, np.float64(0.05), np.float32(0.02), 1, 0):
            optimizer.param_groups[0]["lr"] = lr
            side.train(optimizer, params, 1)
        return params

    assert_agrees(impl, story)


def test_momentum_can_pass_through_zero(impl):
    def story(side):
        params = [side.param(9)]
        optimizer = side.make("SGD", params, dampening=0.5)
        for momentum in (0, 0.9, 0, 0.5):
            optimizer.param_groups[0]["momentum"] = momentum
            side.train(optimizer, params, 2)
        return everything(optimizer)

    assert_agrees(impl, story)


@pytest.mark.parametrize("options", [{"momentum": 0}, {}, {"dampening": 0.5, "maximize": True}], ids=str)
def test_sparse_gradients(impl, options):
    def story(side):
        table, dense = side.param(9, 4), side.param(4)
        optimizer = side.make("SGD", [table, dense], **options)
        for rows, sparse in [([1, 1, 3], True), ([2], True), ([], True), ([3, 8], True)]:
            optimizer.zero_grad()
            looked_up = nn.functional.embedding(
                torch.tensor(rows, dtype=torch.long, device=side.device), table, sparse=sparse
            )
            (looked_up * dense).sum().backward()
            optimizer.step()
        return [table, dense]

    assert_agrees(impl, story)


def test_adam_refuses_sparse_gradients(impl):
    params = [impl.param(3), impl.param(3)]
    impl.give_grads(params)
    params[1].grad = params[1].grad.to_sparse()
    optimizer = impl.make("Adam", params)
    with refused(optimizer, RuntimeError, "parameter 1 of group 0: Adam does not support sparse gradients"):
        optimizer.step()
    assert not optimizer.state


@pytest.mark.parametrize(
    ("key", "value", "error"), [("lr", "0.1", TypeError), ("betas", (0.9, 1.0), ValueError)]
)
def test_a_bad_hyperparameter_in_a_later_group_changes_nothing(impl, key, value, error):
    params = [impl.param(3), impl.param(3)]
    optimizer = impl.make("Adam", [{"params": [param]} for param in params])
    impl.train(optimizer, params, 1)
    optimizer.param_groups[1][key] = value
    with refused(optimizer, error, "lr must be a number|Invalid beta"):
        optimizer.step()


def test_closure_and_hooks(impl, kind):
    torch.optim.AdamW([nn.Parameter(torch.ones(1))])  # Constructing one wraps torch's own step in hooks.
    param, calls = impl.param(3), []
    optimizer = impl.make(kind, [param])
    optimizer.register_step_pre_hook(lambda *args: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *args: calls.append("post"))

    def closure():
        calls.append("closure")
        loss = param.square().sum()
        loss.backward()
        return loss

    before = param.square().sum()
    with torch.no_grad():
        assert optimizer.step(closure) == before
    assert param.square().sum() < before
    assert calls == ["pre", "closure", "post"]


@variants
def test_gradients_are_left_alone(impl, name, options):
    params = [impl.param(9), impl.param(9, dtype=torch.bfloat16)]
    impl.give_grads(params)
    before = [param.grad.clone() for param in params]
    optimizer = impl.make(name, params, **options)
    optimizer.step()
    optimizer.step()
    assert_same_bits([param.grad for param in params], before)


def test_autograd_sees_the_write_only_where_there_was_one(impl, kind):
    stepped, rested = params = [impl.param(3), impl.param(3)]
    optimizer = impl.make(kind, params)
    impl.train(optimizer, params, 1)
    rested.grad = None
    stale, fresh = stepped.square().sum(), rested.square().sum()
    optimizer.step()
    fresh.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_first_step_in_inference_mode(impl, kind):
    def story(side):
        params = [side.param(9)]
        optimizer = side.make(kind, params)
        side.give_grads(params)
        with torch.inference_mode(not side.is_truth):
            optimizer.step()
        return side.train(optimizer, params)

    assert_agrees(impl, story)


def test_differentiable(kind):
    def gradient_of_step(module):
        torch.manual_seed(0)
        start, grad = (torch.randn(4, dtype=torch.float64, requires_grad=True) for _ in range(2))
        param, calls = start.clone(), []
        param.grad = grad.clone()
        optimizer = getattr(module, kind)([param], lr=0.1, weight_decay=0.1, differentiable=True)
        optimizer.register_step_post_hook(lambda *args: calls.append(1))
        optimizer.step()
        assert calls == [1]
        return torch.autograd.grad(param.square().sum(), (start, grad))

    want = gradient_of_step(torch.optim)
    assert_close(gradient_of_step(torch_ext_optim), want)


def test_signature_and_identity(kind):
    ours, theirs = getattr(torch_ext_optim, kind), getattr(torch.optim, kind)
    assert issubclass(ours, theirs)
    assert ours.__name__ == theirs.__name__
    our_arguments, their_arguments = (
        list(inspect.signature(cls).parameters.values()) for cls in (ours, theirs)
    )
    shared = len(their_arguments)
    assert [(a.name, a.default, a.kind) for a in our_arguments[:shared]] == [
        (a.name, a.default, a.kind) for a in their_arguments
    ]
    assert all(
        argument.kind in (argument.KEYWORD_ONLY, argument.VAR_KEYWORD) for argument in our_arguments[shared:]
    )
    named = [("weight", nn.Parameter(torch.ones(1)))]
    assert ours(named).state_dict() == theirs(named).state_dict()


def test_each_of_many_groups_has_its_own_rate(impl, kind):
    def story(side):
        params = [side.param(3, dtype=torch.float64) for _ in range(7)]
        optimizer = side.make(kind, [{"params": [param]} for param in params])
        for step in range(3):
            for number, group in enumerate(optimizer.param_groups):
                group["lr"] = (number + step) / 70
            side.train(optimizer, params, 1)
        return params

    assert_agrees(impl, story)


def test_a_step_inside_autocast(impl, kind):
    params = [impl.full(5, 2.0, dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16) * 2]
    for param in params:
        param.grad = torch.ones_like(param)
    with torch.autocast(impl.device):
        impl.make(kind, params, lr=0.5, weight_decay=0, max_grad_norm=100.0).step()
    assert_close(params, [torch.full_like(param, 1.5) for param in params])


def test_a_step_on_fake_tensors_makes_fake_state():
    with torch._subclasses.FakeTensorMode():  # As torch's memory estimators do.
        param = nn.Parameter(torch.ones(3))
        param.grad = torch.ones(3)
        optimizer = torch_ext_optim.AdamW([param])
        optimizer.step()
        optimizer.step()
    assert optimizer.state[param]["exp_avg"].shape == (3,)


@pytest.mark.parametrize("count", [150, 3000, 1_000_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_bias_correction_late_in_a_run(impl, count, dtype):
    def story(side):
        params = [side.full(9, 0.0, dtype)]
        optimizer = side.make("Adam", params, betas=(0.99, 0.9999))
        state = {"exp_avg": side.randn(9, dtype=dtype), "exp_avg_sq": side.randn(9, dtype=dtype).abs() + 1}
        optimizer.state[params[0]] = {"step": torch.tensor(float(count)), **state}
        return side.train(optimizer, params, 1)

    assert_agrees(impl, story)
