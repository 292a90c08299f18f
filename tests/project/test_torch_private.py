"""Each private part of torch that we use still does what we need of it."""

from pathlib import Path

import pytest
import torch
from support import needs_cuda
from support.internals import torch_private
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook


def test_the_guard_notices_all_but_a_move():
    tensor = torch.ones(2, 2)
    check = torch_private.tensor_guard([tensor])
    assert check(tensor.clone())
    others = [
        tensor.t(),
        tensor[:1],
        tensor.double(),
        tensor._neg_view(),
        tensor.to("meta"),
        tensor.to_sparse(),
    ]
    assert not any(map(check, [*others, torch._efficientzerotensor(2, 2), None]))


def test_a_copy_on_write_shares_memory_only_until_it_is_written():
    source = torch.ones(4)
    copy = torch_private.copied_on_write(source)
    assert torch._C._data_address(copy) == torch._C._data_address(source)
    assert torch_private.is_yet_to_be_copied(copy)
    assert copy.data_ptr() != source.data_ptr()  # The kernels write through this address.
    assert not torch_private.is_yet_to_be_copied(copy)
    copy.add_(1)
    assert source.tolist() == [1] * 4


def test_tensors_are_found_at_any_depth():
    changed = torch_private.map_tensors(torch.Tensor.tolist, {"a": [torch.ones(1), 2], "b": "text"})
    assert changed == {"a": [[1], 2], "b": "text"}


def test_interception_is_noticed():
    seen = []

    def look(value):
        seen.append(torch_private.ops_are_intercepted())
        return value * 2

    with torch.inference_mode(), torch.autocast("cpu"):
        look(1)
    with FakeTensorMode():
        look(1)
    for transform in (make_fx, torch.func.grad):
        transform(look)(torch.ones(()))
    assert seen == [False, True, True, True]


def test_an_observer_sees_backward_unless_it_is_set_aside():
    seen = []

    class Observer(torch_private.OpObserver):
        def observe(self, name, is_view, args, kwargs):
            seen.append((name, is_view, len(torch_private.tensors_in(args)), torch_private.is_in_backward()))

    leaf = torch.ones((), requires_grad=True)
    with Observer(), Observer():
        leaf.detach()
        leaf.sin().backward()
        with torch_private.without_observers():
            assert not torch_private.ops_are_intercepted()
    assert {("aten::detach", True, 1, False), ("aten::mul", False, 2, True)} <= set(seen)


def test_tensors_without_memory_are_told_apart():
    with FakeTensorMode():
        fake = torch.ones(1)
    assert torch_private.is_fake(fake)
    assert torch_private.is_zero_tensor(torch._efficientzerotensor(1))
    for transform in (torch.func.functionalize, torch.func.grad):
        assert transform(lambda value: value * torch_private.is_transformed(value))(torch.ones(())) == 1
    plain = torch.ones(1)
    assert not (
        torch_private.is_fake(plain)
        or torch_private.is_zero_tensor(plain)
        or torch_private.is_transformed(plain)
    )


def test_edits_in_place_are_counted():
    tensor = torch.ones(2)
    before = torch_private.version_of(tensor)
    assert torch_private.version_of(tensor + 1) == before < torch_private.version_of(tensor.mul_(2))


def test_autocast_and_subclasses_can_be_shut_out():
    matrix = torch.ones(2, 2).as_subclass(type("Subclass", (torch.Tensor,), {}))
    with torch.autocast("cpu"), torch_private.without_autocast(), torch_private.without_torch_function():
        product = matrix @ matrix
    assert (type(product), product.dtype) == (torch.Tensor, torch.float32)


def test_lists_are_joined_and_viewed():
    tensors = [torch.ones(2, 1), torch.zeros(())]
    flat = torch_private.flattened(tensors)
    torch_private.views_like(flat, tensors)[1].fill_(5)
    assert flat.tolist() == [1, 1, 5]


@pytest.mark.filterwarnings("error")
def test_a_block_passes_for_a_step():
    optimizer, calls = torch.optim.SGD([torch.ones(1)]), []
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with (
        optimizer.register_step_pre_hook(lambda *_: calls.append("own pre")),
        optimizer.register_step_post_hook(lambda *_: calls.append("own post")),
        register_optimizer_step_pre_hook(lambda *_: calls.append("global pre")),
        register_optimizer_step_post_hook(lambda *_: calls.append("global post")),
    ):
        with torch_private.as_one_step(optimizer):
            scheduler_saw_nothing = len(calls) == 2
        scheduler.step()
        optimizer.step()
    assert scheduler_saw_nothing and calls[:4] == calls[4:]


def test_a_gradient_hook_is_listed_and_runs_after_a_swap():
    param, seen = torch.nn.Parameter(torch.ones(1)), []
    for _ in range(2):
        with torch_private.add_gradient_hook(param, seen.append):
            assert torch_private.gradient_hooks(param) == [seen.append]
            param.sum().backward()
        assert torch_private.gradient_hooks(param) == []
        torch.utils.swap_tensors(param, torch.nn.Parameter(torch.ones(1)))
    assert len(seen) == 2


def test_the_cuda_calls_exist():
    assert (
        "def _cuda_getCurrentRawStream("
        in Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text()
    )
    assert callable(torch.cuda._exchange_device) and callable(torch.cuda._maybe_exchange_device)


@needs_cuda
def test_the_raw_stream_is_the_current_one():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert torch_private.current_raw_stream(torch.cuda.current_device()) == stream.cuda_stream
