"""What only a GPU shows: graphs, streams, synchronisation and several devices."""

import contextlib
import copy
import gc

import pytest
import torch
from support import (
    GPU_FOREACH,
    TRITON,
    assert_agrees,
    assert_close,
    assert_same_bits,
    clones,
    everything,
    internals,
    needs_cuda,
    refused,
    through_file,
)
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torch_ext_optim

pytestmark = needs_cuda
on_gpu = pytest.mark.parametrize("impl", [TRITON, GPU_FOREACH], ids=lambda impl: impl.name)
EVERY_OPTION = {
    "max_grad_norm": 1.0,
    "max_grad_value": 0.01,
    "skip_nonfinite": True,
    "zero_grads": True,
    "master_weights": True,
}
LOW_MEMORY = {"stochastic_rounding": True, "state_bits": 16, "ema_decay": 0.9}
# `torch.cuda.graph(check_input_liveness=True)` captures under a dispatch mode.
MODES = {"no-mode": contextlib.nullcontext, "dispatch-mode": lambda: FlopCounterMode(display=False)}
in_any_mode = pytest.mark.parametrize("mode", MODES.values(), ids=list(MODES))


def capturable(kind):
    return {"dampening": 0.5} if kind == "SGD" else {"capturable": True}


def mixed_params(impl):
    return [impl.param(5000), impl.param(7, dtype=torch.bfloat16), nn.Parameter(impl.randn(4, 6)[:, :3])]


def capture(function, mode=contextlib.nullcontext):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), mode():
        function()
    return graph


@contextlib.contextmanager
def no_synchronising():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("flags", "path"), [({}, "triton"), ({"fused": True}, "triton"), ({"foreach": True}, "foreach")]
)
def test_auto_chooses(kind, flags, path):
    assert getattr(torch_ext_optim, kind)([TRITON.param(3)], **flags).explain()[0].path == path


@on_gpu
@pytest.mark.parametrize(
    "options", [{}, {"max_grad_norm": 1.0}, EVERY_OPTION, LOW_MEMORY, {"fused": True}], ids=str
)
@pytest.mark.parametrize("tensor_lr", [False, True])
def test_no_step_waits_for_the_gpu(impl, kind, options, tensor_lr):
    params = mixed_params(impl)
    optimizer = impl.make(kind, params, lr=torch.tensor(0.1, device="cuda") if tensor_lr else 0.1, **options)
    before = clones(params)
    for _ in range(3):
        impl.give_grads(params)
        if "fused" in options:
            optimizer.grad_scale, optimizer.found_inf = torch.tensor([2.0, 0.0], device="cuda")
        with no_synchronising():
            optimizer.step()
            _ = optimizer.grad_norm
    assert not any(torch.equal(param, old) for param, old in zip(params, before))


@on_gpu
def test_stepping_in_backward_on_a_side_stream_never_waits(impl):
    results = []
    for in_backward in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(6))).to("cuda", torch.bfloat16)
        optimizer = impl.make("AdamW", model.parameters(), lr=1e-3, stochastic_rounding=True, state_bits=8)
        inputs, side = impl.randn(4, 2048, dtype=torch.bfloat16), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side), no_synchronising():
            for _ in range(3):
                with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
                    model(inputs).square().mean().backward()
                if not in_backward:
                    optimizer.step()
                    optimizer.zero_grad()
        torch.cuda.synchronize()
        results.append(everything(optimizer))
    assert_same_bits(*results)


def test_the_triton_step_allocates_nothing(kind):
    params = [TRITON.param(1 << 20), TRITON.param(5, dtype=torch.bfloat16)]
    optimizer = TRITON.make(kind, params)
    TRITON.train(optimizer, params, 2)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    optimizer.param_groups[0]["lr"] = 0.5
    optimizer.step()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


