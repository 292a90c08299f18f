"""The added options cover Muon's groups and AdamW's together."""

import contextlib
import copy
import io

import pytest
import torch
from support import FOREACH, assert_close, assert_same_bits, clones, everything, internals, params_of, refused
from support.muon_formula import (
    BF16,
    FP16,
    FP64,
    assert_follows,
    by_rule,
    make_muon,
    only_ours,
    small_model,
)
from torch import nn

SIX_BYTES = {"stochastic_rounding": True, "ema_decay": 0.5}


@pytest.mark.parametrize(
    "options",
    [{"max_grad_norm": 0.5}, {"max_grad_value": 0.01}, {"max_grad_norm": 2.0, "max_grad_value": 0.2}],
    ids=["norm", "value", "both"],
)
def test_clipping_acts_on_all_gradients_and_not_on_the_orthogonalised_update(impl, options):
    def story(side):
        params = small_model(side)
        optimizer = make_muon(side, by_rule(params), **options)
        side.train(optimizer, params, 2)
        if "max_grad_norm" in options and not side.is_truth:
            assert_close([optimizer.grad_norm], [nn.utils.get_total_norm([param.grad for param in params])])
        return optimizer

    assert_follows(impl, story)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {"eps": 0.0}), (BF16, {**SIX_BYTES, "zero_grads": True})],
    ids=["fp32", "six-bytes"],
)
def test_a_bad_gradient_in_either_kind_of_group_skips_both(impl, dtype, options):
    params = [impl.param(3, 4, 6, dtype=dtype), impl.param(7, dtype=dtype)]
    optimizer = make_muon(impl, by_rule(params), skip_nonfinite=True, **options)
    with internals.chunks_of(50):
        impl.train(optimizer, params, 1)
        before = everything(optimizer)
        for param, bad in zip(params, (torch.nan, torch.inf)):
            impl.give_grads(params)
            param.grad.view(-1)[-1] = bad
            optimizer.step()
            assert_same_bits(everything(optimizer), before)
            assert all(bool(each.grad.any()) != ("zero_grads" in options) for each in params)
        impl.train(optimizer, params, 1)
    assert optimizer.skipped_steps == 2
    assert params[0].isfinite().all() and not torch.equal(params[0], before[0])


def test_a_gradient_that_matrices_share_is_zeroed_only_after_all_have_read_it(impl):
    def story(side):
        params, grad = small_model(side)[:2], side.randn(5, 12, dtype=FP64)
        optimizer = make_muon(side, params, **only_ours(side, zero_grads=True))
        params[0].grad = params[1].grad = grad
        optimizer.step()
        assert side.is_truth or not grad.any()
        return optimizer

    with internals.chunks_of(60):
        assert_follows(impl, story)


@pytest.mark.parametrize("options", [{}, {"zero_grads": True}], ids=["scaler-unscales", "step-unscales"])
def test_muon_under_a_grad_scaler(impl, options):
    def story(side):
        params = small_model(side)
        optimizer = make_muon(side, by_rule(params), max_grad_norm=5.0, **only_ours(side, **options))
        scaler = torch.amp.GradScaler(side.device, init_scale=64.0, enabled=not side.is_truth)
        for size in (1, torch.inf, 0.1):
            optimizer.zero_grad()
            scaler.scale(
                params[0].sum() * size + sum((0.1 * param).exp().sum() for param in params)
            ).backward()
            if not (side.is_truth and size == torch.inf):
                scaler.step(optimizer)
                scaler.update()
        assert side.is_truth or scaler.get_scale() == 32
        return optimizer

    assert_follows(impl, story)


def test_a_scale_that_is_left_to_the_step_is_taken_out_of_each_gradient_once(impl):
    def story(side):
        params = [side.param(5, 4, 6, dtype=FP64), side.param(7, dtype=FP64)]
        optimizer = make_muon(side, by_rule(params))
        side.give_grads(params)
        unscaled = [param.grad.clone() for param in params]
        if not side.is_truth:
            optimizer.grad_scale, optimizer.found_inf = torch.tensor([8.0, 0.0], device=side.device)
            torch._foreach_mul_([param.grad for param in params], 8)
        optimizer.step()
        assert_same_bits([param.grad for param in params], unscaled)
        return optimizer

    with internals.chunks_of(50):
        assert_follows(impl, story)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_matrixs_master_moves_as_an_fp32_matrix_does(impl, dtype):
    exact = [impl.param(6, 20), impl.param(9, 4)]
    params = clones(exact, dtype)
    narrow, wide = make_muon(impl, params, lr=1e-4, master_weights=True), make_muon(impl, exact, lr=1e-4)
    narrow.set_master_weights(exact)
    for _ in range(2):
        impl.train(narrow, params, 1)
        for twin, param in zip(exact, params):
            twin.grad = param.grad.float()
        wide.step()
    assert_close(narrow.get_master_weights(), exact)
    assert_close(
        *([each.state[param]["momentum_buffer"] for param in params_of(each)] for each in (narrow, wide))
    )


