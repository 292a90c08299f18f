"""What wrappers, tracers, threads and unusual parameters do to an optimizer."""

import copy
import gc
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    FOREACH,
    assert_agrees,
    assert_close,
    assert_same_bits,
    clones,
    everything,
    params_of,
    refused,
    through_file,
)
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import torch_ext_optim

BF16 = torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.float64, torch.float16], ids=str)
@pytest.mark.parametrize("loaded", [False, True])
def test_a_shared_count_of_any_dtype_is_advanced_in_place(impl, dtype, loaded):
    def story(side):
        params, count = [side.param(9)], torch.tensor(2, dtype=dtype).share_memory_()
        optimizer = side.make("Adam", params)
        state = {"step": count, "exp_avg": side.randn(9), "exp_avg_sq": side.randn(9).abs()}
        if loaded and "fused" not in side.flags:  # torch's loader copies it for fused=True.
            optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: state}})
        else:
            optimizer.state[params[0]] = state
        side.train(optimizer, params, 2)
        assert count == 4
        return params

    assert_agrees(impl, story)


def test_it_can_be_rebuilt_from_its_defaults(kind):
    params = [nn.Parameter(torch.ones(1))]
    optimizer = getattr(torch_ext_optim, kind)(params, weight_decay=0.2)
    assert type(optimizer)(params, **optimizer.defaults).param_groups == optimizer.param_groups
    with pytest.raises(ValueError, match="use Adam"):
        torch_ext_optim.AdamW(params, decoupled_weight_decay=False)


