"""Block size, warps and cache hints.

`tools.tune` chooses them offline, since autotuning would apply the update once for each trial.
"""

import json
from pathlib import Path
from typing import Any

from ..._state.slots import GRAD, WEIGHT
from ..interface import BatchKind

SETTINGS_FILE = Path(__file__).with_name("launch_settings.json")
SETTINGS: dict[str, Any] = json.loads(SETTINGS_FILE.read_text())
_UNTUNED = {"block": 1024, "warps": 4, "hints": 0}


def settings_key(kind: BatchKind) -> str:
    """The key into `launch_settings.json`: the tensors' element size in bytes, "stochastic" or "mixed"."""
    dtypes = dict(kind.dtypes)
    sizes = {dtypes[name].itemsize for name in (WEIGHT, GRAD, *(slot.key for slot in kind.storage.slots))}
    if dtypes[WEIGHT].itemsize == 8:
        return "8"
    if kind.storage.stochastic and sizes == {2} and not kind.storage.weight_slots:
        return "stochastic"
    return str(sizes.pop()) if len(sizes) == 1 and not kind.storage.weight_slots else "mixed"


def update_settings(kind: BatchKind) -> dict[str, int]:
    return dict(SETTINGS.get(kind.storage.rule.name, {}).get(settings_key(kind), _UNTUNED))
