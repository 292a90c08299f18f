"""16 bits are rounded without bias, by noise that depends only on the step, the element and its gradient."""

import copy

import pytest
import torch
from support import (
    FOREACH,
    IMPLEMENTATIONS,
    NATIVE,
    TRITON,
    assert_same_bits,
    clones,
    everything,
    internals,
    params_of,
    through_file,
)
from torch import nn

import torch_ext_optim

BF16, FP16 = torch.bfloat16, torch.float16
both_dtypes = pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
SIZE = 8192
GAP = 2.0**-8  # Between the bf16 values just under 1.


def plain_sgd(impl, params, **options):
    for param in params:
        param.grad = torch.ones_like(param)
    return impl.make("SGD", params, **{"lr": GAP / 4, "momentum": 0, "stochastic_rounding": True, **options})


def rounded_down(optimizer):
    """Step from weights of 1. A quarter of them should fall by one gap."""
    for param in params_of(optimizer):
        param.data.fill_(1)
    optimizer.step()
    return torch.stack([param != 1 for param in params_of(optimizer)]).double()


def test_small_updates_add_up(impl, kind):
    param = impl.full(2048, 1.0, BF16)
    own = {"momentum": 0} if kind == "SGD" else {}
    optimizer = impl.make(kind, [param], lr=1e-3, weight_decay=0, stochastic_rounding=True, **own)
    param.grad = torch.ones_like(param)
    for _ in range(10):
        optimizer.step()
    assert param.double().mean().item() == pytest.approx(0.99, abs=4e-4)


def test_fp16_keeps_its_moments_in_bf16_where_they_do_not_underflow(impl):
    param = impl.full(2048, 1.0, FP16)
    optimizer = impl.make("Adam", [param], lr=1e-4, stochastic_rounding=True)
    param.grad = torch.full_like(param, 1e-3)
    for _ in range(10):
        optimizer.step()
    assert [optimizer.state[param][key].dtype for key in ("exp_avg", "exp_avg_sq")] == [BF16, BF16]
    assert 1 - param.double().mean().item() == pytest.approx(1e-3, rel=0.05)


def test_fp16_is_unbiased_at_every_magnitude(impl):
    """Each row starts on an fp16 value, and moves a quarter of the way to a neighbour."""
    least = 2.0**-24
    pairs = [(0, least), (least, 0), (37 * least, 38 * least), (1023 * least, 1024 * least)]
    pairs += [(1024 * least, 1023 * least), (2048 * least, 2050 * least), (1, 1 - 2.0**-11), (65504, 65472)]
    starts, ends = torch.tensor([*pairs, *((-start, -end) for start, end in pairs)], device=impl.device).T
    param = nn.Parameter(starts[:, None].repeat(1, 2048).half())
    optimizer = plain_sgd(impl, [param], lr=0.25)
    param.grad.copy_((starts - ends)[:, None])
    optimizer.step()
    moved = param == ends[:, None]
    assert (moved | (param == starts[:, None])).all()
    assert (moved.double().mean(1) - 0.25).abs().max() < 0.04


@pytest.mark.parametrize(("dtype", "change"), [(FP16, 15.0), (BF16, 1e30)], ids=str)
def test_noise_does_not_push_the_largest_value_to_infinity(impl, dtype, change):
    largest = torch.finfo(dtype).max
    param = impl.full(500, -largest, dtype)
    optimizer = plain_sgd(impl, [param], lr=change)
    optimizer.step()
    assert (param == -largest).all()
    optimizer.param_groups[0]["lr"] = largest * torch.finfo(dtype).eps
    optimizer.step()
    assert (param == -torch.inf).all()


def test_complex32_is_rounded_as_pairs_of_fp16(impl):
    param = nn.Parameter(torch.view_as_complex(torch.ones(1024, 2, dtype=FP16, device=impl.device)))
    param.grad = torch.view_as_complex(torch.full((1024, 2), 1e-3, dtype=FP16, device=impl.device))
    optimizer = impl.make("Adam", [param], lr=1e-4, stochastic_rounding=True)
    for _ in range(10):
        optimizer.step()
    assert optimizer.state[param]["exp_avg_sq"].dtype == torch.complex64
    assert 1 - torch.view_as_real(param).double().mean().item() == pytest.approx(1e-3, rel=0.05)


