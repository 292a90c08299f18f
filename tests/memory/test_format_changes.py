"""A param group whose formats change in mid-run goes on as a new optimizer with those formats would."""

import copy
import itertools

import pytest
import torch
from support import FOREACH, assert_same_bits, clones, everything, internals, params_of, refused, through_file

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FORMAT_KEYS = ("master_weights", "stochastic_rounding", "state_bits", "ema_decay")


def all_formats(kind, dtype):
    """Every choice of keys that acts on this dtype. Each has an average, and a last one has none."""
    weights = [{"stochastic_rounding": False}]
    weights += [{}] * (dtype is not FP32)
    weights += [{"master_weights": True}] * (dtype is not FP32)
    weights += [{"stochastic_rounding": True}] * (dtype is BF16)
    states = [{}, {"state_bits": 32}, {"state_bits": 16}, *[{"state_bits": 8}] * (kind == "AdamW")]
    return [*(weight | state for weight in weights for state in states), {"ema_decay": None}]


def make(impl, kind, params, keys, **options):
    if kind == "AdamW":
        options["eps"] = 1e-3  # The default is zero in fp16.
    return impl.make(kind, [{"params": params, **keys}], ema_decay=0.5, **options)


def switch(optimizer, keys):
    (group,) = optimizer.param_groups
    for name in FORMAT_KEYS:
        group.pop(name, None)
    group.update(keys)


def step_alike(impl, *optimizers):
    """Only the first parameter has a gradient, so the second is converted without being stepped."""
    grad = impl.randn(4, 5)
    for optimizer in optimizers:
        stepped, idle = params_of(optimizer)
        stepped.grad, idle.grad = grad.to(stepped.dtype), None
        optimizer.step()


def assert_same_state(got, want):
    assert [set(state) for state in got.state.values()] == [set(state) for state in want.state.values()]
    assert_same_bits(everything(got), everything(want))


def resumed(impl, kind, optimizer, keys, saved=None):
    stated = {"master_weights": False, "stochastic_rounding": None, "state_bits": None, "ema_decay": 0.5}
    new = make(impl, kind, clones(params_of(optimizer)), stated | keys)
    new.load_state_dict(copy.deepcopy(saved or optimizer.state_dict()))
    return new


def check_change(impl, kind, dtype, old, new):
    live = make(impl, kind, [impl.param(4, 5, dtype=dtype) for _ in range(2)], old)
    impl.train(live, params_of(live), 2)
    loaded = resumed(impl, kind, live, new)
    switch(live, new)
    step_alike(impl, live, loaded)
    assert_same_state(live, loaded)
    again = resumed(impl, kind, live, new)
    step_alike(impl, live, again)
    assert_same_state(live, again)


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)
@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
def test_every_pair_of_formats(kind, dtype):
    for old, new in itertools.permutations(all_formats(kind, dtype), 2):
        check_change(FOREACH, kind, dtype, old, new)


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_every_pair_of_muons_formats(dtype):
    for old, new in itertools.permutations(all_formats("Muon", dtype), 2):
        check_change(FOREACH, "Muon", dtype, old, new)


@pytest.mark.parametrize(("dtype", "old"), [(FP32, {"state_bits": 16}), (BF16, {"state_bits": 32})], ids=str)
def test_every_backend_follows_a_change(impl, dtype, old):
    check_change(impl, "AdamW", dtype, old, {"ema_decay": None})


def trained(keys, dtype=FP32, **options):
    optimizer = make(FOREACH, "AdamW", [FOREACH.param(20, dtype=dtype) for _ in range(2)], keys, **options)
    FOREACH.train(optimizer, params_of(optimizer), 2)
    return optimizer


def moment_dtypes(optimizer):
    return {state[key].dtype for state in optimizer.state.values() for key in state if "exp_avg" in key}


@pytest.mark.parametrize("before", ["nothing", "a load", "a copy", "new parameters"])
@pytest.mark.parametrize("way", ["step", "in backward", "state_dict", "copy"])
def test_whatever_comes_after_the_change_converts_the_state(before, way):
    optimizer = trained({"state_bits": 16})
    if before == "a load":
        optimizer = resumed(FOREACH, "AdamW", optimizer, {"state_bits": 16})
    elif before == "a copy":
        optimizer = copy.deepcopy(optimizer)
    elif before == "new parameters":
        old, new = params_of(optimizer), clones(params_of(optimizer))
        optimizer.param_groups[0]["params"] = new
        optimizer.state.update({param: optimizer.state.pop(former) for param, former in zip(new, old)})
        FOREACH.train(optimizer, new, 1)
    switch(optimizer, {})
    optimizer.zero_grad()
    if way == "state_dict":
        optimizer = resumed(FOREACH, "AdamW", optimizer, {})
    elif way == "copy":
        optimizer = copy.deepcopy(optimizer)
    else:
        optimizer.step(lambda: params_of(optimizer)[0].sum().backward(), in_backward=way == "in backward")
    assert moment_dtypes(optimizer) == {FP32}


