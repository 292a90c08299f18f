"""Checkpoints go both ways with `torch.optim`, resume exactly, and are refused whole when they do not fit."""

import copy
import pickle
from pathlib import Path

import pytest
import saved_checkpoints
import torch
from support import (
    FOREACH,
    assert_agrees,
    assert_close,
    assert_same_bits,
    clones,
    everything,
    for_torch,
    params_of,
    refused,
    through_file,
)
from torch import nn

import torch_ext_optim

# Checking a checkpoint and refusing it happen before any backend is chosen.
on_one_backend = pytest.mark.parametrize("impl", [FOREACH], ids=lambda impl: impl.name)


def test_both_ways_with_torch_in_mid_training(impl, kind):
    def story(side):
        params = [side.param(9), side.param(3, dtype=torch.complex64), side.param(2)]
        own = {"dampening": 0.5} if kind == "SGD" else {"amsgrad": True}
        optimizer = side.truth.make(kind, params, weight_decay=0.1, **own)
        side.train(optimizer, params[:2], 2)
        for following in (side, side.truth):
            checkpoint = for_torch(through_file(optimizer.state_dict(), map_location="cpu"))
            optimizer = following.make(kind, params, lr=5.0)
            optimizer.load_state_dict(state_dict=checkpoint)
            side.train(optimizer, params, 2)
        return everything(optimizer)

    assert_agrees(impl, story)


@pytest.mark.parametrize("flags", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_every_torch_implementation_continues_our_checkpoint(impl, kind, flags):
    def story(side):
        params = [side.param(9)]
        optimizer = side.make(kind, params)
        side.train(optimizer, params, 2)
        checkpoint = through_file(optimizer.state_dict())
        checkpoint["param_groups"][0].update({"foreach": None, "fused": None, **flags})
        optimizer = getattr(torch.optim, kind)(params)
        optimizer.load_state_dict(checkpoint)
        return side.train(optimizer, params, 2)

    assert_agrees(impl, story)


def test_keys_and_dtypes_are_torchs(impl, kind):
    def outline(side, **options):
        params = [side.param(3, dtype=torch.bfloat16), side.param(2), side.param(2)]
        optimizer = side.make(kind, params, **options, **({"dampening": 0.5} if kind == "SGD" else {}))
        side.train(optimizer, params[:2], 1)
        saved = optimizer.state_dict()
        states = {i: [(k, v.dtype, v.shape) for k, v in state.items()] for i, state in saved["state"].items()}
        return list(saved), list(saved["param_groups"][0]), states

    assert outline(impl, max_grad_norm=1.0, skip_nonfinite=True) == outline(impl.truth)


@pytest.mark.parametrize("options", [{}, {"master_weights": True, "max_grad_norm": 1.0}], ids=str)
def test_resuming_is_bit_exact(impl, kind, options):
    dtypes = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
    params = [impl.param(2100, dtype=dtype) for dtype in dtypes]
    original = impl.make(kind, params, weight_decay=0.1, **options)
    impl.train(original, params, 2)
    loaded = impl.make(kind, clones(params), **options)
    loaded.load_state_dict(through_file(original.state_dict(), map_location="cpu"))
    resumed = [loaded, copy.deepcopy(original), pickle.loads(pickle.dumps(original))]
    for optimizer in (original, *resumed):
        torch.manual_seed(2)
        impl.train(optimizer, params_of(optimizer), 2)
    for optimizer in resumed:
        assert_same_bits(everything(optimizer), everything(original))
        assert optimizer.explain() == original.explain()
        assert optimizer._step_supports_amp_scaling == original._step_supports_amp_scaling


@pytest.mark.parametrize("flags", [{"fused": True}, {"foreach": True}], ids=str)
def test_a_checkpoint_does_not_change_the_backend(impl, kind, flags):
    params = [impl.param(9)]
    source = getattr(torch.optim, kind)(params, **flags)
    impl.train(source, params, 1)
    optimizer = impl.make(kind, params)
    before = {flag: optimizer.param_groups[0][flag] for flag in ("foreach", "fused")}
    optimizer.load_state_dict(through_file(source.state_dict()))
    assert {flag: optimizer.param_groups[0][flag] for flag in before} == before
    assert optimizer.explain()[0].path == impl.path


@pytest.mark.parametrize(
    "as_step", [int, float, torch.tensor, lambda n: torch.tensor([n], dtype=torch.float64)]
)
def test_old_checkpoints(impl, kind, as_step):
    def story(side):
        params = [side.param(9), side.param(9)]
        optimizer = side.make(kind, params, weight_decay=0.1)
        side.train(optimizer, params[:1])
        checkpoint = through_file(optimizer.state_dict())
        if not side.is_truth:
            for key in (
                "maximize",
                "capturable",
                "differentiable",
                "decoupled_weight_decay",
                "foreach",
                "fused",
            ):
                checkpoint["param_groups"][0].pop(key, None)
            if kind == "SGD":
                checkpoint["state"][1] = {"momentum_buffer": None}
            else:
                checkpoint["state"][0]["step"] = as_step(3)
        optimizer = side.make(kind, params)
        optimizer.load_state_dict(checkpoint)
        return side.train(optimizer, params, 2)

    assert_agrees(impl, story)


def test_torchs_sparse_momentum_loads(impl):
    def story(side):
        param = side.param(5, 2)
        param.grad = side.randn(5, 2).relu().to_sparse(1)
        source = side.truth.make("SGD", [param])
        source.step()
        optimizer = side.make("SGD", [param])
        optimizer.load_state_dict(copy.deepcopy(source.state_dict()))
        optimizer.step()
        return [param]

    assert_agrees(impl, story)


def test_loaded_state_takes_its_parameters_layout_and_dtype(impl, kind):
    params = [impl.param(4, 3, 2, 2)]
    source = impl.make(kind, params)
    impl.train(source, params, 1)
    param = nn.Parameter(params[0].detach().to(torch.float64, memory_format=torch.channels_last))
    optimizer = impl.make(kind, [param])
    optimizer.load_state_dict(source.state_dict())
    assert optimizer.explain()[0].path == impl.path
    assert_close([t.float() for t in everything(optimizer)], everything(source))


@on_one_backend
def test_hooks_and_extra_state_see_whole_checkpoints(impl, kind):
    params = [impl.param(3)]
    optimizer = impl.make(kind, params)
    impl.train(optimizer, params, 1)
    optimizer.state[params[0]]["mine"] = torch.ones(2, device=impl.device)
    expected, checkpoint, seen = everything(optimizer), through_file(optimizer.state_dict()), []
    untouched = copy.deepcopy(checkpoint)
    optimizer = impl.make(kind, params)
    optimizer.register_load_state_dict_pre_hook(lambda _, wrapped: wrapped["inner"])
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.extend(everything(loaded)))
    optimizer.load_state_dict({"inner": checkpoint})
    assert_same_bits([t.cpu() for t in seen], expected)
    torch.testing.assert_close(checkpoint["state"], untouched["state"])
    assert checkpoint["param_groups"] == untouched["param_groups"]


