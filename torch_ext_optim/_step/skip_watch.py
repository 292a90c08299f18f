"""Warn when most steps are being skipped. The host asks the device for copies, and never waits for them."""

import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from .measurements import Measurement
from .request import Request

_WINDOW = 10  # Steps between two looks at the count. A window is bad if most of its steps were skipped.
# Steps in bad windows before a warning. A GradScaler's first overflows are normal, but each halves its scale.
_PATIENCE_WITH_SCALER = 40
_MOST_NAMES = 8


class _Evidence(NamedTuple):
    """What one step can tell about the cause."""

    skip: Tensor
    measurement: Measurement | None
    names: dict[int, str]  # By position.


class _Look(NamedTuple):
    """Copies of one step's tensors on the host. They hold their values once all the events have passed."""

    steps: int
    skipped: Tensor
    evidence: _Evidence | None  # Asked for only when a warning is due.
    events: list[torch.Event]


class SkipWatch:
    """Warns once for each run of bad windows."""

    def __init__(self) -> None:
        self._steps = 0
        self._steps_seen = self._skipped_seen = 0  # At the end of the last window.
        self._bad_steps = self._bad_skipped = 0  # In the present run of bad windows.
        self._has_warned = False
        self._look: _Look | None = None

    def follow(
        self, skipped: Tensor, skip: Tensor, measurement: Measurement | None, request: Request, scaled: bool
    ) -> None:
        """Call for each step that may be skipped, once `skipped` counts it."""
        self._steps += 1
        if self._look is None:
            is_due = not self._has_warned and self._bad_steps >= (
                _PATIENCE_WITH_SCALER if scaled else _WINDOW
            )
            if not is_due and self._steps - self._steps_seen < _WINDOW:
                return
            devices = {tensor.device for tensor in (skipped, *(measurement.tensors() if measurement else ()))}
            if not all(map(_can_be_watched, devices)):
                return
            evidence = _ask_for_evidence(skip, measurement, request) if is_due else None
            self._look = _Look(self._steps, _to_host(skipped), evidence, _events_on(devices))
        if all(event.query() for event in self._look.events):
            look, self._look = self._look, None
            self._judge(look)

    def _judge(self, look: _Look) -> None:
        if look.evidence and look.evidence.skip:
            self._has_warned = True
            warnings.warn(
                f"The optimizer keeps skipping: {self._bad_skipped} of {self._bad_steps} recent steps "
                f"changed nothing. {_cause(look.evidence)}",
                stacklevel=2,
            )
        steps, skipped = look.steps - self._steps_seen, int(look.skipped) - self._skipped_seen
        if steps < _WINDOW:
            return
        self._steps_seen, self._skipped_seen = look.steps, self._skipped_seen + skipped
        if 2 * skipped > steps:
            self._bad_steps, self._bad_skipped = self._bad_steps + steps, self._bad_skipped + skipped
        else:
            self._bad_steps, self._bad_skipped, self._has_warned = 0, 0, False


def _ask_for_evidence(skip: Tensor, measurement: Measurement | None, request: Request) -> _Evidence:
    if measurement is not None:
        measurement = measurement.with_tensors(list(map(_to_host, measurement.tensors())))
    names = {position: request.describe(position) for position in request.positions}
    return _Evidence(_to_host(skip), measurement, names)


def _cause(evidence: _Evidence) -> str:
    if evidence.measurement is None:
        return "The GradScaler finds inf or NaN gradients. To learn which, pass skip_nonfinite=True."
    norms = evidence.measurement.squared_norms()
    names = [evidence.names[position] for position, norm in norms.items() if not math.isfinite(norm)]
    if not names:
        return "This rank's gradients are finite, so see the other ranks' warnings."
    more = f", and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return f"These parameters have an inf or NaN gradient: {', '.join(names[:_MOST_NAMES])}{more}."


def _can_be_watched(device: torch.device) -> bool:
    """Only the CPU and torch's accelerator can tell, without waiting, that a copy has arrived."""
    return device.type == "cpu" or device.type == getattr(
        torch.accelerator.current_accelerator(), "type", None
    )


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True, copy=True)


def _events_on(devices: set[torch.device]) -> list[torch.Event]:
    return [
        torch.accelerator.current_stream(device).record_event() for device in devices if device.type != "cpu"
    ]
