"""Many steps and many tensors: no drift, no leak, and no cost that grows faster than the model."""

import cProfile
import gc
import tracemalloc

import pytest
import torch
from support import ATEN, FOREACH, TRITON, clones, needs_cuda, needs_triton
from torch import nn

REAL = [FOREACH, ATEN, pytest.param(TRITON, marks=needs_cuda)]  # 10,000 interpreted steps take minutes.


@pytest.mark.slow
@pytest.mark.parametrize("side", REAL, ids=lambda side: side.name)
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_ten_thousand_steps(side, name):
    """Noisy linear regression. Its gradient is written out, since autograd would be most of the time."""
    start, inputs, targets = (
        [side.param(16, 64)],
        side.randn(50, 8, 16).double(),
        side.randn(50, 8, 64).double(),
    )
    runs = [(side, torch.float32), (side.truth, torch.float32), (side.truth, torch.float64)]
    weights = [clones(start, dtype)[0].requires_grad_(False) for _, dtype in runs]
    optimizers = [
        maker.make(name, [weight], lr=1e-4, weight_decay=0.01) for (maker, _), weight in zip(runs, weights)
    ]

    def train(steps):
        for step in steps:
            given, wanted = inputs[step % 50], targets[step % 50]
            for weight, optimizer in zip(weights, optimizers):
                weight.grad = (given.T @ (given @ weight.double() - wanted) / 8).to(weight.dtype)
                optimizer.step()
        gc.collect()
        return len(gc.get_objects()), torch.cuda.memory_allocated() if side.device == "cuda" else 0

    early = train(range(1000))
    train(range(1000, 9000))
    tracemalloc.start()
    late = train(range(9000, 10_000))
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert late[0] - early[0] < 100
    assert late[1] == early[1]
    assert grown < 50_000  # Under 50 bytes a step.
    our_error, torch_error = ((weight - weights[2]).norm() for weight in weights[:2])
    assert our_error < 1.25 * torch_error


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


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize("side", [FOREACH, ATEN, TRITON], ids=lambda side: side.name)
def test_ten_thousand_tensors_cost_no_more_each_than_one_thousand(side):
    """Counted, not timed. The benchmark's sweep has the times."""
    from torch_ext_optim.bench.offline import recorded_launches

    with recorded_launches():
        cost_per_tensor(side, 10)
        few, many = cost_per_tensor(side, 1000), cost_per_tensor(side, 10_000)
    assert all(large <= 1.02 * small for small, large in zip(few, many)), (few, many)
