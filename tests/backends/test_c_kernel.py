"""What is particular to the C kernel: when it runs, its threads, and its machine code."""

import multiprocessing
import os
import platform
import re
import shutil
import subprocess

import pytest
import torch
from support import (
    NATIVE,
    assert_same_bits,
    everything,
    internals,
    needs_c,
    params_of,
)
from torch import nn

import torch_ext_optim

pytestmark = needs_c
BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
EXTRAS = {"max_grad_norm": 1.0, "max_grad_value": 0.01, "weight_decay": 0.1, "ema_decay": 0.9}
# Between them these use every dtype, format and rule.
VARIANTS = {
    "fp32": ("Adam", FP32, {"amsgrad": True}),
    "fp64": ("SGD", FP64, {"nesterov": True}),
    "bf16 master": ("AdamW", BF16, {"master_weights": True, "state_bits": 16}),
    "fp16 master": ("SGD", FP16, {"master_weights": True}),
    "fp16": ("AdamW", FP16, {}),
    "6 bytes": ("AdamW", BF16, {"stochastic_rounding": True, "state_bits": 8}),
}
every_variant = pytest.mark.parametrize("variant", VARIANTS)
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 instructions")
COMPILERS = [name for name in ("gcc", "clang") if shutil.which(name)]
ARM_COMPILER = "aarch64-linux-gnu-gcc"


def trained(variant, offset=0, sizes=(70_001, 0, 3, 16_384, 40_000)):
    """The weights, state and norm after two steps. Each tensor starts `offset` elements into its memory."""
    kind, dtype, options = VARIANTS[variant]
    torch.manual_seed(1)

    def new(size):
        return torch.empty(offset + size, dtype=dtype)[offset:].copy_(torch.randn(size))

    params = [nn.Parameter(new(size)) for size in sizes]
    optimizer = NATIVE.make(kind, params, **options, **EXTRAS)
    for _ in range(2):
        for param in params:
            param.grad = new(len(param))
        optimizer.step()
    assert {route.path for route in optimizer.explain()} == {"native"}
    return [*everything(optimizer), optimizer.grad_norm]


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("dtype", "options", "path"),
    [
        (FP32, {}, "foreach"),
        (FP64, {}, "foreach"),
        (FP32, {"max_grad_norm": 1.0, "ema_decay": 0.5}, "foreach"),
        (FP32, {"fused": True}, "native"),
        (FP32, {"state_bits": 8}, "native"),
        (FP32, {"backend": "native"}, "native"),
        (BF16, {}, "native"),
        (FP16, {"master_weights": True}, "native"),
        (BF16, {"foreach": True}, "aten"),
        (BF16, {"backend": "foreach", "fused": True}, "foreach"),
    ],
    ids=str,
)
def test_when_it_runs(dtype, options, path):
    (route,) = torch_ext_optim.AdamW([torch.ones(3, dtype=dtype)], **options).explain()
    assert route.path == path


@pytest.mark.parametrize("flags", [{"foreach": True}, {"fused": False}, {"differentiable": True}], ids=str)
def test_flags_that_contradict_it_are_refused(flags):
    with pytest.raises(ValueError, match=r"backend=.native."):
        NATIVE.make("Adam", [NATIVE.param(2)], **flags)


@every_variant
def test_the_bits_depend_on_neither_threads_nor_alignment(threads, variant):
    threads(1)
    want = trained(variant)
    for count, offset in [(2, 0), (3, 1), (7, 5)]:
        threads(count)
        assert_same_bits(trained(variant, offset), want)


def test_every_thread_flushes_denormals_if_the_caller_does(threads):
    threads(4)
    param = NATIVE.full(1 << 22, 2.0**-126)
    param.grad = param.detach().clone()
    optimizer = NATIVE.make("SGD", [param], lr=0.5, momentum=0)
    try:
        if not torch.set_flush_denormal(True):
            pytest.skip("this CPU cannot flush denormals")
        optimizer.step()
    finally:
        torch.set_flush_denormal(False)
    assert (param == 2.0**-126).all()
    assert (param / 2 > 0).all()  # torch's threads have their own settings back.


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_steps_after_its_parent_has_used_threads(threads):
    threads(2)
    # torch itself would hang in the worker on a tensor that is large enough for its threads.
    params = [NATIVE.full(10_000, 1.0).share_memory_() for _ in range(20)]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = NATIVE.make("SGD", params, lr=0.25, momentum=0, max_grad_norm=1e9)
    optimizer.step()
    worker = multiprocessing.get_context("fork").Process(target=optimizer.step)
    worker.start()
    worker.join(60)
    worker.kill()
    assert all((param == 0.5).all() for param in params)


@pytest.mark.parametrize("source", ["gradient", "state", "lr"])
@pytest.mark.parametrize("options", [{}, {"stochastic_rounding": False}, {"master_weights": True}], ids=str)
def test_rounding_to_bf16_keeps_every_kind_of_nan(source, options):
    """CUDA's NaN has all its low bits set, and a carry from them would make it -0."""
    nan = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(FP32)
    param = NATIVE.full(20, 1.0, BF16)
    param.grad_dtype = None
    param.grad = nan.repeat(20) if source == "gradient" else torch.ones_like(param)
    optimizer = NATIVE.make("SGD", [param], **options, **({"state_bits": 32} if source == "state" else {}))
    if source == "state":
        optimizer.state[param]["momentum_buffer"] = nan.repeat(20)
    if source == "lr":
        optimizer.param_groups[0]["lr"] = nan
    optimizer.step()
    assert param.isnan().all()


