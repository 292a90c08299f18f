"""`grad_norms()` equals each gradient's own norm, and a run that keeps skipping says which are to blame."""

import copy
import math
import warnings

import pytest
import torch
from support import CUDA, FOREACH, internals
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import torch_ext_optim


def exact_norms(named):
    grads = {name: param.grad.to_dense().cpu() for name, param in named.items() if param.grad is not None}
    return {name: grad.to(torch.complex128).norm().item() for name, grad in grads.items()}


def assert_norms(optimizer, expected):
    norms = optimizer.grad_norms()
    assert list(norms) == list(expected)
    assert norms == pytest.approx(expected, rel=2e-6, nan_ok=True)


@pytest.mark.parametrize("block", [None, 5000])
def test_every_size_dtype_and_layout(impl, block, monkeypatch):
    if block:
        internals.use_cpu_block(monkeypatch, block)
    sizes = [9000, 3, 0, 4096, 3, 9000, 1, 8192, 3, 40_000, 3, 5, 5]
    named = {f"w{index}": impl.param(size) for index, size in enumerate(sizes)}
    for dtype in (torch.bfloat16, torch.float16, torch.float64, torch.complex64):
        named |= {f"{dtype} {size}": impl.param(size, dtype=dtype) for size in (7, 2)}
    named |= {"strided": nn.Parameter(impl.randn(4, 6)[:, :3]), "turned": nn.Parameter(impl.randn(3, 4).t())}
    named["scalar"] = impl.param()
    optimizer = impl.make("SGD", named.items(), max_grad_norm=0.1, zero_grads=True)
    assert optimizer.grad_norms() == {}
    for idle in (None, "w1", None):
        impl.give_grads(named.values())
        if idle:
            named[idle].grad = None
        expected = exact_norms(named)
        optimizer.step()
        optimizer.zero_grad()
        assert_norms(optimizer, expected)
        assert math.hypot(*optimizer.grad_norms().values()) == pytest.approx(optimizer.grad_norm.item())


def test_only_the_bad_gradients_are_not_finite(impl):
    named = {name: impl.param(5) for name in ("small", "nan", "huge", "inf")}
    for param, value in zip(named.values(), (1.0, torch.nan, 1e30, -torch.inf)):
        param.grad = torch.ones_like(param)
        param.grad[0] = value
    optimizer = impl.make("AdamW", named.items(), skip_nonfinite=True)
    optimizer.step()
    assert_norms(optimizer, {"small": 5**0.5, "nan": math.nan, "huge": 1e30, "inf": math.inf})


def test_muon_and_sparse_gradients(impl):
    named = {"table": impl.param(6, 2), "matrix": impl.param(4, 8), "other table": impl.param(5, 2)}
    impl.give_grads(named.values())
    items, backend = list(named.items()), impl.flags.get("backend", "auto")
    groups = [{"params": items[:1], "use_muon": False}, {"params": items[1:]}]
    muon = torch_ext_optim.Muon(groups, max_grad_norm=1.0, backend=backend)
    muon.step()
    assert_norms(muon, exact_norms(named))

    sgd = impl.make("SGD", items, max_grad_norm=1.0)
    for lookups in (([1, 4, 1], [2]), ([3], [0, 1, 2])):
        for name, rows in zip(("table", "other table"), lookups):
            named[name].grad = None
            rows = torch.tensor(rows, device=impl.device)
            nn.functional.embedding(rows, named[name], sparse=True).square().sum().backward()
        sgd.step()
        assert_norms(sgd, exact_norms(named))


@pytest.mark.parametrize(("fused", "unscale_first"), [(None, False), (True, False), (True, True)])
def test_norms_are_unscaled(impl, fused, unscale_first):
    param, scaler = impl.param(4), torch.amp.GradScaler(impl.device, growth_interval=1)
    optimizer = impl.make("SGD", [("w", param)], max_grad_norm=1.0, fused=fused)
    scaler.scale(3 * param.sum()).backward()
    if unscale_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    assert_norms(optimizer, {"w": 6.0})


