"""Many steps and many tensors: no drift, no leak, and no cost that grows faster than the model."""

import cProfile
import functools
import gc
import tracemalloc

import pytest
import torch
from support import ATEN, FOREACH, NATIVE, TRITON, needs_c, needs_cuda, needs_triton
from torch import nn

pytestmark = pytest.mark.slow
CPU_PATHS = [FOREACH, pytest.param(NATIVE, marks=needs_c), ATEN]


def on_cpu_paths_and(other):
    return pytest.mark.parametrize("impl", [*CPU_PATHS, other], ids=lambda impl: impl.name, indirect=True)


class Regression:
    """Noisy linear regression. Its gradient is written out, since autograd would be most of the time."""

    def __init__(self, side, name, dtype):
        torch.manual_seed(1)
        self.weight = side.randn(16, 64).to(dtype)
        self.batches = [(side.randn(8, 16).double(), side.randn(8, 64).double()) for _ in range(50)]
        self.optimizer = side.make(name, [self.weight], lr=1e-4, weight_decay=0.01)

    def train(self, steps):
        for inputs, targets in self.batches * (steps // len(self.batches)):
            self.weight.grad = (inputs.T @ (inputs @ self.weight.double() - targets) / 8).to(
                self.weight.dtype
            )
            self.optimizer.step()
        return self.weight


@functools.cache
def torchs_weights(device, name):
    """After 10,000 steps in fp32, and in fp64."""
    truth = (FOREACH if device == "cpu" else TRITON).truth
    return [Regression(truth, name, dtype).train(10_000) for dtype in (torch.float32, torch.float64)]


def live_objects_and_tensor_bytes(device):
    gc.collect()
    objects = gc.get_objects()
    if device == "cuda":
        return len(objects), torch.cuda.memory_allocated()
    return len(objects), sum(each.numel() * each.itemsize for each in objects if type(each) is torch.Tensor)


@on_cpu_paths_and(pytest.param(TRITON, marks=needs_cuda))  # 10,000 interpreted steps take minutes.
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_ten_thousand_steps(impl, name):
    run = Regression(impl, name, torch.float32)
    run.train(1000)
    early_objects, early_bytes = live_objects_and_tensor_bytes(impl.device)
    run.train(8000)
    tracemalloc.start()
    run.train(1000)
    late_objects, late_bytes = live_objects_and_tensor_bytes(impl.device)
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert run.optimizer.explain()[0].path == impl.path
    assert late_objects - early_objects < 100
    assert late_bytes == early_bytes > 0
    assert grown < 50_000  # Under 50 bytes a step.
    narrow, exact = torchs_weights(impl.device, name)
    assert (run.weight - exact).norm() < 1.25 * (narrow - exact).norm()


def cost_per_tensor(side, count):
    """Python and C calls on the first step and on a later one, and the bytes that the optimizer keeps."""
    params = [nn.Parameter(torch.ones(4)) for _ in range(count)]
    for param in params:
        param.grad = torch.ones(4)
    optimizer = side.make("AdamW", params, max_grad_norm=1.0, zero_grads=True)
    costs = []
    gc.collect()  # Also empties Python's free lists, which would hide allocations.
    tracemalloc.start()
    for _ in range(2):
        with cProfile.Profile() as profile:
            optimizer.step()
        costs.append(sum(entry.callcount for entry in profile.getstats()))
    gc.collect()
    costs.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    return [cost / count for cost in costs]


@needs_triton
@on_cpu_paths_and(TRITON)
def test_ten_thousand_tensors_cost_no_more_each_than_one_thousand(impl):
    """Counted, not timed. The benchmark's sweep has the times."""
    from tools.offline import recorded_launches

    with recorded_launches():
        cost_per_tensor(impl, 10)
        few, many = cost_per_tensor(impl, 1000), cost_per_tensor(impl, 10_000)
    assert all(large <= 1.02 * small for small, large in zip(few, many)), (few, many)
