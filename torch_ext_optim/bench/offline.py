"""Run the Triton backend's host code with no GPU, and compile the launches that it makes."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from .._backends import triton as backend
from .._backends.interpreter import InterpreterLink

TARGETS = {
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


@dataclass(eq=False)
class Launch:
    kernel: Any
    programs: int
    args: tuple[Any, ...]
    keywords: dict[str, Any]


@contextmanager
def recorded_launches() -> Iterator[list[Launch]]:
    """Within this, `backend="triton"` takes CPU tensors, and its launches are listed but not run."""
    launches: list[Launch] = []

    class RecordingLink(InterpreterLink):
        def bind(
            self,
            kernel: Any,
            programs: int,
            args: tuple[Any, ...],
            constants: dict[str, Any],
            options: dict[str, Any],
        ) -> Callable[..., None]:
            launch = Launch(kernel, programs, args, {**constants, **options})
            return lambda *args: launches.append(launch)

    with mock.patch.multiple(backend, link_to=RecordingLink, obstacle=lambda device: None):
        yield launches


class _AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, target: str) -> None:
        self._target = target

    def get_current_device(self) -> str:
        return self._target  # Triton keeps a cache of compiled kernels under this key.

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> Any:
        return TARGETS[self._target]


def compile_for(target: str, launch: Launch) -> Any:
    """Exactly what the launch would compile to on that GPU. Needs a process without TRITON_INTERPRET."""
    with mock.patch.object(triton.runtime.driver, "_active", _AbsentGpu(target)):
        return launch.kernel.warmup(*launch.args, grid=(launch.programs,), **launch.keywords)


@dataclass
class MachineCode:
    """What a kernel's SASS shows."""

    registers: int
    spilled_bytes: int
    wide_loads: int
    wide_stores: int
    fp64_instructions: int
    loops: int
    instructions: int


def inspect_cubin(compiled: Any) -> MachineCode:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", str(cubin)]
        nvdisasm_folder = str(Path(triton.knobs.nvidia.nvdisasm.path).parent)
        dump = subprocess.check_output(
            command, text=True, stderr=subprocess.PIPE, env={"PATH": nvdisasm_folder}
        )
    usage = {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", dump)}
    code = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d\s+)?(\S+)([^;]*);", dump)
    opcodes = [opcode for _, opcode, _ in code]
    return MachineCode(
        registers=usage["REG"],
        spilled_bytes=usage["STACK"] + usage["LOCAL"],
        wide_loads=sum(opcode.startswith("LDG") and ".128" in opcode for opcode in opcodes),
        wide_stores=sum(opcode.startswith("STG") and ".128" in opcode for opcode in opcodes),
        fp64_instructions=sum(
            bool(re.match(r"D(ADD|MUL|FMA|SETP)|\w2\w\S*\.F64", opcode)) for opcode in opcodes
        ),
        loops=sum(
            opcode.startswith("BRA") and int(operands.split()[-1], 16) < int(address, 16)
            for address, opcode, operands in code
        ),
        instructions=sum(opcode != "NOP" for opcode in opcodes),
    )
