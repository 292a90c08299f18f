"""Which path parameters take, what that path launches, and what happens when Triton fails."""

import cProfile
import warnings

import pytest
import torch
from support import HAS_C, TRITON, assert_agrees, everything, internals, needs_triton, refused, run_python
from torch import nn

import torch_ext_optim


@pytest.mark.parametrize(
    ("flags", "path", "reason"),
    [
        ({}, "foreach", "not on a CUDA device"),
        ({}, "foreach", "fused=True would use the C kernel" if HAS_C else "on cpu"),
        ({"foreach": True}, "foreach", "foreach=True"),
        ({"fused": False}, "foreach", "fused=False"),
        ({"fused": True}, "native" if HAS_C else "aten", "fused=True"),
        ({"fused": True, "backend": "foreach"}, "foreach", 'backend="foreach"'),
        ({"differentiable": True}, "torch", "differentiable=True"),
    ],
)
def test_explain_on_a_cpu(kind, flags, path, reason):
    optimizer = getattr(torch_ext_optim, kind)(nn.Linear(2, 2).named_parameters(), **flags)
    routes = optimizer.explain()
    assert [(route.name, route.path) for route in routes] == [("weight", path), ("bias", path)]
    assert reason in routes[0].reason
    assert not optimizer.state


@needs_triton
def test_explain_names_what_is_odd():
    params = [TRITON.param(3, 4), TRITON.param(3, 4), nn.Parameter(TRITON.randn(8)[::2]), TRITON.param(2)]
    params[1].grad, params[3].grad = TRITON.randn(4, 3).t(), TRITON.randn(2).to_sparse()
    assert [route[1:] for route in TRITON.make("SGD", params).explain()] == [
        ("triton", 'backend="triton" was asked for'),
        ("foreach", "the gradient is laid out unlike the parameter"),
        ("foreach", "the parameter has gaps in memory"),
        ("sparse", "the gradient is sparse"),
    ]


@needs_triton
@pytest.mark.parametrize("flags", [{"foreach": True}, {"fused": False}, {"differentiable": True}], ids=str)
def test_flags_that_contradict_the_backend_are_refused(kind, flags):
    with pytest.raises(ValueError, match=r"backend=.triton."):
        TRITON.make(kind, [TRITON.param(2)], **flags)


@needs_triton
def test_one_update_launch_for_each_dtype_across_groups(kind):
    from tools.offline import recorded_launches

    params = [
        nn.Parameter(torch.ones(size, dtype=dtype))
        for dtype in (torch.float32, torch.bfloat16)
        for size in range(1, 300)
    ]
    groups = [
        {"params": params[::2], "weight_decay": 0.5, "maximize": True},
        {"params": params[1::2], "weight_decay": 0},
    ]
    for param in params:
        param.grad = torch.ones(param.numel() + 1, dtype=param.dtype)[1:]
    with recorded_launches() as launches:
        TRITON.make(kind, groups).step()
    assert [launch.kernel.__name__ for launch in launches] == ["owners_kernel"] * 2 + [
        "prepare_kernel",
        "update_kernel",
    ] * 2


def test_ordinary_training_checks_one_parameter_and_plans_each_set_once(impl, kind):
    params = [impl.param(3) for _ in range(3)]
    optimizer = impl.make(kind, [*params, impl.param(3).requires_grad_(False)])
    scheduler, old_grads = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10), []
    with (
        internals.calls_of(internals.planner.Planner, "build") as plans,
        internals.calls_of(internals.inspection.Inspector, "classify") as checks,
    ):
        for live in (params, params, params[:1], params[1:], [], params, params[:1]):
            old_grads += [param.grad for param in params]  # So that new gradients get new addresses.
            optimizer.zero_grad()
            params[0].data = params[0].data.clone()
            impl.train(optimizer, live, 1)
            scheduler.step()
    assert plans.call_count == 4
    assert checks.call_count == 2  # Without state, and with it.


@pytest.fixture
def broken_compiler(monkeypatch):
    launcher = internals.triton_backend("launchers").launcher_class(torch.device(TRITON.device))
    compile = launcher.compile

    def fail_late(self, variant):
        # A later batch or a later step, after one that compiles.
        if str(variant.constants.get("PARAM")) == "bf16" or variant.constants.get("GRAD_WRITE") == "unscale":
            raise RuntimeError("Failed to find C compiler")
        return compile(self, variant)

    monkeypatch.setattr(launcher, "compile", fail_late)
    monkeypatch.setattr(internals.router, "AUTO_TRITON_DEVICE", TRITON.device)


