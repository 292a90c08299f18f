"""Turn other libraries' checkpoints into `torch.optim`'s layout, without importing those libraries."""

import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, Literal

from . import apex, bitsandbytes, flashoptim, optimi, torch_optim, torchao
from .base import Reader
from .gaps import Gaps, gaps_of, stand_ins_among, with_gaps
from .joining import Converted, join
from .other_muons import refuse_other_muons
from .packing import pack_moments
from .parsing import Group, reading, split_groups
from .record import record_of, with_record

_FOREIGN = (bitsandbytes.READER, flashoptim.READER, optimi.READER, torchao.READER, apex.DEEPSPEED, apex.APEX)


def convert_state_dict(
    state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]], *, state_bits: Literal[8] | None = None
) -> dict[str, Any]:
    """Convert an optimizer's checkpoint to `torch.optim`'s layout, which loads here or into torch.

    It reads the Adam, AdamW and SGD checkpoints of bitsandbytes, torchao, optimi, FlashOptim, Apex and
    DeepSpeed, which need not be installed. It also unpacks this package's 8-bit state, and copies a
    checkpoint that has torch's layout already, Muon's included. Quantised moments come back as fp32, on the
    device that they were on. A hyperparameter that the library did not save is left to the optimizer that
    loads the result. One warning for each checkpoint lists whatever could not be carried over.

    Given a list of checkpoints, it joins their param groups in that order. Beside Muon's groups, Adam's get
    `use_muon=False`, so that a run with two optimizers can go on in one `torch_ext_optim.Muon`.

    Args:
        state_dict: what an optimizer's `state_dict()` returned, or a list of those. It is left as it is.
        state_bits: 8 packs Adam's moments, except in a param group that has another "state_bits". Only
            `torch.distributed.checkpoint` needs that, since `load_state_dict` packs moments itself.

    Returns:
        A new state dict, which shares no memory with `state_dict`.

    Raises:
        ValueError: the checkpoint is malformed, its layout is unknown, or it is another algorithm's, such
            as Lion's, or another library's Muon. The message names the param group or the parameter.

    Example:
        >>> saved = torch.load("optimizer.pt", map_location="cpu")  # Of bitsandbytes.optim.AdamW8bit.
        >>> optimizer = torch_ext_optim.AdamW(model.parameters(), state_bits=8)
        >>> optimizer.load_state_dict(torch_ext_optim.convert_state_dict(saved))
    """
    if state_bits not in (8, None):
        raise ValueError(f"state_bits must be 8 or None, not {state_bits!r}. Loading converts to any other")
    if isinstance(state_dict, list | tuple):
        parts, notes = [], list[str]()
        for index, checkpoint in enumerate(state_dict):
            with reading(f"Cannot join checkpoint {index}"):
                parts.append(_convert(checkpoint))
        groups, extras, record, gaps = join(parts, notes)
        _warn_of(notes, "these runs", stacklevel=2)
    else:
        groups, extras, record, gaps = _convert(state_dict)
    if state_bits:
        pack_moments(groups)
    states = {saved_id: state for group in groups for saved_id, state in group.states.items()}
    converted = {"state": states, "param_groups": [group.options for group in groups], **extras}
    return with_gaps(with_record(converted, record), gaps)


def _convert(state_dict: Any) -> Converted:
    groups, unlisted = split_groups(state_dict)
    refuse_other_muons(groups)
    if unlisted:
        raise ValueError(f"Cannot convert the state under {next(iter(unlisted))!r}: no param group lists it")
    reader = _find_reader((*_FOREIGN, torch_optim.READER), groups)
    if reader is None:
        options = sorted({str(key) for group in groups for key in group.options})
        state = sorted({str(key) for group in groups for key in group.state_keys})
        raise ValueError(f"This checkpoint's layout is unknown: its groups have {options}, its state {state}")
    groups = [Group(deepcopy(options), states) for options, states in _read_groups(reader, groups)]
    extras = {key: value for key, value in state_dict.items() if key not in ("state", "param_groups")}
    gaps = gaps_of(state_dict)
    gaps.stand_ins.update(stand_ins_among(groups, reader.ambiguous_keys))
    return Converted(groups, *deepcopy((extras, record_of(state_dict), gaps)))


def groups_to_load(groups: list[Group], gaps: Gaps, live_groups: list[dict[str, Any]]) -> list[Group]:
    """The groups for `load_state_dict`. Another library's gain the keys of torch's that they lack.

    Raises ValueError if the checkpoint's state needs converting first, or is another library's Muon's.
    """
    refuse_other_muons(groups)
    if reader := _find_reader(_FOREIGN, groups):
        if not all(map(reader.loads_as_it_is, groups)):
            raise ValueError(
                f"This checkpoint has {reader.library}'s layout. "
                "Load torch_ext_optim.convert_state_dict(state_dict) instead."
            )
        converted = _read_groups(reader, [Group(group.options, {}) for group in groups])
        groups = [Group(old.options | new.options, old.states) for old, new in zip(groups, converted)]
        gaps = gaps._replace(stand_ins=stand_ins_among(groups, reader.ambiguous_keys))
    return gaps.filled(groups, live_groups)


def _find_reader(readers: tuple[Reader, ...], groups: list[Group]) -> Reader | None:
    """The first reader that recognises any of the groups. It then reads them all."""
    return next((reader for reader in readers if any(map(reader.recognises, groups))), None)


def _read_groups(reader: Reader, groups: list[Group]) -> list[Group]:
    notes: list[str] = []
    converted = []
    for number, group in enumerate(groups):
        with reading(f"Cannot convert param group {number} of this {reader.library} checkpoint"):
            converted.append(reader.read(group, notes))
    _warn_of(notes, f"this {reader.library} run", stacklevel=4)
    return converted


def _warn_of(notes: list[str], runs: str, stacklevel: int) -> None:
    """Give one warning that lists what could not be carried over."""
    if notes:
        lines = "".join(f"\n- {note}" for note in dict.fromkeys(notes))
        warnings.warn(f"Not all of {runs} can be carried over:{lines}", stacklevel=stacklevel + 1)
