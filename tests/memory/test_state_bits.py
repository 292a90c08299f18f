"""32, 16 and 8 bits for each moment: the format, its accuracy, and checkpoints across all three."""

import itertools
import math

import pytest
import torch
from support import (
    FOREACH,
    NATIVE,
    TRITON,
    assert_same_bits,
    clones,
    everything,
    for_torch,
    needs_c,
    needs_cuda,
    needs_triton,
    params_of,
    refused,
    through_file,
)
from torch import nn

import torch_ext_optim

BF16 = torch.bfloat16
# The word, m and v, worked out by hand from docs/checkpoints.md. These can never change.
FIXED_VECTORS = [
    (0x0000, 0.0, 2.0**-96),
    (0x0180, 0.0, 1.0),
    (0x4180, 0.5, 1.0),
    (0xC180, -0.5, 1.0),
    (0x6188, 3.0, 4.0),
    (0x7F78, 15.75, 0.25),
    (0x0381, 1.25**0.5 / 126, 1.25),
    (0x4000, 2.0**-49, 2.0**-96),
    (0xFFFF, -31.5 * (1.75 * 2.0**31) ** 0.5, 1.75 * 2.0**31),
    (0x7F81, 31.5 * 1.25**0.5, 1.25),  # As bf16, this one is a signalling NaN.
]


def as_words(numbers, device="cpu"):
    return torch.tensor(numbers, dtype=torch.int32, device=device).to(torch.int16).view(BF16)


def moments(optimizer, number=0):
    state = torch_ext_optim.convert_state_dict(optimizer.state_dict())["state"][number]
    return state["exp_avg"].double().cpu(), state["exp_avg_sq"].double().cpu()


def holding(impl, state, size, **options):
    optimizer = impl.make("Adam", [impl.full(size, 0.0)], **options)
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: {"step": torch.tensor(1e6), **state}}})
    return optimizer


def test_fixed_vectors_decode_and_encode(impl):
    words, means, squares = zip(*FIXED_VECTORS)
    exact = {"exp_avg": torch.tensor(means), "exp_avg_sq": torch.tensor(squares)}
    (state,) = holding(impl, {"packed_moments": as_words(words)}, len(words), state_bits=32).state.values()
    torch.testing.assert_close({key: state[key].cpu() for key in exact}, exact, rtol=3e-7, atol=0)
    (state,) = holding(impl, exact, len(words), state_bits=8).state.values()
    assert_same_bits([state["packed_moments"]], [as_words(words)])


def test_a_step_reads_every_word_as_specified_and_can_write_it_back(impl):
    numbers = torch.arange(1 << 16)[:: 1 if impl.path != "triton" or impl.device == "cuda" else 7]
    code = (numbers >> 9 & 63).double()
    ratio = (32 / (64 - code) - 0.5) * (1 - 2 * (numbers >> 15))
    words = as_words(numbers.tolist())
    options = {"lr": 1.0, "eps": 0.0, "betas": (1 - 2.0**-40, 1 - 2.0**-40), "state_bits": 8}
    optimizer = holding(impl, {"packed_moments": words.clone()}, len(words), **options)
    (param,) = params_of(optimizer)
    optimizer.state[param]["step"].fill_(2.0**50)
    param.grad = torch.zeros_like(param)
    optimizer.step()
    torch.testing.assert_close(param.detach().double().cpu(), -ratio, rtol=2e-6, atol=0)
    # An exact level is a rounding error away from its neighbour, and the sign of zero may go.
    changed = optimizer.state[param]["packed_moments"].cpu().view(torch.int16) != words.view(torch.int16)
    assert changed[code > 0].double().mean() < 1e-3


@pytest.mark.parametrize("ratio", [0.003, -0.2, 1.7, 12.0])
def test_both_fields_are_rounded_without_bias(impl, ratio):
    param = impl.full(16384, 0.0)
    beta1, beta2 = 0.5, 1 - (0.5 / ratio) ** 2 if abs(ratio) > 0.5 else 0.0
    beta1 = beta1 if beta2 else 1 - abs(ratio)
    optimizer = impl.make("Adam", [param], betas=(beta1, beta2), state_bits=8)
    param.grad = torch.full_like(param, 1.1 if ratio > 0 else -1.1)
    optimizer.step()
    mean, square = moments(optimizer)
    exact = (1 - beta1) * param.grad[0].item(), (1 - beta2) * 1.21
    for values, want in zip((mean, square), exact):
        assert values.std() > 0 and abs(values.mean() - want) < 4 * values.std() / 128


