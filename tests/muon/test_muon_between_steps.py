"""Muon follows whatever changes between steps, and works under torch's tracers and wrappers."""

import pytest
import torch
from support import FOREACH, GPU_FOREACH, assert_same_bits, internals
from support.muon_formula import (
    BF16,
    FP64,
    assert_follows,
    by_rule,
    make_muon,
    only_ours,
    small_model,
    stored_as,
)
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import torch_ext_optim


def test_matrices_gradients_come_and_go(impl):
    def story(side):
        params = small_model(side)
        optimizer = make_muon(side, by_rule(params), max_grad_norm=3.0)
        for live in ([1], [0, 1, 2, 3], [3], [0, 2], [1], [0, 1, 2, 3]):
            optimizer.zero_grad()
            side.train(optimizer, [params[index] for index in live], 1)
        return optimizer

    assert_follows(impl, story)


def test_matrices_and_their_momentum_may_move(impl):
    """The old tensors are kept and spoilt, so that a stale address would show."""

    def story(side):
        params = [side.param(5, 4, 6, dtype=FP64), side.param(4, 6, dtype=FP64)]
        optimizer, old = make_muon(side, [{"params": params, "flatten": False}]), []
        side.train(optimizer, params, 2)
        state = optimizer.state[params[0]]
        for order in [(0, 1, 2), (0, 2, 1)]:
            old += [params[0].data, params[0].grad, state["momentum_buffer"]]
            params[0].data = stored_as(params[0].clone(), order).data
            state["momentum_buffer"] = stored_as(state["momentum_buffer"].clone(), order).data
            torch._foreach_add_(old, torch.nan)
            side.train(optimizer, params, 1)
        return optimizer

    with internals.chunks_of(50):
        assert_follows(impl, story)


def test_muons_scratch_may_move(impl):
    def story(side):
        params = small_model(side)
        optimizer = make_muon(side, by_rule(params), **({"iterates": False} if side.is_truth else {}))
        side.train(optimizer, params, 3)
        return optimizer

    held = []  # While a step's scratch is held, the next step cannot get the same address.
    with internals.iteration_replaced_by(lambda stack: held.append((stack, stack.clone()))):
        assert_follows(impl, story)
    assert_same_bits(*zip(*held))


def test_every_key_of_a_muon_group_may_change(impl):
    def story(side):
        params = [side.param(2, 4, 6, dtype=FP64)]
        optimizer = make_muon(side, [{"params": params, "flatten": False}])
        for change in (
            {},
            {"transposed": True},
            {"split_sizes": [2, 4]},
            {"ns_steps": 2, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"},
            {"flatten": True, "split_sizes": None, "momentum": 0.5, "weight_decay": 0.0, "eps": 100.0},
        ):
            optimizer.param_groups[0].update(change)
            side.train(optimizer, params, 1)
        params.append(side.param(3, dtype=FP64))
        optimizer.add_param_group({"params": params[1:], "use_muon": False})
        side.train(optimizer, params, 1)
        return optimizer

    assert_follows(impl, story)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate parameters")
def test_tied_and_overlapping_matrices_are_stepped_in_order(impl):
    def story(side):
        memory = side.randn(60, dtype=FP64)
        views = [memory[:24].view(4, 6), memory[12:36].view(6, 4), memory[:24].view(4, 6).T, memory[30:]]
        params = list(map(nn.Parameter, views))
        groups = [
            {"params": [params[0], params[1], params[0]]},
            {"params": params[3:], "use_muon": False},
            {"params": params[2:3]},
        ]
        optimizer = make_muon(side, groups, weight_decay=2.0)
        side.train(optimizer, params, 2)
        return optimizer

    assert_follows(impl, story)


def test_autograd_notices_that_muon_changed_a_saved_matrix(impl):
    param = impl.param(3, 4)
    loss = param.square().sum()
    impl.train(make_muon(impl, [param]), [param], 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_dispatch_mode_sees_muons_products_and_a_dry_run_changes_nothing(impl):
    def story(side):
        params = small_model(side)
        optimizer = make_muon(side, by_rule(params), **only_ours(side, skip_nonfinite=True))
        for _ in range(2):
            side.give_grads(params)
            if not side.is_truth:
                with FakeTensorMode(allow_non_fake_inputs=True):
                    optimizer.step()
            optimizer.step()
        with FlopCounterMode(display=False) as counter:
            optimizer.step()
        assert counter.get_total_flops() > 0
        return optimizer

    assert_follows(impl, story)


@pytest.mark.parametrize("context", [FakeTensorMode, lambda: torch.device("meta")], ids=["fake", "meta"])
def test_muon_makes_its_state_for_tensors_without_values(context):
    with context(), internals.chunks_of(50):
        params = [nn.Parameter(torch.ones(shape, dtype=BF16)) for shape in [(5, 4, 6), (40, 4), (7,)]]
        optimizer = torch_ext_optim.Muon(by_rule(params), master_weights=True, max_grad_norm=1.0)
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
        optimizer.step()
    momenta = [optimizer.state[param]["momentum_buffer"] for param in params[:2]]
    assert [(each.shape, each.dtype) for each in momenta] == [
        ((5, 4, 6), torch.float32),
        ((40, 4), torch.float32),
    ]


def test_a_plan_for_muon_that_is_made_in_inference_mode_serves_outside_it(impl):
    def story(side):
        params = small_model(side)
        optimizer = make_muon(side, by_rule(params))
        for live, inference in ((params, False), (params[:2], not side.is_truth), (params[:2], False)):
            optimizer.zero_grad()
            side.give_grads(live)
            with torch.inference_mode(inference):
                optimizer.step()
        return optimizer

    assert_follows(impl, story)


@pytest.mark.slow
def test_a_compiled_training_step_with_muon_compiles_once():
    def story(side):
        torch.compiler.reset()
        counter, compilations = CompileCounterWithBackend("aot_eager"), []
        model = nn.Linear(3, 2).to(side.device, FP64)
        optimizer = make_muon(side, by_rule(list(model.parameters())), **only_ours(side, backend="auto"))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)

        def training_step(inputs):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()

        step = training_step if side.is_truth else torch.compile(training_step, backend=counter)
        for _ in range(3):
            step(side.randn(4, 3, dtype=FP64))
            scheduler.step()
            compilations.append(counter.frame_count)
        assert side.is_truth or compilations[-1] == compilations[0] > 0
        return optimizer

    assert_follows(GPU_FOREACH, story)


def test_a_schedule_on_the_coefficients_leaves_nothing_behind():
    param = FOREACH.param(4, 4)
    optimizer = FOREACH.make("Muon", [param])
    for step in range(5):
        optimizer.param_groups[0]["ns_coefficients"] = (3.4 - 0.01 * step, -4.775, 2.0315)
        FOREACH.train(optimizer, [param], 1)
    assert len(internals.known_kinds(optimizer)) == 1


def test_steady_training_with_muon_plans_once(impl):
    params = small_model(impl)
    optimizer = make_muon(impl, by_rule(params))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    with internals.calls_of(internals.planner.Planner, "build") as plans:
        for _ in range(3):
            impl.train(optimizer, params, 1)
            scheduler.step()
    assert plans.call_count == 1
