"""The C kernels for one kind of batch. `c/kernels.c` says what its macros mean."""

import ctypes
import os
from collections.abc import Callable
from typing import Any, get_args

import torch

from ..._options import Options
from ..._state.slots import COUNT, GRAD, UPDATE, WEIGHT
from ...triton_kernels import layout
from ..interface import BatchKind, CompileError, GradWrite
from ..tables.kernels import Grid, HostLauncher, Kernels
from .compiler import BuildError, build

_LAYOUT = {name: str(value).strip("()") for name, value in vars(layout).items() if name.isupper()}
_IMPORTING_PROCESS = os.getpid()
_GRID = Grid(block=1 << 14, most_programs=1 << 31)


def compile_kernels(kind: BatchKind, options: Options) -> Kernels:
    try:
        library = build(_macros(kind))
    except BuildError as error:
        raise CompileError(kind, error) from error
    updates = {
        name: _launchable(library["update_kernel"], code) for code, name in enumerate(get_args(GradWrite))
    }
    return Kernels(
        owners=_launchable(library["owners_kernel"]),
        prepare=_launchable(library["prepare_kernel"]),
        update=updates.__getitem__,
        norm=_launchable(library["norm_kernel"]),
        decide=_launchable(library["decide_kernel"], int(options.skip_nonfinite)),
        update_grid=_GRID,
        norm_grid=_GRID,
        launcher_class=HostLauncher,
    )


def _macros(kind: BatchKind) -> dict[str, object]:
    storage = kind.storage
    dtypes = {name: str(dtype).removeprefix("torch.").upper() for name, dtype in kind.dtypes}
    return _LAYOUT | {
        "BLOCK": _GRID.block,
        "real": "double" if kind.arithmetic is torch.float64 else "float",
        "PARAM": dtypes[WEIGHT],
        "GRAD": dtypes[GRAD],
        "STATE": dtypes[storage.state_slots[0].key] if storage.state_slots else "NONE",
        "UPDATE": dtypes.get(UPDATE, "NONE"),
        "COUNT": dtypes.get(COUNT, "NONE"),
        "WEIGHT_FORMAT": storage.weight_format.name.upper(),
        "STATE_FORMAT": storage.state_format.name.upper(),
        "GREATEST_GRAD": storage.state_format.greatest_grad or 0,
        "STATES": len(storage.rule.states),
        "RULE": f'"{storage.rule.c_file}"',
    }


def _launchable(kernel: Any, *constants: int) -> Callable[[int, tuple[Any, ...]], None]:
    """The C function takes `constants`, the numbers of programs and of threads, and then `args`."""
    kernel.restype = None
    is_declared = False

    def launch(programs: int, args: tuple[Any, ...]) -> None:
        nonlocal is_declared
        # OpenMP's threads do not survive a fork, and a child that waited for them would hang.
        threads = torch.get_num_threads() if os.getpid() == _IMPORTING_PROCESS else 1
        values = *constants, programs, threads, *[arg if type(arg) is int else arg.data_ptr() for arg in args]
        if not is_declared:  # Every argument has 64 bits, where ctypes would assume 32.
            kernel.argtypes, is_declared = [ctypes.c_int64] * len(values), True
        kernel(*values)

    return launch