def test_each_value_goes_to_a_neighbour_and_is_right_on_average(impl, kind):
    params = [impl.param(SIZE, dtype=BF16)]
    wide = clones(params, torch.float32)
    ours, truth = impl.make(kind, params, stochastic_rounding=True), impl.truth.make(kind, wide)
    for _ in range(2):
        impl.give_grads(params)
        wide[0].grad = params[0].grad.float()
        ours.step()
        truth.step()
        states = [(ours.state[params[0]][k], v) for k, v in truth.state[wide[0]].items() if k != "step"]
        for narrow, exact in [(params[0], wide[0]), *states]:
            assert narrow.dtype == BF16
            gaps = (narrow.float() - exact) / 2 ** (exact.abs().clamp(min=1e-3).log2().floor() - 7)
            assert gaps.abs().max() < 1.01
            assert (gaps * exact.sign()).mean().abs() < 0.02
            exact.data.copy_(narrow)


def test_elements_and_tensors_with_other_gradients_round_independently(impl):
    params = [impl.full(SIZE, 1.0, BF16) for _ in range(6)]
    optimizer = plain_sgd(impl, params)
    for number, param in enumerate(params):
        param.grad += number * 2.0**-7  # A last bit apart.
    down = rounded_down(optimizer)
    assert (down.mean(1) - 0.25 * (1 + torch.arange(6, device=down.device) / 128)).abs().max() < 0.02
    shifted = [down[0].roll(lag) for lag in (1, 2, 1024)]
    correlations = torch.stack([*down, *shifted]).corrcoef().fill_diagonal_(0)
    assert correlations.abs().max() < 0.05


def test_tied_copies_round_alike_wherever_they_are_listed(impl, kind):
    """As on two pipeline stages, where the embedding comes first in one and last in the other."""
    first = impl.param(40, 9, dtype=BF16)
    (last,) = clones([first])
    stages = [[first, impl.param(5, dtype=BF16)], [impl.param(7, dtype=BF16), last]]
    optimizers = [impl.make(kind, params, lr=1e-3, stochastic_rounding=True) for params in stages]
    for _ in range(3):
        impl.give_grads([*stages[0], *stages[1]])
        last.grad.copy_(first.grad)
        for optimizer in optimizers:
            optimizer.step()
    assert_same_bits([first], [last])


@pytest.mark.parametrize("start", [2**24, 2**31 - 2, 2**40])
def test_the_noise_keeps_changing(impl, start):
    params = [impl.full(500, 1.0, BF16)]
    optimizer = plain_sgd(impl, params)
    optimizer.state[params[0]]["step"] = start
    seen = {tuple(rounded_down(optimizer)[0].tolist()) for _ in range(3)}
    assert len(seen) == 3
    assert optimizer.state[params[0]]["step"].item() == start + 3


@pytest.mark.parametrize(
    "kernels", [side for side in IMPLEMENTATIONS if side in (NATIVE, TRITON)], ids=lambda side: side.name
)
@pytest.mark.parametrize(("dtype", "scale"), [(BF16, 1), (FP16, 1), (FP16, 2.0**-14)], ids=str)
def test_all_backends_draw_the_same_noise(monkeypatch, kernels, dtype, scale):
    internals.use_cpu_block(monkeypatch, 4000)
    results = []
    for side in (FOREACH, kernels):
        shapes = [(5,), (70, 41), (4, 3, 9, 11)]
        params = [nn.Parameter(torch.full(shape, scale, dtype=dtype, device=side.device)) for shape in shapes]
        params[2].data = params[2].data.to(memory_format=torch.channels_last)
        optimizer = plain_sgd(side, params, lr=GAP / 2, momentum=1 / 1024)
        torch.manual_seed(1)
        for param in params:  # Few bits, so that the arithmetic is exact on every backend.
            param.grad.copy_(torch.randint(-8, 9, param.shape) / 8 * scale)
        optimizer.step()
        optimizer.step()
        results.append(everything(optimizer))
    assert_same_bits(*results)


def test_a_parameter_rounds_alike_whatever_else_is_stepped(impl):
    results = []
    for others_have_grads in (False, True):
        params = [impl.full(size, 1.0, BF16) for size in (7, 300, 9)]
        optimizer = plain_sgd(impl, params)
        if not others_have_grads:
            params[0].grad = params[2].grad = None
        optimizer.step()
        results.append([params[1]])
    assert_same_bits(*results)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_resuming_is_bit_exact_and_no_generator_is_touched(impl, name):
    params = [impl.param(300, dtype=BF16), impl.param(5)]
    options = {"stochastic_rounding": True, **({"dampening": 0.5} if name == "SGD" else {})}
    original = impl.make(name, params, **options)
    impl.train(original, params, 2)
    loaded = impl.make(name, clones(params), **options)
    loaded.load_state_dict(through_file(original.state_dict(), map_location="cpu"))
    resumed = [loaded, copy.deepcopy(original)]
    for optimizer in (original, *resumed):
        torch.manual_seed(2)
        impl.give_grads(params_of(optimizer))
        generator = torch.get_rng_state()
        optimizer.step()
        assert torch.equal(torch.get_rng_state(), generator)
    for optimizer in resumed:
        assert_same_bits(everything(optimizer), everything(original))


