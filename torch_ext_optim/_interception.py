"""Whether tensor ops now do anything but compute."""

import torch
from torch._C import DispatchKey, DispatchKeySet

_ORDINARY = (
    DispatchKeySet(DispatchKey.BackendSelect) | DispatchKeySet(DispatchKey.ADInplaceOrView)
).raw_repr()


def ops_are_intercepted() -> bool:
    """True under a dispatch mode, a `torch.func` transform or a tracer.

    Tensors made then may be fakes or wrappers, so none may be kept for later steps.
    """
    return bool(torch._C._dispatch_tls_local_include_set().raw_repr() & ~_ORDINARY)
