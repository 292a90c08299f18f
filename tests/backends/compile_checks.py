"""Run by `test_compiled_kernels.py`, in a process without the interpreter: CHECK [ARGUMENTS]."""

import re
import sys
from collections import Counter

import torch
import triton
from torch import nn

import torch_ext_optim
from tools.offline import compile_for, inspect_cubin, recorded_launches, variant_launches

# Registers and instruction counts are the compiler's choice. Another release's must not fail a user's run,
# so there only `check_results` applies, and a test of the machine code should say that it was skipped.
IS_TRIED = re.match(r"3\.[6-9]\.", triton.__version__) is not None
BARRIER = re.compile(r"\bbar(rier)?\.")


def sample():
    """A few variants that between them have every storage format, rule and treatment of gradients."""
    variants, chosen, uses = list(variant_launches()), [], Counter()
    for aspect in ("storage", "rule", "extras"):
        for wanted in dict.fromkeys(labels[aspect] for labels, _ in variants):
            if not uses[wanted]:
                candidates = [variant for variant in variants if variant[0][aspect] == wanted]
                labels, launches = min(
                    candidates, key=lambda each: uses[each[0]["rule"]] + uses[each[0]["extras"]]
                )
                uses.update([labels["storage"], labels["rule"], labels["extras"]])
                chosen += launches
    return chosen


def share(number, shares):
    variants = list(variant_launches())[int(number) :: int(shares)]
    return [launch for _, launches in variants for launch in launches]


def launches_of_adam(dtype, **options):
    param = nn.Parameter(torch.ones(3, dtype=dtype))
    param.grad = torch.ones_like(param)
    with recorded_launches() as launches:
        torch_ext_optim.Adam([param], backend="triton", **options).step()
    return launches


def plain_adam():
    return launches_of_adam(torch.float32)


def richest():
    formats = {"stochastic_rounding": True, "state_bits": 8, "ema_decay": 0.9}
    return launches_of_adam(
        torch.bfloat16, **formats, max_grad_norm=1.0, skip_nonfinite=True, zero_grads=True
    )


SELECTIONS = {selection.__name__: selection for selection in (sample, share, plain_adam, richest)}


def widths_moved(keywords):
    """The bytes in an element of each tensor that the update must read, and of each that it must write."""
    param, grad, state, update, average = (
        [keywords[name].primitive_bitwidth // 8] if keywords[name] else []
        for name in ("PARAM", "GRAD", "STATE", "UPDATE", "AVERAGE")
    )
    weight = (
        param + {"load_plain": [], "load_residual": [2], "load_copy": [4]}[keywords["LOAD_WEIGHT"].__name__]
    )
    states = state * keywords["STATE_TENSORS"] + average
    rewritten = [] if keywords["GRAD_WRITE"] == "keep" else grad
    return grad + weight + states, (update or weight) + states + rewritten


def check_results(ptx, keywords):
    """What the update's results depend on, under any Triton. The interpreter shows none of this."""
    if keywords["EXACT"]:
        assert not re.search(r"\b(div\.(full|approx)|r?sqrt\.approx|rcp\.approx)\S*f32", ptx), keywords
    # ptxas may contract a multiply and an add, unless they name their rounding.
    assert not re.search(r"\b(mul|add|sub)\.f(32|64)\b", ptx), keywords
    assert keywords["GRAD_WRITE"] != "zero" or BARRIER.search(ptx), keywords


def check_accesses(ptx, code, keywords, per_thread):
    """Every tensor moves 16 bytes at a time, except that beside an average a 16-bit tensor moves 8."""
    read, written = widths_moved(keywords)
    for opcode, widths, wide_accesses in [("ld", read, code.wide_loads), ("st", written, code.wide_stores)]:
        in_eights = 2 * widths.count(2) if keywords["AVERAGE"] else 0
        accesses_of_eight = len(re.findall(rf"\b{opcode}\.global\S*\.(v2\.b32|v4\.b16)\b", ptx))
        assert wide_accesses * 16 >= per_thread * (sum(widths) - in_eights), (keywords, code)
        assert accesses_of_eight * 8 >= per_thread * in_eights, (keywords, accesses_of_eight)


def check_shared_memory(compiled, keywords):
    """Only a kernel that mixes widths at 16 bytes an access has to regroup its values among the threads."""
    read, written = widths_moved(keywords)
    if keywords["AVERAGE"] or len({*read, *written}) == 1:
        assert compiled.metadata.shared == 0, keywords
        assert keywords["GRAD_WRITE"] == "zero" or not BARRIER.search(compiled.asm["ptx"]), keywords


def elements_per_thread(keywords):
    return keywords["BLOCK"] // (32 * keywords["num_warps"])


def check_machine_code(name, compiled, keywords):
    """What the kernel's speed depends on."""
    code = inspect_cubin(compiled)
    assert code.spilled_bytes == 0, (keywords, code)
    if name == "norm_kernel":
        bytes_read = elements_per_thread(keywords) * keywords["GRAD"].primitive_bitwidth // 8
        assert code.wide_loads * 16 >= bytes_read, (keywords, code)
    if name == "update_kernel":
        per_thread = elements_per_thread(keywords)
        check_accesses(compiled.asm["ptx"], code, keywords, per_thread)
        check_shared_memory(compiled, keywords)
        assert code.fp64_instructions == 0 or keywords["PARAM"].is_fp64(), (keywords, code)
        assert code.loops <= 1, (keywords, code)  # The tail's. A table search would be another.
        bytes_moved = per_thread * sum(map(sum, widths_moved(keywords)))
        assert 0 < code.wide_path_instructions <= 8 * bytes_moved, (keywords, code)


def sm_90(selection, *arguments):
    seen = set()
    for launch in SELECTIONS[selection](*arguments):
        compiled = compile_for("sm_90", launch)
        if compiled.hash in seen:
            continue
        seen.add(compiled.hash)
        if launch.kernel.__name__ == "update_kernel":
            check_results(compiled.asm["ptx"], launch.keywords)
        if IS_TRIED:
            check_machine_code(launch.kernel.__name__, compiled, launch.keywords)
    return len(seen)


def other_gpu(target, selection):
    launches = SELECTIONS[selection]()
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
