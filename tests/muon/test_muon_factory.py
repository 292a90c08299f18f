"""`MuonFactory`, alone and as Trainer and Hydra call it. The examples' tests train with it."""

import importlib
import io
import os
import re

import pytest
import torch
from support import ROOT
from torch import nn

from torch_ext_optim import Muon, MuonFactory, muon_groups

# Where CI is set, a missing library must fail and not skip.
load = importlib.import_module if os.environ.get("CI") else pytest.importorskip
TRAINERS_PAGE = ROOT / "docs" / "trainers.md"


def new_model():
    return nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 8), nn.Linear(8, 20))


def saved_groups(optimizer):
    return optimizer.state_dict()["param_groups"]


def test_it_builds_what_muon_and_muon_groups_would():
    model, overrides = new_model(), {"1.weight": {"split_sizes": (4, 4)}}
    factory = MuonFactory(lr=1.0, momentum=0.8, betas=(0.5, 0.6), overrides=overrides)
    built = factory(model, lr=0.1, eps=1e-5, fused=True, adamw={"state_bits": 8}, max_grad_norm=2.0)
    adamw = {"betas": (0.5, 0.6), "eps": 1e-5, "fused": True, "state_bits": 8}
    groups = muon_groups(model, adamw, overrides)
    by_hand = Muon(groups, lr=0.1, momentum=0.8, adjust_lr_fn="match_rms_adamw", max_grad_norm=2.0)
    assert saved_groups(built) == saved_groups(by_hand) and repr(built) == repr(by_hand)
    assert [group["eps"] for group in built.param_groups] == [1e-7, 1e-5, 1e-5]


def test_a_call_leaves_the_defaults_alone_and_adamw_overrules_trainers_keys():
    factory = MuonFactory(adamw={"betas": (0.5, 0.6)}, adjust_lr_fn=None)
    for options in ({"betas": (0.9, 0.999), "eps": 1e-3}, {}):
        hidden, tables, _ = factory(new_model(), **options).param_groups
        assert (tables["betas"], tables["eps"]) == ((0.5, 0.6), options.get("eps", 1e-8))
        assert hidden["adjust_lr_fn"] is None


@pytest.mark.parametrize(
    ("name", "nearest"), [("learning_rate", "lr"), ("stochastic_round", "stochastic_rounding")]
)
def test_an_unknown_argument_is_refused_where_it_is_given(name, nearest):
    with pytest.raises(TypeError, match=f"{name!r}. The nearest is {nearest!r}"):
        MuonFactory(**{name: 1})
    with pytest.raises(TypeError, match=f"{name!r}. The nearest is {nearest!r}"):
        MuonFactory()(new_model(), **{name: 1})


def test_the_manuals_hydra_config_builds_an_optimizer_whose_checkpoint_holds_no_config_object():
    (text,) = re.findall(r"```yaml\n(.*?)```", TRAINERS_PAGE.read_text(encoding="utf-8"), re.DOTALL)
    config = load("omegaconf").OmegaConf.create(text)
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16), nn.Linear(8, 3))
    optimizer = load("hydra.utils").instantiate(config.optimizer)(model)
    model(torch.randn(5, 8)).square().mean().backward()
    optimizer.step()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    attention, *_, head = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["param_groups"]
    assert (attention["lr"], attention["split_sizes"]) == (3e-3, (8, 8, 8))
    assert (head["betas"], head["state_bits"]) == ((0.9, 0.95), 8)
