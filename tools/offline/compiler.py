"""Compile a launch for a GPU that is not there, and read its machine code."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from torch_ext_optim.bench.timing.recording import Launch

TARGETS = {
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\d\s+)?([^\s;]+)([^;]*);")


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
    is_amd = TARGETS[target].backend == "hip"  # A ROCm build of torch would not have passed `maxnreg`.
    keywords = {name: value for name, value in launch.keywords.items() if name != "maxnreg" or not is_amd}
    with mock.patch.object(triton.runtime.driver, "_active", _AbsentGpu(target)):
        return launch.kernel.warmup(*launch.signature, grid=(1,), **keywords)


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
    wide_path_instructions: int  # What a thread of a full, aligned block runs, on ordinary numbers.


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
    code = _INSTRUCTION.findall(dump)
    opcodes = [opcode for _, _, opcode, _ in code]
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
            for address, _, opcode, operands in code
        ),
        instructions=sum(opcode != "NOP" for opcode in opcodes),
        wide_path_instructions=_shortest_way_through_wide_accesses(dump),
    )


def _shortest_way_through_wide_accesses(dump: str) -> int:
    """The longer ways are those of exact division and roots for subnormal or infinite operands."""
    code = _INSTRUCTION.findall(dump)
    index_at = {int(address, 16): index for index, (address, *_) in enumerate(code)}

    def following(index: int) -> list[int]:
        _, predicate, opcode, operands = code[index]
        ways = [index_at[int(operands.split()[-1], 16)]] if opcode.startswith("BRA") else []
        leaves = opcode.startswith(("BRA", "EXIT", "RET")) and not predicate and "P" not in operands
        return ways if leaves or index + 1 == len(code) else [*ways, index + 1]

    def distance(start: int, goals: set[int]) -> int | None:
        steps, front, seen = 0, {start}, {start}
        while front and not front & goals:
            front = {way for index in front for way in following(index)} - seen
            steps, seen = steps + 1, seen | front
        return steps if front else None

    wide = [index for index, (_, _, opcode, _) in enumerate(code) if _is_wide(opcode)]
    legs = [distance(start, {goal}) for start, goal in pairwise([0, *wide])]
    exits = {index for index, (_, _, opcode, _) in enumerate(code) if opcode.startswith("EXIT")}
    return sum(filter(None, [*legs, distance(wide[-1], exits)])) + 1 if wide else 0


def _is_wide(opcode: str) -> bool:
    return opcode.startswith(("LDG", "STG")) and ".128" in opcode
