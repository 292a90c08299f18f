"""A snapshot holds only for untouched tensors, and a step is right without one."""

import ctypes
import gc
import random

import pytest
import torch
from support import CUDA, assert_agrees, everything, run_python
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from torch_ext_optim import _batch, _snapshot, _watch
from torch_ext_optim._snapshot import take_snapshot

DEVICE = "cuda" if CUDA else "cpu"


def facts(tensor):
    """What the full check compares."""
    return _watch.signature(tensor), tensor.data_ptr()


def set_data(tensor, data):
    tensor.data = data


def restride_one_dimension(tensor, rng):
    strides = list(tensor.stride())
    strides[rng.randrange(tensor.dim())] = 0
    tensor.as_strided_(tensor.shape, strides)


EDITS = [
    restride_one_dimension,
    lambda t, rng: t.transpose_(rng.randrange(t.dim()), rng.randrange(t.dim())),
    lambda t, rng: t.unsqueeze_(rng.randrange(t.dim() + 1)),
    lambda t, rng: t.resize_(t.numel()),
    lambda t, rng: t.resize_(1000),
    lambda t, rng: t.set_(),
    lambda t, rng: t.set_(t.untyped_storage(), 1, t.shape, t.stride()),
    lambda t, rng: set_data(t, t.narrow(rng.randrange(t.dim()), 0, 1)),
    lambda t, rng: set_data(t, t.view(torch.float16)),
    lambda t, rng: set_data(t, t._neg_view()),
    lambda t, rng: set_data(t, t.to("cpu", copy=True)),
    lambda t, rng: t.untyped_storage().resize_(0),
    lambda t, rng: torch.utils.swap_tensors(t, torch.empty_like(t)),
    lambda t, rng: torch.utils.swap_tensors(t, torch.empty_like(t, device="meta")),
]


@pytest.mark.parametrize("edit", EDITS)
def test_whatever_the_full_check_would_notice_breaks_it(edit):
    rng, changes = random.Random(0), 0
    for _ in range(40):
        shapes = [[rng.randint(1, 3) for _ in range(rng.randint(1, 5))] for _ in range(rng.randint(1, 6))]
        tensors = tuple(torch.empty(300, dtype=torch.bfloat16, device=DEVICE).resize_(s) for s in shapes)
        before, snapshot = list(map(facts, tensors)), take_snapshot(tensors)
        assert snapshot.holds(tensors)
        edit(rng.choice(tensors), rng)
        if list(map(facts, tensors)) != before:
            changes += 1
            assert not snapshot.holds(tensors)
    assert changes


def test_training_does_not_break_it():
    tensors = (nn.Parameter(torch.ones(3, device=DEVICE)), torch.ones(()), torch.ones(0, 2))
    snapshot = take_snapshot(tensors)
    tensors[0].square().sum().backward()
    tensors[0].detach().mul_(2)
    tensors[0].grad = None
    tensors[1].untyped_storage()
    assert snapshot.holds(tensors)


@pytest.mark.parametrize("make", [object, dict, lambda: torch.ones(2).to_sparse(), lambda: torch.ones(3)])
def test_newcomers_at_the_old_addresses_do_not_pass(make):
    snapshot = take_snapshot(tuple(torch.ones(2) for _ in range(2000)))  # Which all die at once.
    assert not snapshot.holds(tuple(make() for _ in range(2000)))


def test_order_and_number_matter():
    first, second = torch.ones(2), torch.ones(2)
    snapshot = take_snapshot((first, second))
    assert not any(map(snapshot.holds, [(second, first), (first,), (first, second, first), (first, None)]))


def test_none_is_taken_where_the_words_would_not_tell():
    class Hooked(torch.Tensor):
        pass

    class Named(nn.Parameter):
        pass

    assert take_snapshot((torch.ones(2), torch.ones([2] * 6))) is None
    assert take_snapshot((torch.ones(2).as_subclass(Hooked),)) is None
    assert take_snapshot((Named(torch.ones([2] * 5)),)) is not None


