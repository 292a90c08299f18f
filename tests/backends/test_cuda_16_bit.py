"""On a GPU too, 16-bit weights keep small updates by default: in graphs, and under a GradScaler."""

import pytest
import torch
from backends.test_cuda import capture, no_synchronising, on_gpu
from support import KINDS, assert_same_bits, everything, needs_cuda
from torch import nn

import torch_ext_optim
from torch_ext_optim import functional

pytestmark = needs_cuda
both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
every_optimizer = pytest.mark.parametrize("name", [*KINDS, "Muon"])
STEPS = 6


def matrix_of_ones(dtype):
    """Its gradients are the same for every dtype."""
    param = nn.Parameter(torch.ones(48, 48, dtype=dtype, device="cuda"))
    signs = torch.randn(48, 48, generator=torch.Generator().manual_seed(0)).sign()
    param.grad = signs.to("cuda", dtype)
    return param


def make(name, param, dtype, **options):
    """Each step moves a weight by about a tenth of `dtype`'s spacing, which the nearest would round away."""
    lr = torch.finfo(dtype).eps / 16 * (8 if name == "Muon" else 1)
    options |= {"capturable": True} if "Adam" in name else {}
    return getattr(torch_ext_optim, name)([param], lr=lr, weight_decay=0, **options)


def assert_moved_as_fp32_does(param, name):
    wide = matrix_of_ones(torch.float32)
    optimizer = make(name, wide, param.dtype, backend="foreach")
    for _ in range(STEPS):
        optimizer.step()
    ours, exact = param.detach().float() - 1, wide.detach() - 1
    assert ((ours * exact).sum() / exact.square().sum()).item() == pytest.approx(1, abs=0.1)


@on_gpu
@both_dtypes
@every_optimizer
def test_replays_draw_new_noise_and_equal_eager_steps(impl, name, dtype):
    params = [matrix_of_ones(dtype), matrix_of_ones(dtype)]
    graphed, eager = (make(name, param, dtype, **impl.flags) for param in params)
    graphed.step()
    graph = capture(graphed.step)
    for _ in range(STEPS - 1):
        graph.replay()
    with no_synchronising():
        for _ in range(STEPS):
            eager.step()
    assert_same_bits(everything(graphed), everything(eager))
    assert_moved_as_fp32_does(params[0], name)


@on_gpu
@both_dtypes
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_replays_of_a_functional_call_draw_new_noise(impl, name, dtype):
    param = matrix_of_ones(dtype)
    options = {"lr": torch.finfo(dtype).eps / 16, "weight_decay": 0, **impl.flags}
    moments = [[torch.zeros_like(param, dtype=torch.bfloat16)] for _ in range(2)]
    counts = [torch.zeros((), device="cuda")]

    def call():
        if name == "SGD":
            functional.sgd([param], [param.grad], **options)
        else:
            functional.adamw([param], [param.grad], *moments, counts, **options)

    call()
    graph = capture(call)
    for _ in range(STEPS - 1):
        graph.replay()
    assert_moved_as_fp32_does(param, name)


@on_gpu
@every_optimizer
def test_a_grad_scaler_unscales_and_skips(impl, name):
    param = matrix_of_ones(torch.float16)
    signs, scaler = param.grad, torch.amp.GradScaler(init_scale=1024)
    optimizer = make(name, param, param.dtype, zero_grads=True, **impl.flags)  # So the step unscales.
    for size in (1, torch.inf, *[1] * (STEPS - 1)):
        param.grad = None
        scaler.scale((param * signs).float().sum() * size).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512
    assert_moved_as_fp32_does(param, name)
