"""`patch(muon=True)`, which also puts our Muon under torch's name."""

import copy
import copyreg
import inspect
import pickle

import pytest
import torch
from support import FOREACH, assert_same_bits, clones, everything, params_of

import torch_ext_optim
from torch_ext_optim import patch

TORCH_MUON = torch.optim.Muon


@pytest.fixture(autouse=True)
def leaves_nothing_behind():
    yield
    assert torch.optim.Muon is TORCH_MUON and TORCH_MUON not in copyreg.dispatch_table


def make(cls, **options):
    return cls([FOREACH.param(4, 3)], **options)


def test_without_the_word_muon_is_left_alone():
    with patch(max_grad_norm=1.0, state_bits=8):
        assert torch.optim.Muon is TORCH_MUON
    with pytest.raises(TypeError, match=r"no option 'ns_steps'.*muon=True"):
        patch(ns_steps=3)


def test_a_patched_muon_steps_as_ours_with_the_options():
    options = {"lr": 0.1, "ns_steps": 3, "max_grad_norm": 0.5, "ema_decay": 0.5, "state_bits": 16}
    want = make(torch_ext_optim.Muon, **options)
    with patch(muon=True, **options):
        got = torch.optim.Muon(clones(params_of(want)))
        assert isinstance(make(TORCH_MUON), torch.optim.Muon) and type(got) == TORCH_MUON  # noqa: E721
        assert inspect.signature(torch.optim.Muon) == inspect.signature(TORCH_MUON)
    for optimizer in (got, want):
        torch.manual_seed(1)
        FOREACH.train(optimizer, params_of(optimizer))
    assert_same_bits(everything(got), everything(want))


def test_each_class_gets_only_the_options_that_suit_it():
    with patch(muon=True, momentum=0.5, nesterov=False):
        assert make(torch.optim.SGD).defaults["momentum"] == 0.5
        assert make(torch.optim.Muon).defaults == make(TORCH_MUON).defaults
    for_others = {"eps": 1e-3, "state_bits": 8, "fused": True}
    with patch(muon=True, ns_coefficients=[(3.0, -4.0, 2.0)] * 2, ns_steps=2, **for_others):
        muon, adamw = make(torch.optim.Muon), make(torch.optim.AdamW)
        assert make(torch.optim.Muon, momentum=0.25).defaults["momentum"] == 0.25
    own = {"ns_coefficients": ((3.0, -4.0, 2.0),) * 2, "ns_steps": 2}
    assert muon.defaults == make(TORCH_MUON).defaults | own
    assert adamw.defaults["eps"] == 1e-3 and "ns_steps" not in adamw.defaults
    for optimizer, key in ((muon, "momentum_buffer"), (adamw, "packed_moments")):
        (param,) = FOREACH.train(optimizer, params_of(optimizer), 1)
        assert key in optimizer.state[param]


@pytest.mark.parametrize("options", [{"muon": "no"}, {"muon": True, "adjust_lr_fn": "rms"}], ids=str)
def test_a_bad_value_is_refused_before_anything_is_patched(options):
    with pytest.raises(ValueError, match=r"'no'|rms"):
        patch(**options)


def test_muon_is_switched_for_as_long_as_a_patch_asks_for_it():
    with patch(lr=0.5):
        with patch(muon=True) as asking, patch(ns_steps=2):
            kept = torch.optim.Muon
            assert [make(kept).defaults[key] for key in ("lr", "ns_steps")] == [0.5, 2]
            asking.undo()
            with patch(lr=0.25):
                assert torch.optim.Muon is TORCH_MUON
        assert type(make(kept)) is TORCH_MUON and make(kept).defaults == make(TORCH_MUON).defaults
        assert isinstance(make(torch.optim.SGD), torch_ext_optim.SGD)


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_keep_their_kind(copier):
    with patch(muon=True):
        assert type(copier(make(torch.optim.Muon))) is torch_ext_optim.Muon
        assert type(copier(make(TORCH_MUON))) is TORCH_MUON
