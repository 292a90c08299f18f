"""PyTorch's own optimizer inputs and error inputs, on our classes."""

import copy
import os
import warnings

import pytest
import torch
from support import TRITON, assert_agrees, everything

import torch_ext_optim

if not os.environ.get("CI"):
    pytest.importorskip("expecttest")

# Importing it would otherwise freeze torch's backend flags for the rest of the process.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db


def entry_for(kind):
    return next(entry for entry in optim_db if entry.optim_cls is getattr(torch.optim, kind))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_inputs(impl, kind, dtype):
    inputs = entry_for(kind).optim_inputs_func(device=impl.device)
    assert len(inputs) >= 5
    for given in inputs:

        def story(side, given=given):
            options = copy.deepcopy(given.kwargs)
            if side.is_truth:  # With tensors, torch takes its bias corrections in fp32.
                options = torch.utils._pytree.tree_map_only(torch.Tensor, float, options) | {"foreach": False}
                options.pop("capturable", None)
            params = [side.param(2, 3, dtype=dtype), side.param(5, dtype=dtype)]
            optimizer = getattr(side.module, kind)(params, **{**options, **side.flags})
            side.train(optimizer, params)
            return everything(optimizer)

        assert_agrees(impl, story)


def test_error_inputs(kind):
    inputs_for = entry_for(kind).optim_error_inputs_func
    errors = [error for device in {"cpu", TRITON.device} for error in inputs_for(device, torch.float32)]
    assert len(errors) > 3
    for error in errors:
        given = error.optimizer_error_input
        with warnings.catch_warnings():
            warnings.simplefilter("error" if issubclass(error.error_type, Warning) else "ignore")
            with pytest.raises(error.error_type, match=error.error_regex):
                optimizer = getattr(torch_ext_optim, kind)(given.params, **given.kwargs)
                assert error.error_on == OptimizerErrorEnum.STEP_ERROR
                optimizer.step()