def test_a_count_for_the_noise_does_not_dampen_a_first_gradient(impl):
    param = impl.full(3, 1.0, BF16)
    optimizer = plain_sgd(impl, [param], dampening=0.5)
    optimizer.step()
    optimizer.param_groups[0]["momentum"] = 0.5
    for _ in range(3):
        optimizer.step()
        assert optimizer.state[param]["momentum_buffer"].tolist() == [1] * 3


def test_fp32_parameters_are_not_affected(impl, kind):
    params = [impl.param(50)]
    results = []
    for stochastic in (False, True):
        torch.manual_seed(1)
        optimizer = impl.make(kind, clones(params), stochastic_rounding=stochastic)
        impl.train(optimizer, params_of(optimizer), 2)
        results.append(everything(optimizer))
    assert_same_bits(*results)


@both_dtypes
def test_every_16_bit_value_survives_a_step_of_zero(impl, dtype):
    values = torch.arange(-(1 << 15), 1 << 15, device=impl.device).short().view(dtype)
    param = nn.Parameter(values.clone())
    plain_sgd(impl, [param], lr=0.0).step()
    torch.testing.assert_close(param.data, values, rtol=0, atol=0, equal_nan=True)


@both_dtypes
@pytest.mark.parametrize(
    ("sparse_dims", "order"), [(1, (0, 1, 2)), (1, (2, 0, 1)), (2, (1, 0, 2)), (3, (0, 1, 2))]
)
def test_a_sparse_gradient_rounds_as_the_dense_one(monkeypatch, impl, dtype, sparse_dims, order):
    internals.use_cpu_block(monkeypatch, 400)
    results = []
    for sparse in (False, True):
        param = nn.Parameter(torch.ones(9, 8, 7, dtype=dtype, device=impl.device).permute(order))
        optimizer = plain_sgd(impl, [param], lr=GAP / 32)
        param.grad[:4] = param.grad[:, 2] = 0
        param.grad = param.grad.to_sparse(sparse_dims) if sparse else param.grad
        for _ in range(3):
            optimizer.step()
        results.append([param])
    assert (param != 1).any()
    assert_same_bits(*results)


def largest_allocation(action):
    with torch.profiler.profile(profile_memory=True) as profile:
        action()
    return max(event.self_cpu_memory_usage for event in profile.events())


def test_a_sparse_gradient_costs_only_its_rows():
    table = nn.Embedding(4096, 64, sparse=True, dtype=BF16)
    optimizer = FOREACH.make("SGD", table.parameters(), momentum=0, stochastic_rounding=True)
    table(torch.tensor([5, 4000, 5])).sum().backward()
    assert 0 < largest_allocation(optimizer.step) <= 3 * 64 * 4


def test_tensor_ops_take_small_temporaries_for_a_large_tensor_and_keep_none():
    params = [FOREACH.full(1 << 20, 1.0, BF16)]
    optimizer = FOREACH.make("AdamW", params, stochastic_rounding=True)
    FOREACH.train(optimizer, params, 1)
    assert 0 < largest_allocation(optimizer.step) <= 1 << 19
    assert not any(internals.kept_scratch(optimizer))


def test_it_cannot_go_with_masters(kind):
    params = [FOREACH.param(2, dtype=BF16)]
    with pytest.raises(ValueError, match="and state_bits"):
        getattr(torch_ext_optim, kind)(params, stochastic_rounding=True, master_weights=True)


def test_state_follows_a_model_that_is_cast_up(impl):
    param = impl.full(8, 1.0, torch.bfloat16)
    optimizer = impl.make("Adam", [param], stochastic_rounding=True)
    impl.train(optimizer, [param], 1)
    before = optimizer.state[param]["exp_avg_sq"].float()
    param.grad, param.data = None, param.data.float()
    param.grad = torch.zeros_like(param)
    optimizer.step()
    torch.testing.assert_close(optimizer.state[param]["exp_avg_sq"], 0.999 * before, rtol=1e-6, atol=0)
