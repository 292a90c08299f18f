"""Run by `test_compiled_kernels.py`, in a process without the interpreter: CHECK [ARGUMENTS]."""

import re
import sys

import torch
import triton
from torch import nn

import torch_ext_optim
from torch_ext_optim.bench.offline import compile_for, inspect_cubin, recorded_launches, variant_launches

# Registers and instruction counts are the compiler's choice. Another release's must not fail a user's run.
IS_TRIED = re.match(r"3\.[6-9]\.", triton.__version__) is not None


def bytes_moved(keywords):
    """What the update must read and write for each element."""
    param, grad, state, update, average = (
        keywords[k].primitive_bitwidth // 8 if keywords[k] else 0
        for k in ("PARAM", "GRAD", "STATE", "UPDATE", "AVERAGE")
    )
    weight = param + {"load_plain": 0, "load_residual": 2, "load_copy": 4}[keywords["LOAD_WEIGHT"].__name__]
    states = state * keywords["STATE_TENSORS"] + average
    rewritten = 0 if keywords["GRAD_WRITE"] == "keep" else grad
    return grad + weight + states, (update or weight) + states + rewritten


def check_arithmetic(ptx, keywords):
    """The interpreter shows none of this."""
    if keywords["EXACT"]:
        assert not re.search(r"\b(div\.(full|approx)|r?sqrt\.approx|rcp\.approx)\S*f32", ptx), keywords
    # ptxas may contract a multiply and an add, unless they name their rounding.
    assert not re.search(r"\b(mul|add|sub)\.f(32|64)\b", ptx), keywords


def check_update(compiled, code, keywords):
    per_thread = keywords["BLOCK"] // (32 * keywords["num_warps"])
    read, written = bytes_moved(keywords)
    check_arithmetic(compiled.asm["ptx"], keywords)
    assert keywords["GRAD_WRITE"] != "zero" or "bar.sync" in compiled.asm["ptx"], keywords
    if IS_TRIED:
        assert code.wide_loads * 16 >= per_thread * read, (keywords, code)
        assert code.wide_stores * 16 >= per_thread * written, (keywords, code)
        assert code.fp64_instructions == 0 or keywords["PARAM"].is_fp64(), (keywords, code)
        assert code.loops <= 1, (keywords, code)  # The tail's. A table search would be another.
        assert 0 < code.wide_path_instructions <= 8 * per_thread * (read + written), (keywords, code)


def sm_90(rule, stride=1):
    steps = [launches for labels, launches in variant_launches() if labels["rule"] == rule][:: int(stride)]
    seen = set()
    for launch in (launch for launches in steps for launch in launches):
        compiled = compile_for("sm_90", launch)
        if compiled.hash in seen:
            continue
        seen.add(compiled.hash)
        code, keywords = inspect_cubin(compiled), launch.keywords
        assert code.spilled_bytes == 0 or not IS_TRIED, (keywords, code)
        if launch.kernel.__name__ == "norm_kernel" and IS_TRIED:
            per_thread = keywords["BLOCK"] // (32 * keywords["num_warps"])
            assert code.wide_loads * 16 >= per_thread * keywords["GRAD"].primitive_bitwidth // 8, (
                keywords,
                code,
            )
        if launch.kernel.__name__ == "update_kernel":
            check_update(compiled, code, keywords)
    return len(seen)


def other_gpu(target):
    """Every rule, storage format and treatment of gradients, though not in every combination."""
    launches = [launch for _, launches in list(variant_launches())[::7] for launch in launches]
    binary = "hsaco" if target.startswith("gfx") else "cubin"
    assert all(compile_for(target, launch).asm[binary] for launch in launches)
    return len(launches)


def no_recompilation():
    hashes = set()
    for count, size, value in [(1, 1, 0.0), (16, 4096, 0.5), (33, 70_001, 0.9)]:
        params = [nn.Parameter(torch.ones(size)) for _ in range(count)]
        for param in params:
            param.grad = torch.ones(size + count)[count:]
        options = {
            "lr": 1,
            "betas": (value, value),
            "eps": value,
            "weight_decay": value,
            "maximize": value > 0,
        }
        with recorded_launches() as launches:
            torch_ext_optim.AdamW(params, backend="triton", max_grad_norm=count, **options).step()
            torch_ext_optim.Adam(params, backend="triton", eps_hat=True, **options).step()
        hashes |= {compile_for("sm_90", launch).hash for launch in launches}
    # Each kernel is compiled once, for zeros, so none may take an integer's value for granted.
    for launch in launches:
        integers = [param for param, kind in zip(launch.kernel.params, launch.signature) if kind == 0]
        assert all(param.do_not_specialize and param.annotation in ("i32", "i64") for param in integers)
    return len(hashes)


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:]))
