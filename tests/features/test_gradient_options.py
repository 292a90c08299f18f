"""Clipping, skipping, zeroing and loss scaling equal torch's separate calls."""

import copy
import itertools

import pytest
import torch
from support import (
    assert_agrees,
    assert_close,
    assert_same_bits,
    everything,
    for_torch,
    internals,
    params_of,
    through_file,
)
from torch import nn

import torch_ext_optim


def make(
    side,
    kind,
    params,
    max_grad_norm=None,
    max_grad_value=None,
    skip_nonfinite=False,
    zero_grads=False,
    **rest,
):
    """Ours with the options built in, or torch's with a step that makes the separate calls."""
    options = {"max_grad_norm": max_grad_norm, "max_grad_value": max_grad_value}
    if not side.is_truth:
        return side.make(
            kind, params, skip_nonfinite=skip_nonfinite, zero_grads=zero_grads, **options, **rest
        )
    optimizer = side.make(kind, params, **{**rest, "fused": None})
    plain_step = optimizer.step

    def step():
        live = [param for param in params_of(optimizer) if param.grad is not None]
        if not skip_nonfinite or all(param.grad.isfinite().all() for param in live):
            if max_grad_norm:
                optimizer.grad_norm = nn.utils.clip_grad_norm_(live, max_grad_norm)
            if max_grad_value:
                nn.utils.clip_grad_value_(live, max_grad_value)
            plain_step()
        if zero_grads:
            optimizer.zero_grad(set_to_none=False)

    optimizer.step = step
    return optimizer


COMBINATIONS = [
    dict(zip(("max_grad_norm", "max_grad_value", "skip_nonfinite", "zero_grads"), values))
    for values in itertools.product((None, 30.0), (None, 0.5), (False, True), (False, True))
][1:]


@pytest.mark.parametrize("options", COMBINATIONS, ids=lambda o: "+".join(k for k, v in o.items() if v))
def test_every_combination(impl, kind, options):
    def story(side):
        params = [side.param(2100), side.param(3, 5), nn.Parameter(side.randn(4, 6)[:, :3]), side.param(2)]
        optimizer = make(
            side,
            kind,
            [{"params": params[:1]}, {"params": params[1:], "maximize": True}],
            weight_decay=0.1,
            **options,
        )
        for size in (1, 0.01, torch.inf if options["skip_nonfinite"] else 3, 1):
            side.give_grads(params[:3])
            params[0].grad *= size
            optimizer.step()
        return everything(optimizer) + [param.grad for param in params[:3] if options["zero_grads"]]

    assert_agrees(impl, story)


def test_the_norm_spans_dtypes_and_leaves_gradients_alone(impl, kind):
    dtypes = (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64)
    params = [impl.param(9000, dtype=dtype) for dtype in dtypes]
    impl.give_grads(params)
    grads = [param.grad.clone() for param in params]
    optimizer = impl.make(kind, params, max_grad_norm=1.0)
    assert optimizer.grad_norm is None
    norms = []
    for _ in range(2):
        optimizer.step()
        norms.append(optimizer.grad_norm)
    exact = torch.cat([grad.to(torch.complex128) for grad in grads]).norm()
    assert_close(norms[:1], [exact.float()])
    assert_same_bits(norms[:1], norms[1:])
    assert_same_bits([param.grad for param in params], grads)
    optimizer.zero_grad()
    optimizer.step()
    assert optimizer.grad_norm == 0
    assert norms[0] > 0


@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.float16, 6e4), (torch.float32, 1e30), (torch.bfloat16, 2.0**100)]
)
def test_huge_finite_gradients_are_clipped_and_not_skipped(impl, dtype, value):
    param = impl.full(10_000, 0.0, dtype)
    param.grad = torch.full_like(param, value)
    options = {"max_grad_norm": 100.0, "skip_nonfinite": True, "stochastic_rounding": False}
    optimizer = impl.make("SGD", [param], lr=1.0, **options)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(100 * value, rel=1e-5)
    assert optimizer.skipped_steps == 0
    assert param.tolist() == pytest.approx([-1] * 10_000, rel=1e-5)


