"""Drop-in SGD, Adam, AdamW and Muon for PyTorch: Triton kernels on CUDA, a C kernel or tensor ops elsewhere.

`SGD`, `Adam`, `AdamW` and `Muon` replace their namesakes in `torch.optim`, and add clipping, low-memory
formats and a weight average. `MuonFactory` builds a `Muon` for a whole model, from the groups that
`muon_groups` makes and `explain_muon_groups` shows. `patch` puts the classes under torch's names,
`convert_state_dict` reads other libraries' checkpoints, and `functional` steps lists of tensors without an
optimizer object.
"""

from . import functional
from ._convert import convert_state_dict
from ._muon_groups.factory import MuonFactory
from ._muon_groups.groups import muon_groups
from ._muon_groups.table import explain_muon_groups
from ._patch import patch
from .adam import Adam, AdamW
from .muon import Muon
from .sgd import SGD

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Muon",
    "MuonFactory",
    "convert_state_dict",
    "explain_muon_groups",
    "functional",
    "muon_groups",
    "patch",
]
__version__ = "0.5.0"
