"""With no option, 16-bit weights keep their small updates, in torch's memory and with torch's checkpoints."""

import gc
import weakref

import pytest
import torch
from support import BACKENDS, FOREACH, assert_same_bits, clones, everything, internals, refused
from torch import nn

from torch_ext_optim import functional

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
both_dtypes = pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)


def push(optimizer, param, gradient, steps):
    param.grad = torch.full_like(param, gradient)
    for _ in range(steps):
        optimizer.step()


def distance(param):
    return 1 - param.detach().float().mean().item()


@both_dtypes
def test_small_updates_add_up_by_default(impl, kind, dtype):
    """Each update is under half a spacing. In fp16, the gradient's square would also underflow."""
    param = impl.full(4096, 1.0, dtype)
    options = {"lr": 0.2, "momentum": 0} if kind == "SGD" else {"lr": 2e-4, "weight_decay": 0}
    push(impl.make(kind, [param], **options), param, 1e-3, 100)
    assert distance(param) == pytest.approx(0.02, rel=0.05)


@both_dtypes
def test_muons_small_updates_add_up_by_default(dtype):
    moved = []
    for each in (dtype, FP32):
        param = nn.Parameter(torch.ones(64, 64, dtype=each))
        push(FOREACH.make("Muon", [param], lr=1e-2, weight_decay=0), param, 1.0, 100)
        moved.append(distance(param))
    assert moved[0] == pytest.approx(moved[1], rel=0.05)


@both_dtypes
@pytest.mark.parametrize("kind", ["SGD", "AdamW", "Muon"])
def test_the_default_has_the_bits_of_the_option_and_the_keys_and_size_of_torch(kind, dtype):
    start, runs = [FOREACH.param(6, 9, dtype=dtype)], []
    for options in ({}, {"stochastic_rounding": True}, {"stochastic_rounding": False}):
        torch.manual_seed(1)
        runs.append(FOREACH.make(kind, params := clones(start), **options))
        FOREACH.train(runs[-1], params)
    default, asked, nearest = runs
    assert_same_bits(*([each for each in everything(run) if each.dim()] for run in (default, asked)))
    sizes = [{key: each.nbytes for key, each in run.state_dict()["state"][0].items()} for run in runs]
    assert sizes[0] == sizes[2] and "step" in sizes[1]
    assert default.state_dict()["param_groups"] == nearest.state_dict()["param_groups"]


def test_a_model_that_is_cast_after_the_optimizer_is_built_learns():
    model = nn.ParameterList([torch.ones(4096)])
    optimizer = FOREACH.make("AdamW", model.parameters(), lr=2e-4, weight_decay=0)
    push(optimizer, model.bfloat16()[0], 1.0, 100)
    assert distance(model[0]) == pytest.approx(0.02, rel=0.05)


def test_the_second_moment_of_a_model_that_was_cast_up_does_not_stall(impl):
    model = nn.ParameterList([impl.full(4096, 0.0, BF16)])
    optimizer = impl.make("Adam", model.parameters())
    push(optimizer, model[0], 1.0, 1)
    push(optimizer, model.float()[0], 0.0, 200)
    assert optimizer.state[model[0]]["exp_avg_sq"].float().mean().item() == pytest.approx(
        1e-3 * 0.999**200, rel=0.02
    )


def shared_state(param, dtype):
    moments = {key: torch.zeros_like(param, dtype=dtype) for key in ("exp_avg", "exp_avg_sq")}
    return {key: value.share_memory_() for key, value in {"step": torch.zeros(()), **moments}.items()}


@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(BF16, BF16), (BF16, FP32), (FP16, BF16), (FP16, FP32)], ids=str
)
def test_shared_state_stays_shared(dtype, state_dtype):
    param = FOREACH.full(4096, 1.0, dtype)
    optimizer, state = FOREACH.make("Adam", [param], lr=2e-4), shared_state(param, state_dtype)
    optimizer.state[param] = dict(state)
    push(optimizer, param, 1.0, 100)
    assert all(optimizer.state[param][key] is value for key, value in state.items())
    assert distance(param) == pytest.approx(0.02, rel=0.05)


