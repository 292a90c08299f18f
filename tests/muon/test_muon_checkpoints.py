"""Muon's checkpoints: with torch's in both directions, between formats, and from earlier releases."""

import copy
from pathlib import Path

import pytest
import torch
from checkpoints import saved_checkpoints
from support import (
    FOREACH,
    assert_close,
    assert_same_bits,
    clones,
    everything,
    params_of,
    refused,
    through_file,
)
from support.muon_formula import BF16, NARROW_ITERATION, by_rule, make_muon, relative_error, small_model
from torch import nn

import torch_ext_optim

FROZEN = Path(saved_checkpoints.__file__).parent


@pytest.mark.parametrize("saver", ["torch", "ours"])
def test_a_run_changes_hands_with_torchs_muon(impl, saver):
    """The loader is built with default settings, so that it can only have the run's from the checkpoint."""
    settings = {
        "lr": 0.2,
        "momentum": 0.8,
        "nesterov": False,
        "ns_steps": 4,
        "adjust_lr_fn": "match_rms_adamw",
    }
    params = [nn.Parameter(torch.zeros(shape, device=impl.device)) for shape in [(12, 40), (30, 8)]]
    twins = clones(params)
    formula = make_muon(impl.truth, twins, **settings)
    if saver == "torch":
        first, second = torch.optim.Muon(params, **settings), make_muon(impl, params)
    else:
        first, second = make_muon(impl, params, **settings), torch.optim.Muon(params)
    for optimizer in (first, first, second, second):
        if optimizer is second and not second.state:
            second.load_state_dict(through_file(first.state_dict()))
        impl.train(optimizer, params, 1)
        for twin, param in zip(twins, params):
            twin.grad = param.grad
        formula.step()
    assert [list(state) for state in second.state.values()] == [["momentum_buffer"]] * 2
    assert_close(everything(second)[1::2], [momentum.float() for momentum in everything(formula)[1::2]])
    assert max(map(relative_error, params, twins)) < NARROW_ITERATION


@pytest.mark.parametrize(
    ("dtype", "options", "adamw"),
    [
        (torch.float32, {}, {"betas": (0.8, 0.9)}),
        (BF16, {"stochastic_rounding": True, "ema_decay": 0.5}, {"state_bits": 8}),
        (BF16, {"master_weights": True}, {}),
    ],
    ids=["fp32", "six-bytes", "masters"],
)
def test_a_whole_model_resumes_exactly(impl, dtype, options, adamw):
    params = small_model(impl, dtype)
    optimizer = make_muon(impl, by_rule(params, **adamw), ns_coefficients=[(1.5, -0.5, 0.0)] * 5, **options)
    impl.train(optimizer, params, 2)
    resumed = make_muon(impl, by_rule(clones(params), state_bits=adamw.get("state_bits")), lr=9.0, **options)
    resumed.load_state_dict(through_file(optimizer.state_dict(), map_location="cpu"))
    for each in (optimizer, resumed):
        torch.manual_seed(1)
        impl.train(each, params_of(each), 2)
    assert_same_bits(everything(resumed), everything(optimizer))


def test_torchs_fp32_momentum_loads_whole_beside_bf16_matrices():
    param = FOREACH.param(4, 6)
    theirs = torch.optim.Muon([param])
    FOREACH.train(theirs, [param], 1)
    ours = make_muon(FOREACH, clones([param], BF16), master_weights=True)
    ours.load_state_dict(theirs.state_dict())
    assert_same_bits([ours.state_dict()["state"][0]["momentum_buffer"]], everything(theirs)[1:])


def test_a_checkpoint_gives_the_layout_keys_that_the_new_optimizer_leaves_out():
    params = [FOREACH.param(6, 4), FOREACH.param(6, 4)]
    keys = {"flatten": True, "transposed": True, "split_sizes": (2, 2)}
    saver = make_muon(FOREACH, [{"params": params[:1], **keys}, {"params": params[1:]}])
    stated = {"transposed": False, "split_sizes": (1, 5)}
    loader = make_muon(FOREACH, [{"params": params[:1], **stated}, {"params": params[1:], **keys}])
    loader.load_state_dict(saver.state_dict())
    assert [{key: group[key] for key in keys} for group in loader.param_groups] == [keys | stated, keys]


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("saved_with_muon", [True, False])
def test_a_checkpoint_cannot_change_a_groups_rule(saved_with_muon, steps):
    params = [FOREACH.param(6, 4)]
    saver, loader = (
        make_muon(FOREACH, [{"params": params, "use_muon": use}])
        for use in (saved_with_muon, not saved_with_muon)
    )
    FOREACH.train(saver, params, steps)
    FOREACH.train(loader, params, 1)
    with refused(loader, ValueError, "param group 0: it was stepped by the .* use_muon"):
        loader.load_state_dict(saver.state_dict())


