"""What each stage runs."""

import importlib.util
import json
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from torch_ext_optim.bench.output.files import write_json
from torch_ext_optim.bench.timing import contenders
from torch_ext_optim.bench.timing.machine import usable_cores

from .stage import Stage

_BENCH = (sys.executable, "-m", "torch_ext_optim.bench")
_SHARED_CARD_TEST = "tests/muon/test_muon_ranks.py::test_two_gloo_ranks_that_share_a_gpu"
_SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")

# For each result file, the benchmark's arguments, and the small workload that a rehearsal uses instead.
# Cases run in the order given, so a stage that runs out of time already has AdamW's.
BENCHMARKS = {
    "core": ("--optimizers AdamW SGD Adam --without 'ours foreach' 'torch foreach'", "3x64"),
    "peers": ("--suite peers --workloads gpt2 lora --rounds 5", "3x64"),
    "memory": ("--suite memory --rounds 5", "3x64"),
    "training": ("--suite training --workloads large transformer lora --peers --rounds 5", "lora --batch 1"),
    "muon": (
        "--suite muon --workloads gpt2 lora --modes fp32 low-memory dtensor --peers --rounds 5",
        "3x16x32",
    ),
    # Without peers: at this size, the `torch.compile` rival alone would take half of the stage.
    "muon-1b": (
        "--suite muon --workloads llama --modes fp32 bf16 --rounds 5 --without 'ours foreach'",
        "3x16x32",
    ),
    "muon-training": (
        "--suite training --optimizers Muon --workloads large --modes clip --rounds 5",
        "lora --batch 1",
    ),
    "unsteady": ("--suite unsteady", "ten-tensors"),
    "sharded": ("--suite sharded", "3x64"),
    "sweep": ("--suite sweep", "3x64"),
}


@dataclass(frozen=True)
class Choices:
    """What the command line asked for."""

    rehearse: bool
    tests: Sequence[str]
    without: Sequence[str]

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.rehearse else "cuda")

    def processes(self, gibibytes_each: int) -> int:
        """How many processes can share the GPU: one for each core, as far as its memory allows."""
        if self.rehearse:
            return 1
        room = torch.cuda.get_device_properties(self.device).total_memory // (gibibytes_each << 30)
        return max(1, min(room, usable_cores()))


def _tests(stage: Stage, choices: Choices) -> None:
    """Runs the tests with the `gpu` marker, which tests/support/gpu_tests.py sets and puts in order."""
    # Verbose, so that the log has each outcome even if pytest has to be killed.
    command = [sys.executable, "-m", "pytest", "-v", "--continue-on-collection-errors"]
    if importlib.util.find_spec("xdist") and not choices.rehearse:
        # By default xdist hands out long runs of tests, which would queue the first ones on one worker.
        command += ["-n", str(choices.processes(gibibytes_each=2)), "--maxschedchunk", "4"]
    selection = choices.tests or ["-m", "gpu"]
    stage.run("pytest", [*command, f"--junitxml={stage.folder / 'tests.xml'}", *selection])


def _muon_ranks(stage: Stage, choices: Choices) -> None:
    """NCCL needs a card for each rank. Over gloo two can share one, so Muon's exchange gets CUDA tensors."""
    stage.run("pytest", [sys.executable, "-m", "pytest", "-v", _SHARED_CARD_TEST])


def _sanitize(stage: Stage, choices: Choices) -> None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if program is None:
        stage.record("compute-sanitizer", "is not installed", required=False)
        return
    # Inside the caching allocator's large blocks, a stray access would look valid.
    env = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", **({"TRITON_INTERPRET": "1"} if choices.rehearse else {})}
    target = [sys.executable, "-m", "tools.gpu.every_kernel", "--device", choices.device.type]
    for tool in _SANITIZER_TOOLS[: 1 if choices.rehearse else None]:
        stage.run(tool, [program, "--tool", tool, "--error-exitcode", "1", *target], env)


