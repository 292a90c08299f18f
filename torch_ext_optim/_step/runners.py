"""Make the runners for a kind of batch, on the path that the router chose for it."""

from functools import partial

from .._backends.interface import BatchKind, MakeRunner
from .._backends.native import kernels as native_kernels
from .._backends.tables.runner import TableRunner
from .._backends.tensor_ops import runner as tensor_ops_runner
from .._options import Options
from .._routing import KERNEL_PATHS
from .router import triton_module


def runner_maker(kind: BatchKind, options: Options) -> MakeRunner:
    """Compiles what batches of this kind need. A step and `explain()` both learn here whether that works.

    A `CompileError`, whether from here or from a runner's `stage`, must carry this same `kind`.
    """
    if kind.path not in KERNEL_PATHS:
        return tensor_ops_runner.runner_maker(kind)
    backend = triton_module("kernels") if kind.path == "triton" else native_kernels
    kernels = backend.compile_kernels(kind, options)
    kernels.update("zero" if options.zero_grads else "keep")  # Triton builds this kernel only on demand.
    return partial(TableRunner, kernels, kind, options)
