"""The Newton-Schulz iteration in each arithmetic, against the same polynomials on fp64 singular values."""

import math
import os
import random
from contextlib import contextmanager
from pydoc_data.topics import topics

import pytest
import torch
from support import CUDA
from support.internals import arithmetic as arithmetics
from support.internals import error_bound, newton_schulz, products

import torch_ext_optim

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
DEVICE = "cuda" if CUDA else "cpu"
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Muon iterates in")]
QUINTIC = [(3.4445, -4.7750, 2.0315)] * 5
# From Amsel et al., "The Polar Express" (2025), before the safety factor.
BARE_POLAR_EXPRESS = [
    (8.287212, -23.595887, 17.300387),
    (4.107059, -2.947850, 0.544843),
    (3.948691, -2.908902, 0.551819),
    (3.318420, -2.488488, 0.510049),
    (2.300652, -1.668904, 0.418807),
]
# By the method of Grishina et al., "Chebyshev-optimized Newton-Schulz", as Emerging-Optimizers lists them.
CANS = [
    (8.4703, -25.1081, 18.6293),
    (4.1828, -3.1087, 0.5806),
    (3.9619, -2.9541, 0.5630),
    (3.2866, -2.4647, 0.5074),
    (2.2737, -1.6447, 0.4162),
]


def with_safety_factor(steps, factor):
    return [(a / factor, b / factor**3, c / factor**5) for a, b, c in steps]


SCHEDULES = {
    "quintic": QUINTIC,
    "ten steps": 2 * QUINTIC,
    "polar express": with_safety_factor(BARE_POLAR_EXPRESS, 1.01),
    "safer polar express": with_safety_factor(BARE_POLAR_EXPRESS, 1.05),
    "cubic": [(1.5, -0.5, 0.0)] * 20,
    "cans": CANS,
}
# Each has the dtype that a device would like to iterate in, and into how many parts it splits a 16-bit sum.
DEVICES = {
    "fp32": (FP32, 1),
    "bf16": (BF16, 1),
    "bf16 in 4 parts": (BF16, 4),
    "fp16": (FP16, 1),
    "fp16 in 16 parts": (FP16, 16),
}


def imitate(monkeypatch, dtype, parts):
    """A CPU rounds fp32 products, as 16-bit hardware does, since its own may be slow."""
    usual = products._product

    def summed_in_parts(left, right, alpha, plus, beta):
        if left.itemsize > 2:
            return usual(left, right, alpha, plus, beta)
        total = 0 if plus is None else beta * plus.float()
        for some_left, some_right in zip(left.float().chunk(parts, 2), right.float().chunk(parts, 1)):
            total = (total + alpha * some_left @ some_right).to(left.dtype).float()
        return total.to(left.dtype)

    narrow = {FP32: (), BF16: (arithmetics.BF16,), FP16: (arithmetics.FP16,)}[dtype]
    choices = (*narrow, arithmetics.FP32, arithmetics.FP64)
    monkeypatch.setattr(arithmetics, "arithmetics_of", lambda *_: choices)
    if parts > 1 or not CUDA:
        monkeypatch.setattr(products, "_product", summed_in_parts)


@pytest.fixture(params=[BF16, FP16, FP32], ids=str)
def arithmetic(request, monkeypatch):
    imitate(monkeypatch, request.param, parts=1)
    monkeypatch.setattr(products, "_BAND", 16)  # So that small matrices are cut into bands too.
    return request.param


def iterated(matrices, steps=QUINTIC, eps=1e-7):
    """What a whole step makes of these gradients, without its learning rate."""
    param = torch.zeros_like(matrices, device=DEVICE)
    param.grad = matrices.to(DEVICE)
    keys = {"momentum": 0, "ns_coefficients": steps or QUINTIC[0], "ns_steps": len(steps), "eps": eps}
    torch_ext_optim.Muon([{"params": [param], "flatten": False}], lr=1, backend="foreach", **keys).step()
    return -param.cpu().double() / max(1, matrices.size(-2) / matrices.size(-1)) ** 0.5


def polynomials(values, steps):
    for a, b, c in steps:
        values = a * values + b * values**3 + c * values**5
    return values


def exact(matrices, steps=QUINTIC, eps=0.0):
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = polynomials(values / values.norm(dim=-1, keepdim=True).clamp(min=eps), steps)
    return left * values.unsqueeze(-2) @ right


def error(got, want):
    return ((got - want).norm() / want.norm()).item()