@on_gpu
@pytest.mark.parametrize(
    "options", [{}, EVERY_OPTION, LOW_MEMORY], ids=["plain", "every-option", "low-memory"]
)
@pytest.mark.parametrize("reload_first", [False, True])
def test_replays_equal_eager_steps(impl, kind, options, reload_first):
    lr, beta1, beta2 = torch.tensor([0.1, 0.9, 0.99], device="cuda").unbind()
    options = {
        "lr": lr,
        **capturable(kind),
        **options,
        **({} if kind == "SGD" else {"betas": (beta1, beta2)}),
    }
    params = mixed_params(impl)
    twins = [
        nn.Parameter(torch.empty_strided(p.shape, p.stride(), dtype=p.dtype, device="cuda").copy_(p.detach()))
        for p in params
    ]
    graphed, eager = impl.make(kind, params, **options), impl.make(kind, twins, **options)
    inputs = [torch.randn_like(param) for param in params]

    def whole_step(optimizer, weights):
        optimizer.zero_grad()
        sum((weight * given).sum() for weight, given in zip(weights, inputs)).backward()
        optimizer.step()

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        whole_step(graphed, params)
    torch.cuda.current_stream().wait_stream(side)
    whole_step(eager, twins)
    if reload_first:
        graphed.load_state_dict(copy.deepcopy(graphed.state_dict()))
        graphed.param_groups[0].update({key: options[key] for key in ("lr", "betas") if key in options})
    graph = capture(lambda: whole_step(graphed, params))
    static_grads = [param.grad for param in params]

    for number in range(6):
        lr.fill_(0.1 / (number + 1))
        beta1.fill_(0.9 - 0.1 * number)
        for given in inputs:
            given.normal_()
        if number == 1 and "skip_nonfinite" in options:
            inputs[0][0] = torch.inf
        if number in (2, 4):  # An eager step between replays, with other gradient addresses.
            whole_step(graphed, params)
        else:
            gc.collect()
            litter = [torch.full((size,), -1, dtype=torch.int64).pin_memory() for size in range(1, 64)]
            graph.replay()
            del litter
        whole_step(eager, twins)
        assert_same_bits(everything(graphed), everything(eager))
        if "max_grad_norm" in options:
            assert_same_bits([graphed.grad_norm], [eager.grad_norm])
    assert graphed.skipped_steps == eager.skipped_steps == ("skip_nonfinite" in options)
    assert kind == "SGD" or graphed.state[params[0]]["step"] == 7 - graphed.skipped_steps
    del static_grads


@on_gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    ("name", "options", "warm", "message"),
    [
        ("Adam", {}, True, "capturable is False"),
        ("Adam", {"capturable": True}, False, "every replay would reset the state"),
        ("SGD", {}, False, "every replay would reset the state"),
        ("SGD", {"momentum": 0, "skip_nonfinite": True}, False, "count of skipped steps"),
        ("Adam", {"capturable": True, "lr": torch.tensor(0.1)}, True, "would freeze lr"),
    ],
)
@in_any_mode
def test_a_capture_that_would_be_wrong_is_refused(impl, name, options, warm, message, mode):
    params = [impl.param(9)]
    impl.give_grads(params)
    optimizer = impl.make(name, params, **options)
    if warm:
        optimizer.step()
    with refused(optimizer, RuntimeError, message):
        capture(optimizer.step, mode)
    before = clones(params)
    optimizer.step()
    assert not torch.equal(params[0], before[0])


@on_gpu
def test_a_warm_step_can_be_captured_under_a_dispatch_mode(impl, kind):
    def story(side):
        params = [side.param(90)]
        # With `capturable`, torch would work out its bias corrections in fp32.
        optimizer = side.make(kind, params, **({} if side.is_truth or kind == "SGD" else capturable(kind)))
        side.train(optimizer, params, 1)
        step = optimizer.step if side.is_truth else capture(optimizer.step, MODES["dispatch-mode"]).replay
        for _ in range(3):
            step()
        return params

    assert_agrees(impl, story)


