"""All of a thread's optimizers share the CPU's scratch memory, and none can spoil it for another."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import FOREACH, assert_agrees, everything
from support.internals import kept_scratch, scratch
from torch import nn
from torch._subclasses import FakeTensorMode

import torch_ext_optim


@pytest.fixture(autouse=True)
def no_buffers_yet(monkeypatch):
    monkeypatch.setattr(scratch, "_buffers", scratch._Buffers())


def two_parameters(side):
    params = [side.param(3), side.param(2, 2)]
    optimizer = side.make("Adam", params, **({} if side.is_truth else {"max_grad_norm": 1e9}))
    side.train(optimizer, params)
    return everything(optimizer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_dry_run_on_fake_tensors_leaves_none_behind(dtype):
    params = [FOREACH.param(3, dtype=dtype), FOREACH.param(2, 2, dtype=dtype)]
    optimizer = FOREACH.make("Adam", params)
    FOREACH.train(optimizer, params, 1)
    scratch._buffers.__init__()
    with FakeTensorMode(allow_non_fake_inputs=True):
        optimizer.step()
    assert_agrees(FOREACH, two_parameters)


def test_a_subclass_stays_with_its_own_optimizer():
    def story(side):
        results = []
        for name in "AB":
            subclass = type(name, (torch.Tensor,), {})
            params = [side.randn(*shape).as_subclass(subclass) for shape in [(3,), (2, 2)]]
            side.train(side.make("Adam", params), params)
            results += [param.as_subclass(torch.Tensor) for param in params]
        return results + two_parameters(side)

    assert_agrees(FOREACH, story)


def test_a_step_inside_a_transform():
    def story(side):
        params = [side.param(3), side.param(2, 2)]
        optimizer = side.make("Adam", params)
        side.train(optimizer, params, 2)

        def step(value):
            optimizer.step()
            return value

        if side.is_truth:
            optimizer.step()
        else:
            torch.func.grad(step)(torch.ones(()))
        return everything(optimizer)

    assert_agrees(FOREACH, story)


def test_ever_new_shapes_do_not_grow_the_pool():
    table = nn.Parameter(torch.zeros(50, 2))
    optimizer = FOREACH.make("SGD", [table], momentum=0, max_grad_norm=1.0)
    for rows in range(1, 50):
        table.grad = (torch.arange(50) < rows).float()[:, None].expand(50, 2).to_sparse(1)
        optimizer.step()
        assert 0 < len(kept_scratch(optimizer)) <= 21


@pytest.mark.slow
def test_steady_steps_make_no_views_however_many_tensors(monkeypatch):
    params = [FOREACH.param(2, dtype=torch.bfloat16) for _ in range(10_000)]
    optimizer = FOREACH.make("Adam", params, max_grad_norm=1.0)
    FOREACH.train(optimizer, params, 1)
    made, make = [], scratch.Scratch._views
    monkeypatch.setattr(scratch.Scratch, "_views", lambda *args: made.append(1) or make(*args))
    optimizer.step()
    assert not made


def test_an_optimizer_that_moves_to_another_thread_takes_that_threads_scratch():
    params = [FOREACH.param(3), FOREACH.param(2)]
    optimizer = FOREACH.make("Adam", params)

    def scratch_of_a_step():
        FOREACH.train(optimizer, params, 1)
        ((spare,),) = (columns.values() for columns in kept_scratch(optimizer))
        return spare.whole

    with ThreadPoolExecutor(1) as other:
        here, there = scratch_of_a_step(), other.submit(scratch_of_a_step).result()
    assert here.data_ptr() != there.data_ptr()


def test_working_copies_keep_their_tensors_order():
    params = [nn.Parameter(torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)), FOREACH.param(3)]
    optimizer = FOREACH.make("Adam", params)
    FOREACH.train(optimizer, params, 1)
    ((spare,),) = (columns.values() for columns in kept_scratch(optimizer))
    assert [view.stride() for view in spare.views] == [param.stride() for param in params]


def test_scratch_grows_for_an_optimizer_with_larger_blocks():
    def story(side):
        params = [side.param(900_000)]
        for flags in ({"fused": False}, {"fused": True}, {"fused": False}):
            side.give_grads(params)
            if side.is_truth:
                torch.nn.utils.clip_grad_value_(params, 0.5)
                torch.optim.SGD(params, lr=0.1, foreach=False).step()
            else:
                torch_ext_optim.SGD(params, lr=0.1, max_grad_value=0.5, **flags).step()
        return params

    assert_agrees(FOREACH, story)
