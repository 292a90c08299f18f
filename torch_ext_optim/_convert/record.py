"""What a checkpoint says about its run beyond torch's layout.

The record is the `_metadata` attribute of the state dict, as in a module's. So it adds no key that a strict
distributed load would miss, and torch ignores it. Whatever rebuilds the dict drops the record.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

_KEY = "torch_ext_optim"


class Record(NamedTuple):
    options: dict[str, Any]  # Those that the run had stated or loaded.
    counts: dict[Any, Any]  # By parameter's id, the step counts for which torch's state has no key.
    blank_momentum: bool = False  # The momentum buffers have seen no gradient yet.
    had_shard_group: bool = False  # The norm was summed over ranks that only the program can name.


def with_record(state_dict: Mapping[str, Any], record: Record | None) -> dict[str, Any]:
    if record is None:
        return dict(state_dict)
    recorded: Any = OrderedDict(state_dict)
    recorded._metadata = {_KEY: record._asdict()}
    return recorded


def record_of(state_dict: Any) -> Record | None:
    fields = getattr(state_dict, "_metadata", {}).get(_KEY)
    if fields is None:
        return None
    try:
        record = Record(**fields)
        return record._replace(options=dict(record.options), counts=dict(record.counts))
    except (TypeError, ValueError) as error:
        raise ValueError(f"The checkpoint's _metadata is damaged, or from a later version: {error}") from None