def test_a_functional_call_on_fresh_views_can_be_captured_with_clipping():
    param, grad, views = TRITON.full(4, 0.0), torch.ones(4, device="cuda"), []

    def call():
        views.append(param.detach())  # Kept, so that no view takes the place of an earlier one.
        torch_ext_optim.functional.sgd(views[-1:], [grad], lr=1.0, max_grad_norm=1.0)

    call()
    graph = capture(call)
    graph.replay()
    graph.replay()
    assert_close([param], [torch.full((4,), -1.5)])


def test_a_step_that_uploads_nothing_still_refills_the_pinned_reserve():
    launchers, params = internals.triton_backend("launchers"), [TRITON.param(3) for _ in range(4)]
    optimizer = TRITON.make("AdamW", params, capturable=True)
    TRITON.train(optimizer, params, 1)
    with internals.a_pinned_reserve_of(cells=256):
        for _ in range(8):  # Together these captures need several times the reserve.
            with internals.calls_of(launchers.CudaLauncher, "upload") as uploads:
                optimizer.step()
            with internals.pinned_allocations() as allocations:
                capture(optimizer.step)
            assert uploads.call_count == allocations.call_count == 0


@on_gpu
@in_any_mode
def test_grad_norms_are_those_of_the_step_or_replay_that_ran_last(impl, mode):
    params = [impl.param(4), impl.param(9), impl.param(16, dtype=torch.bfloat16)]
    optimizer = impl.make("SGD", zip("abc", params), max_grad_norm=1.0)
    optimizer.grad_scale = torch.ones((), device=impl.device)
    grads = [torch.ones_like(param) for param in params]

    def step_with(names):
        for name, param, grad in zip("abc", params, grads):
            param.grad = grad if name in names else None
        optimizer.step()
        # Later work in a graph reuses the memory of the step's temporaries.
        return [torch.full((size,), -1.0, device=impl.device).sum() for size in (1, 2, 4, 128, 128, 128)]

    step_with("abc")
    graphs = {names: capture(lambda names=names: step_with(names), mode) for names in ("abc", "b")}
    assert optimizer.grad_norms() == {"a": 2, "b": 3, "c": 4}
    for value, names in enumerate(["abc", "b", "ac", "b", "abc"], 2):
        torch._foreach_zero_(grads)
        torch._foreach_add_(grads, 2 * value * value)
        optimizer.grad_scale.fill_(2 * value)
        if names in graphs:
            graphs[names].replay()
        else:
            step_with(names)
        expected = {name: value * root for name, root in zip("abc", (2, 3, 4)) if name in names}
        assert optimizer.grad_norms() == pytest.approx(expected)


@on_gpu
def test_the_warning_about_skipped_steps_does_not_wait_for_the_gpu(impl):
    param = impl.param(9)
    param.grad = torch.full_like(param, torch.nan)
    optimizer = impl.make("SGD", [("broken", param)], skip_nonfinite=True)

    def train():
        for _ in range(14):
            with no_synchronising():
                optimizer.step()
            torch.cuda.synchronize()

    with pytest.warns(UserWarning, match="NaN gradient: broken"):
        train()


def test_a_capture_leaves_nothing_in_the_graphs_pool():
    params = [TRITON.param(1 << 20)]
    optimizer = TRITON.make("AdamW", params, capturable=True, max_grad_norm=1.0)
    TRITON.train(optimizer, params, 1)
    capture(params[0].grad.neg_)  # torch allocates for its generators on a first capture.
    before = torch.cuda.memory_allocated()
    capture(optimizer.step)
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs CUDA's own allocator")
def test_a_pools_handle_can_be_reused_after_its_graph_is_gone():
    params = [TRITON.param(5000)]
    optimizer, pool = TRITON.make("AdamW", params, capturable=True), torch.cuda.graph_pool_handle()
    TRITON.train(optimizer, params, 1)
    for _ in range(3):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool):
            optimizer.step()
        graph.replay()
        torch.cuda.synchronize()
        del graph
    assert optimizer.state[params[0]]["step"] == 4