@pytest.mark.parametrize("options", [{"max_grad_norm": 1.0}, {"max_grad_value": 1.0}], ids=str)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_clipping_does_not_hide_a_bad_gradient(impl, options, bad):
    def story(side):
        param = side.param(3)
        param.grad = torch.tensor([bad, -2.0, 0.5], device=side.device)
        make(side, "SGD", [param], **options).step()
        return [param]

    assert_agrees(impl, story)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("master_weights", [False, True])
def test_a_skipped_step_changes_no_bit(impl, kind, bad, master_weights):
    params = [impl.param(4200, dtype=dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
    optimizer = impl.make(kind, params, skip_nonfinite=True, zero_grads=True, master_weights=master_weights)
    impl.train(optimizer, params, 1)
    before = everything(optimizer)
    for param, position in zip(params, (0, 2500, -1)):
        impl.give_grads(params)
        param.grad[position] = bad
        optimizer.step()
        assert not any(param.grad.any() for param in params)
    assert_same_bits(everything(optimizer), before)
    assert optimizer.skipped_steps == 3


@pytest.mark.parametrize("resume_with", [None, "ours", "torch"])
def test_a_skipped_first_step_leaves_the_next_one_first(impl, kind, resume_with):
    def story(side):
        params = [side.param(9)]
        options = {"skip_nonfinite": True, **({"dampening": 0.5} if kind == "SGD" else {})}
        optimizer = make(side, kind, params, **options)
        params[0].grad = torch.full_like(params[0], torch.nan)
        optimizer.step()
        if resume_with:
            checkpoint = for_torch(through_file(optimizer.state_dict()))
            optimizer = make(side if resume_with == "ours" else side.truth, kind, params, **options)
            optimizer.load_state_dict(checkpoint)
        side.train(optimizer, params, 2)
        return everything(optimizer)

    assert_agrees(impl, story)


@pytest.mark.parametrize("move", ["data", "entry"])
@pytest.mark.parametrize("then", ["step", "checkpoint", "copy"])
def test_a_skipped_first_step_leaves_the_next_one_first_when_state_moves(impl, move, then):
    def offload(optimizer):
        for state in optimizer.state.values():
            for key, tensor in state.items():
                if move == "data":
                    tensor.data = tensor.clone()
                else:
                    state[key] = tensor.clone()

    def story(side):
        params = [side.param(9)]
        optimizer = make(side, "SGD", params, skip_nonfinite=True, dampening=0.5)
        for _ in range(2):
            params[0].grad = torch.full_like(params[0], torch.nan)
            optimizer.step()
            offload(optimizer)
        if then == "checkpoint":
            optimizer.load_state_dict(through_file(optimizer.state_dict()))
        if then == "copy" and not side.is_truth:
            optimizer = copy.deepcopy(optimizer)
            params = optimizer.param_groups[0]["params"]
        for _ in range(3):
            side.train(optimizer, params, 1)
            offload(optimizer)
        return everything(optimizer)

    assert_agrees(impl, story)


@pytest.mark.parametrize(("source", "value"), [("entry", 2.0), ("checkpoint", 2.0), ("checkpoint", 0.0)])
def test_momentum_that_is_given_after_a_skipped_first_step_is_past_its_first(impl, source, value):
    param = impl.full(3, 0.0)
    optimizer = impl.make("SGD", [param], lr=1.0, momentum=0.5, dampening=0.75, skip_nonfinite=True)
    param.grad = torch.full_like(param, torch.nan)
    optimizer.step()
    given = {"momentum_buffer": torch.full_like(param, value)}
    if source == "entry":
        optimizer.state[param].update(given)
    else:
        optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: given}})
    param.grad = torch.full_like(param, 4.0)
    optimizer.step()
    assert param.tolist() == [-(0.5 * value + 1)] * 3


