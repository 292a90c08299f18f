"""The changelog's step for a run whose model `muon_groups` now routes otherwise.

`run_of_0_4.pt` was saved by release 0.4.0 after two steps, and must never be rewritten. That release gave the
gate to Muon, and took the last block's last layer for a head.
"""

import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import ROOT
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import torch_ext_optim

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
SECTION = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8").partition("### Resuming a Muon run of 0.4")[2]
READ_A_FILE, REBUILD, READ_A_FOLDER = re.findall(r"```py\n(.*?)```", SECTION, re.DOTALL)[:3]


@pytest.fixture
def saved(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return torch.load(shutil.copy(ROOT / "tests" / "muon" / "run_of_0_4.pt", "run.pt"))["optimizer"]


def new_model():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4)) for _ in range(2)]
    return nn.Sequential(nn.Conv1d(4, 4, 2), nn.Linear(4, 1), *blocks)


def rebuilt(read_the_groups):
    names = {"torch": torch, "dcp": dcp, "torch_ext_optim": torch_ext_optim, "model": new_model()}
    exec(read_the_groups + REBUILD, names)
    return names["model"], names["optimizer"]


def assert_holds_the_run(optimizer, saved):
    loaded = optimizer.state_dict()
    torch.testing.assert_close(loaded["state"], saved["state"], rtol=0, atol=0)
    assert loaded["param_groups"] == saved["param_groups"]


def test_the_refusal_points_to_the_changelog(saved):
    overrides = {"2.0.weight": {"split_sizes": (3, 3)}}
    optimizer = torch_ext_optim.MuonFactory(adamw={"state_bits": 8}, overrides=overrides)(new_model())
    with pytest.raises(ValueError, match=r'"Resuming a Muon run of 0\.4" in CHANGELOG\.md'):
        optimizer.load_state_dict(saved)


def test_a_file_loads_into_the_rebuilt_groups_and_trains_on(saved):
    model, optimizer = rebuilt(READ_A_FILE)
    optimizer.load_state_dict(saved)
    assert_holds_the_run(optimizer, saved)
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    optimizer.step()
    assert not any(map(torch.equal, model.parameters(), new_model().parameters()))


def test_a_distributed_checkpoint_loads_into_the_rebuilt_groups(saved):
    # The same run as `get_state_dict` lays it out. A folder of another torch might not be readable.
    groups = saved["param_groups"]
    names = [name for group in groups for name in group["param_names"]]
    by_name = {
        "state": {names[number]: state for number, state in saved["state"].items()},
        "param_groups": [{**group, "params": group["param_names"]} for group in groups],
    }
    dcp.save({"optimizer": by_name}, checkpoint_id="checkpoint")

    model, optimizer = rebuilt(READ_A_FOLDER)
    checkpoint = {"optimizer": get_optimizer_state_dict(model, optimizer)}
    dcp.load(checkpoint, checkpoint_id="checkpoint")
    set_optimizer_state_dict(model, optimizer, checkpoint["optimizer"])
    assert_holds_the_run(optimizer, saved)
