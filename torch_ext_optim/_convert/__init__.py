"""Turn other libraries' checkpoints into `torch.optim`'s layout, without importing those libraries."""

import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from . import apex, bitsandbytes, flashoptim, optimi, torch_optim, torchao
from .base import Reader
from .joining import join
from .other_muons import refuse_other_muons
from .parsing import Group, check_is_dict, reading, split_groups

_FOREIGN = (bitsandbytes.READER, flashoptim.READER, optimi.READER, torchao.READER, apex.DEEPSPEED, apex.APEX)


def convert_state_dict(state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Convert an optimizer's checkpoint to `torch.optim`'s layout, which loads here or into torch.

    It reads the Adam, AdamW and SGD checkpoints of bitsandbytes, torchao, optimi, FlashOptim, Apex and
    DeepSpeed, which need not be installed. It also unpacks this package's 8-bit state, and copies a
    checkpoint that has torch's layout already, Muon's included. Quantised moments come back as fp32, on the
    device that they were on. One warning for each checkpoint lists whatever could not be carried over.

    Given a list of checkpoints, it joins their param groups in that order. Beside Muon's groups, Adam's get
    `use_muon=False`, so that a run with two optimizers can go on in one `torch_ext_optim.Muon`.

    Args:
        state_dict: what an optimizer's `state_dict()` returned, or a list of those. It is left as it is.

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
    if not isinstance(state_dict, list | tuple):
        return _convert(state_dict)
    if not state_dict:
        raise ValueError("Expected an optimizer's state_dict(), not a list that is empty")
    all_groups = []
    for index, checkpoint in enumerate(state_dict):
        check_is_dict(checkpoint)
        with reading(f"Cannot join checkpoint {index}"):
            all_groups += split_groups(checkpoint)[0]
    beside_muon = any(torch_optim.rule_of(group.options) == "Muon" for group in all_groups)
    converted = []
    for index, checkpoint in enumerate(state_dict):
        with reading(f"Cannot join checkpoint {index}"):
            converted.append(_convert(checkpoint, beside_muon))
    return join(converted)


def _convert(state_dict: Any, beside_muon: bool = False) -> dict[str, Any]:
    groups, unlisted = split_groups(state_dict)
    refuse_other_muons(groups)
    if unlisted:
        raise ValueError(f"Cannot convert the state under {next(iter(unlisted))!r}: no param group lists it")
    reader = _find_reader((*_FOREIGN, torch_optim.READER), groups)
    if reader is None:
        options = sorted({str(key) for group in groups for key in group.options})
        state = sorted({str(key) for group in groups for key in group.state_keys})
        raise ValueError(f"This checkpoint's layout is unknown: its groups have {options}, its state {state}")
    converted = _read_groups(reader, groups, beside_muon)
    return {
        "state": {key: state for group in converted for key, state in group.states.items()},
        "param_groups": [deepcopy(group.options) for group in converted],
        **{key: deepcopy(value) for key, value in state_dict.items() if key not in ("state", "param_groups")},
    }


def options_to_load(groups: list[Group]) -> list[dict[str, Any]]:
    """Each group's options for `load_state_dict`. Another library's gain the keys of torch's that they lack.

    Raises ValueError if the checkpoint's state needs converting first, or is another library's Muon's.
    """
    refuse_other_muons(groups)
    reader = _find_reader(_FOREIGN, groups)
    if reader is None:
        return [group.options for group in groups]
    if not all(map(reader.loads_as_it_is, groups)):
        raise ValueError(
            f"This checkpoint has {reader.library}'s layout. "
            "Load torch_ext_optim.convert_state_dict(state_dict) instead."
        )
    converted = _read_groups(reader, [Group(group.options, {}) for group in groups])
    return [new.options | old.options for new, old in zip(converted, groups)]


def _find_reader(readers: tuple[Reader, ...], groups: list[Group]) -> Reader | None:
    """The first reader that recognises any of the groups. It then reads them all."""
    return next((reader for reader in readers if any(map(reader.recognises, groups))), None)


def _read_groups(reader: Reader, groups: list[Group], beside_muon: bool = False) -> list[Group]:
    """Convert every group, and give one warning that lists what could not be carried over."""
    notes: list[str] = []
    converted = []
    for number, group in enumerate(groups):
        with reading(f"Cannot convert param group {number} of this {reader.library} checkpoint"):
            converted.append(reader.read(group, notes))
    for group in converted if beside_muon else ():  # There, no choice of class is left to settle the decay.
        if not reader.saves_decoupling or torch_optim.predates_decoupling_key(group.options):
            if group.options["weight_decay"]:
                notes.append("Beside Muon's groups, the weight decay is taken to be decoupled, as in AdamW.")
            group.options["decoupled_weight_decay"] = True
    if notes:
        lines = "".join(f"\n- {note}" for note in dict.fromkeys(notes))
        warnings.warn(f"Not all of this {reader.library} run can be carried over:{lines}", stacklevel=4)
    return converted