@needs_triton
def test_auto_warns_once_and_carries_on_when_compiling_fails(broken_compiler, kind):
    def story(side):
        params = [side.param(9), side.param(9, dtype=torch.bfloat16)]
        optimizer = side.make(kind, params, **({} if side.is_truth else {"backend": "auto"}))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            side.train(optimizer, params)
        if not side.is_truth:
            assert ["Failed to find C compiler" in str(warning.message) for warning in caught] == [True]
            optimizer.zero_grad()
            spared, failed = optimizer.explain()
            assert spared.path == "triton" != failed.path
            assert "C compiler" in failed.reason
        return params[:1]

    assert_agrees(TRITON, story)


@needs_triton
def test_auto_carries_on_when_a_later_step_fails_to_compile(broken_compiler, kind):
    def story(side):
        params = [side.param(9)]
        optimizer = side.make(kind, params, **({} if side.is_truth else {"backend": "auto", "fused": True}))
        side.train(optimizer, params, 2)
        side.give_grads(params)
        if side.is_truth:
            params[0].grad /= 4
            optimizer.step()
        else:
            optimizer.grad_scale = torch.full((), 4.0, device=side.device)
            with pytest.warns(UserWarning, match="Failed to find C compiler"):
                optimizer.step()
            assert optimizer.explain()[0].path != "triton"
        return [*everything(optimizer), params[0].grad]

    assert_agrees(TRITON, story)


@needs_triton
def test_explain_foresees_that_compiling_fails(broken_compiler):
    optimizer = torch_ext_optim.AdamW([TRITON.param(9), TRITON.param(9, dtype=torch.bfloat16)])
    with pytest.warns(UserWarning, match="Failed to find C compiler"):
        assert [route.path == "triton" for route in optimizer.explain()] == [True, False]
    assert not optimizer.state


@needs_triton
def test_a_demanded_triton_raises_when_compiling_fails(broken_compiler, kind):
    params = [TRITON.param(9), TRITON.param(9, dtype=torch.bfloat16)]
    optimizer = TRITON.make(kind, params)
    with refused(optimizer, RuntimeError, "Failed to find C compiler"):
        TRITON.train(optimizer, params)


@pytest.mark.slow
def test_without_triton():
    script = f"""
import sys; sys.modules["triton"] = None
import pytest, torch, torch_ext_optim
sys.modules["{internals.ROUTING}"].AUTO_TRITON_DEVICE = "{TRITON.device}"
param = torch.ones(2, device="{TRITON.device}", requires_grad=True)
param.grad = torch.ones_like(param)
with pytest.warns(UserWarning, match="Triton cannot be imported"):
    torch_ext_optim.SGD([param], lr=0.5).step()
with pytest.raises(RuntimeError, match="needs Triton"):
    torch_ext_optim.SGD([param], backend="triton")
print(param.tolist())
"""
    assert run_python("-c", script).strip() == "[0.5, 0.5]"


@pytest.mark.slow
@needs_triton
def test_triton_refuses_cpu_tensors_outside_the_interpreter():
    script = """
import pytest, torch, torch_ext_optim
param = torch.ones(2, requires_grad=True)
param.grad = torch.ones(2)
with pytest.raises(RuntimeError, match="needs a CUDA device, or TRITON_INTERPRET=1"):
    torch_ext_optim.SGD([param], backend="triton").step()
print(param.tolist())
"""
    assert run_python("-c", script, interpret=False).strip() == "[1.0, 1.0]"


@needs_triton
def test_clipping_and_skipping_take_four_launches_and_no_torch_op(kind):
    from tools.offline import recorded_launches

    params = [nn.Parameter(torch.ones(size)) for size in (3, 50_000)]
    for param in params:
        param.grad = torch.ones_like(param)
    with recorded_launches() as launches:
        optimizer = TRITON.make(kind, params, max_grad_norm=1.0, skip_nonfinite=True, zero_grads=True)
        optimizer.step()
        launches.clear()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            optimizer.step()
    names = [launch.kernel.__name__ for launch in launches]
    assert names == ["norm_kernel", "decide_kernel", "prepare_kernel", "update_kernel"]
    assert [event.name for event in profile.events() if event.name.startswith("aten::")] == []


def test_a_step_costs_what_is_active(impl):
    """Counted, not timed."""

    def calls(idle):
        params = [nn.Parameter(torch.ones(2, device=impl.device)) for _ in range(4 + idle)]
        optimizer = impl.make("Adam", params)
        impl.train(optimizer, params[:2], 2)
        impl.give_grads(params[:4])
        params[0].data = params[0].data.clone()
        with cProfile.Profile() as profile:
            optimizer.step()
        return sum(entry.callcount for entry in profile.getstats())

    calls(0)
    assert calls(2000) <= calls(1) + 100
