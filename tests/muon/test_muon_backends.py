"""Which path Muon's passes take, what they launch, and what happens when a kernel cannot be built."""

import pytest
import torch
from support import HAS_C, NATIVE, TRITON, internals, needs_c, needs_triton, refused
from support.muon_formula import FP64, assert_follows, by_rule, make_muon, only_ours, small_model, stored_as
from torch import nn

import torch_ext_optim


def test_a_cpu_takes_the_c_kernel_for_muon_by_default():
    model = nn.Linear(3, 2)
    groups = [{"params": [("weight", model.weight)]}, {"params": [("bias", model.bias)], "use_muon": False}]
    optimizer = torch_ext_optim.Muon(groups)
    weight, bias = optimizer.explain()
    assert (weight.name, weight.path) == ("weight", "native" if HAS_C else "foreach")
    assert bias[1:] == torch_ext_optim.AdamW([model.bias]).explain()[0][1:]
    assert not optimizer.state


def test_explain_gives_each_matrixs_path(impl):
    stack = impl.randn(3, 4, 6, dtype=FP64)
    params = [nn.Parameter(stack), stored_as(stack, (0, 2, 1)), stored_as(stack, (1, 0, 2))]
    plain, transposed, interleaved = make_muon(impl, [{"params": params, "flatten": False}]).explain()
    on_kernels = impl.path in ("native", "triton")  # ATen has no single-pass op for Muon.
    assert plain.path == transposed.path == (impl.path if on_kernels else "foreach")
    assert interleaved.path == "foreach"
    assert not on_kernels or "interleaved" in interleaved.reason


@needs_triton
def test_muons_launches_do_not_grow_with_the_number_of_matrices():
    from tools.offline import recorded_launches

    params = [nn.Parameter(torch.ones(shape)) for shape in [(4, 6), (9, 3), (5,)] * 30]
    for param in params:
        param.grad = torch.ones_like(param)
    stacks = []
    with recorded_launches() as launches, internals.iteration_replaced_by(stacks.append):
        optimizer = make_muon(TRITON, by_rule(params))
        optimizer.step()
        launches.clear()
        stacks.clear()
        optimizer.step()
    # Muon's two passes, and AdamW's one.
    assert [launch.kernel.__name__ for launch in launches] == ["prepare_kernel", "update_kernel"] * 3
    assert sorted(stack.shape for stack in stacks) == [(30, 4, 6), (30, 9, 3)]


def _break_the_c_kernel(monkeypatch, in_first_pass):
    build = internals.native_kernels.build

    def build_or_fail(macros):
        if macros["RULE"] == ('"rules/muon.h"' if in_first_pass else '"rules/sgd.h"'):
            raise internals.native_compiler.BuildError("this variant does not compile")
        return build(macros)

    monkeypatch.setattr(internals.native_kernels, "build", build_or_fail)
    return NATIVE


def _break_triton(monkeypatch, in_first_pass):
    launcher = internals.triton_backend("launchers").launcher_class(torch.device(TRITON.device))
    compile = launcher.compile
    broken = internals.kernel_module("rules.muon" if in_first_pass else "rules.sgd").apply

    def compile_or_fail(self, variant):
        if variant.constants.get("APPLY") is broken:
            raise RuntimeError("this variant does not compile")
        return compile(self, variant)

    monkeypatch.setattr(launcher, "compile", compile_or_fail)
    monkeypatch.setattr(internals.router, "AUTO_TRITON_DEVICE", TRITON.device)
    return TRITON


@pytest.mark.parametrize("in_first_pass", [True, False], ids=["first-pass", "last-pass"])
@pytest.mark.parametrize(
    "break_kernel",
    [
        pytest.param(_break_the_c_kernel, marks=needs_c, id="c"),
        pytest.param(_break_triton, marks=needs_triton, id="cuda-or-interpreter"),
    ],
)
def test_a_pass_that_cannot_be_built_sends_both_to_tensor_ops(monkeypatch, break_kernel, in_first_pass):
    impl = break_kernel(monkeypatch, in_first_pass)

    def story(side):
        params = small_model(side)[:3]
        optimizer = make_muon(side, params, **only_ours(side, backend="auto"))
        side.train(optimizer, params, 2)
        if not side.is_truth:
            assert all(
                path == "foreach" and "does not compile" in why for _, path, why in optimizer.explain()
            )
        return optimizer

    with pytest.warns(UserWarning, match="does not compile") as caught:
        assert_follows(impl, story)
    assert len(caught) == 1

    params = small_model(impl)[:3]
    demanding = make_muon(impl, params)
    with refused(demanding, RuntimeError, "does not compile"):
        impl.train(demanding, params, 1)


@needs_triton
def test_muon_carries_on_when_a_variant_fails_in_a_later_step(monkeypatch):
    """Triton builds the variant that unscales only when a step first needs it."""
    launcher = internals.triton_backend("launchers").launcher_class(torch.device(TRITON.device))
    compile = launcher.compile

    def compile_or_fail(self, variant):
        if variant.constants.get("GRAD_WRITE") == "unscale":
            raise RuntimeError("this variant does not compile")
        return compile(self, variant)

    def story(side):
        params = small_model(side)[:1]
        optimizer = make_muon(side, params, **only_ours(side, backend="auto"))
        side.train(optimizer, params, 1)
        side.give_grads(params)
        if not side.is_truth:
            optimizer.grad_scale = torch.full((), 4.0, device=side.device)
            params[0].grad *= 4
        optimizer.step()
        return optimizer

    monkeypatch.setattr(launcher, "compile", compile_or_fail)
    monkeypatch.setattr(internals.router, "AUTO_TRITON_DEVICE", TRITON.device)
    with pytest.warns(UserWarning, match="does not compile"):
        assert_follows(TRITON, story)
