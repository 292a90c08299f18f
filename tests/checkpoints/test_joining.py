"""`convert_state_dict` on a list of checkpoints, and on other libraries' Muon checkpoints."""

import copy

import pytest
import torch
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
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import torch_ext_optim
from torch_ext_optim import convert_state_dict

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def trained(cls, shapes=((4, 3), (2, 5)), **options):
    """Each parameter is in a group of its own."""
    optimizer = cls([{"params": [FOREACH.param(*shape)]} for shape in shapes], **options)
    FOREACH.train(optimizer, params_of(optimizer))
    return optimizer


def one_muon_for(muon, adam, **options):
    groups = [{"params": [param]} for param in clones(params_of(muon))]
    groups += [{"params": [param], "use_muon": False} for param in clones(params_of(adam))]
    return torch_ext_optim.Muon(groups, **options)


def step_alike(joined, *parts):
    old_params = [param for part in parts for param in params_of(part)]
    FOREACH.give_grads(old_params)
    for param, old in zip(params_of(joined), old_params):
        param.grad = old.grad.clone()
    for optimizer in (joined, *parts):
        optimizer.step()


@pytest.mark.parametrize(
    ("adam_class", "options"),
    [(torch.optim.AdamW, {}), (torch.optim.AdamW, {"amsgrad": True, "fused": True}), (torch.optim.Adam, {})],
    ids=str,
)
def test_torchs_muon_and_adam_go_on_in_one_optimizer(adam_class, options):
    muon = trained(torch.optim.Muon, ((16, 32), (48, 16)), lr=0.02, momentum=0.8)
    adam = trained(adam_class, ((5,), (3, 2)), lr=0.1, betas=(0.7, 0.9), weight_decay=0.3, **options)
    checkpoints = [muon.state_dict(), adam.state_dict()]
    before, joined = copy.deepcopy(checkpoints), one_muon_for(muon, adam)
    converted = convert_state_dict(checkpoints)
    assert [group.get("use_muon") for group in converted["param_groups"]] == [None, None, False, False]
    assert [each["param_groups"] for each in checkpoints] == [each["param_groups"] for each in before]
    joined.load_state_dict(converted)
    starts = clones(params_of(muon))
    step_alike(joined, muon, adam)
    assert_close(params_of(joined)[2:], params_of(adam))
    for got, want, start in zip(params_of(joined), params_of(muon), starts):
        assert_close([joined.state[got]["momentum_buffer"]], [muon.state[want]["momentum_buffer"]])
        assert (got - want).norm() < 0.05 * (want - start).norm()  # torch iterates in bf16.


def test_our_muon_and_8_bit_adamw_go_on_bit_for_bit():
    muon = trained(torch_ext_optim.Muon, ema_decay=0.5)
    adam = trained(torch_ext_optim.AdamW, ((50,),), state_bits=8, ema_decay=0.5)
    joined = one_muon_for(muon, adam, ema_decay=0.5)
    joined.param_groups[-1]["state_bits"] = 8
    joined.load_state_dict(convert_state_dict((muon.state_dict(), adam.state_dict())))
    step_alike(joined, muon, adam)
    assert_same_bits(everything(joined), everything(muon) + everything(adam))
    assert "exp_avg" in convert_state_dict(joined.state_dict())["state"][2]


def test_an_adamw_group_of_our_muon_is_not_taken_for_another_librarys():
    muon = torch_ext_optim.Muon([{"params": [FOREACH.param(3)], "use_muon": False, "amsgrad": True}])
    FOREACH.train(muon, params_of(muon))
    muon.load_state_dict(muon.state_dict())
    assert convert_state_dict(muon.state_dict())["param_groups"] == muon.state_dict()["param_groups"]


@pytest.mark.parametrize("library", ["Apex", "an old torch"])
@pytest.mark.parametrize("keys", [{}, {"decoupled_weight_decay": False}], ids=str)
def test_beside_muon_a_decay_of_unknown_kind_is_decoupled_unless_the_new_group_says_not(library, keys):
    own_keys = {"bias_correction": True, "step": 3} if library == "Apex" else {"amsgrad": False}
    group = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1, "params": [0], **own_keys}
    state = {"exp_avg": torch.ones(2), "exp_avg_sq": torch.ones(2)} | (
        {} if library == "Apex" else {"step": 3}
    )
    adam, muon = {"state": {0: state}, "param_groups": [group]}, trained(torch.optim.Muon, [(4, 3)])
    with pytest.warns(UserWarning) as caught:
        converted = convert_state_dict([adam, muon.state_dict()])
    assert "taken to be decoupled" in str(caught[-1].message) and caught[-1].filename == __file__
    bias = FOREACH.param(2)
    joined = torch_ext_optim.Muon(
        [{"params": [bias], "use_muon": False, **keys}, {"params": params_of(muon)}]
    )
    joined.load_state_dict(converted)
    assert joined.param_groups[0]["decoupled_weight_decay"] is (not keys)
    assert joined.state[bias]["step"] == 3