def test_parameters_that_trade_groups_trade_formats():
    small, plain = FOREACH.param(3), FOREACH.param(3)
    optimizer = FOREACH.make("AdamW", [{"params": [small], "state_bits": 16}, {"params": [plain]}])
    for _ in range(3):
        FOREACH.train(optimizer, [small, plain], 2)
        assert [optimizer.state[param]["exp_avg_sq"].dtype for param in (small, plain)] == [BF16, FP32]
        small, plain = plain, small
        optimizer.param_groups[0]["params"], optimizer.param_groups[1]["params"] = [small], [plain]


def test_idle_state_is_converted_too():
    optimizer = trained({"state_bits": 16}, amsgrad=True)
    switch(optimizer, {"amsgrad": False})
    optimizer.step()
    assert moment_dtypes(optimizer) == {FP32}


def test_a_step_that_is_refused_after_converting_can_be_taken_again():
    optimizer = trained({"state_bits": 16})
    switch(optimizer, {"ema_decay": None})
    weights, last = clones(params_of(optimizer)), params_of(optimizer)[-1]
    last.grad = last.grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert_same_bits(params_of(optimizer), weights)
    FOREACH.train(optimizer, params_of(optimizer), 1)
    assert moment_dtypes(optimizer) == {FP32}


def test_a_graph_capture_refuses_to_convert(monkeypatch):
    optimizer = trained({"state_bits": 16}, capturable=True)
    switch(optimizer, {})
    monkeypatch.setattr(internals.graph_capture, "capturing_device", lambda: torch.device("cpu"))
    with refused(optimizer, RuntimeError, "every replay would convert the state"):
        optimizer.step()


def test_a_group_with_a_bad_key_can_still_be_saved():
    optimizer = trained({"state_bits": 16})
    switch(optimizer, {"state_bits": 4})
    assert through_file(optimizer.state_dict())["state"][0]["exp_avg"].dtype is BF16


@pytest.mark.parametrize("keys", [{}, {"ema_decay": None}], ids=str)
def test_state_that_the_user_made_keeps_its_dtype(keys):
    optimizer = trained({}, BF16)
    for state in optimizer.state.values():
        state.update(exp_avg=state["exp_avg"].float(), exp_avg_sq=state["exp_avg_sq"].float())
    switch(optimizer, keys)
    optimizer.add_param_group({"params": [FOREACH.param(1)], "state_bits": 32})
    FOREACH.train(optimizer, params_of(optimizer), 2)
    assert moment_dtypes(optimizer) == {FP32}


@pytest.mark.parametrize("has_gradient", [True, False])
def test_masters_that_are_switched_off_are_freed(has_gradient):
    optimizer = trained({"master_weights": True}, BF16)
    switch(optimizer, {})
    optimizer.zero_grad(set_to_none=not has_gradient)
    optimizer.step()
    assert not any("master_residual" in state for state in optimizer.state.values())


def test_a_key_switches_an_average_on(impl):
    param = impl.full(4, 0.0)
    param.grad = -torch.ones_like(param)
    optimizer = impl.make("SGD", [param], lr=1.0, momentum=0)
    optimizer.step()
    switch(optimizer, {"ema_decay": 0.75})
    optimizer.step()
    assert optimizer.get_averaged_weights()[0].tolist() == [1.25] * 4


def test_an_average_that_was_off_is_freed_and_starts_afresh(impl):
    param = impl.full(4, 0.0)
    param.grad = -torch.ones_like(param)
    optimizer = impl.make("SGD", [param], lr=1.0, momentum=0, ema_decay=0.5)
    optimizer.step()
    switch(optimizer, {"ema_decay": None})
    for _ in range(9):
        optimizer.step()
    assert "ema_weight" not in optimizer.state[param]
    switch(optimizer, {})
    optimizer.step()
    assert optimizer.get_averaged_weights()[0].tolist() == [10.5] * 4


@pytest.mark.parametrize("steps_before", [0, 1])
def test_state_that_a_failed_block_has_converted_is_converted_back(steps_before, monkeypatch):
    monkeypatch.setattr(internals.in_backward, "BUCKET_BYTES", 1)
    param = FOREACH.param(4, 5)
    optimizer = FOREACH.make("AdamW", [param])
    FOREACH.train(optimizer, [param], steps_before)
    optimizer.state_dict()
    optimizer.zero_grad()

    switch(optimizer, {"state_bits": 16})
    with pytest.raises(MemoryError), optimizer.step_in_backward():
        param.sum().backward()
        raise MemoryError
    assert optimizer.state[param]["exp_avg_sq"].dtype is BF16

    switch(optimizer, {})
    FOREACH.train(optimizer, [param], 1)
    assert optimizer.state[param]["exp_avg_sq"].dtype is FP32
