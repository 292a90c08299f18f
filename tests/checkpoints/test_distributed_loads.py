"""Loads by `torch.distributed.checkpoint` in one process. `tests/stacks` has those on several ranks."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import FOREACH, assert_same_bits, everything, params_of, refused, through_file
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

import torch_ext_optim

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.filterwarnings("ignore:torch.distributed is"),
]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def new_run(kind, side=FOREACH, dtype=FP32, bits=None, steps=0, **options):
    model = nn.ParameterList([FOREACH.param(4, 5, dtype=dtype) for _ in range(2)])
    groups = [{"params": [param]} for param in model]
    for group, each in zip(groups, bits or ()):
        group["state_bits"] = each
    flags = {} if kind == "Muon" and side.is_truth else side.flags
    usual = {"lr": 0.1, "momentum": 0.9} if kind == "SGD" else {"lr": 0.1}
    optimizer = getattr(side.module, kind)(groups, **usual | flags | options)
    FOREACH.train(optimizer, list(model), steps)
    model.zero_grad()
    return model, optimizer


def move(source, target, folder, partial=False, copies=False, **options):
    options = StateDictOptions(**options)
    dcp.save(dict(zip("mo", get_state_dict(*source, options=options))), checkpoint_id=folder)
    state = dict(zip("mo", get_state_dict(*target, options=options)))
    if copies:  # As `cpu_offload` makes on a GPU.
        state = through_file(state)
    dcp.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=partial))
    target[1].state_dict()  # As a callback might.
    set_state_dict(*target, model_state_dict=state["m"], optim_state_dict=state["o"], options=options)


def second_moments(optimizer):
    states = torch_ext_optim.convert_state_dict(optimizer.state_dict())["state"].values()
    return [state["exp_avg_sq"].float() for state in states]


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(
    ("kind", "options"), [("SGD", {}), ("SGD", {"momentum": 0}), ("AdamW", {}), ("Muon", {})], ids=str
)
def test_the_default_moves_from_torch_and_back_by_strict_loads(kind, options, dtype, flat, tmp_path, request):
    if flat and options.get("momentum") == 0 and torch.__version__ >= "2.14":
        reason = "later releases of torch want saved state for a parameter whose only state is our count"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=RuntimeError))
    first = new_run(kind, FOREACH.truth, dtype, steps=2, **options)
    ours, last = new_run(kind, dtype=dtype, **options), new_run(kind, FOREACH.truth, dtype, **options)
    for name, source, target in [("there", first, ours), ("back", ours, last)]:
        move(source, target, tmp_path / name, flatten_optimizer_state_dict=flat)
        for old, new in zip(source[0], target[0]):
            for key, value in first[1].state[first[0][0]].items():
                saved, loaded = source[1].state[old][key], target[1].state[new][key]
                torch.testing.assert_close(loaded, saved.to(loaded.dtype), rtol=0, atol=0, equal_nan=True)
                assert loaded.shape == value.shape
        FOREACH.train(target[1], list(target[0]), 1)
        target[0].zero_grad()


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize(
    ("saved", "live"), [((32, 32), (8, 8)), ((8, 8), (32, 32)), ((32, 32), (32, 8))], ids=str
)
def test_a_partial_load_that_leaves_moments_empty_is_refused(saved, live, copies, tmp_path):
    target = new_run("AdamW", bits=live)
    with pytest.raises(ValueError, match=r"has not filled.*state_bits"):
        move(new_run("AdamW", bits=saved, steps=3), target, tmp_path, partial=True, copies=copies)


def test_a_partial_load_that_leaves_trained_moments_or_momentum_behind_is_refused(tmp_path):
    with pytest.raises(ValueError, match="has not filled packed_moments"):
        move(new_run("AdamW", steps=3), new_run("AdamW", steps=2, state_bits=8), tmp_path / "a", partial=True)
    with pytest.raises(ValueError, match=r"has not filled momentum_buffer.*lr_in_momentum"):
        move(new_run("SGD", steps=3, lr_in_momentum=True), new_run("SGD"), tmp_path / "b", partial=True)
    with pytest.raises(ValueError, match="has not filled momentum_buffer"):
        source = new_run("SGD", steps=3, lr_in_momentum=True)
        move(source, new_run("SGD"), tmp_path / "c", partial=True, full_state_dict=True)


@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
@pytest.mark.parametrize("steps", [0, 2])
def test_getting_and_setting_with_no_load_between_changes_nothing(kind, steps):
    model, optimizer = new_run(kind, steps=steps, ema_decay=0.5)
    state = get_optimizer_state_dict(model, optimizer)
    before, averages = everything(optimizer), optimizer.get_averaged_weights()
    state["param_groups"][0]["lr"] = 0.5
    set_optimizer_state_dict(model, optimizer, state)
    assert_same_bits(optimizer.get_averaged_weights(), averages)
    assert not steps or len(everything(optimizer)) == len(before)


@pytest.mark.parametrize("bits", [(32, 8), (8, 32), (32, 32)], ids=str)
def test_a_group_whose_gradients_were_all_zero_loads(bits, tmp_path):
    source, target = new_run("AdamW", bits=bits), new_run("AdamW", bits=bits)
    source[0][0].grad, source[0][1].grad = torch.zeros(4, 5), torch.full((4, 5), float(bits[0] != bits[1]))
    for _ in range(3):
        source[1].step()
    source[0].zero_grad()
    move(source, target, tmp_path)
    assert_same_bits(everything(target[1]), everything(source[1]))


@pytest.mark.parametrize(("steps", "copies"), [(0, False), (0, True), (2, False)])
@pytest.mark.parametrize(("kind", "options"), [("SGD", {}), ("SGD", {"momentum": 0}), ("AdamW", {})], ids=str)
def test_an_average_that_was_not_filled_starts_from_the_loaded_weights(
    kind, options, steps, copies, tmp_path
):
    source = new_run(kind, steps=3, **options)
    model, optimizer = new_run(kind, steps=steps, ema_decay=1.0, **options)
    move(source, (model, optimizer), tmp_path, partial=True, copies=copies)
    FOREACH.train(optimizer, list(model), 1)
    assert_same_bits(optimizer.get_averaged_weights(), list(source[0]))


@pytest.mark.parametrize("way", [{}, {"copies": True}, {"full_state_dict": True}], ids=str)
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("kind", ["SGD", "AdamW"])
def test_an_average_that_was_filled_stays(kind, steps, way, tmp_path):
    source, target = new_run(kind, steps=3, ema_decay=0.5), new_run(kind, steps=steps, ema_decay=0.5)
    move(source, target, tmp_path, **way)
    assert_same_bits(everything(target[1]), everything(source[1]))


@pytest.mark.parametrize(("saved", "live"), [(None, 8), (8, None)])
def test_a_whole_checkpoint_loads_into_any_format(saved, live):
    whole = StateDictOptions(full_state_dict=True)
    source, (model, optimizer) = (
        new_run("AdamW", steps=3, state_bits=saved),
        new_run("AdamW", state_bits=live),
    )
    checkpoint = through_file(get_optimizer_state_dict(*source, options=whole))
    set_optimizer_state_dict(model, optimizer, checkpoint, options=whole)
    assert ("packed_moments" in optimizer.state[model[0]]) == (live == 8)
    torch.testing.assert_close(second_moments(optimizer), second_moments(source[1]), rtol=0.125, atol=0)


def test_masters_that_were_set_before_the_load_do_not_hide_dampened_momentum(tmp_path):
    options = {"dtype": BF16, "dampening": 0.5, "master_weights": True}
    source, target = new_run("SGD", steps=3, **options), new_run("SGD", **options)
    target[1].set_master_weights(target[1].get_master_weights())
    move(source, target, tmp_path)
    for _, optimizer in (source, target):
        torch.manual_seed(1)
        FOREACH.train(optimizer, params_of(optimizer), 1)
    assert_same_bits(everything(target[1]), everything(source[1]))


def test_a_loader_that_is_given_the_optimizer_itself_follows_the_same_rules(tmp_path):
    partial = {"checkpoint_id": tmp_path, "planner": dcp.DefaultLoadPlanner(allow_partial_load=True)}
    source = new_run("AdamW", steps=3, state_bits=8)
    dcp.save(dict(zip("mo", source)), checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="has not filled exp_avg"):
        dcp.load(dict(zip("mo", new_run("AdamW", steps=1))), **partial)
    target = new_run("AdamW", steps=1, state_bits=8, ema_decay=0.5)
    dcp.load(dict(zip("mo", target)), **partial)
    assert_same_bits(everything(target[1]), everything(source[1]))
    assert_same_bits(target[1].get_averaged_weights(), list(source[0]))


def test_an_empty_group_that_distributed_checkpoint_strips_is_named():
    model = nn.Linear(3, 2)
    optimizer = FOREACH.make("AdamW", [{"params": []}, {"params": model.parameters()}])
    state = get_optimizer_state_dict(model, optimizer)
    with refused(optimizer, ValueError, r"group 0: it is empty.*torch\.distributed\.checkpoint"):
        set_optimizer_state_dict(model, optimizer, state)
    optimizer.param_groups.reverse()  # The message's remedy.
    set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(model, optimizer))
    assert optimizer.param_groups[1]["lr"] == 0.1
