"""Muon's step is its formula: as a whole, and in each of the two elementwise passes."""

import inspect

import pytest
import torch
from support import assert_close, assert_same_bits, clones, everything, internals
from support.muon_formula import (
    BF16,
    FP64,
    NARROW_ITERATION,
    assert_follows,
    by_rule,
    make_muon,
    relative_error,
    small_model,
)
from torch import nn

import torch_ext_optim

VARIANTS = {
    "defaults": {},
    "no-nesterov": {"nesterov": False, "momentum": 0.3, "adjust_lr_fn": "match_rms_adamw"},
    "no-momentum": {"momentum": 0, "weight_decay": 0, "adjust_lr_fn": "spectral_unclamped"},
    "cubic": {"ns_coefficients": (1.5, -0.5, 0), "ns_steps": 8, "adjust_lr_fn": "original"},
    "listed-steps": {"ns_coefficients": [(3.9, -6.3, 2.8), (2.8, -3.1, 1.2), (1.5, -0.5, 0)], "ns_steps": 3},
    "eps-above-the-norm": {"eps": 50.0, "ns_steps": 0},
}


def test_muon_has_torchs_class_and_arguments():
    ours, theirs = (inspect.signature(module.Muon).parameters for module in (torch_ext_optim, torch.optim))
    assert [(each.name, each.default) for each in ours.values()][: len(theirs)] == [
        (each.name, each.default) for each in theirs.values()
    ]
    params = [nn.Parameter(torch.ones(2, 2))]
    optimizer = torch_ext_optim.Muon(params)
    assert isinstance(optimizer, torch.optim.Muon)
    assert optimizer.state_dict() == torch.optim.Muon(params).state_dict()


@pytest.mark.parametrize("variant", VARIANTS)
def test_muon_follows_its_formula(impl, variant):
    def story(side):
        shapes = [(6, 20), (20, 6), (6, 20), (7, 7), (1, 9), (9, 1), (1, 1)]
        params = [side.param(*shape, dtype=FP64) for shape in shapes]
        optimizer = make_muon(side, params, **VARIANTS[variant])
        side.train(optimizer, params, 2)
        return optimizer

    assert_follows(impl, story)


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_fp32_matrices_move_as_in_fp64_whatever_the_size_of_the_gradient(impl, size):
    """fp32 holds the square of neither of the outer sizes."""
    grads = [size * impl.randn(*shape) for shape in [(40, 160), (96, 40), (8, 64)]]
    moves = []
    for side in (impl, impl.truth):
        moves.append([nn.Parameter(torch.zeros_like(grad)) for grad in grads])
        for param, grad in zip(moves[-1], grads):
            param.grad = grad
        make_muon(side, moves[-1], eps=0.0).step()
    assert max(map(relative_error, *moves)) < NARROW_ITERATION


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize("momentum", [0.95, 0.25])
def test_the_momentum_pass_advances_the_momentum_and_writes_the_direction(impl, nesterov, momentum):
    """The matrix fills a whole block of the Triton kernel, and has a tail."""
    param, directions = impl.param(65, 67), []
    optimizer = make_muon(impl, [param], nesterov=nesterov, momentum=momentum)
    old = impl.randn(65, 67)
    optimizer.state[param]["momentum_buffer"] = old.clone()
    param.grad = impl.randn(65, 67)
    grad = param.grad.clone()
    with internals.iteration_replaced_by(lambda stack: directions.extend(stack.clone())):
        optimizer.step()
    new = old.double().lerp(grad.double(), 1 - momentum)
    direction = grad.double().lerp(new, momentum) if nesterov else new
    assert_close([optimizer.state[param]["momentum_buffer"], *directions], [new.float(), direction.float()])
    assert_same_bits([param.grad], [grad])


