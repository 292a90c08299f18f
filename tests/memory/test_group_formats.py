"""Param groups with formats of their own, the warning about a format that cannot act, and `repr`."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
from support import (
    FOREACH,
    assert_close,
    assert_same_bits,
    clones,
    everything,
    internals,
    params_of,
    refused,
    through_file,
)
from torch import nn

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
BF16 = torch.bfloat16
DEFAULTS = {"stochastic_rounding": True, "state_bits": 16, "ema_decay": 0.5}
GROUP_KEYS = [
    {},
    {"state_bits": 32, "ema_decay": 0.9},
    {"master_weights": True, "state_bits": None},
    {"stochastic_rounding": False, "state_bits": None, "ema_decay": None},
]


def alone(keys):
    """A group that asks for masters need not switch the constructor's stochastic rounding off."""
    return DEFAULTS | ({"stochastic_rounding": False} if keys.get("master_weights") else {}) | keys


def mixed_optimizer(impl, kind, params, group_keys):
    groups = [{"params": [param], **keys} for param, keys in zip(params, group_keys)]
    return impl.make(kind, groups, **DEFAULTS)


@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
def test_mixed_groups_equal_separate_optimizers(impl, kind, monkeypatch):
    """The mixed optimizer steps, is saved and loaded, steps in backward, is copied, and steps again."""
    monkeypatch.setattr(internals.in_backward, "BUCKET_BYTES", 400)
    group_keys = [*GROUP_KEYS, {"state_bits": 8}] if kind == "AdamW" else GROUP_KEYS
    twins = [impl.param(130, dtype=BF16) for _ in group_keys]
    mixed = mixed_optimizer(impl, kind, clones(twins), group_keys)
    separate = [impl.make(kind, [twin], **alone(keys)) for twin, keys in zip(twins, group_keys)]
    for step in range(3):
        impl.give_grads(twins)
        loss = sum((param * twin.grad).sum() for param, twin in zip(params_of(mixed), twins))
        if step == 1:
            with mixed.step_in_backward():
                loss.backward()
            mixed = copy.deepcopy(mixed)
        else:
            loss.backward()
            mixed.step()
            saved = through_file(mixed.state_dict())
            mixed = mixed_optimizer(impl, kind, clones(params_of(mixed)), group_keys)
            mixed.load_state_dict(saved)
        for optimizer in separate:
            optimizer.step()
    assert_same_bits(everything(mixed), [tensor for each in separate for tensor in everything(each)])
    for group, keys in zip(mixed.param_groups, group_keys):
        assert group.keys() == {"params", *mixed.defaults, *keys}


def test_mixed_groups_share_one_clipping_norm(impl):
    params = [impl.param(50), impl.param(50)]
    groups = [{"params": params[:1], "state_bits": 32}, {"params": params[1:]}]
    optimizer, twins = impl.make("AdamW", groups, state_bits=8, max_grad_norm=1.0), clones(params)
    truth = impl.truth.make("AdamW", twins)
    for _ in range(2):
        impl.train(optimizer, params, 1)
        for twin, param in zip(twins, params):
            twin.grad = param.grad.clone()
        nn.utils.clip_grad_norm_(twins, 1.0)
        truth.step()
    assert_close(
        [params[0], optimizer.state[params[0]]["exp_avg"]], [twins[0], truth.state[twins[0]]["exp_avg"]]
    )
    assert "packed_moments" in optimizer.state[params[1]]


def test_a_key_that_is_written_later_converts_the_state():
    params = [FOREACH.param(50, dtype=BF16)]
    optimizer = FOREACH.make("AdamW", [{"params": params, "stochastic_rounding": False}], state_bits=8)
    FOREACH.train(optimizer, params, 2)
    loaded = FOREACH.make("AdamW", clones(params), state_bits=32, master_weights=True)
    loaded.load_state_dict(through_file(optimizer.state_dict()))
    optimizer.param_groups[0].update(state_bits=32, master_weights=True)
    for each in (optimizer, loaded):
        torch.manual_seed(1)
        FOREACH.train(each, params_of(each), 1)
    assert set(optimizer.state[params[0]]) == {"step", "exp_avg", "exp_avg_sq", "master_residual"}
    assert_same_bits(optimizer.get_master_weights(), loaded.get_master_weights())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"state_bits": 4}, "state_bits must be 32, 16, 8 or None, not 4"),
        ({"stochastic_rounding": "no"}, "stochastic_rounding must be True or False"),
        ({"master_weights": None}, "master_weights must be True or False"),
        (
            {"master_weights": True, "stochastic_rounding": True},
            "stochastic_rounding=True cannot go with master_weights=True",
        ),
        ({"state_bits": 8}, "state_bits=8 is for Adam and AdamW"),
        ({"ema_decay": 2}, "ema_decay must be a number from 0 to 1"),
    ],
    ids=str,
)
def test_a_bad_key_is_refused_whenever_it_is_written(keys, message):
    params = [FOREACH.param(3, dtype=BF16)]
    optimizer = FOREACH.make("SGD", params, **DEFAULTS)
    FOREACH.train(optimizer, params, 1)
    with refused(optimizer, ValueError, message):
        optimizer.add_param_group({"params": [FOREACH.param(3, dtype=BF16)], **keys})
    optimizer.param_groups[0].update(keys)
    with refused(optimizer, (ValueError, RuntimeError), message):
        optimizer.step()