def test_state_follows_the_names_if_they_show_another_order():
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
    first, second, head = model.named_parameters()
    parts = [torch.optim.Muon([second, first]), torch.optim.AdamW([head])]
    for part in parts:
        FOREACH.train(part, params_of(part))
    ours = torch_ext_optim.Muon([{"params": [first, second]}, {"params": [head], "use_muon": False}])
    ours.load_state_dict(convert_state_dict([part.state_dict() for part in parts]))
    for _, param in (first, second):
        assert_same_bits([ours.state[param][BUFFER]], [parts[0].state[param][BUFFER]])


def trained_in_bf16(cls, **options):
    optimizer = cls([FOREACH.param(8, 16, dtype=torch.bfloat16)], lr=0.01, **options)
    FOREACH.train(optimizer, params_of(optimizer))
    return optimizer


def one_for_all(parts, **options):
    """An optimizer of the first part's class, with copies of all the parts' parameters."""
    if isinstance(parts[0], torch_ext_optim.Muon):
        return one_muon_for(*parts, **options)
    return type(parts[0])([{"params": clones(params_of(part))} for part in parts], **options)


MASTERS = {"master_weights": True}


@pytest.mark.parametrize(
    ("kinds", "options"),
    [
        (("Muon", "AdamW"), ({"ema_decay": 0.5}, {"ema_decay": 0.7, "state_bits": 8})),
        (("Muon", "AdamW"), (MASTERS | {"max_grad_value": 0.5}, {"max_grad_value": 0.5})),
        (("AdamW", "AdamW"), (MASTERS | {"eps_hat": True}, {"stochastic_rounding": False, "eps_hat": True})),
        (("SGD", "SGD"), (MASTERS | {"momentum": 0.9}, {"momentum": 0.9})),
    ],
    ids=str,
)
def test_joined_runs_go_on_with_their_own_options(kinds, options):
    parts = [trained_in_bf16(getattr(torch_ext_optim, kind), **own) for kind, own in zip(kinds, options)]
    joined = one_for_all(parts)
    joined.load_state_dict(through_file(convert_state_dict([part.state_dict() for part in parts])))
    assert_same_bits(everything(joined), everything(parts[0]) + everything(parts[1]))
    step_alike(joined, *parts)
    assert_same_bits(everything(joined), everything(parts[0]) + everything(parts[1]))


def test_a_run_without_a_record_loses_nothing_beside_one_with():
    parts = [trained_in_bf16(torch_ext_optim.AdamW, **own) for own in ({}, MASTERS | {"ema_decay": 0.5})]
    converted = convert_state_dict([parts[0].state_dict(), dict(parts[1].state_dict())])
    joined = one_for_all(parts)
    with refused(joined, ValueError, "group 1: it has a weight average .* whose decay was not saved"):
        joined.load_state_dict(converted)
    joined.param_groups[1]["ema_decay"] = 0.5
    joined.load_state_dict(converted)
    step_alike(joined, *parts)
    assert_same_bits(everything(joined), everything(parts[0]) + everything(parts[1]))


@pytest.mark.parametrize("limit", [None, 2.0])
def test_the_new_optimizer_must_state_clipping_in_which_the_runs_differed(limit):
    parts = trained(torch_ext_optim.Muon, max_grad_norm=1.0), trained(torch.optim.AdamW)
    converted = through_file(convert_state_dict([part.state_dict() for part in parts]))
    joined = one_muon_for(*parts)
    with refused(joined, ValueError, "differed in max_grad_norm"):
        joined.load_state_dict(converted)
    joined = one_muon_for(*parts, max_grad_norm=limit)
    joined.load_state_dict(converted)
    step_alike(joined, *parts)
    assert (joined.grad_norm is None) is (limit is None)


def test_a_shared_max_grad_norm_is_said_to_cover_both_runs():
    parts = [trained(cls, max_grad_norm=1.0) for cls in (torch_ext_optim.Muon, torch_ext_optim.AdamW)]
    joined = one_muon_for(*parts)
    with pytest.warns(UserWarning, match="all the gradients together"):
        joined.load_state_dict(convert_state_dict([part.state_dict() for part in parts]))
    assert "max_grad_norm=1.0" in repr(joined)


@pytest.mark.parametrize(("kind", "name"), [("AdamW", "eps_hat"), ("SGD", "lr_in_momentum")])
def test_runs_with_different_formulas_are_not_joined(kind, name):
    parts = trained(getattr(torch_ext_optim, kind), **{name: True}), trained(getattr(torch.optim, kind))
    with pytest.raises(ValueError, match=f"differ in {name}"):
        convert_state_dict([part.state_dict() for part in parts])


def test_packing_leaves_muons_groups_alone():
    parts = trained(torch.optim.Muon), trained(torch.optim.AdamW)
    packed = convert_state_dict([part.state_dict() for part in parts], state_bits=8)
    assert [group.get("state_bits") for group in packed["param_groups"]] == [None, None, 8, 8]
    assert ["packed_moments" in state for state in packed["state"].values()] == [False, False, True, True]