STREAMS = {
    "drifting": lambda step, base: (
        0.3 * (base + (base.flip(0) * 6 + step / 300).sin()) + torch.randn_like(base)
    ),
    "heavy-tailed": lambda step, base: torch.distributions.StudentT(2.0).sample(base.shape).clamp(-1e3, 1e3),
    "rare": lambda step, base: torch.randn_like(base) * (torch.rand_like(base) < 0.01),
    "periodic": lambda step, base: (torch.randn_like(base) + 0.3) * (step % 89 == 0),
    "1e-12": lambda step, base: 1e-12 * (torch.randn_like(base) + 0.1 * base),
    "1e-7": lambda step, base: 1e-7 * (torch.randn_like(base) + 0.1 * base),
    "neighbours": lambda step, base: torch.randn_like(base) * 1e-6 ** (torch.arange(len(base)) % 2),
    "zero": lambda step, base: torch.zeros_like(base),
}


def accumulated_errors(side, bits, size=512):
    """By stream: the relative error of 2,000 updates, and the largest step over fp32's largest."""
    base = torch.randn(size)
    params = [side.full(size * len(STREAMS), 0.0) for _ in range(2)]
    optimizers = [
        side.make("Adam", params[:1], lr=1e-3, state_bits=bits),
        side.truth.make("Adam", params[1:], lr=1e-3),
    ]
    largest = torch.zeros(2, len(STREAMS), device=side.device)
    for step in range(2000):
        grad = torch.cat([stream(step, base) for stream in STREAMS.values()]).to(side.device)
        for param, optimizer, own in zip(params, optimizers, largest):
            param.grad, before = grad, param.detach().clone()
            optimizer.step()
            torch.maximum(own, (param.detach() - before).view(len(STREAMS), -1).abs().amax(1), out=own)
    ours, exact = (param.detach().view(len(STREAMS), -1) for param in params)
    assert not ours[-1].any()
    errors = (ours - exact).norm(dim=1) / exact.norm(dim=1)
    return dict(zip(list(STREAMS)[:-1], zip(errors.tolist(), (largest[0] / largest[1]).tolist())))


@pytest.mark.slow
@pytest.mark.parametrize(
    "side",
    [FOREACH, pytest.param(NATIVE, marks=needs_c), pytest.param(TRITON, marks=needs_cuda)],
    ids=lambda side: side.name,
)
@pytest.mark.parametrize(("bits", "limit"), [(8, 0.25), (16, 0.05)])
def test_two_thousand_steps_follow_fp32(side, bits, limit):
    results = accumulated_errors(side, bits)
    print(
        *(f"{name}: {error:.1%}, largest step {largest:.2f}" for name, (error, largest) in results.items()),
        sep="\n",
    )
    assert all(error < limit and largest <= 1.5 for error, largest in results.values()), results


@pytest.mark.parametrize(
    "kernels",
    [pytest.param(NATIVE, marks=needs_c), pytest.param(TRITON, marks=needs_triton)],
    ids=lambda side: side.name,
)
@pytest.mark.parametrize("bits", [8, 16])
def test_the_kernel_stores_what_the_tensor_ops_store(kernels, bits):
    """So the accuracy above is the kernels' too. Their different roundings may change a code now and then."""
    base = torch.randn(512)
    params = [side.full(512 * len(STREAMS), 0.0) for side in (FOREACH, kernels)]
    optimizers = [
        side.make("Adam", [param], state_bits=bits) for side, param in zip((FOREACH, kernels), params)
    ]
    for step in range(6):
        grad = torch.cat([stream(step, base) for stream in STREAMS.values()])
        for param, optimizer in zip(params, optimizers):
            param.grad = grad.to(param.device)
            optimizer.step()
        torch.testing.assert_close(params[1].cpu(), params[0], rtol=1e-5, atol=1e-6)
        for key, want in optimizers[0].state[params[0]].items():
            got = optimizers[1].state[params[1]][key]
            assert (
                key == "step"
                or (got.cpu().view(torch.int16) != want.view(torch.int16)).double().mean() < 0.002
            )
            got.copy_(want)