def test_without_momentum_the_buffer_is_exactly_the_gradient(impl):
    param = impl.param(3, 5)
    optimizer = make_muon(impl, [param], momentum=0.0)
    optimizer.state[param]["momentum_buffer"] = torch.full_like(param, 1e6)
    impl.train(optimizer, [param], 1)
    assert_same_bits([optimizer.state[param]["momentum_buffer"]], [param.grad])


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_the_weight_pass_decays_and_moves_the_weight_with_one_rounding(impl, dtype):
    param, update = impl.param(65, 67, dtype=dtype), impl.randn(65, 67, dtype=dtype)
    start = param.detach().double()
    optimizer = make_muon(impl, [param], lr=0.25, weight_decay=0.5, stochastic_rounding=False)
    with internals.iteration_replaced_by(lambda stack: stack.copy_(update)):
        impl.train(optimizer, [param], 1)
    want = (start * 0.875 - 0.25 * update.double()).float().to(dtype)
    # With these factors, fp32 arithmetic on bf16 values is all but exact.
    (assert_close if dtype is torch.float32 else assert_same_bits)([param], [want])


def test_a_bf16_momentum_is_rounded_once_and_never_normalised(impl):
    param, old = impl.param(6, 11, dtype=BF16), impl.randn(6, 11, dtype=BF16)
    optimizer = make_muon(impl, [param], momentum=0.75, nesterov=False, stochastic_rounding=False)
    optimizer.state[param]["momentum_buffer"] = old.clone()
    impl.train(optimizer, [param], 1)
    want = (0.75 * old.float() + 0.25 * param.grad.float()).bfloat16()
    assert_same_bits(everything(optimizer)[1:], [want])


def test_a_zero_gradient_leaves_only_the_decay_at_the_plain_rate(impl):
    params = [impl.param(*shape) for shape in [(36, 4), (0, 3), (3, 0)]]
    want = [param.detach() * 0.75 for param in params]
    for param in params:
        param.grad = torch.zeros_like(param)
    make_muon(impl, params, lr=0.5, weight_decay=0.5).step()
    assert_same_bits(params[:1], want[:1])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_gradient_shows_in_its_own_matrix_and_in_no_other(impl, bad):
    params = [impl.param(3, 4, 6, dtype=FP64), impl.param(3, 4, 6, dtype=FP64)]
    twins = clones(params)
    impl.give_grads(params)
    for twin, param in zip(twins, params):
        twin.grad = param.grad.clone()
    params[0].grad[1, 2, 3] = bad
    for each in (params, twins):
        make_muon(impl, [{"params": each, "flatten": False}]).step()
    assert params[0][1].isnan().all()
    assert_same_bits([params[0][::2], params[1]], [twins[0][::2], twins[1]])


def test_each_muon_group_has_its_own_settings(impl):
    """There are more groups than the kernels take rates for as arguments."""

    def story(side):
        params = [side.param(4, 9, dtype=FP64) for _ in range(7)]
        groups = [
            {"params": [param], "lr": 0.1 * number, "momentum": 0.1 * number, "nesterov": number % 2 == 0}
            for number, param in enumerate(params)
        ]
        groups[1].update(maximize=True, weight_decay=0.7)
        groups[2].update(ns_steps=2, adjust_lr_fn="match_rms_adamw")
        optimizer = make_muon(side, groups)
        side.train(optimizer, params, 2)
        return optimizer

    assert_follows(impl, story)


@pytest.mark.parametrize("tensors", [False, True], ids=["floats", "tensors"])
def test_a_scheduler_cycles_muons_momentum_and_every_groups_rate(impl, tensors):
    def story(side):
        params = small_model(side)
        groups = by_rule(params)
        if tensors and not side.is_truth:
            for group in groups:
                group["lr"] = torch.tensor(0.1, dtype=FP64, device=side.device)
        optimizer = make_muon(side, groups)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.5, 0.02], total_steps=6, pct_start=0.5)
        for _ in range(3):
            side.train(optimizer, params, 1)
            scheduler.step()
        assert optimizer.param_groups[0]["momentum"] != 0.95
        return optimizer

    assert_follows(impl, story)