def test_gradients_that_share_memory_are_read_before_they_are_zeroed(impl, kind):
    def story(side):
        params = [side.param(3000), side.param(3000), side.param(2, dtype=torch.float64)]
        optimizer = make(side, kind, params, zero_grads=True)
        side.train(optimizer, params, 1)
        side.give_grads(params)
        params[1].grad = params[0].grad.view(-1)
        optimizer.step()
        return params + [param.grad for param in params]

    assert_agrees(impl, story)


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("master_weights", [False, True])
def test_sparse_gradients_take_every_option(impl, momentum, master_weights):
    results = []
    for sparse in (False, True):
        torch.manual_seed(0)
        param = impl.param(6, 2, dtype=torch.bfloat16 if master_weights else torch.float32)
        options = {**COMBINATIONS[-1], "max_grad_norm": 1.0, "master_weights": master_weights}
        optimizer = impl.make("SGD", [param], momentum=momentum, **options)
        for size in (1, torch.inf, 2):
            rows = torch.tensor([1, 4, 1], device=impl.device)
            param.grad = None
            (nn.functional.embedding(rows, param, sparse=sparse) * size).sum().backward()
            optimizer.step()
            assert not param.grad.to_dense().any()
        results.append([*optimizer.get_master_weights(), optimizer.grad_norm])
    assert_close(*results)


def scaled_step(scaler, optimizer, param, grad, unscale_first=False):
    scaler.scale((param * grad).sum()).backward()
    if unscale_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0, "max_grad_value": 0.2}], ids=str)
def test_grad_scaler(impl, kind, fused, unscale_first, options):
    def story(side):
        param, scaler, seen = side.param(2100), torch.amp.GradScaler(side.device), []
        optimizer = make(
            side, kind, [param], fused=fused, **options, **({"dampening": 0.5} if kind == "SGD" else {})
        )
        for size in (torch.inf, 1, torch.nan, 1):
            optimizer.zero_grad()
            scaled_step(scaler, optimizer, param, side.randn(2100) * size, unscale_first)
            if size == 1:  # Logging code reads the unscaled gradients.
                seen.append(optimizer.grad_norm if options else param.grad)
        return [*everything(optimizer), *seen, torch.tensor(scaler.get_scale())]

    assert_agrees(impl, story)


def test_fused_scaling_takes_fp16_gradients_with_master_weights(impl):
    param, scaler = (
        impl.full(5, 1.0, torch.float16),
        torch.amp.GradScaler(impl.device, init_scale=3.0 * 2**24),
    )
    optimizer = impl.make("SGD", [param], lr=2.0**10, fused=True, master_weights=True)
    param.grad = torch.full_like(param, 3.0 * 2**4)
    scaler.scale(torch.ones((), device=impl.device))
    scaler.step(optimizer)
    assert_close(optimizer.get_master_weights(), [torch.full((5,), 1 - 2.0**-10)])
    assert (param.grad == 2.0**-20).all()


def test_zero_grads_clears_an_overflow_under_grad_scaler(impl, kind):
    param, scaler = impl.param(9), torch.amp.GradScaler(impl.device)
    before = param.detach().clone()
    optimizer = impl.make(kind, [param], zero_grads=True)
    scaled_step(scaler, optimizer, param, torch.inf)
    assert torch.equal(param, before)
    assert not param.grad.any()
    scaled_step(scaler, optimizer, param, 1.0)
    assert (param < before).all()


def test_by_default_the_scaler_skips_the_call(kind):
    param, calls = nn.Parameter(torch.ones(3)), []
    optimizer = getattr(torch_ext_optim, kind)([param], max_grad_norm=1.0, skip_nonfinite=True)
    optimizer.register_step_post_hook(lambda *args: calls.append(1))
    scaled_step(torch.amp.GradScaler("cpu"), optimizer, param, torch.inf)
    assert not calls