@pytest.mark.slow  # Each case builds a variant of the kernels.
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, BF16, torch.float16], ids=str)
@pytest.mark.parametrize("bits", [32, 16, 8])
def test_state_has_that_many_bits_whatever_the_dtype(impl, dtype, bits):
    params = [impl.param(6, 5, dtype=dtype)]
    wide = clones(params, torch.float64)
    optimizer = impl.make("AdamW", params, state_bits=bits)
    impl.give_grads(params)
    wide[0].grad = params[0].grad.double()
    optimizer.step()
    impl.truth.make("AdamW", wide).step()
    slots = [value for key, value in optimizer.state[params[0]].items() if key != "step"]
    assert {slot.shape for slot in slots} == {(6, 5)}
    assert sum(slot.itemsize for slot in slots) * 8 == 2 * bits
    # The weight is updated from the moments before they are rounded.
    torch.testing.assert_close(params[0], wide[0].to(dtype))


@pytest.mark.parametrize(("saved", "loaded"), list(itertools.permutations(["torch", 32, 16, 8], 2)))
def test_a_checkpoint_loads_across_state_bits(impl, saved, loaded):
    def make(bits, params):
        return (
            impl.truth.make("AdamW", params)
            if bits == "torch"
            else impl.make("AdamW", params, state_bits=bits)
        )

    params = [nn.Parameter(impl.randn(20, 10).t())]
    source, target = make(saved, params), make(loaded, clones(params))
    impl.train(source, params, 2)
    checkpoint = through_file(source.state_dict(), map_location="cpu")
    target.load_state_dict(
        for_torch(torch_ext_optim.convert_state_dict(checkpoint)) if loaded == "torch" else checkpoint
    )
    tolerance = {8: 0.12, 16: 2.0**-8}.get(loaded, 1e-7)
    for got, want in zip(moments(target), moments(source)):
        assert (got - want).norm() <= tolerance * want.norm()
    impl.train(target, params_of(target), 1)
    (state,) = target.state.values()
    assert state["step"] == 3
    assert set(state) == ({"step", "packed_moments"} if loaded == 8 else {"step", "exp_avg", "exp_avg_sq"})
    assert loaded == "torch" or target.explain()[0].path == impl.path


@pytest.mark.parametrize(("written", "bits"), [(32, 8), (8, 32), (32, 16)])
def test_state_that_a_library_writes_in_is_converted(impl, written, bits):
    params = [impl.param(50)]
    source, live, loaded = (
        impl.make("Adam", params, state_bits=each, lr=0.0) for each in (written, bits, bits)
    )
    impl.train(source, params, 1)
    live.state[params[0]] = through_file(source.state[params[0]])
    loaded.load_state_dict(through_file(source.state_dict()))
    live.step()
    loaded.step()
    assert_same_bits(moments(live), moments(loaded))
    assert live.state[params[0]].keys() == loaded.state[params[0]].keys()


def test_rows_of_every_state_tensor_can_be_reordered_and_pruned(impl):
    params = [impl.param(6, 4, dtype=BF16)]
    optimizer = impl.make("Adam", params, master_weights=True, state_bits=8)
    impl.train(optimizer, params, 2)
    twin = impl.make("Adam", clones(params), master_weights=True, state_bits=8)
    twin.load_state_dict(through_file(optimizer.state_dict()))
    rows = [4, 0, 5]
    kept = optimizer.param_groups[0]["params"][0] = nn.Parameter(params[0].detach()[rows])
    state = optimizer.state.pop(params[0])
    optimizer.state[kept] = {key: value[rows] if value.dim() else value for key, value in state.items()}
    impl.train(twin, params_of(twin), 1)
    kept.grad = params_of(twin)[0].grad[rows]
    optimizer.step()
    torch.testing.assert_close(optimizer.get_master_weights()[0], twin.get_master_weights()[0][rows])


