"""16-bit parameters follow fp32 training."""

import contextlib

import pytest
import torch
from support import (
    FOREACH,
    assert_close,
    assert_same_bits,
    clones,
    everything,
    for_torch,
    refused,
    through_file,
)
from support.interrupts import InterruptAt
from torch import nn

dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def assert_is_rounding(param, master):
    assert torch.equal((param.float() - master).abs(), (master.to(param.dtype).float() - master).abs())


def train_side_by_side(impl, narrow, wide, params, twins, steps=3):
    for _ in range(steps):
        impl.give_grads(params)
        for param, twin in zip(params, twins):
            twin.grad = param.grad.float()
        narrow.step()
        wide.step()


@dtypes
def test_the_master_follows_torch_in_fp32(impl, kind, dtype):
    params = [impl.param(4099, dtype=dtype), impl.param(3, 2, dtype=dtype), impl.param(5)]
    twins = clones(params, torch.float32)
    # 16-bit gradients can cancel the L2 term. A power of two keeps that exact, fused multiply-add or not.
    options = {"lr": 1e-3, "weight_decay": 0.125}
    ours, truth = (
        impl.make(kind, params, master_weights=True, **options),
        impl.truth.make(kind, twins, **options),
    )
    train_side_by_side(impl, ours, truth, params, twins)
    assert_close(ours.get_master_weights(), twins)
    for param, twin, master in zip(params, twins, ours.get_master_weights()):
        assert_is_rounding(param, master)
        assert_close([ours.state[param][key] for key in truth.state[twin]], list(truth.state[twin].values()))


@dtypes
def test_the_master_is_exactly_our_fp32_weight(impl, kind, dtype):
    params = [impl.param(4096, dtype=dtype)]
    twins = clones(params, torch.float32)
    ours = impl.make(kind, params, master_weights=True, weight_decay=0.1)
    train_side_by_side(impl, ours, impl.make(kind, twins, weight_decay=0.1), params, twins)
    assert_same_bits(ours.get_master_weights(), twins)


@dtypes
def test_small_updates_add_up(impl, kind, dtype):
    param = impl.full(5, 1.0, dtype)
    optimizer = impl.make(
        kind,
        [param],
        lr=1e-4,
        weight_decay=0,
        master_weights=True,
        **({"momentum": 0} if kind == "SGD" else {}),
    )
    param.grad = torch.full_like(param, 1.0 if kind == "SGD" else 1e-3)
    for _ in range(40):
        optimizer.step()
    assert optimizer.get_master_weights()[0].tolist() == pytest.approx([0.996] * 5, abs=1e-5)
    assert (param < 1).all()


def test_the_second_moment_decays(impl):
    param = impl.full(5, 1.0, torch.bfloat16)
    optimizer = impl.make("Adam", [param], master_weights=True)
    for grad in (1.0, 0.0, 0.0):
        param.grad = torch.full_like(param, grad)
        optimizer.step()
    assert optimizer.state[param]["exp_avg_sq"].tolist() == pytest.approx([1e-3 * 0.999**2] * 5, rel=1e-6)


def test_bf16_adamw_keeps_ten_bytes_a_parameter(impl):
    param = impl.param(1000, dtype=torch.bfloat16)
    optimizer = impl.make("AdamW", [param], master_weights=True)
    impl.train(optimizer, [param], 1)
    assert sum(value.nbytes for key, value in optimizer.state[param].items() if key != "step") == 10_000