def torchs(matrix):
    param = torch.zeros_like(matrix)
    param.grad = matrix
    torch.optim.Muon([param], lr=1, weight_decay=0, momentum=0).step()
    return -param.double() / max(1, matrix.size(0) / matrix.size(1)) ** 0.5


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("shape", [(3, 20, 70), (3, 70, 20), (2, 2, 24, 24), (1, 30), (30, 1), (50, 37)])
def test_both_forms_are_exact_in_fp64(shape, schedule, monkeypatch):
    monkeypatch.setattr(products, "_BAND", 8)
    matrices = torch.randn(shape, dtype=FP64)
    assert error(iterated(matrices, SCHEDULES[schedule]), exact(matrices, SCHEDULES[schedule])) < 1e-9


@pytest.mark.parametrize("shape", [(48, 192), (192, 48), (64, 64)], ids=str)
def test_gaussian_matrices_come_out_within_a_few_roundings(arithmetic, shape):
    matrices = torch.randn(4, *shape)
    assert error(iterated(matrices), exact(matrices)) < {BF16: 0.03, FP16: 0.006, FP32: 1e-4}[arithmetic]


@pytest.mark.parametrize("shape", [(48, 192), (192, 48), (64, 64)], ids=str)
def test_on_a_falling_spectrum_it_is_as_close_to_fp64_as_torchs(arithmetic, shape):
    """Real gradients have singular values that fall about as 1 / i."""
    ours = theirs = 0
    for _ in range(4):
        left, values, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
        matrix = left * values / torch.arange(1, len(values) + 1) @ right
        ours += error(iterated(matrix), exact(matrix))
        theirs += error(torchs(matrix), exact(matrix))
    # In bf16 both sides have the same arithmetic, and which is ahead is chance.
    assert ours < theirs * {BF16: 1.1, FP16: 0.3, FP32: 0.01}[arithmetic]


@pytest.fixture(scope="module")
def real_gradients():
    """Those of two of distilgpt2's blocks on 1,024 tokens, each with its exact result and torch's error."""
    transformers = pytest.importorskip("transformers")
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    encoded = transformers.AutoTokenizer.from_pretrained(name)(topics["execmodel"], verbose=False)
    tokens = torch.tensor(encoded.input_ids[:1024]).view(8, 128)
    model(tokens, labels=tokens).loss.backward()
    blocks = model.transformer.h[1::4]
    grads = [param.grad.T.contiguous() for param in blocks.parameters() if param.dim() == 2]
    return [(grad, want, error(torchs(grad), want)) for grad, want in zip(grads, map(exact, grads))]


@pytest.mark.exhaustive
@pytest.mark.skipif(not os.environ.get("CI"), reason="downloads a model: set CI=1 to run it")
@pytest.mark.skipif(
    not CUDA and torch.backends.cpu.get_cpu_capability() != "AVX512",
    reason="torch's bf16 iteration is very slow on this CPU",
)
def test_on_distilgpt2s_gradients_it_is_closer_to_fp64_than_torchs(arithmetic, real_gradients):
    ours = [error(iterated(grad), want) for grad, want, _ in real_gradients]
    theirs = [torchs_error for _, _, torchs_error in real_gradients]
    print(f"ours {min(ours):.2%} to {max(ours):.2%}, torch's {min(theirs):.2%} to {max(theirs):.2%}")
    assert sum(ours) < sum(theirs)
    sent = [grad.to(DEVICE, BF16) for grad, _, _ in real_gradients]  # As ranks exchange them.
    for matrix in sent:
        newton_schulz.orthogonalise_(matrix, tuple(QUINTIC), 1e-7)
    ours = [error(matrix.cpu().double(), want) for matrix, (_, want, _) in zip(sent, real_gradients)]
    print(f"ours through bf16 {min(ours):.2%} to {max(ours):.2%}")
    assert sum(ours) < 1.05 * sum(theirs)  # In bf16, the arithmetic is then the same as torch's.


def hard_gradients(rng, count, short_side, long_side):
    """Few directions and repeated values, so that roundings add up where they would usually cancel."""
    rank = min(short_side, rng.choice([1, 1, 2, 3, 4]))

    def factor(length):
        distinct = rng.choice([1, 2, 4, length, length])
        values = torch.randn(count, max(distinct, rank), rank)
        values = values.sign() if rng.random() < 0.3 else values
        return values[:, torch.randint(values.size(1), (length,))]

    # The smaller singular values range over all that five steps can bring up to 1.
    weights = torch.rand(count, 1, rank) ** rng.choice([0, 1, 3, 8])
    matrices = (factor(short_side) * weights) @ factor(long_side).mT
    if rng.random() < 0.4:
        matrices += 10 ** rng.uniform(-4, -1) * torch.randn_like(matrices)
    matrices *= 10 ** rng.choice([0, 0, rng.uniform(-30, 30)]) * (1 + torch.rand(count, 1, 1))
    return matrices.mT.contiguous() if rng.random() < 0.5 else matrices