@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
def test_checkpoints_of_one_class_join_for_that_class(kind):
    options = {"momentum": 0.9} if kind == "SGD" else {}
    parts = [trained(getattr(torch.optim, kind), lr=lr, **options) for lr in (0.1, 0.2)]
    joined = FOREACH.make(kind, [{"params": [param]} for part in parts for param in clones(params_of(part))])
    joined.load_state_dict(convert_state_dict([part.state_dict() for part in parts]))
    assert not any("use_muon" in group for group in joined.param_groups)
    step_alike(joined, *parts)
    assert_close(everything(joined), everything(parts[0]) + everything(parts[1]))


def test_named_parameters_keep_their_names():
    model = nn.Linear(3, 2)
    parts = [torch.optim.Muon([model.weight]), torch.optim.AdamW([model.bias])]
    for part in parts:
        FOREACH.train(part, params_of(part))
    model.zero_grad()
    checkpoints = [get_optimizer_state_dict(model, part) for part in parts]
    joined = torch_ext_optim.Muon([{"params": [model.weight]}, {"params": [model.bias], "use_muon": False}])
    set_optimizer_state_dict(model, joined, convert_state_dict(checkpoints))
    assert_same_bits(everything(joined), everything(parts[0]) + everything(parts[1]))
    with pytest.raises(ValueError, match="checkpoint 1: an earlier one has 'weight' too"):
        convert_state_dict(checkpoints[:1] * 2)


def test_checkpoints_that_cannot_be_joined_are_refused():
    muon, sgd = trained(torch.optim.Muon).state_dict(), trained(torch.optim.SGD).state_dict()
    for checkpoints, message in (
        ([], "a list that is empty"),
        ([muon, "adamw.pt"], "not a str"),
        ([muon, {}], "checkpoint 1: This checkpoint's layout is unknown"),
        ([muon, sgd], "no optimizer steps both"),
        ([muon | {"epoch": 1}] * 2, "has the entry 'epoch' too"),
    ):
        with pytest.raises(ValueError, match=message):
            convert_state_dict(checkpoints)


BUFFER = "momentum_buffer"
BARE = {"lr": 0.02, "momentum": 0.95, "weight_decay": 0.0}
TORCHS = BARE | {"nesterov": False, "ns_steps": 5, "eps": 1e-7, "adjust_lr_fn": "match_rms_adamw"}
# Each library's Muon group, less some keys that tell nothing, and the key of its momentum.
OTHER_MUONS = [
    ("Keller Jordan's or Emerging-Optimizers'", BARE | {"initial_lr": 0.02}, BUFFER),
    ("Keller Jordan's", BARE | {"use_muon": True}, BUFFER),
    ("DeepSpeed's", BARE | {"use_muon": True, "name": "muon-params"}, BUFFER),
    ("timm's", TORCHS | {"ns_coefficients": "quintic", "safety_factor": 1.0, "conv_mode": "flatten"}, BUFFER),
    ("pytorch_optimizer's", BARE | {"use_muon": True, "ns_steps": 5, "use_adjusted_lr": False}, BUFFER),
    (
        "Dion's",
        {"lr": 0.01, "mu": 0.95, "algorithm": "muon", "nesterov": False, "flatten": False},
        "momentum",
    ),
    (
        "HeavyBall's",
        {"lr": 0.01, "betas": (0.9, 0.99), "nesterov": True, "heavyball_momentum": False},
        "momentum",
    ),
    ("Moonlight's", {"lr": 0.01, "wd": 0.1, "ns_steps": 5, "adamw_betas": (0.9, 0.95)}, BUFFER),
    ("another library's", BARE | {"nesterov": True, "ns_steps": 5}, BUFFER),
]


@pytest.mark.parametrize(("whose", "group", "key"), OTHER_MUONS, ids=[row[0] for row in OTHER_MUONS])
def test_another_librarys_muon_is_refused_by_name(whose, group, key):
    saved = {"state": {0: {key: torch.ones(4, 3)}}, "param_groups": [group | {"params": [0]}]}
    message = f"has the layout of {whose} Muon"
    for argument in (saved, [trained(torch.optim.AdamW).state_dict(), saved]):
        with pytest.raises(ValueError, match=message):
            convert_state_dict(argument)
    for cls in (torch_ext_optim.Muon, torch_ext_optim.SGD):
        optimizer = trained(cls, [(4, 3)])
        with refused(optimizer, ValueError, message):
            optimizer.load_state_dict(saved)


@pytest.mark.parametrize("kind", ["SGD", "AdamW", "Muon"])
def test_a_programs_own_group_keys_do_not_make_torchs_checkpoint_foreign(kind):
    saved = trained(getattr(torch.optim, kind)).state_dict()
    saved["param_groups"][0].update(use_muon=True, algorithm="muon", mu=0.9, ns_steps=5)
    optimizer = trained(getattr(torch_ext_optim, kind))
    optimizer.load_state_dict(convert_state_dict(saved))
    assert optimizer.param_groups[0]["mu"] == 0.9