@dtypes
def test_every_kind_of_fp32_value_survives_import_a_step_and_export(impl, dtype):
    high = torch.tensor([0x0080, 0x3F80, 0x3F81, 0x3FFF, 0x4700, 0x477E]) << 16
    low = torch.tensor([0, 1, 0x7FC0, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    positive = (high[:, None] + low).flatten().int().view(torch.float32)
    weights = torch.cat([positive, -positive, torch.tensor([0.0, torch.inf, -torch.inf, torch.nan])]).to(
        impl.device
    )
    param = nn.Parameter(torch.ones_like(weights, dtype=dtype))
    optimizer = impl.make("SGD", [param], master_weights=True)
    optimizer.set_master_weights([weights])
    param.grad = torch.zeros_like(param)
    optimizer.step()
    torch.testing.assert_close(optimizer.get_master_weights(), [weights], rtol=0, atol=0, equal_nan=True)
    assert_is_rounding(param[:-3], weights[:-3])


@dtypes
@pytest.mark.parametrize("value", [0.0, -0.0, 7.0, torch.inf])
def test_overwritten_weights_take_effect(impl, dtype, value):
    param = impl.param(2100, dtype=dtype)
    optimizer = impl.make("AdamW", [param], lr=1e-2, master_weights=True)
    impl.train(optimizer, [param], 2)
    kept = optimizer.get_master_weights()[0][1::2]
    param.data[::2] = value
    optimizer.param_groups[0]["lr"] = 0.0
    impl.train(optimizer, [param], 2)
    master = optimizer.get_master_weights()[0]
    assert (param[::2] == value).all()
    assert value != 0 or (master[::2] == 0).all()
    assert_same_bits([master[1::2]], [kept])


@dtypes
def test_checkpoints_go_both_ways_with_torch(impl, kind, dtype):
    params = [impl.param(50, dtype=dtype)]
    wide = clones(params, torch.float32)
    theirs = impl.truth.make(kind, wide, **({} if kind == "SGD" else {"eps": 1e-3}))
    impl.train(theirs, wide, 2)
    params[0].data.copy_(wide[0])
    wide[0].data.copy_(params[0])
    ours = impl.make(kind, params, master_weights=True)
    ours.load_state_dict(through_file(theirs.state_dict()))
    assert_same_bits(everything(ours)[1:], everything(theirs)[1:])
    train_side_by_side(impl, ours, theirs, params, wide)
    assert_close(ours.get_master_weights(), wide)

    back = impl.truth.make(kind, params)
    back.load_state_dict(for_torch(ours.state_dict()))
    impl.train(back, params, 1)
    again = impl.make(kind, params, master_weights=True)
    again.load_state_dict(through_file(back.state_dict()))
    assert_is_rounding(params[0], again.get_master_weights()[0])
    impl.train(again, params, 1)
    assert params[0].isfinite().all()


def test_narrow_state_written_by_a_library_is_widened(impl):
    params = [impl.param(5, dtype=torch.bfloat16)]
    source, optimizer = impl.make("Adam", params), impl.make("Adam", params, master_weights=True)
    impl.train(source, params, 1)
    optimizer.state[params[0]] = source.state[params[0]]
    impl.train(optimizer, params, 1)
    assert optimizer.state[params[0]]["exp_avg_sq"].dtype == torch.float32
    assert optimizer.state[params[0]]["step"] == 2


def test_a_cast_residual_is_refused(impl):
    params = [impl.param(5, dtype=torch.bfloat16)]
    optimizer = impl.make("Adam", params, master_weights=True)
    impl.train(optimizer, params, 1)
    state = optimizer.state[params[0]]
    state["master_residual"] = state["master_residual"].float()
    with refused(optimizer, RuntimeError, "master_residual holds raw bits"):
        optimizer.step()


def test_bad_imports_change_nothing(impl):
    params = [impl.param(5, dtype=torch.bfloat16), impl.param(3)]
    optimizer = impl.make("Adam", params, master_weights=True)
    with refused(optimizer, ValueError, "parameter 1 of group 0: the weight has shape"):
        optimizer.set_master_weights([impl.randn(5), impl.randn(4)])
    with refused(optimizer, ValueError, "1 weights for 2 parameters"):
        optimizer.set_master_weights([impl.randn(5)])
    with pytest.raises(RuntimeError, match="needs master_weights=True"):
        impl.make("Adam", params).set_master_weights(params)


def trained_master(impl, dtype):
    params = [impl.param(50, dtype=dtype)]
    optimizer = impl.make("AdamW", params, lr=1e-3, master_weights=True)
    impl.train(optimizer, params, 2)
    optimizer.param_groups[0]["lr"] = 0.0
    return params[0], optimizer


@dtypes
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", ["model first", "optimizer first", "exported", "cast in mid-run"])
def test_a_master_goes_into_a_parameter_that_comes_back_as_fp32(impl, dtype, way):
    param, optimizer = trained_master(impl, dtype)
    (exact,) = optimizer.get_master_weights()
    saved, weight = (
        through_file(optimizer.state_dict()),
        exact if way == "exported" else param.detach().float(),
    )
    if way == "cast in mid-run":
        param.data = weight
    else:
        param = nn.Parameter(torch.zeros_like(weight) if way == "optimizer first" else weight.clone())
        optimizer = impl.make("AdamW", [param])
        optimizer.load_state_dict(saved)
        param.data.copy_(weight)
    assert_same_bits(optimizer.get_master_weights(), [exact])
    impl.train(optimizer, [param], 2)
    assert_same_bits([param], [exact])
    assert set(optimizer.state[param]) == {"step", "exp_avg", "exp_avg_sq"}


@dtypes
def test_a_master_is_dropped_only_on_request(impl, dtype):
    param, optimizer = trained_master(impl, dtype)
    saved, exact = through_file(optimizer.state_dict()), optimizer.get_master_weights()
    (key,) = saved["state"][0].keys() - {"step", "exp_avg", "exp_avg_sq"}
    forgetful = impl.make("AdamW", [param])
    forgetful.load_state_dict(saved)
    assert_same_bits(forgetful.get_master_weights(), exact)

    param.data = param.data.to(torch.float16 if dtype is torch.bfloat16 else torch.bfloat16)
    param.grad = torch.ones_like(param)
    with refused(optimizer, RuntimeError, f"parameter 0 .* would lose its {key}"):
        optimizer.step()
    for options in ({}, {"master_weights": True}):
        resumed = impl.make("AdamW", [param], **options)
        with refused(resumed, ValueError, f"parameter 0 .* {key} does not fit"):
            resumed.load_state_dict(saved)
    without = impl.make("AdamW", [param], master_weights=False)
    without.load_state_dict(saved)
    assert key not in without.state[param]

    optimizer.set_master_weights(exact)  # The remedy that the step's error names.
    optimizer.step()
    assert_same_bits(optimizer.get_master_weights(), exact)


def test_a_master_reaches_a_stateless_optimizer_that_has_already_stepped(impl):
    narrow, wide = impl.full(3, 1.0, torch.bfloat16), impl.full(3, 1.0)
    source, optimizer = (
        impl.make("SGD", [p], lr=0.0, momentum=0, master_weights=True) for p in (narrow, wide)
    )
    source.set_master_weights([torch.full_like(wide, 1 + 2.0**-12)])
    impl.train(optimizer, [wide], 1)
    optimizer.load_state_dict(source.state_dict())
    optimizer.step()
    assert wide.tolist() == [1 + 2.0**-12] * 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("options", [{}, {"ema_decay": 0.5}, {"state_bits": 16}], ids=str)
def test_a_distributed_checkpoint_resumes_whole_after_masters_were_set(kind, options, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def start():
        model = nn.Sequential(nn.Linear(4, 4).bfloat16(), nn.Linear(4, 2))
        optimizer = FOREACH.make(kind, model.parameters(), master_weights=True, **options)
        optimizer.set_master_weights([torch.randn(param.shape) for param in model.parameters()])
        return model, optimizer

    model, saved = start()
    FOREACH.train(saved, list(model.parameters()))
    dcp.save(dict(zip("mo", get_state_dict(model, saved))), checkpoint_id=tmp_path)
    model, resumed = start()
    state = dict(zip("mo", get_state_dict(model, resumed)))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(model, resumed, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_same_bits(everything(resumed), everything(saved))


@pytest.mark.parametrize("dampening", [0, 0.5])
def test_setting_masters_leaves_the_first_step_first(impl, dampening):
    params = [impl.full(3, 0.0, dtype) for dtype in (torch.bfloat16, torch.float32)]
    optimizer = impl.make("SGD", params, lr=1.0, dampening=dampening, master_weights=True, ema_decay=0.5)
    optimizer.set_master_weights([torch.full((3,), 8.0, device=impl.device)] * 2)
    optimizer.load_state_dict(through_file(optimizer.state_dict()))
    for param in params:
        param.grad = torch.full_like(param, 4.0)
    optimizer.step()
    assert [weight.tolist() for weight in optimizer.get_master_weights()] == [[4.0] * 3] * 2
    assert [weight.tolist() for weight in optimizer.get_averaged_weights()] == [[6.0] * 3] * 2


@pytest.mark.parametrize("function", ["zeros_like", "copy_"])
@pytest.mark.parametrize("calls", range(5))
def test_an_interrupted_import_leaves_whole_state_and_can_be_repeated(function, calls):
    def start():
        params = [FOREACH.full(3, 1.0, dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)]
        return FOREACH.make("Adam", params, master_weights=True, ema_decay=0.5)

    weights, optimizer, undisturbed = [FOREACH.randn(3) for _ in range(3)], start(), start()
    with pytest.raises(KeyboardInterrupt), InterruptAt(function, calls):
        optimizer.set_master_weights(weights)
    assert all({"step", "exp_avg", "exp_avg_sq"} <= state.keys() for state in optimizer.state.values())
    for each in (optimizer, undisturbed):
        each.set_master_weights(weights)
    assert_same_bits(everything(optimizer), everything(undisturbed))


def test_the_average_of_uninitialised_weights_starts_from_those_that_are_set():
    param, weight = FOREACH.full(3, torch.nan, torch.bfloat16), FOREACH.randn(3)
    optimizer = FOREACH.make("Adam", [param], master_weights=True, ema_decay=0.5)
    optimizer.set_master_weights([weight])
    assert_same_bits(optimizer.get_averaged_weights(), [weight])


def test_weights_can_be_set_in_inference_mode(impl, kind):
    runs = []
    for mode in (torch.inference_mode, torch.no_grad):
        torch.manual_seed(0)
        params = [impl.param(5, dtype=dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)]
        optimizer = impl.make(kind, params, master_weights=True, ema_decay=0.5)
        with mode():
            optimizer.set_master_weights([impl.randn(5) for _ in params])
        impl.train(optimizer, params, 2)
        runs.append(everything(optimizer))
    assert_same_bits(*runs)


@pytest.mark.parametrize("in_backward", [False, True])
def test_dampening_that_is_set_after_the_weights_spares_the_first_gradient(impl, in_backward):
    params = [impl.full(3, 0.0, dtype) for dtype in (torch.bfloat16, torch.float32)]
    optimizer = impl.make("SGD", params, lr=1.0, momentum=0.5, master_weights=True)
    optimizer.state = {}  # Some wrappers leave a plain dict.
    optimizer.set_master_weights([torch.ones(3, device=impl.device)] * 2)
    optimizer.param_groups[0]["dampening"] = 0.5
    with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
        sum(param.sum() for param in params).backward()
    if not in_backward:
        optimizer.step()
    assert [param.tolist() for param in params] == [[0.0] * 3] * 2


def test_two_fp16_masters_for_one_weight_are_refused():
    weight = torch.ones(4, dtype=torch.float16)
    params = [nn.Parameter(weight), nn.Parameter(weight)]
    optimizer = FOREACH.make("SGD", params, master_weights=True)
    FOREACH.give_grads(params)
    with refused(optimizer, RuntimeError, "shares memory with another fp16 parameter"):
        optimizer.step()