@pytest.mark.parametrize("options", [{"master_weights": True}, {"stochastic_rounding": True}], ids=str)
def test_a_skipped_step_changes_no_bit(impl, options):
    params = [impl.param(2100, dtype=BF16), impl.param(3, dtype=BF16)]
    extras = {"skip_nonfinite": True, "max_grad_norm": 1.0, "zero_grads": True, "ema_decay": 0.5}
    optimizer = impl.make("AdamW", params, state_bits=8, **options, **extras)
    impl.train(optimizer, params, 1)
    before = everything(optimizer)
    params[1].grad[0] = torch.nan
    optimizer.step()
    assert_same_bits(everything(optimizer), before)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_gradient_shows_in_the_weight_and_leaves_a_valid_word(impl, bad):
    param = impl.full(2, 0.0)
    optimizer = impl.make("Adam", [param], state_bits=8)
    param.grad = torch.tensor([bad, 1.0], device=impl.device)
    optimizer.step()
    assert param.isnan().tolist() == [True, False]
    mean, square = moments(optimizer)
    assert square[0] == 1.75 * 2.0**31
    assert mean[0].abs().item() == pytest.approx(31.5 * square[0].sqrt().item())


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize(("grad", "decay"), [(1e6, 0.0), (-1e30, 0.0), (0.0, 1e6), (1e6, -1e6 + 1e4)])
def test_huge_gradients_do_not_enlarge_steps(impl, grad, decay, maximize):
    """The word's v stops at 4e9, so the gradient is clamped, once L2 decay has been added to it."""
    param = impl.full(512, 1.0)
    optimizer = impl.make("Adam", [param], lr=1e-4, betas=(0.5, 0.5), state_bits=8, maximize=maximize)
    optimizer.param_groups[0]["weight_decay"] = decay
    param.grad = torch.full_like(param, -grad if maximize else grad)
    for _ in range(5):
        optimizer.step()
    assert 1 - param.mean().item() == pytest.approx(math.copysign(5e-4, grad + decay), rel=0.03)


def test_huge_moments_keep_their_ratio_when_they_are_packed():
    moments = {"exp_avg": torch.full((4,), 1e7), "exp_avg_sq": torch.full((4,), 1e14)}
    optimizer = holding(FOREACH, moments, 4, state_bits=8)
    state = torch_ext_optim.convert_state_dict(optimizer.state_dict())["state"][0]
    assert (state["exp_avg"] / state["exp_avg_sq"].sqrt()).tolist() == pytest.approx([1] * 4, rel=0.05)


def test_gradients_are_clamped_only_once_they_are_unscaled(impl):
    param = impl.full(4096, 0.0)
    optimizer = impl.make("Adam", [param], betas=(0.0, 0.0), state_bits=8)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor([2.0**30, 0], device=impl.device)
    param.grad = torch.full_like(param, 2.0**31)
    optimizer.step()
    assert (moments(optimizer)[1] == 4).all()


@pytest.mark.parametrize(
    ("name", "dtype", "options", "message"),
    [
        ("SGD", BF16, {"momentum": 0.9, "state_bits": 8}, "use state_bits=16"),
        ("Adam", BF16, {"amsgrad": True, "state_bits": 8}, "use state_bits=16"),
        ("Adam", torch.complex64, {"state_bits": 16}, "use state_bits=32"),
        ("Adam", BF16, {"state_bits": 4}, "32, 16, 8 or None"),
        ("Adam", BF16, {"state_bits": 8, "differentiable": True}, "cannot go with state_bits"),
    ],
)
def test_meaningless_combinations_are_refused(name, dtype, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(torch_ext_optim, name)([FOREACH.param(2, dtype=dtype)], **options)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.update(exp_avg=torch.zeros_like(state["packed_moments"])), "has both"),
        (lambda state: state.update(packed_moments=state["packed_moments"].float()), "raw bits"),
    ],
)
def test_edits_that_misread_the_word_are_refused(impl, damage, message):
    params = [impl.param(3)]
    optimizer = impl.make("Adam", params, state_bits=8)
    impl.train(optimizer, params, 2)
    damage(optimizer.state[params[0]])
    with refused(optimizer, RuntimeError, message):
        optimizer.step()


def test_idle_momentum_loads_with_all_its_bits(impl):
    param = impl.param(50, dtype=torch.bfloat16)
    optimizer = impl.make("SGD", [param], state_bits=32)
    impl.train(optimizer, [param])
    optimizer.param_groups[0]["momentum"] = 0
    before = everything(optimizer)
    optimizer.load_state_dict(through_file(optimizer.state_dict()))
    assert_same_bits(everything(optimizer), before)