def test_a_scaled_step_without_gradients(impl, kind):
    scaler, optimizer = torch.amp.GradScaler(impl.device), impl.make(kind, [impl.param(3)], fused=True)
    scaler.scale(torch.ones((), device=impl.device))
    scaler.step(optimizer)
    assert not optimizer.state


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({name: bad}, name)
            for name in ("max_grad_norm", "max_grad_value")
            for bad in (0, -1, torch.nan, True, "1")
        ),
        ({"skip_nonfinite": "no"}, "skip_nonfinite"),
        ({"backend": "cuda"}, "backend must be one of"),
        ({"differentiable": True, "zero_grads": True}, "differentiable=True cannot go with zero_grads"),
        ({"shard_group": 0}, "process group"),
    ],
)
def test_meaningless_options_are_refused(kind, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(torch_ext_optim, kind)([nn.Parameter(torch.ones(1))], **options)


def test_a_group_cannot_set_an_option_of_the_whole_optimizer(kind):
    with pytest.raises(ValueError, match="max_grad_norm applies to the whole optimizer"):
        getattr(torch_ext_optim, kind)([{"params": [nn.Parameter(torch.ones(1))], "max_grad_norm": 1.0}])


def test_a_wider_gradient_is_read_before_it_is_zeroed(impl):
    param = impl.full(1 << 24 if impl.device == "cuda" else 1 << 13, 1.0, torch.bfloat16)
    param.grad_dtype = torch.float32
    param.grad = torch.ones_like(param, dtype=torch.float32)
    impl.make("SGD", [param], lr=0.5, zero_grads=True).step()
    assert (param == 0.5).all()
    assert not param.grad.any()


@pytest.mark.parametrize("options", [{"max_grad_norm": 1e-3}, {"max_grad_value": 1e-4}], ids=str)
def test_the_second_moment_is_of_the_clipped_gradient(impl, options):
    """It is far below any absolute tolerance."""
    squares = []
    for side in (impl, impl.truth):
        torch.manual_seed(1)
        params = [side.param(50)]
        optimizer = make(side, "Adam", params, **options)
        side.train(optimizer, params, 2)
        squares.append(optimizer.state[params[0]]["exp_avg_sq"])
    torch.testing.assert_close(*squares, rtol=2e-6, atol=0)


def test_a_cpu_norm_has_the_same_bits_at_any_alignment_on_any_number_of_threads():
    values, norms, threads = torch.randn(700_001), set(), torch.get_num_threads()
    try:
        for offset, count in [(0, 1), (1, 1), (3, 2), (8, 5)]:
            torch.set_num_threads(count)
            for dtype in (torch.float32, torch.float64):
                param = nn.Parameter(torch.zeros_like(values, dtype=dtype))
                param.grad = torch.cat([values[:offset], values]).to(dtype)[offset:]
                optimizer = torch_ext_optim.SGD(
                    [nn.Parameter(torch.zeros(1).double()), param], max_grad_norm=1.0
                )
                optimizer.step()
                norms.add((dtype, optimizer.grad_norm.item()))
    finally:
        torch.set_num_threads(threads)
    assert len(norms) == 2


@pytest.mark.parametrize("zero_grads", [False, True])
def test_an_expanded_gradient_is_read_whole_before_it_is_rewritten(impl, zero_grads, monkeypatch):
    internals.use_cpu_block(monkeypatch, 10)
    param = impl.full(35, 0.0)
    param.grad = torch.full((1,), 8.0, device=impl.device).expand(35)
    optimizer = impl.make("SGD", [param], lr=1.0, fused=True, zero_grads=zero_grads)
    optimizer.grad_scale = torch.tensor(4.0, device=impl.device)
    optimizer.step()
    assert (param.tolist(), param.grad.tolist()) == ([-2] * 35, [0 if zero_grads else 2] * 35)