@on_gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_state_that_was_loaded_from_the_gpu_is_copied_by_an_eager_step_and_not_by_replays(impl, monkeypatch):
    monkeypatch.setattr(internals.graph_capture, "has_captured_steps", lambda: False)
    params = [impl.param(9)]
    optimizer = impl.make("SGD", params)
    impl.train(optimizer, params, 1)
    checkpoint = through_file(optimizer.state_dict())
    saved = checkpoint["state"][0]["momentum_buffer"].clone()
    optimizer.load_state_dict(checkpoint)
    with pytest.raises(RuntimeError, match=r"copy the loaded state.*Take one eager step first"):
        capture(optimizer.step)
    optimizer.step()
    capture(optimizer.step).replay()
    assert torch.equal(checkpoint["state"][0]["momentum_buffer"], saved)
    expected = 0.81 * saved + 1.9 * params[0].grad
    torch.testing.assert_close(optimizer.state[params[0]]["momentum_buffer"], expected)


@on_gpu
@pytest.mark.parametrize("stochastic", [None, True])
def test_a_count_that_was_saved_on_the_cpu_advances_in_replays(impl, stochastic):
    params = [impl.param(9, dtype=torch.bfloat16)]
    optimizer = impl.make("SGD", params, stochastic_rounding=stochastic)
    impl.train(optimizer, params, 1)
    optimizer.load_state_dict(through_file(optimizer.state_dict(), map_location="cpu"))
    graph = capture(optimizer.step)
    graph.replay()
    graph.replay()
    assert optimizer.state[params[0]]["step"] == 3


@on_gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@in_any_mode
def test_a_capture_with_a_count_on_the_cpu_is_refused(impl, mode):
    params = [impl.param(9, dtype=torch.bfloat16)]
    optimizer = impl.make("SGD", params)
    impl.train(optimizer, params, 1)
    optimizer.state[params[0]]["step"] = optimizer.state[params[0]]["step"].cpu()
    with refused(optimizer, RuntimeError, "Take one eager step first"):
        capture(optimizer.step, mode)
    with no_synchronising():
        optimizer.step()
    assert optimizer.state[params[0]]["step"] == 2


@on_gpu
def test_a_plan_made_in_inference_mode_serves_outside_it(impl, kind):
    def story(side):
        params = [side.param(9)]
        optimizer, old_grads = side.make(kind, params), []
        for inference in (not side.is_truth, False, False):
            old_grads.append(params[0].grad)  # So that each gradient has a new address to upload.
            side.give_grads(params)
            with torch.inference_mode(inference):
                optimizer.step()
        return params

    assert_agrees(impl, story)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("clips", [False, True])
def test_atens_op_serves_16_bit_parameters_without_triton(kind, dtype, clips):
    params = [TRITON.param(5000, dtype=dtype), TRITON.param(3, dtype=dtype)]
    wide = clones(params, torch.float32)
    options = {"backend": "auto", "foreach": True, "max_grad_norm": 1.0 if clips else None}
    ours = TRITON.make(kind, params, stochastic_rounding=False, **options)
    truth = TRITON.truth.make(kind, wide)
    for _ in range(2):
        TRITON.give_grads(params)
        with no_synchronising():
            ours.step()
        for twin, param in zip(wide, params):
            twin.grad = param.grad.float()
        if clips:
            nn.utils.clip_grad_norm_(wide, 1.0)
        truth.step()
        for twin, param in zip(wide, params):
            torch.testing.assert_close(param, twin.to(dtype))
            twin.data.copy_(param)  # Each step is compared by itself, from the same rounded values.
            for key, value in ours.state[param].items():
                truth.state[twin][key].copy_(value)
    assert [route.path for route in ours.explain()] == ["aten", "aten"]


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@in_any_mode
def test_a_capture_with_cpu_parameters_is_refused(mode):
    params = [TRITON.param(3), nn.Parameter(torch.ones(3))]
    optimizer = torch_ext_optim.SGD(params)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    with refused(optimizer, RuntimeError, "parameters on cpu"):
        capture(optimizer.step, mode)