def test_a_step_allocates_nothing():
    params = [NATIVE.param(100_000, dtype=BF16) for _ in range(3)]
    optimizer = NATIVE.make("AdamW", params, stochastic_rounding=True, state_bits=8, **EXTRAS)
    NATIVE.train(optimizer, params, 2)
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert [event.name for event in profile.events() if event.name.startswith(("aten::", "[memory]"))] == []


@pytest.mark.slow
@on_x86
@every_variant
@pytest.mark.parametrize("compiler", [*COMPILERS[1:], "cc -mno-avx512f", "cc -mno-avx"])
def test_other_compilers_and_narrower_vectors_give_the_same_bits(monkeypatch, compiler, variant):
    """So replicas on unlike machines stay identical."""
    want = trained(variant)
    monkeypatch.setenv("CC", compiler)
    assert_same_bits(trained(variant), want)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", pytest.param("-mno-f16c", marks=on_x86)])
def test_fp16_is_converted_as_torch_converts_it(monkeypatch, flags):
    """Every fp16 value, and the fp32 values at and beside every tie. Without F16C, the code is our own."""
    monkeypatch.setenv("CC", f"{os.environ['CC']} {flags}")
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(FP16)
    exact = torch.cat([halves.float(), torch.tensor([2.0**-25, 65520, 65536, 1e30])])
    ties = torch.cat([exact, (exact[:-1] + exact[1:]) / 2])
    values = torch.cat([ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties)])
    for given, dtype in [(halves, FP32), (values, FP16)]:
        result = torch.zeros_like(given, dtype=dtype)  # With this rate, the step adds the gradient to zero.
        torch_ext_optim.functional.sgd(
            [result], [-given], lr=1.0, backend="native", stochastic_rounding=False
        )
        torch.testing.assert_close(result, given.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", pytest.param("-mno-avx", marks=on_x86)])
@pytest.mark.parametrize(("decay", "weight", "grad"), [(641, 6700417, 1.0), (65535, 65537, 1 + 2.0**-23)])
def test_weight_decay_is_added_with_one_rounding(monkeypatch, flags, decay, weight, grad):
    """The products are 2**32 + 1 and 2**32 - 1, so each sum misses a tie by less than fp64 can show."""
    monkeypatch.setenv("CC", f"{os.environ['CC']} {flags}")
    signs = torch.tensor([1.0, -1.0])
    param = signs * weight * 2.0**-28
    param.grad = signs * grad
    optimizer = NATIVE.make("SGD", [param], weight_decay=decay * 2.0**-28)
    optimizer.step()
    assert_same_bits([optimizer.state[param]["momentum_buffer"]], [signs * (1 + 2.0**-23)])


def assembly_of(variant, compiler, *target):
    """The variant's code for the CPU that the `target` flags name. A warning is an error."""
    kind, dtype, options = VARIANTS[variant]
    optimizer = NATIVE.make(kind, [NATIVE.param(3, dtype=dtype)], **options)
    with internals.calls_of(internals.native_kernels, "build") as build:
        NATIVE.train(optimizer, params_of(optimizer), 1)
    macros = [f"-D{name}={value}" for name, value in build.call_args.args[0].items()]
    flags = [flag for flag in internals.native_compiler.FLAGS if not flag.startswith("-m")]
    source = internals.native_compiler.SOURCES / "kernels.c"
    command = [compiler, *flags, *target, "-Wall", "-Wextra", "-Werror", *macros, "-S", source, "-o", "-"]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.slow
@on_x86
@every_variant
@pytest.mark.parametrize("cpu", ["haswell", "skylake-avx512"])
@pytest.mark.parametrize("compiler", COMPILERS)
def test_it_compiles_without_a_warning_to_vector_instructions(compiler, cpu, variant):
    code = assembly_of(variant, compiler, f"-march={cpu}", "-mprefer-vector-width=512")
    update = re.search(r"^update_block:.*?\.size\s+update_block", code, re.DOTALL | re.MULTILINE)[0]
    assert re.search(r"vmulp[sd]\s.*%" + ("ymm" if cpu == "haswell" else "zmm"), update)
    assert not re.findall(r"\bv(?:sqrt|div|fmadd\d+|min|cvtt)s[sd]\w*", update)


@pytest.mark.slow
@on_x86
def test_on_old_x86_no_library_function_converts_or_multiplies():
    """A call for each element made the kernel slower than torch's ops."""
    code = assembly_of("fp16 master", "cc", "-march=x86-64")
    assert "mulps" in code and not re.search(r"__(extendhf|truncsf|gnu_[hf]2[hf])|\bfmaf\b", code)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which(ARM_COMPILER), reason=f"needs {ARM_COMPILER}")
@pytest.mark.parametrize(("variant", "narrowing"), [("6 bytes", "shrn"), ("fp16 master", "fcvtn")])
def test_on_arm_whole_vectors_are_converted(variant, narrowing):
    assert re.search(rf"\b{narrowing}\s+v\d+\.4h", assembly_of(variant, ARM_COMPILER))