def test_a_differentiable_step_refuses_a_groups_format():
    with pytest.raises(ValueError, match="differentiable=True cannot go with state_bits=16"):
        FOREACH.make("Adam", [{"params": [FOREACH.param(3)], "state_bits": 16}], differentiable=True)


def test_master_weights_can_be_set_where_only_one_group_keeps_them():
    params, weights = [FOREACH.param(9, dtype=BF16) for _ in range(2)], [FOREACH.randn(9), FOREACH.randn(9)]
    groups = [{"params": params[:1], "master_weights": True}, {"params": params[1:]}]
    optimizer = FOREACH.make("Adam", groups, ema_decay=0.5)
    optimizer.set_master_weights(weights)
    expected = [weights[0], weights[1].bfloat16().float()]
    assert_same_bits(optimizer.get_master_weights(), expected)
    assert_same_bits(optimizer.get_averaged_weights(), expected)


@pytest.mark.parametrize("name", ["master_weights", "stochastic_rounding"])
@pytest.mark.parametrize("way", ["step", "in backward", "frozen bf16 base", "only this group"])
def test_a_16_bit_format_on_fp32_weights_warns_once(name, way):
    wide, narrow = FOREACH.param(3), FOREACH.param(3, dtype=BF16)
    if way == "only this group":
        optimizer = FOREACH.make("Adam", [{"params": [wide], name: True}, {"params": [narrow]}])
    else:
        params = [wide, narrow.requires_grad_(False)] if way == "frozen bf16 base" else [wide]
        optimizer = FOREACH.make("Adam", params, **{name: True})
    with pytest.warns(UserWarning, match=rf"{name}=True has no effect.*model\.bfloat16\(\)") as caught:
        for _ in range(3):
            optimizer.step(lambda: wide.sum().backward(), in_backward=way == "in backward")
            optimizer.add_param_group({"params": [FOREACH.param(1)]})
    assert len(caught) == 1


@pytest.mark.parametrize("name", ["master_weights", "stochastic_rounding"])
def test_a_model_that_is_partly_cast_after_the_optimizer_is_built_is_quiet(name):
    model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer = FOREACH.make("Adam", [{"params": layer.parameters()} for layer in model], **{name: True})
        model[0].bfloat16()
        FOREACH.train(optimizer, list(model.parameters()))
    assert not caught


def test_repr_is_torchs_with_the_added_options(kind):
    params = [FOREACH.param(1)]
    torchs = repr(FOREACH.truth.make(kind, params))
    assert repr(FOREACH.make(kind, params, backend="auto", foreach=False)) == torchs
    optimizer = FOREACH.make(kind, params, foreach=False, max_grad_norm=2, state_bits=16, ema_decay=0.25)
    added = "Added options: backend='foreach', max_grad_norm=2.0, state_bits=16, ema_decay=0.25"
    assert repr(optimizer) == repr(copy.deepcopy(optimizer)) == f"{torchs[:-1]}{added}\n)"


def test_explain_does_not_look_up_each_name_on_its_own():
    """Finding each name by a walk through the groups would be quadratic."""
    optimizer = FOREACH.make("Adam", [{"params": [FOREACH.param(1)]} for _ in range(20)])
    with internals.calls_of(internals.requests, "param_names") as walks:
        names = [route.name for route in optimizer.explain()]
    assert names == [f"parameter 0 of group {number}" for number in range(20)]
    assert walks.call_count == 1


def test_a_dropped_optimizer_frees_its_state_without_the_garbage_collector():
    param = FOREACH.param(3, dtype=BF16)
    optimizer = FOREACH.make("Adam", [{"params": [param], "state_bits": 32}])
    gc.disable()
    try:
        optimizer.step(lambda: param.sum().backward(), in_backward=True)
        FOREACH.train(optimizer, [param], 1)
        moment = weakref.ref(optimizer.state[param]["exp_avg"])
        del optimizer
        assert moment() is None
    finally:
        gc.enable()