def test_stochastic_rounding_keeps_a_decay_and_a_momentum_that_bf16_would_lose(impl):
    """Each change is about an eighth of a spacing. A mean over 4,096 elements is within 4 standard errors."""
    param = nn.Parameter(torch.full((64, 64), 1.5, dtype=BF16, device=impl.device))
    optimizer = make_muon(impl, [param], lr=1e-3, weight_decay=0.5, momentum=0.999, stochastic_rounding=True)
    optimizer.state[param]["momentum_buffer"] = param.detach().clone()
    param.grad = torch.full_like(param, 0.5)
    with internals.iteration_replaced_by(lambda stack: stack.fill_(0.25)):
        optimizer.step()
    weight, momentum = param.double().flatten(), optimizer.state[param]["momentum_buffer"].double().flatten()
    for values in (weight, momentum):
        assert set(values.tolist()) == {1.5, 1.5 - 2**-7}
        assert values.mean().item() == pytest.approx(1.5 - 1e-3, abs=4 * values.std().item() / 64)
    assert torch.stack([weight, momentum]).corrcoef()[0, 1].abs() < 4 / 64


def test_muon_draws_the_same_noise_on_every_backend(impl):
    """With these values every sum and product is exact, so that only the noise could differ."""

    def stepped(side):
        torch.manual_seed(0)
        param = nn.Parameter(torch.randint(128, 256, (3, 8, 9)).to(side.device, BF16))
        options = {"lr": 0.125, "weight_decay": 0.0, "momentum": 0.75, "stochastic_rounding": True}
        optimizer = make_muon(side, [{"params": [param], "flatten": False}], **options)
        for _ in range(2):
            param.grad = torch.randint(128, 256, param.shape).to(side.device, BF16)
            optimizer.step()
        return everything(optimizer)

    with internals.without_the_iteration():
        assert_same_bits(stepped(impl), stepped(FOREACH))


@pytest.mark.parametrize(
    ("dtype", "options", "adamw", "expected"),
    [
        (BF16, {"stochastic_rounding": True}, {"state_bits": 8}, [6, 6]),
        (BF16, {"master_weights": True}, {"master_weights": False, "stochastic_rounding": True}, [10, 8]),
        (BF16, {"state_bits": 32}, {"state_bits": None}, [8, 8]),
        (BF16, {"master_weights": True, "state_bits": 16}, {"state_bits": 32}, [8, 14]),
    ],
    ids=["six-bytes", "by-group", "32-bit", "16-bit"],
)
def test_bytes_of_weight_gradient_and_state_in_each_kind_of_group(impl, dtype, options, adamw, expected):
    params = [impl.param(6, 20, dtype=dtype), impl.param(7, dtype=dtype)]
    optimizer = make_muon(impl, by_rule(params, **adamw), **options)
    impl.train(optimizer, params, 1)
    held = [[param, param.grad, *optimizer.state[param].values()] for param in params]
    assert [sum(tensor.itemsize for tensor in tensors if tensor.ndim) for tensors in held] == expected
    momentum = optimizer.state[params[0]]["momentum_buffer"]
    torch.testing.assert_close(momentum.float(), 0.05 * params[0].grad.float(), rtol=2**-7, atol=0)


def test_changing_a_muon_groups_formats_converts_its_state(impl):
    param = impl.param(6, 20, dtype=BF16)
    optimizer = make_muon(impl, [param], stochastic_rounding=True)
    impl.train(optimizer, [param], 1)
    state, group = optimizer.state[param], optimizer.param_groups[0]
    twin = nn.Parameter(param.detach().float())
    wide = make_muon(impl, [twin])
    wide.state[twin]["momentum_buffer"] = state["momentum_buffer"].float()

    group.update(stochastic_rounding=False, master_weights=True)
    impl.train(optimizer, [param], 1)
    twin.grad = param.grad.float()
    wide.step()
    assert_close([*optimizer.get_master_weights(), state["momentum_buffer"]], everything(wide))

    group["state_bits"] = 8
    with refused(optimizer, (ValueError, RuntimeError), "state_bits=8 is for"):
        optimizer.step()


def test_one_average_follows_matrices_and_vectors(impl):
    params = small_model(impl)
    optimizer, averages = make_muon(impl, by_rule(params), ema_decay=0.75), clones(params)
    for _ in range(2):
        impl.train(optimizer, params, 1)
        averages = [average.lerp(param, 0.25) for average, param in zip(averages, params)]
    weights = clones(params)
    with optimizer.averaged_weights():
        assert_close(params, averages)
    assert_same_bits(params, weights)


@pytest.mark.parametrize("options", [{}, SIX_BYTES], ids=["plain", "six-bytes"])
def test_muon_steps_during_backward_as_after_it(impl, options):
    def trained(in_backward):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 20), nn.Tanh(), nn.Linear(20, 9)).to(impl.device, BF16)
        optimizer = make_muon(impl, by_rule(list(model.parameters())), **options)
        for _ in range(2):
            with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
                model(impl.randn(8, 6, dtype=BF16)).square().mean().backward()
            assert all((param.grad is None) == in_backward for param in model.parameters())
            if not in_backward:
                optimizer.step()
                optimizer.zero_grad()
        return everything(optimizer)

    assert_same_bits(trained(in_backward=True), trained(in_backward=False))


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_a_copy_of_muon_keeps_every_option_and_steps_alike(impl, how):
    params = small_model(impl, BF16)
    optimizer = make_muon(impl, by_rule(params, state_bits=8), max_grad_norm=1.0, **SIX_BYTES)
    optimizer.param_groups[0]["transposed"] = True
    impl.train(optimizer, params, 1)
    if how == "pickle":
        torch.save(optimizer, file := io.BytesIO())
        twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    else:
        twin = copy.deepcopy(optimizer)
    for each in (optimizer, twin):
        torch.manual_seed(1)
        impl.train(each, params_of(each), 1)
    assert_same_bits(everything(twin), everything(optimizer))
    assert twin.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