def constant_grads(params, values):
    for param, value in zip(params, values):
        param.grad = torch.full_like(param, value)


def test_names_are_those_of_messages_and_are_distinct():
    params = [FOREACH.param(1) for _ in range(3)]
    constant_grads(params, (1.0, 2.0, 3.0))
    unnamed = FOREACH.make("SGD", [{"params": params[:2]}, {"params": params[2:]}], skip_nonfinite=True)
    unnamed.step()
    assert unnamed.grad_norms() == {route.name: norm for route, norm in zip(unnamed.explain(), (1, 2, 3))}
    named = FOREACH.make("SGD", zip(("weight", "bias", "weight"), params), skip_nonfinite=True)
    named.step()
    assert named.grad_norms() == {"weight (parameter 0)": 1, "bias": 2, "weight (parameter 2)": 3}

    unnamed.add_param_group({"params": [FOREACH.param(1)]})
    assert len(unnamed.grad_norms()) == 3
    assert copy.deepcopy(unnamed).grad_norms() == {}
    del unnamed.param_groups[0]
    with pytest.raises(RuntimeError, match="the groups have changed"):
        unnamed.grad_norms()
    with pytest.raises(RuntimeError, match="needs max_grad_norm or skip_nonfinite"):
        FOREACH.make("SGD", params).grad_norms()


def test_a_watched_step_counts_and_a_dry_run_does_not(impl):
    params = [impl.param(4)]
    optimizer = impl.make("SGD", zip("w", params), max_grad_norm=1.0)
    for mode, value in (
        (FlopCounterMode(display=False), 1.0),
        (FakeTensorMode(allow_non_fake_inputs=True), 2.0),
    ):
        constant_grads(params, [value])
        with mode:
            optimizer.step()
        assert_norms(optimizer, {"w": 2.0})


def warnings_by_step(optimizer, params, bad_steps, steps, scaler=None):
    """The last parameter's gradient is NaN on the bad steps, which are counted from 1."""
    messages = {}
    for step in range(1, steps + 1):
        constant_grads(params, [1.0] * (len(params) - 1) + [torch.nan if step in bad_steps else 1.0])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if scaler:
                scaler.scale(params[0].new_ones(()))
                scaler.step(optimizer)
                scaler.update()
            else:
                optimizer.step()
        if caught:
            messages[step] = str(caught[0].message)
        if CUDA:
            torch.cuda.synchronize()
    return messages


def test_a_run_that_keeps_skipping_names_the_parameters(impl):
    params = [impl.param(3), impl.param(3)]
    optimizer = impl.make("SGD", zip(("sound", "broken"), params), skip_nonfinite=True, zero_grads=True)
    (message,) = warnings_by_step(optimizer, params, range(1, 15), 14).values()
    assert "10 of 10 recent steps" in message
    assert message.endswith("inf or NaN gradient: broken.")


@pytest.mark.parametrize(
    ("bad_steps", "warned"),
    [
        (range(1, 10), []),
        (range(1, 100, 2), []),
        (range(1, 100), [11]),
        ([step for step in range(100) if step % 5 != 1], [12]),
        ([*range(1, 15), *range(41, 100)], [11, 51]),
    ],
    ids=["at first", "every other", "all", "most", "twice"],
)
def test_one_warning_comes_for_each_run_of_skips(bad_steps, warned):
    params = [FOREACH.param(3)]
    optimizer = FOREACH.make("SGD", params, skip_nonfinite=True)
    assert list(warnings_by_step(optimizer, params, bad_steps, 60)) == warned


@pytest.mark.parametrize(
    ("options", "advice"), [({"max_grad_norm": 1.0}, "parameter 0 of group 0"), ({}, "pass skip_nonfinite")]
)
def test_a_scalers_first_overflows_are_no_alarm(options, advice):
    for overflows, warned in ((32, []), (50, [41])):
        params = [FOREACH.param(3)]
        optimizer = FOREACH.make("SGD", params, zero_grads=True, **options)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40)
        messages = warnings_by_step(optimizer, params, range(1, overflows + 1), 50, scaler)
        assert list(messages) == warned
    assert advice in messages[41]