def _bench_command(name: str, choices: Choices, without: Sequence[str] = ()) -> list[str]:
    arguments, small = map(shlex.split, BENCHMARKS[name])
    if choices.rehearse:
        # That row exists only on a GPU.
        arguments = ["torch foreach" if word == "ours foreach" else word for word in arguments]
        arguments += ["--device", "cpu", "--rounds", "2", "--workloads", *small]
    if without := [*choices.without, *without]:
        arguments += ["--without", *without]
    return [*_BENCH, *arguments]


def _fresh_file(stage: Stage, name: str) -> Path:
    """A job that dies early must not leave an older run's results standing for its own."""
    path = stage.folder / f"gpu-{name}.json"
    path.unlink(missing_ok=True)
    return path


def _bench(names: Sequence[str], stage: Stage, choices: Choices) -> None:
    for name in names:
        stage.run(name, [*_bench_command(name, choices), "--json", _fresh_file(stage, name)])


def _peers_of(name: str, device: torch.device) -> list[contenders.Contender]:
    """The other libraries' rows in that benchmark."""
    if name not in ("peers", "muon"):
        return contenders.eight_bit_peers()
    kind = "Muon" if name == "muon" else "AdamW"
    return [peer for peer in contenders.peer_contenders(device) if kind in peer.kinds]


def _bench_with_peers(name: str, stage: Stage, choices: Choices) -> None:
    """Each peer first runs alone, since a crash, a hang or a bad access to the GPU takes its process down.

    That also fills the compilers' caches. The peers that survived then take turns in one process.
    """
    device = choices.device
    peers = [c.name for c in _peers_of(name, device) if c.runs_on(device) and c.name not in choices.without]
    reserve = 0.6 * stage.seconds_left()

    def try_alone(peer: str) -> str:
        command = [*_bench_command(name, choices), "--rounds", "2", "--only", peer]
        return stage.run(f"{peer} alone", command, reserve=reserve, required=False)

    with ThreadPoolExecutor(choices.processes(gibibytes_each=7)) as pool:
        outcomes = dict(zip(peers, pool.map(try_alone, peers)))
    failures = {peer: f"alone, it {outcome}" for peer, outcome in outcomes.items() if outcome != "passed"}
    path = _fresh_file(stage, name)
    stage.run(name, [*_bench_command(name, choices, list(failures)), "--json", path])
    if path.exists():
        write_json({**json.loads(path.read_text()), "left_out": failures}, path)


def _tune(rules: Sequence[str], stage: Stage, choices: Choices) -> None:
    command = [sys.executable, "-m", "tools.tune", "--kernels"]
    command += [f"{rules[0]} 8", "--rehearse"] if choices.rehearse else rules
    stage.run(rules[0], [*command, "--json", _fresh_file(stage, f"tune-{rules[0]}")])


STAGES: dict[str, Callable[[Stage, Choices], None]] = {
    "tests": _tests,
    "muon-ranks": _muon_ranks,
    "sanitize": _sanitize,
    "bench-steps": partial(_bench, ["core"]),
    "bench-memory": partial(_bench_with_peers, "memory"),
    "bench-training": partial(_bench_with_peers, "training"),
    "bench-peers": partial(_bench_with_peers, "peers"),
    "bench-muon": partial(_bench_with_peers, "muon"),
    "bench-muon-1b": partial(_bench, ["muon-1b"]),
    "bench-muon-training": partial(_bench, ["muon-training"]),
    "bench-unsteady": partial(_bench, ["unsteady", "sharded", "sweep"]),
    "tune-adam": partial(_tune, ["adam"]),
    "tune-sgd": partial(_tune, ["sgd", "norm"]),
}
# When each stage is stopped. Any one stage fits in ten minutes, and so do the two that matter most together.
SECONDS = {**dict.fromkeys(STAGES, 460), "tests": 245, "bench-steps": 265}