def _named(impl, sizes):
    return [(f"layer{index}", impl.param(size)) for index, size in enumerate(sizes)]


def _trained(impl, optimizer):
    impl.train(optimizer, params_of(optimizer), 1)
    return optimizer


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((4, 3), r"state of layer1: \w+ has shape \(3,\), but the parameter has \(8,\)"),
        ((4,), "has 1 parameters"),
    ],
)
@on_one_backend
def test_a_checkpoint_of_another_model_is_refused(impl, kind, sizes, message):
    source = _trained(impl, impl.make(kind, _named(impl, sizes), lr=0.5))
    optimizer = _trained(impl, impl.make(kind, _named(impl, (4, 8))))
    with refused(optimizer, ValueError, message):
        optimizer.load_state_dict(source.state_dict())


@pytest.mark.parametrize("other", ["SGD", "Adam", "NAdam", "Adamax", "RMSprop", "Adagrad"])
@pytest.mark.parametrize("stepped", [True, False])
@on_one_backend
def test_a_checkpoint_of_another_optimizer_is_refused(impl, kind, other, stepped):
    if other in kind or (not stepped and other in ("NAdam", "Adamax") and kind != "SGD"):
        pytest.skip("nothing tells the two apart")
    source = getattr(torch.optim, other)(_named(impl, (4,)), **({"momentum": 0.9} if other == "SGD" else {}))
    optimizer = _trained(impl, impl.make(kind, _named(impl, (4,))))
    with refused(optimizer, ValueError, "(layer0|group 0): .* another optimizer"):
        optimizer.load_state_dict((_trained(impl, source) if stepped else source).state_dict())


def assert_same_step(optimizer, next_weights, rounded):
    """The noise is no part of any format, so a `rounded` weight may take the other of its two neighbours."""
    for param, got, want in zip(
        params_of(optimizer), optimizer.get_master_weights(), next_weights, strict=True
    ):
        if any(param is each for each in rounded if each.itemsize == 2):
            got_bits, want_bits = (each.to(param.dtype).view(torch.int16).int() for each in (got, want))
            assert (got_bits - want_bits).abs().max() <= 1
        else:
            assert_close([got], [want])


@pytest.mark.parametrize("name", saved_checkpoints.RECIPES)
def test_released_checkpoints_still_load(impl, name):
    """Each file holds a checkpoint, the next gradient, and the weights that followed."""
    saved = torch.load(Path(__file__).parent / f"{name}.pt", map_location=impl.device)
    kind, _, options = saved_checkpoints.RECIPES[name]
    param = nn.Parameter(saved["weight"])
    optimizer = impl.make(kind, [param], **options)
    optimizer.load_state_dict(copy.deepcopy(saved["optimizer"]))
    state = saved["optimizer"]["state"][0]
    assert_same_bits(everything(optimizer)[1:], [state[key] for key in sorted(state)])
    param.grad = saved["grad"]
    optimizer.step()
    assert_same_step(optimizer, [saved["next_weight"]], [param] if "stochastic_rounding" in options else [])