@pytest.mark.parametrize("field", _snapshot._Layout._fields)
def test_a_layout_that_misses_a_field_fails_its_own_test(field, monkeypatch):
    layout = _snapshot._find_layout()
    # Pointers are followed, so a wrong one cannot be tried. A torch without them raises instead.
    if field in ("impl", "storage"):
        monkeypatch.setattr(_snapshot, "_LARGEST_OBJECT", getattr(layout, field))
    else:
        wrong = {"kind": layout.impl, "rank": layout.storage}.get(field, [])
        monkeypatch.setattr(_snapshot, "_find_layout", lambda: layout._replace(**{field: wrong}))
    assert _snapshot._tested_layout.__wrapped__() is None


def test_nothing_else_meets_the_tensor_that_spans_memory(impl):
    sizes = []

    def note(func, args, kwargs):
        result = func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            sizes.extend(value.numel() for value in (*args, result) if isinstance(value, torch.Tensor))
        return result

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return note(func, args, kwargs)

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return note(func, args, kwargs)

    for mode in (Functions, Ops):
        params = [impl.param(3)]
        optimizer = impl.make("Adam", params)
        with mode():
            impl.train(optimizer, params)
    sizes += [value.numel() for value in gc.get_objects() if type(value) is torch.Tensor]
    sizes += [len(value) for value in gc.get_objects() if issubclass(type(value), ctypes.Array)]
    assert 0 < max(sizes) < 1 << 40


def test_the_execution_tracer_can_scan_a_steps_integer_tensors(tmp_path):
    script = f"""
import torch, torch_ext_optim
params = [torch.zeros(2) for _ in range(40)]
for param in params:
    param.grad = torch.ones(2)
optimizer = torch_ext_optim.Adam(params, lr=0.5)
observer = torch.profiler.ExecutionTraceObserver().register_callback({str(tmp_path / "trace.json")!r})
observer.start()
optimizer.step()
optimizer.step()
observer.unregister_callback()
print(round(params[-1][0].item(), 3), optimizer._stepper._plan.jobs[0].batch._full_checks)
"""
    printed = run_python("-c", script, ENABLE_PYTORCH_EXECUTION_TRACE_SAVE_INTEGRAL_TENSOR_RANGE="1")
    assert printed.split() == ["-1.0", "1"]


def test_steady_steps_need_no_full_check(impl, kind, monkeypatch):
    params = [impl.param(3), impl.param(2, 2, dtype=torch.bfloat16)]
    optimizer = impl.make(kind, params, master_weights=True)
    impl.train(optimizer, params, 5)
    assert [job.batch._full_checks for job in optimizer._stepper._plan.jobs] == [1, 1]


def test_new_views_on_every_step_take_few_snapshots(impl, monkeypatch):
    taken, old_views = [], []
    monkeypatch.setattr(_batch, "take_snapshot", lambda tensors: taken.append(1) or take_snapshot(tensors))

    def story(side):
        params = [side.param(3)]
        optimizer = side.make("SGD", params)
        for _ in range(15):
            side.train(optimizer, params, 1)
            state = optimizer.state[params[0]]
            old_views.append(state["momentum_buffer"])
            state["momentum_buffer"] = old_views[-1][:]
        return everything(optimizer)

    assert_agrees(impl, story)
    assert len(taken) == 4


@pytest.mark.parametrize(
    "setting",
    [
        "torch.inference_mode()",
        "torch.device('meta')",
        "[torch.set_flush_denormal(True), torch.no_grad()][1]",  # Addresses are denormal as floats.
        "torch.set_default_dtype(torch.float64) or torch.no_grad()",
        "torch.use_deterministic_algorithms(True) or torch.no_grad()",
    ],
)
def test_the_layout_is_found_whatever_the_first_step_runs_under(setting):
    script = f"""
import torch
from torch_ext_optim._snapshot import take_snapshot
tensors = (torch.ones(2),)
with {setting}:
    snapshot = take_snapshot(tensors)
print(snapshot.holds(tensors))
"""
    assert run_python("-c", script).strip() == "True"
