"""Clipping and skipping never decide from a part of the parameters. tests/stacks has the cases on ranks."""

import copy

import pytest
import torch
from support import FOREACH, refused

needing_the_norm = pytest.mark.parametrize(
    "options", [{"max_grad_norm": 1.0}, {"skip_nonfinite": True}], ids=str
)


def with_grad(size, value=1.0):
    param = FOREACH.full(size, 0.0)
    param.grad = torch.full_like(param, value)
    return param


def two_groups(**options):
    return FOREACH.make("SGD", [{"params": [with_grad(1, 3.0)]}, {"params": [with_grad(1, 4.0)]}], **options)


@needing_the_norm
@pytest.mark.parametrize("before", ["nothing", "step", "copy"])
def test_groups_that_a_wrapper_shows_one_at_a_time_are_refused(options, before):
    optimizer = copy.deepcopy(two_groups(**options)) if before == "copy" else two_groups(**options)
    if before == "step":
        optimizer.step()
    groups = optimizer.param_groups
    for group in groups * 2:
        optimizer.param_groups = [group]
        with refused(optimizer, RuntimeError, f"{min(options)}=.* 1 of the optimizer's 2 param groups"):
            optimizer.step()
        optimizer.param_groups = groups
    optimizer.step()


@pytest.mark.parametrize("before", ["nothing", "step", "load"])
def test_a_group_can_be_removed_for_good(before):
    optimizer = two_groups(max_grad_norm=1.0)
    if before == "step":
        optimizer.step()
    if before == "load":
        optimizer.load_state_dict(optimizer.state_dict())
    del optimizer.param_groups[0]
    optimizer.step()
    assert optimizer.grad_norm == 4


@needing_the_norm
@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_a_flat_part_in_place_of_the_parameters_is_refused(options, from_checkpoint):
    given = [with_grad(4), with_grad(4)]
    optimizer = FOREACH.make("SGD", given, **({} if from_checkpoint else options))
    optimizer.param_groups[0]["params"] = [with_grad(4)]
    if from_checkpoint:
        optimizer.step()
        optimizer.load_state_dict(FOREACH.make("SGD", [with_grad(4)], **options).state_dict())
    for _ in range(2):
        with refused(optimizer, RuntimeError, "checkpoint" if from_checkpoint else "gradient_clipping"):
            optimizer.step()


@pytest.mark.parametrize("edit", ["drop one", "flatten the trained ones", "prune a matrix"])
def test_other_edits_of_the_parameters_go_on(edit):
    given = [with_grad(4), with_grad(5), torch.zeros(7)]
    matrix = FOREACH.param(2, 2)
    matrix.grad = torch.ones_like(matrix)
    optimizer = FOREACH.make("SGD", given, max_grad_norm=1.0)
    params = {"drop one": given[:1], "flatten the trained ones": [with_grad(9)], "prune a matrix": [matrix]}
    optimizer.param_groups[0]["params"] = params[edit]
    optimizer.step()
    assert optimizer.grad_norm == (3 if edit == "flatten the trained ones" else 2)


def test_without_a_norm_a_wrapper_may_show_any_part():
    optimizer = two_groups(lr=1.0)
    groups = optimizer.param_groups
    for group in groups:
        optimizer.param_groups = [group]
        optimizer.step()
    assert [group["params"][0].item() for group in groups] == [-3, -4]
