"""A subclass may pickle its whole `__dict__`, and so the names of private classes. Such pickles still load.

To freeze a release's, run this file with that release on the path.
"""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch

import torch_ext_optim

FROZEN = Path(__file__).parents[1] / "checkpoints" / "whole_dict_of_sgd.pickle"


class Whole(torch_ext_optim.SGD):
    def __getstate__(self):
        return vars(self)


class WholeMuon(torch_ext_optim.Muon):
    """Frozen with 0.4, after one step of an AdamW group, with max_grad_norm=2 and ema_decay=0.5."""

    def __getstate__(self):
        return vars(self)

    def __setstate__(self, state):
        vars(self).update(state)


def step(optimizer):
    (param,) = optimizer.param_groups[0]["params"]
    param.grad = torch.full_like(param, 4.0)
    optimizer.step()
    return param


def test_it_loads_and_goes_on():
    optimizer = torch.load(FROZEN, weights_only=False)
    assert (optimizer.grad_norm.item(), optimizer.ema_decay) == (8.0, 0.25)
    assert step(optimizer).tolist() == [-8.0] * 4
    assert optimizer.get_averaged_weights()[0].tolist() == [-6.5] * 4


def test_it_loads_without_our_setstate_and_can_be_pickled_again():
    old = torch.load(FROZEN.with_name("whole_dict_of_muon.pickle"), weights_only=False)
    assert "max_grad_norm=2.0, ema_decay=0.5" in repr(old)
    pickled = pickle.dumps(old)
    private_names = {text for _, text, _ in pickletools.genops(pickled) if "torch_ext_optim." in str(text)}
    assert private_names == {"torch_ext_optim._optimizer.core"} and b"restore_core" in pickled
    for optimizer in (old, pickle.loads(pickled)):
        assert step(optimizer).tolist() == pytest.approx([-2.0] * 4)
        assert optimizer.get_averaged_weights()[0].tolist() == pytest.approx([-1.25] * 4)


if __name__ == "__main__":
    import test_whole_pickle  # The pickle must not name `__main__`.

    options = {"lr": 1.0, "momentum": 0.5, "dampening": 0.5, "skip_nonfinite": True, "ema_decay": 0.5}
    original = test_whole_pickle.Whole([torch.zeros(4, requires_grad=True)], **options)
    step(original)
    original.ema_decay = 0.25
    torch.save(original, FROZEN)