@pytest.mark.parametrize("form", ["pickled", "state_dict"])
@pytest.mark.parametrize("name", saved_checkpoints.RECORDED)
def test_released_records_still_give_the_options_and_the_counts(name, form):
    saved = torch.load(Path(__file__).parent / f"{name}.pt", weights_only=False)
    optimizer, (kind, _, options) = saved["pickled"], saved_checkpoints.RECORDED[name]
    if form == "state_dict":
        optimizer = getattr(torch_ext_optim, kind)(clones(params_of(optimizer)))
        optimizer.load_state_dict(saved["optimizer"])
    (param,) = params_of(optimizer)
    assert all(f"{key}={options[key]}" in repr(optimizer) for key in options.keys() - optimizer.defaults)
    assert optimizer.state[param]["step"] == 3
    param.grad = saved["grad"]
    optimizer.step()
    assert_same_step(optimizer, [saved["next_weight"]], [param])


@pytest.mark.parametrize("form", ["pickled", "state_dict"])
def test_released_mixed_groups_still_load(form):
    saved = torch.load(Path(__file__).parent / "mixed_groups.pt", weights_only=False)
    optimizer = saved["pickled"]
    if form == "state_dict":
        optimizer = saved_checkpoints.mixed_optimizer([param.detach() for param in params_of(optimizer)])
        optimizer.load_state_dict(copy.deepcopy(saved["optimizer"]))
    params = params_of(optimizer)
    for number, param in enumerate(params):
        state = saved["optimizer"]["state"][number]
        assert optimizer.state[param].keys() == state.keys()
        assert_same_bits([optimizer.state[param][key] for key in state], list(state.values()))
        param.grad = saved["grads"][number]
    optimizer.step()
    assert_same_step(optimizer, saved["next_weights"], rounded=params[:2])
    assert [optimizer.state[param].keys() for param in params] == [
        state.keys() for state in saved["optimizer"]["state"].values()
    ]


def test_a_released_pickle_still_loads():
    optimizer = torch.load(Path(__file__).parent / "pickled.pt", weights_only=False)
    (param,) = params_of(optimizer)
    param.grad = torch.tensor([3.0, 4.0])
    optimizer.step()
    assert optimizer.grad_norm == 5
    assert param.tolist() == pytest.approx([0.8, 1.8])


def test_unusual_state_of_our_own_loads_again(impl):
    params = [impl.param(3, dtype=torch.bfloat16) for _ in range(3)]
    optimizer = impl.make("AdamW", params, master_weights=True)
    optimizer.set_master_weights([impl.randn(3) for _ in params])  # The last never takes a step.
    impl.train(optimizer, params[:2], 1)
    optimizer.zero_grad()
    optimizer.param_groups[0]["amsgrad"] = True
    impl.train(optimizer, params[:1], 1)
    before = everything(optimizer)
    optimizer.load_state_dict(through_file(optimizer.state_dict()))
    assert_same_bits(everything(copy.deepcopy(optimizer)), before)
    assert copy.copy(optimizer).state is optimizer.state
    impl.truth.make("AdamW", params).load_state_dict(optimizer.state_dict())


def test_momentum_built_after_a_skipped_first_step_is_saved(impl):
    params = [impl.param(3)]
    optimizer = impl.make("SGD", params, dampening=0.5, skip_nonfinite=True)
    params[0].grad = impl.randn(3) / 0
    optimizer.step()
    optimizer.param_groups[0]["dampening"] = 0
    impl.train(optimizer, params, 1)
    assert_close([optimizer.state_dict()["state"][0]["momentum_buffer"]], [params[0].grad])


@pytest.mark.parametrize("name", saved_checkpoints.PICKLES)
def test_released_pickles_keep_every_option(name):
    saved = torch.load(Path(__file__).parent / f"{name}.pt", weights_only=False)
    optimizer = saved["optimizer"]
    assert optimizer.explain() == saved["routes"]
    assert optimizer._step_supports_amp_scaling
    params = params_of(optimizer)
    for grads in ([grad / 0 for grad in saved["grads"]], saved["grads"]):
        for param, grad in zip(params, grads):
            param.grad = grad
        optimizer.step()
    assert optimizer.skipped_steps == 2
    assert not any(param.grad.any() for param in params)
    assert_close([optimizer.grad_norm], [saved["grad_norm"]])
    rounded = params if "stochastic_rounding" in saved_checkpoints.PICKLES[name][1] else []
    assert_same_step(optimizer, saved["next_weights"], rounded)