def largest_singular_value(matrices):
    wide = matrices if matrices.size(-2) < matrices.size(-1) else matrices.mT
    return torch.linalg.eigvalsh(wide @ wide.mT).max().sqrt().item() if wide.isfinite().all() else math.inf


def exact_most(steps):
    return polynomials(torch.logspace(-7, 0, 20001, dtype=FP64), steps).abs().max().item()


def assert_bounded(matrices, steps):
    most = exact_most(steps)
    largest = largest_singular_value(iterated(matrices, steps, eps=0))
    assert 0.1 < largest < 1.1 * most, f"{largest:.4g} for shape {tuple(matrices.shape)}"


def search_for_a_blow_up(seed, steps, trials):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    for _ in range(trials):
        short_side = rng.choice([2, 3, 4, 8, 16, 48])
        long_side = short_side * rng.choice([1, 2, 4, 16, 100])
        count = max(2, min(200, 50_000 // (short_side * long_side)))
        assert_bounded(hard_gradients(rng, count, short_side, long_side), steps)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("device", DEVICES)
def test_no_singular_value_is_a_tenth_above_the_exact_iterations_most(device, schedule, monkeypatch):
    imitate(monkeypatch, *DEVICES[device])
    search_for_a_blow_up(0, SCHEDULES[schedule], trials=8)


@pytest.mark.exhaustive
@pytest.mark.parametrize("device", DEVICES)
def test_nor_is_one_in_a_long_search_with_any_coefficients_that_are_accepted(device, monkeypatch):
    imitate(monkeypatch, *DEVICES[device])
    rng = random.Random(1)
    for seed in range(60):
        known = rng.choice(list(SCHEDULES.values()))
        steps = [tuple(value * rng.uniform(0.99, 1.01) for value in step) for step in known]
        search_for_a_blow_up(seed, known if error_bound.blows_up(tuple(steps)) else steps, trials=5)


@pytest.mark.parametrize("schedule", ["quintic", pytest.param("cans", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    "device", [pytest.param(name, marks=[] if name == "fp32" else pytest.mark.exhaustive) for name in DEVICES]
)
def test_nor_is_one_with_a_long_side_of_a_million(device, schedule, monkeypatch):
    """These are a linear layer's gradients for one sample under an L1 loss: long sums of a single value."""
    imitate(monkeypatch, *DEVICES[device])
    torch.manual_seed(2)
    tall = torch.randn(1_000_000, 1).sign() * torch.randn(8)
    for matrix in (tall.T.contiguous(), tall):
        assert_bounded(matrix, SCHEDULES[schedule])


def test_nor_is_one_in_this_devices_own_arithmetic():
    rng = random.Random(0)
    torch.manual_seed(0)
    for steps in SCHEDULES.values():
        assert_bounded(hard_gradients(rng, 16, 40, 160), steps)


def test_the_norm_is_as_precise_as_the_arithmetic_that_steep_coefficients_need(monkeypatch):
    """With CANS, fp32's error in the norm of a matrix of rank 1 would be magnified 100,000 times."""
    imitate(monkeypatch, FP32, parts=1)
    assert_bounded(torch.rand(20, 1, 1).expand(20, 8, 2000).contiguous(), CANS)


@pytest.mark.parametrize("eps", [0.0, 1e-30, 1e-7, 1.0])
def test_gradients_of_any_size_give_the_formulas_result(arithmetic, eps):
    """In one stack, each matrix has a scale of its own."""
    sizes = 10.0 ** torch.tensor([-30, -24, -13, -11, -9, -6, -3, 0, 12, 20, 30])
    matrices = torch.randn(len(sizes), 16, 64) * sizes.view(-1, 1, 1)
    assert max(map(error, iterated(matrices, eps=eps), exact(matrices, eps=eps))) < 0.03


@pytest.mark.parametrize("eps", [0.0, 1e-7])
def test_zeros_stay_zeros_and_nan_stays_in_its_own_matrix(arithmetic, eps):
    matrices = torch.stack([torch.zeros(8, 32), torch.full((8, 32), torch.nan), torch.randn(8, 32)])
    zeros, spoilt, usual = iterated(matrices, eps=eps)
    assert not zeros.any() and spoilt.isnan().all()
    assert error(usual, exact(matrices[2])) < 0.03


@pytest.mark.parametrize("shape", [(2048, 2048), (1, 1 << 22), (1 << 22, 1)], ids=str)
def test_the_norm_of_a_large_matrix_is_not_too_small(shape, monkeypatch):
    """On a CPU, a single fp32 sum over all these elements would make it so."""
    imitate(monkeypatch, FP32, parts=1)
    assert iterated(torch.full(shape, 0.1), [])[0, 0].item() == pytest.approx(1 / 2048, rel=1e-5)


@pytest.mark.parametrize("schedule", ["polar express", "cans"])
def test_steep_coefficients_give_their_formulas_result_too(arithmetic, schedule):
    matrices = torch.randn(2, 48, 192)
    assert error(iterated(matrices, SCHEDULES[schedule]), exact(matrices, SCHEDULES[schedule])) < 0.01


@contextmanager
def backend_flag(backend, name, value):
    """`monkeypatch` would try to delete the flag afterwards."""
    usual = getattr(backend, name)
    setattr(backend, name, value)
    try:
        yield
    finally:
        setattr(backend, name, usual)


def method(device, rows, columns=768, dtype=FP32, steps=QUINTIC):
    """The dtype, and the lengths of the runs."""
    arithmetic, runs = arithmetics.method_for(torch.device(device), dtype, rows, columns, tuple(steps))
    return arithmetic.dtype, list(map(len, runs))


def test_the_method_goes_by_device_and_shape(monkeypatch):
    standard = [1] * 5
    monkeypatch.setattr(arithmetics, "_has_bf16_instructions", lambda: False)
    assert (method("cpu", 768, dtype=BF16), method("cpu", 3072)) == ((FP32, standard), (FP32, [2, 3]))
    monkeypatch.setattr(arithmetics, "_has_bf16_instructions", lambda: True)
    assert (method("cpu", 3072), method("cpu", 8)) == ((BF16, standard), (FP32, [2, 3]))
    assert method("cpu", 3072, dtype=FP64) == (FP64, [5])
    assert method("cuda", 3072) == method("cuda", 4096, 1_000_000) == (FP16, standard)
    assert method("mps", 3072) == method("mps", 4096, 1_000_000) == (BF16, standard)
    with backend_flag(torch.backends.cuda.matmul, "allow_fp16_accumulation", True):
        assert method("cuda", 768)[0] is FP32
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert method("cuda", 768)[0] is BF16


@pytest.mark.parametrize(("precision", "expected"), [("tf32", (FP32, [1] * 5)), ("bf16", (FP64, [5]))])
def test_narrowed_fp32_products_are_not_trusted_as_fp32s(precision, expected):
    with backend_flag(torch.backends.mkldnn.matmul, "fp32_precision", precision):
        assert method("cpu", 8) == expected


def test_an_accelerator_says_when_it_needs_more_than_16_bits():
    assert method("cuda", 768, steps=SCHEDULES["safer polar express"])[0] is FP16
    with pytest.warns(UserWarning, match="iterates in torch.float32 on cuda.* safety factor"):
        method("cuda", 768, steps=SCHEDULES["polar express"])
    with pytest.raises(RuntimeError, match="No arithmetic on mps is precise enough"):
        method("mps", 768, steps=CANS)


def test_only_coefficients_that_blow_up_in_exact_arithmetic_are_refused():
    assert not any(error_bound.blows_up(tuple(steps)) for steps in (BARE_POLAR_EXPRESS, *SCHEDULES.values()))
    assert error_bound.blows_up(((3.0, -4.0, 2.0),) * 5)
    assert error_bound.blows_up(((1e300, -1e300, 1e300),))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_without_rounding_the_bound_is_the_exact_iterations_most(schedule):
    steps = SCHEDULES[schedule]
    bound = error_bound.largest_singular_value((tuple(steps),), error_bound.Errors(0.0, 0.0))
    assert bound == pytest.approx(exact_most(steps), rel=1e-4)


def test_a_long_matrix_takes_fewer_products_than_the_standard_form(monkeypatch):
    imitate(monkeypatch, FP32, parts=1)
    with torch.profiler.profile(with_flops=True) as profile:
        iterated(torch.randn(16, 64))
    flops = sum(event.flops for event in profile.events() if event.name.endswith("bmm"))
    assert flops == 30 * 2 * 16**3  # The standard form takes 45 such products.