@pytest.mark.parametrize("other", ["SGD", "AdamW"])
def test_muon_and_the_other_optimizers_refuse_each_others_checkpoints(other):
    """SGD's momentum has the same key as Muon's, but is a sum and not an average."""
    params = [FOREACH.param(6, 4)]
    optimizers = make_muon(FOREACH, params), FOREACH.make(other, params)
    for optimizer in optimizers:
        FOREACH.train(optimizer, params, 1)
    for saver, loader in (optimizers, optimizers[::-1]):
        with refused(loader, ValueError, "another optimizer"):
            loader.load_state_dict(saver.state_dict())


@pytest.mark.parametrize("library", [torch.optim, torch_ext_optim], ids=["torch", "ours"])
@pytest.mark.parametrize("decoupled", [{}, {"decoupled_weight_decay": False}], ids=["adamw", "l2"])
def test_an_adamw_group_keeps_its_kind_of_decay_when_adam_loads_it(library, decoupled):
    params = [FOREACH.param(6, 4)]
    saver = make_muon(FOREACH, [{"params": params, "use_muon": False, **decoupled}], lr=0.1, weight_decay=0.5)
    FOREACH.train(saver, params, 2)
    loader = library.Adam(clones(params))
    loader.load_state_dict(through_file(saver.state_dict()))
    for optimizer in (saver, loader):
        torch.manual_seed(1)
        FOREACH.train(optimizer, params_of(optimizer), 2)
    assert_close(params_of(loader), params)


def test_a_group_that_was_switched_to_adamw_is_saved_like_one_that_began_so():
    """torch.distributed.checkpoint wants every key of the new optimizer's groups in the checkpoint."""
    params, keys = [FOREACH.param(6, 4)], {"use_muon": False, "betas": (0.8, 0.9), "eps": 1e-6}
    switched, built = make_muon(FOREACH, params), make_muon(FOREACH, [{"params": params, **keys}])
    switched.param_groups[0].update(keys)
    assert switched.state_dict()["param_groups"] == built.state_dict()["param_groups"]


def assert_takes_the_recorded_step(optimizer, saved):
    """Neither the iteration's precision nor the noise is part of a format, so the step is only near."""
    before = optimizer.get_master_weights()
    for param, grad in zip(params_of(optimizer), saved["grads"], strict=True):
        param.grad = grad.clone()
    optimizer.step()
    for old, got, want in zip(before, optimizer.get_master_weights(), saved["next_weights"], strict=True):
        assert relative_error(got - old, want - old) < NARROW_ITERATION


@pytest.mark.parametrize("name", saved_checkpoints.MUON_RECIPES)
def test_released_muon_checkpoints_still_load(impl, name):
    saved = torch.load(FROZEN / f"{name}.pt", map_location=impl.device)
    _, options, adamw = saved_checkpoints.MUON_RECIPES[name]
    optimizer = make_muon(impl, saved_checkpoints.muon_groups_of(saved["weights"], adamw), **options)
    optimizer.load_state_dict(copy.deepcopy(saved["optimizer"]))
    for param, state in zip(params_of(optimizer), saved["optimizer"]["state"].values(), strict=True):
        assert optimizer.state[param].keys() == state.keys()
        assert_same_bits([optimizer.state[param][key] for key in state], list(state.values()))
    assert_takes_the_recorded_step(optimizer, saved)


def test_a_released_pickle_of_muon_still_loads():
    saved = torch.load(FROZEN / "pickled_muon.pt", weights_only=False)
    optimizer = saved["optimizer"]
    assert_takes_the_recorded_step(optimizer, saved)
    assert_close([optimizer.grad_norm], [saved["grad_norm"]])
    assert not any(param.grad.any() for param in params_of(optimizer))
    assert optimizer.ema_decay == 0.9