@on_gpu
def test_steps_queued_on_busy_streams(impl, kind):
    """The host runs far ahead of the GPU, changing every table on every step."""

    def story(side):
        params = [side.param(5000), side.param(3)]
        optimizer = side.make(kind, params)
        side.train(optimizer, params, 1)
        grads = [[side.randn(*param.shape) for param in params] for _ in range(12)]
        previous = torch.cuda.current_stream()
        for number, step_grads in enumerate(grads):
            stream = torch.cuda.Stream()
            stream.wait_stream(previous)
            with torch.cuda.stream(stream):
                torch.cuda._sleep(5_000_000)
                for param, grad in zip(params, step_grads):
                    param.grad = grad.mul_(2)
                optimizer.param_groups[0]["lr"] = 0.01 * number
                optimizer.step()
            previous = stream
        torch.cuda.synchronize()
        return params

    assert_agrees(impl, story)


def test_functional_calls_that_share_tables_are_ordered_across_streams():
    """The calls only read their one parameter, so the user has no reason to order them."""
    params, busy, idle = [torch.zeros(5000, device="cuda")], torch.cuda.Stream(), torch.cuda.Stream()
    grads = [torch.full((5000,), size, device="cuda") for size in (1.0, 2.0, 3.0)]
    updates = [torch.zeros_like(grad) for grad in grads]

    def call(index):
        torch_ext_optim.functional.sgd(params, [grads[index]], lr=0.5, updates=[updates[index]])

    call(0)  # This call compiles.
    torch.cuda.synchronize()
    with torch.cuda.stream(busy):
        torch.cuda._sleep(500_000_000)
        call(1)
    with torch.cuda.stream(idle):
        call(2)
    idle.synchronize()
    assert busy.query()
    assert_same_bits(updates, [-0.5 * grad for grad in grads])


SECOND_GPU = pytest.param(
    "cuda:1", marks=pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
)


@pytest.mark.parametrize("other", ["cpu", SECOND_GPU])
@pytest.mark.parametrize("other_first", [False, True])
def test_parameters_on_two_devices(kind, other, other_first):
    devices = [other, "cuda:0"] if other_first else ["cuda:0", other]
    params = [nn.Parameter(torch.randn(5000).to(device)) for device in devices]
    twins = clones(params)
    lr = torch.tensor(0.125, device="cuda:0")
    ours = getattr(torch_ext_optim, kind)(params, lr=lr, max_grad_norm=1.0, skip_nonfinite=True)
    truth = getattr(torch.optim, kind)(twins, lr=0.125, foreach=False)
    for size in (1, torch.inf, 1):
        for param, twin in zip(params, twins):
            twin.grad = torch.randn_like(twin)
            param.grad = twin.grad.clone()
        params[1].grad *= size
        ours.step()
        if size == 1:
            assert_close([ours.grad_norm], [nn.utils.clip_grad_norm_(twins, 1.0)])
            truth.step()
    assert_close(params, twins)


def test_moving_the_model_and_its_state(kind):
    results = []
    for module in (torch_ext_optim, torch.optim):
        torch.manual_seed(0)
        model = nn.Linear(50, 50)
        optimizer = getattr(module, kind)(model.parameters(), lr=0.1, foreach=False)
        for device in ("cpu", "cuda", "cpu", "cuda"):
            model.to(device)
            optimizer.load_state_dict(optimizer.state_dict())
            for param in model.parameters():
                param.grad = torch.randn(param.shape).to(device)
            optimizer.step()
        results.append(everything(optimizer))
    assert_close(*results)
