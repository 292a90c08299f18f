"""Run by `test_compiled_kernels.py`, in a process without the interpreter: CHECK [ARGUMENTS]."""

import sys

import torch
from torch import nn

import torch_ext_optim
from torch_ext_optim.bench.kernels import variant_launches
from torch_ext_optim.bench.offline import compile_for, inspect_cubin, recorded_launches


def bytes_moved(keywords):
    """What the update must read and write for each element."""
    param, grad, state, update = (
        keywords[k].primitive_bitwidth // 8 if keywords[k] else 0
        for k in ("PARAM", "GRAD", "STATE", "UPDATE")
    )
    weight = param + {"load_plain": 0, "load_residual": 2, "load_copy": 4}[keywords["LOAD_WEIGHT"].__name__]
    states = state * keywords["STATES"]
    return grad + weight + states, (update or weight) + states + (
        0 if keywords["GRAD_WRITE"] == "keep" else grad
    )


def sm_90(rule):
    launches = [
        launch for labels, launches in variant_launches() if labels["rule"] == rule for launch in launches
    ]
    seen = set()
    for launch in launches:
        compiled = compile_for("sm_90", launch)
        if compiled.hash in seen:
            continue
        seen.add(compiled.hash)
        code, keywords = inspect_cubin(compiled), launch.keywords
        assert code.spilled_bytes == 0, (keywords, code)
        per_thread = keywords["BLOCK"] // (32 * keywords["num_warps"])
        if launch.kernel.__name__ == "norm_kernel":
            assert code.wide_loads * 16 >= per_thread * keywords["GRAD"].primitive_bitwidth // 8, (
                keywords,
                code,
            )
        if launch.kernel.__name__ == "update_kernel":
            read, written = bytes_moved(keywords)
            assert code.wide_loads * 16 >= per_thread * read, (keywords, code)
            assert code.wide_stores * 16 >= per_thread * written, (keywords, code)
            assert code.fp64_instructions == 0 or keywords["PARAM"].is_fp64(), (keywords, code)
            assert keywords["GRAD_WRITE"] != "zero" or "bar.sync" in compiled.asm["ptx"], keywords
            assert code.loops <= 1, (keywords, code)  # The tail's. A table search would be another.
    return len(seen)


def other_gpu(target):
    """Every rule, storage format and treatment of gradients, though not in every combination."""
    launches = [launch for _, launches in list(variant_launches())[::5] for launch in launches]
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
    assert len(hashes) == 3  # The norm, the preparation and the update.
    return len(hashes)


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:]))