def test_fp16_moments_that_cannot_be_replaced_are_refused():
    param = FOREACH.full(4, 1.0, FP16)
    optimizer = FOREACH.make("Adam", [param])
    optimizer.state[param], param.grad = shared_state(param, FP16), torch.ones_like(param)
    with refused(optimizer, RuntimeError, "shared exp_avg is torch.float16, and must be torch.bfloat16"):
        optimizer.step()
    step, mean, square = ([value] for value in optimizer.state[param].values())
    with refused(optimizer, ValueError, r"exp_avgs\[0\] is fp16.*stochastic_rounding=False"):
        functional.adam([param], [param.grad], mean, square, step)
    functional.adam([param], [param.grad], mean, square, step, lr=0.5, stochastic_rounding=False)
    assert distance(param) == pytest.approx(0.5, abs=1e-3)


@both_dtypes
@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "triton"])
def test_functional_calls_keep_small_updates(dtype, backend):
    first, second, nearest = (torch.ones(4096, dtype=dtype) for _ in range(3))
    grads, options = [torch.ones_like(first)], {"lr": 2e-4, "backend": backend}
    state = [torch.zeros(4096, dtype=BF16)], [torch.zeros(4096, dtype=BF16)], [torch.zeros(())]
    tensors = [each for (each,) in state]
    for _ in range(100):
        functional.adam([first], grads, *state, **options)
        functional.sgd([second.detach()], grads, **options)
        functional.sgd([nearest], grads, stochastic_rounding=False, **options)
    assert [distance(each) for each in (first, second, nearest)] == pytest.approx([0.02, 0.02, 0], rel=0.05)
    assert all(each is given for (each,), given in zip(state, tensors))


def test_functional_sgd_with_counts_rounds_as_the_class_does():
    params = [FOREACH.param(50, dtype=BF16) for _ in range(2)]
    twins, buffers, optimizer = clones(params), [None, None], FOREACH.make("SGD", params)
    steps = [torch.zeros(()) for _ in params]
    for _ in range(3):
        FOREACH.train(optimizer, params, 1)
        twins, grads = clones(twins), [param.grad for param in params]  # As after a resume.
        functional.sgd(twins, grads, buffers, lr=0.1, momentum=0.9, steps=steps, backend="foreach")
    assert_same_bits(twins, params)


@pytest.mark.parametrize("is_copied", [False, True])
def test_functional_sgd_without_counts_keeps_replicas_alike_and_its_noise_fresh(is_copied):
    replicas, grads = [torch.ones(4096, dtype=BF16) for _ in range(2)], [torch.ones(4096, dtype=BF16)]
    for _ in range(100):
        replicas = [replica.clone() for replica in replicas] if is_copied else replicas
        for replica in (replicas[0], torch.ones(4096, dtype=BF16), replicas[1]):
            functional.sgd([replica], grads, lr=2e-4, backend="foreach")
    assert_same_bits(replicas[:1], replicas[1:])
    assert distance(replicas[0]) == pytest.approx(0.02, rel=0.05)
    assert replicas[0].min() > 0.9  # Repeated noise would move a few weights on every step.


def test_functional_keeps_nothing_for_tensors_that_are_gone():
    params = [torch.ones(9, dtype=BF16) for _ in range(2)]
    with internals.calls_of(internals.driver.Driver, "step") as steps:
        functional.sgd(params, [torch.ones_like(param) for param in params], backend="foreach")
        driver = weakref.ref(steps.call_args.args[0])
        steps.mock.reset_mock()
    del steps
    gc.collect()
    assert driver() is not None
    del params
    gc.collect()
    assert driver() is None


@pytest.mark.parametrize("way", ["argument", "later key"])
def test_betas_that_the_8_bit_word_cannot_hold_are_refused(way):
    param = FOREACH.param(3)
    optimizer = FOREACH.make("AdamW", [param], betas=(0.9, 0.9999), state_bits=8)
    FOREACH.train(optimizer, [param])
    with pytest.raises(ValueError, match=r"state_bits=8 cannot hold.*0\.99999"):
        if way == "argument":
            FOREACH.make("AdamW", [param], betas=(0.9, 0.99999), state_bits=8)
        optimizer.param_groups[0]["betas"] = 0.9, 0.99999
        optimizer.step()
