"""List a step's launches without running them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

from ..._backends.triton import launchers


@dataclass(eq=False)
class Launch:
    kernel: Any
    signature: tuple[Any, ...]
    keywords: dict[str, Any]


@contextmanager
def recorded_launches() -> Iterator[list[Launch]]:
    """Within this, a new optimizer with `backend="triton"` takes CPU tensors, and its launches are listed."""
    launches: list[Launch] = []

    class Recorder(launchers.Launcher):
        def compile(self, variant: launchers.Variant) -> Launch:
            return Launch(variant.kernel, variant.signature, variant.constants | variant.options)

        def launch(self, compiled: Launch, programs: int, *args: Any) -> None:
            launches.append(compiled)

    with mock.patch.multiple(launchers, launcher_class=lambda device: Recorder, obstacle=lambda device: None):
        yield launches
