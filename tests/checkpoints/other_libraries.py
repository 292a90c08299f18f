"""Runs the libraries whose checkpoints `convert_state_dict` reads, on whatever machine this is."""

import contextlib
import importlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import CUDA


def need(module):
    return importlib.import_module(module) if os.environ.get("CI") else pytest.importorskip(module)


@contextlib.contextmanager
def bitsandbytes():
    yield need("bitsandbytes.optim"), "cpu"


@contextlib.contextmanager
def optimi():
    yield need("optimi"), "cpu"


@contextlib.contextmanager
def torchao():
    with torch.compiler.set_stance("force_eager"):  # It would compile a step for each shape.
        yield need("torchao.optim"), "cpu"


@contextlib.contextmanager
def deepspeed():
    # It builds its ops on first use, with the ninja that is installed beside Python.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with mock.patch.dict(os.environ, PATH=path):
        yield need("deepspeed.ops.adam"), "cuda" if CUDA else "cpu"


@contextlib.contextmanager
def flashoptim():
    """Without a GPU its kernels run in Triton's interpreter, which has no autotuning and no libdevice."""
    module = need("flashoptim.optimizers")
    if CUDA:
        yield module, "cuda"
        return
    tl = module.tl
    libdevice = SimpleNamespace(
        pow=lambda base, exponent: tl.exp(exponent * tl.log(tl.full((1,), base, tl.float32))),
        copysign=lambda size, sign: tl.where(sign < 0, -size, size),
    )
    quantize, dequantize = module._triton_quantize_kernel, module._triton_dequantize_kernel
    with (
        mock.patch.object(torch.cuda, "is_available", lambda: True),
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.multiple(module, _get_sm_count=lambda: 1, libdevice=libdevice),
        mock.patch.object(quantize, "configs", quantize.configs[-1:]),
        mock.patch.object(dequantize, "configs", dequantize.configs[-1:]),
    ):
        yield module, "cpu"