class Quantised(torch.Tensor):
    """A weight wrapper that can be read and written, and knows no arithmetic."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device=inner.device
        )
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ not in ("detach", "copy_", "zeros_like"):
            raise NotImplementedError(func)
        result = func(*tree_map_only(cls, lambda tensor: tensor.inner, args), **(kwargs or {}))
        return {"detach": lambda: cls(result), "copy_": lambda: args[0]}.get(
            func.overloadpacket.__name__, lambda: result
        )()


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"max_grad_norm": 1.0}),
        (BF16, {"master_weights": True, "ema_decay": 0.5, "zero_grads": True}),
    ],
    ids=str,
)
def test_a_weight_wrapper_needs_only_copies(impl, kind, dtype, options):
    results = []
    for wrap in (lambda tensor: tensor, Quantised):
        torch.manual_seed(1)
        param = nn.Parameter(wrap(impl.randn(9, dtype=dtype)))
        optimizer = impl.make(kind, [param], weight_decay=0.125, **options)
        for _ in range(2):
            param.grad = impl.randn(9, dtype=dtype)
            optimizer.step()
        results.append(optimizer.get_master_weights())
    assert_close(*results)


def test_a_lazy_layer_joins_when_it_is_first_called(impl, kind):
    def story(side):
        used, late = (nn.LazyLinear(3, device=side.device) for _ in range(2))
        optimizer = side.make(kind, [*used.parameters(), *late.parameters()])
        for layer in (used, late, used):
            assert side.is_truth or len(optimizer.explain()) == 4
            optimizer.zero_grad()
            layer(side.randn(2, 4)).square().sum().backward()
            optimizer.step()
        return [used.weight, late.weight]

    assert_agrees(impl, story)


def test_a_traced_step_replays_with_its_counts(impl, kind):
    def story(side):
        param, grads = side.param(9), side.randn(5, 9)
        optimizer = side.make(kind, [param], **({"dampening": 0.5} if kind == "SGD" else {}))

        def step(grad):
            param.grad = grad
            optimizer.step()

        step(grads[0])
        replay = step if side.is_truth else make_fx(step)(grads[1])
        with torch.no_grad():
            for grad in grads[1 if side.is_truth else 2 : 4]:
                replay(grad)
        step(grads[4])
        return everything(optimizer)

    assert_agrees(impl, story)


def test_a_step_under_a_counting_mode_is_a_real_step(impl, kind):
    def story(side):
        params = [side.param(9)]
        optimizer = side.make(kind, params, **({} if side.is_truth else {"max_grad_norm": 1e9}))
        for _ in range(2):
            with FlopCounterMode(display=False):
                side.train(optimizer, params, 1)
            side.train(optimizer, params, 1)
        return everything(optimizer)

    assert_agrees(impl, story)


@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_dry_run_on_fake_tensors_changes_nothing(impl, kind, steps_before):
    def story(side):
        params = [side.param(9), side.param(3)]
        optimizer = side.make(kind, params, **({} if side.is_truth else {"skip_nonfinite": True}))
        side.train(optimizer, params, steps_before)
        side.give_grads(params)
        if not side.is_truth:
            with FakeTensorMode(allow_non_fake_inputs=True):
                optimizer.step()
        side.train(optimizer, params, 1)
        assert side.is_truth or optimizer.skipped_steps == 0
        return everything(optimizer)

    assert_agrees(impl, story)


def test_threads_take_turns_at_one_optimizer(impl):
    params = [impl.full(600, float(number), BF16) for number in range(4)]
    for param in params:
        param.grad = torch.zeros_like(param)
    optimizer = impl.make("Adam", [{"params": params[:2]}, {"params": params[2:]}])
    steps, interval = 4 if impl.name == "interpreted-triton" else 100, sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda _: optimizer.step(), range(steps)))
    finally:
        sys.setswitchinterval(interval)
    assert [param.unique().tolist() for param in params] == [[0], [1], [2], [3]]
    assert all(state["step"] == steps for state in optimizer.state.values())


def test_every_tensor_that_a_memory_tool_can_find_is_real(impl):
    params = [impl.param(3) for _ in range(30)]
    optimizer = impl.make("AdamW", params)
    impl.train(optimizer, params, 2)
    assert max(found.numel() for found in gc.get_objects() if type(found) is torch.Tensor) < 1 << 32


def test_a_frozen_meta_parameter_may_come_first(impl):
    param = impl.full(4, 1.0)
    optimizer = impl.make(
        "SGD", [nn.Parameter(torch.empty(3, device="meta"), False), param], max_grad_norm=1.0
    )
    optimizer.step()
    param.grad = torch.ones_like(param)
    optimizer.step()
    assert optimizer.grad_norm == 2
    assert param.tolist() == pytest.approx([0.95] * 4)


@pytest.mark.parametrize("options", [{}, {"zero_grads": True, "max_grad_norm": 1.0}], ids=str)
def test_a_gradient_of_zeros_with_no_memory(impl, kind, options):
    def story(side):
        params = [side.param(5)]
        optimizer = side.make(kind, params, weight_decay=0.1, **({} if side.is_truth else options))
        side.give_grads(params)
        params[0].grad.zero_()
        optimizer.step()
        optimizer.zero_grad()
        params[0].sgn().sum().backward()
        assert params[0].grad._is_zerotensor()
        optimizer.step()
        return everything(optimizer)

    assert_agrees(impl, story)


@pytest.mark.parametrize(("dtype", "eps"), [(torch.float32, 1e-44), (BF16, 1e-44), (torch.float64, 5e-324)])
def test_a_tiny_eps_does_not_vanish(impl, dtype, eps):
    param = impl.full(3, 1.0, dtype)
    param.grad = torch.zeros_like(param)
    impl.make("Adam", [param], eps=eps).step()
    assert param.tolist() == [1] * 3


def test_an_infinite_limit_only_measures(impl):
    param = impl.full(2, 1.0)
    param.grad = torch.tensor([torch.inf, 1.0], device=impl.device)
    optimizer = impl.make("SGD", [param], lr=0.5, max_grad_norm=torch.inf, max_grad_value=1.0)
    optimizer.step()
    assert (param.tolist(), optimizer.grad_norm.item()) == ([0.5, 0.5], torch.inf)


@pytest.mark.parametrize("trip", ["json", "read in inference mode", "loaded in inference mode"])
def test_a_checkpoint_that_took_a_detour(impl, kind, trip):
    params = [impl.param(5)]
    original = impl.make(kind, params)
    impl.train(original, params, 2)
    resumed = impl.make(kind, clones(params))
    with torch.inference_mode("inference" in trip):
        saved = through_file(original.state_dict())
    if trip == "json":
        saved["state"] = {json.dumps(key): state for key, state in saved["state"].items()}
    with torch.inference_mode(trip.startswith("loaded")):
        resumed.load_state_dict(saved)
    for optimizer in (original, resumed):
        torch.manual_seed(2)
        impl.train(optimizer, optimizer.param_groups[0]["params"], 1)
    assert_same_bits(everything(resumed), everything(original))


def test_state_that_no_step_could_use_is_refused_at_load(impl):
    params = [impl.param(5)]
    optimizer = impl.make("Adam", params)
    impl.train(optimizer, params, 1)
    saved = through_file(optimizer.state_dict())
    saved["state"][0]["exp_avg"] = Quantised(saved["state"][0]["exp_avg"])
    with refused(optimizer, ValueError, "exp_avg is a Quantised"):
        optimizer.load_state_dict(saved)


def test_a_dampened_buffer_can_be_swapped(impl):
    def story(side):
        params = [side.param(5)]
        optimizer = side.make("SGD", params, dampening=0.5)
        side.train(optimizer, params, 1)
        torch.utils.swap_tensors(optimizer.state[params[0]]["momentum_buffer"], side.randn(5))
        side.train(optimizer, params, 1)
        return everything(optimizer)

    assert_agrees(impl, story)


def test_parameters_that_move_onto_each_other_are_updated_in_order(impl):
    def story(side):
        params, flat = [side.param(2000), side.param(2000)], side.randn(3000)
        optimizer = side.make("SGD", params, weight_decay=0.5)
        for memory in (
            [flat[1000:], flat[:2000]],
            [flat[:2000].clone(), flat[:2000]],
            [flat[:2000], flat[500:2500]],
        ):
            side.train(optimizer, params, 1)
            for param, data in zip(params, memory):
                param.data = data
        side.train(optimizer, params, 1)
        return [flat]

    assert_agrees(impl, story)


def test_a_refusal_is_repeated_until_its_cause_is_gone(impl):
    params = [impl.param(8)]
    optimizer = impl.make("Adam", params)
    impl.train(optimizer, params, 2)
    state = optimizer.state[params[0]]
    state["exp_avg"].untyped_storage().resize_(4)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="exp_avg has been freed"):
            optimizer.step()
    state["exp_avg"] = state["exp_avg_sq"]
    for _ in range(2):
        with refused(optimizer, RuntimeError, "same memory"):
            optimizer.step()


def test_live_state_from_inference_mode_is_refused_before_any_write():
    params = [FOREACH.param(5)]
    optimizer = FOREACH.make("AdamW", params)
    FOREACH.train(optimizer, params, 1)
    with torch.inference_mode():
        optimizer.state[params[0]]["exp_avg_sq"] = torch.ones(5)
    with refused(optimizer, RuntimeError, "exp_avg_sq was made in inference mode"):
        optimizer.step()


def test_a_subclass_may_copy_all_its_attributes(impl):
    class Whole(torch_ext_optim.Adam):
        def __getstate__(self):
            return vars(self)

    original = Whole([impl.param(5)], max_grad_norm=0.1, **impl.flags)
    impl.train(original, params_of(original), 1)
    results = []
    for optimizer in (copy.deepcopy(original), original):
        torch.manual_seed(1)
        impl.train(optimizer, params_of(optimizer), 1)
        results.append(everything(optimizer))
    assert_same_bits(*results)