@pytest.mark.parametrize("scheduler", ["OneCycleLR", "CyclicLR"])
def test_a_scheduler_cycles_an_adamw_groups_first_beta_as_adamws_also_after_a_resume(scheduler):
    arguments = {"OneCycleLR": (0.1, 8), "CyclicLR": (0.01, 0.1, 3)}[scheduler]
    schedule = getattr(torch.optim.lr_scheduler, scheduler)
    vector, twin = (nn.Parameter(torch.ones(5, dtype=FP64)) for _ in range(2))
    ours = torch_ext_optim.Muon([{"params": [vector], "use_muon": False}])
    theirs = torch.optim.AdamW([twin], weight_decay=0.1)
    our_schedule, their_schedule = schedule(ours, *arguments), schedule(theirs, *arguments)
    for step in range(6):
        if step == 3:
            saved, ours = ours.state_dict(), torch_ext_optim.Muon([{"params": [vector], "use_muon": False}])
            ours.load_state_dict(saved)
            our_schedule.optimizer = ours
        vector.grad = twin.grad = torch.randn_like(vector)
        for each in (ours, theirs, our_schedule, their_schedule):
            each.step()
    torch.testing.assert_close(vector, twin, rtol=1e-12, atol=0)


def test_eps_and_ns_steps_may_be_tensors_or_numpy_scalars():
    numpy = pytest.importorskip("numpy")
    grad, results = torch.randn(4, 6), []
    for eps, count in [(8.0, 3), (torch.tensor(8.0), torch.tensor(3)), (numpy.float32(8), numpy.int64(3))]:
        results.append(torch.zeros_like(grad))
        results[-1].grad = grad
        torch_ext_optim.Muon(results[-1:], eps=eps, ns_steps=count).step()
    assert_same_bits(results[1:], results[:1] * 2)


def test_muon_takes_tensor_hyperparameters_that_the_host_never_reads(impl):
    def story(side):
        params = small_model(side)
        lr, momentum = torch.tensor([0.1, 0.9], dtype=FP64, device=side.device)
        optimizer = make_muon(side, by_rule(params), lr=lr, momentum=momentum)
        for _ in range(2):
            with internals.hyperparameters_as_on_a_gpu():
                side.train(optimizer, params, 1)
            lr.mul_(3)
            momentum.sub_(0.6)
        return optimizer

    assert_follows(impl, story)


@pytest.mark.parametrize(
    ("dtype", "keys", "options"),
    [
        (torch.float32, {}, {}),
        (torch.float32, {"betas": (0.5, 0.8), "eps": 1e-3, "amsgrad": True, "maximize": True, "lr": 0.3}, {}),
        (BF16, {"state_bits": 8}, {"stochastic_rounding": True, "ema_decay": 0.5, "max_grad_value": 1e-7}),
        (BF16, {"weight_decay": 0.0}, {"master_weights": True}),
    ],
    ids=["defaults", "own-keys", "8-bit", "masters"],
)
def test_an_adamw_group_gets_the_bits_that_adamw_gives(impl, dtype, keys, options):
    """The gradients are so small that Muon's `eps` in the place of AdamW's would show."""
    params = [impl.param(4, 6, dtype=dtype), impl.param(5, 3, dtype=dtype), impl.param(7, dtype=dtype)]
    twins = clones(params[1:])
    groups = [{"params": params[:1]}, {"params": params[1:], "use_muon": False, **keys}]
    muon = make_muon(impl, groups, weight_decay=0.2, **options)
    adamw = impl.make("AdamW", [{"params": twins, **keys}], weight_decay=0.2, **options)
    for _ in range(3):
        for param in params:
            param.grad = 1e-7 * torch.randn_like(param)
        for twin, param in zip(twins, params[1:]):
            twin.grad = param.grad
        muon.step()
        adamw.step()
    del muon.param_groups[0]
    assert_same_bits(everything(muon), everything(adamw))


def test_muon_steps_inside_autocast_and_returns_the_closures_loss(impl):
    def stepped(autocasts):
        torch.manual_seed(0)
        params = small_model(impl, torch.float32)
        optimizer = make_muon(impl, by_rule(params))

        def closure():
            loss = sum(param.sin().sum() for param in params)
            loss.backward()
            return loss

        with torch.autocast(impl.device, BF16, enabled=autocasts):
            return [optimizer.step(closure), *everything(optimizer)]

    assert_same_bits(stepped(autocasts=True), stepped(autocasts=False))
