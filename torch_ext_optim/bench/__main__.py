"""Time this package beside torch.optim and its peers, in turns within one run."""

import argparse
import functools
import importlib
import importlib.util
import runpy
import shlex
import sys
from pathlib import Path
from typing import Any

import torch

from . import processes
from .output import text
from .output.files import write_json
from .suites import SUITES, Run
from .timing.contenders import OPTIMIZERS
from .timing.machine import choose_device
from .timing.models import CONTEXT, MAX_BATCH, MODELS, shipped_model
from .timing.modes import MODES, TRAINING_MODES
from .timing.training import check_loss, model_device
from .timing.workloads import (
    MAX_ELEMENTS,
    MAX_TENSORS,
    WORKLOADS,
    model_shapes,
    model_workload,
    named_workload,
)

_PROGRAM = "python -m torch_ext_optim.bench"
_SUITE_HELP = (
    "core (default): the step beside torch's; training: whole training steps and their peak memory; "
    "muon (default for --optimizers Muon): its step on small workloads; "
    "peers: beside other libraries; memory: the low-memory steps; sweep: by tensor count and size; "
    "sharded: on DTensors, as under FSDP2; unsteady: when tensors move or come and go; "
    "host: the Triton path's Python time in the unsteady cases"
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=_PROGRAM, description=__doc__)
    add = parser.add_argument
    add("--suite", choices=SUITES, help=_SUITE_HELP)
    add(
        "--workloads",
        nargs="+",
        metavar="NAME",
        help=f"{', '.join(WORKLOADS)}, blockWIDTH, COUNTxSIZE or COUNTxROWSxCOLUMNS, "
        f"up to {MAX_TENSORS:,} tensors and {MAX_ELEMENTS:,} parameters; "
        f"for training: {', '.join(MODELS)}; or unsteady cases",
    )
    add(
        "--model",
        metavar="MODULE:NAME",
        help="your own model, or a function that makes it; MODULE may be a .py file",
    )
    add("--loss", metavar="MODULE:NAME", help="a function from that model to its loss: times whole training")
    add("--overrides", metavar="MODULE:NAME", help="your dict of overrides for muon_groups, with --model")
    add(
        "--batch",
        type=int,
        help=f"up to {MAX_BATCH:,} sequences of {CONTEXT} tokens, for the models that ship",
    )
    add("--optimizers", nargs="+", choices=OPTIMIZERS, help="the rules to time, in this order")
    add(
        "--modes",
        nargs="+",
        choices=MODES | TRAINING_MODES,
        metavar="MODE",
        help=f"the kinds of step to time, in this order: {', '.join(MODES)}; "
        f"for training: {', '.join(TRAINING_MODES)}",
    )
    add("--peers", action="store_true", help="add other libraries to any suite that has them")
    names: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "CONTENDER"}
    add("--without", **names, help="rows to leave out, such as torch.compile, which is slow to start")
    add("--only", **names, help="the only rows to time, such as ours and 'torch fused'")
    add("--device", help="default: cuda if there is one, otherwise cpu; with --loss, the model's own")
    add("--rounds", type=int, default=7, help="turns that each contender gets (default: 7)")
    add(
        "--processes",
        type=int,
        default=1,
        metavar="COUNT",
        help="repeat the run in this many processes, one after another, and give medians and ranges",
    )
    add("--json", type=Path, metavar="FILE", help="write the results, with hardware and versions")
    add("--chart", type=Path, metavar="FILE", help="draw the results (needs matplotlib)")
    return parser


class _UserCode:
    """Finds MODULE:NAME, and runs each file once."""

    def __init__(self) -> None:
        self._run_file = functools.cache(runpy.run_path)

    def find(self, reference: str) -> Any:
        source, _, name = reference.rpartition(":")
        if not source:
            raise ValueError(f"Expected MODULE:NAME, not {reference!r}")
        members = self._run_file(source) if source.endswith(".py") else vars(importlib.import_module(source))
        if name not in members:
            raise ValueError(f"{source} defines no {name}")
        return members[name]

    def model(self, reference: str) -> Any:
        model = self.find(reference)
        is_factory = isinstance(model, type) or (callable(model) and not hasattr(model, "parameters"))
        return model() if is_factory else model


def _check_combination(args: argparse.Namespace, suite: str) -> None:
    training, unsteady = suite == "training", suite in ("unsteady", "host")
    for flag, is_unused in {
        "modes": unsteady,
        "model": unsteady,
        "peers": unsteady,
        "loss": not training,
        "batch": not training,
    }.items():
        if is_unused and getattr(args, flag):
            chosen_by = "--loss" if args.loss and training else f"--suite {suite}"
            raise ValueError(f"--{flag} does not go with {chosen_by}")
    if training and bool(args.model) != bool(args.loss):
        raise ValueError("To train your own model, give both --model and --loss")
    if args.overrides and not args.model:
        raise ValueError(f"--overrides {args.overrides} needs a --model, whose names its patterns match")
    if args.batch is not None and not 1 <= args.batch <= MAX_BATCH:
        raise ValueError(f"--batch must be from 1 to {MAX_BATCH:,}, not {args.batch}")
    if args.processes < 1:
        raise ValueError(f"--processes must be at least 1, not {args.processes}")
    if suite == "host" and (args.device or "cpu") != "cpu":
        raise ValueError(f"--suite host runs on the CPU, not on {args.device}")


def _default_suite(args: argparse.Namespace) -> str:
    if args.loss:
        return "training"
    return "muon" if args.optimizers == ["Muon"] else "core"


def _plan(args: argparse.Namespace) -> Run:
    name = args.suite or _default_suite(args)
    _check_combination(args, name)
    suite, user_code = SUITES[name], _UserCode()
    device = choose_device("cpu" if name == "host" else args.device)
    model = user_code.model(args.model) if args.model else None
    overrides = user_code.find(args.overrides) if args.overrides else None
    if args.loss:
        if not isinstance(model, torch.nn.Module):
            raise ValueError(f"{args.model} must be a torch.nn.Module, or make one")
        model_shapes(model)  # Refuses a model with nothing to train.
        device = model_device(model.to(device) if args.device else model)
    run = Run(device, args.rounds, args.peers or suite.peers, args.without, args.only)
    # A name that is given twice is timed once.
    workloads = list(dict.fromkeys(args.workloads or (() if args.model else suite.workloads)))
    kinds = list(dict.fromkeys(args.optimizers or suite.optimizers))
    modes = list(dict.fromkeys(args.modes or suite.modes))
    if name == "training":
        for workload in workloads:
            run.add_training(workload, *shipped_model(workload, device, args.batch), kinds, modes)
        if model is not None:
            loss = user_code.find(args.loss)
            check_loss(model, loss)
            run.add_training(args.model, model, loss, kinds, modes, overrides)
    elif name in ("unsteady", "host"):
        run.add_unsteady(workloads, kinds, host=name == "host")
    else:
        by_name = {workload: named_workload(workload) for workload in workloads}
        if model is not None:
            by_name[args.model] = model_workload(model, "Muon" in kinds, overrides)
        run.add_steps(by_name, kinds, modes, brief=not (args.optimizers or args.modes))
    return run


def _without(argv: list[str], *flags: str) -> list[str]:
    """The arguments, less these flags and their values."""
    dropped = argparse.ArgumentParser()
    for flag in flags:
        dropped.add_argument(flag)
    return dropped.parse_known_args(argv)[1]


def _in_several_processes(args: argparse.Namespace, arguments: list[str], command: str) -> dict[str, Any]:
    runs = []
    for number in range(1, args.processes + 1):
        print(f"Process {number} of {args.processes}", file=sys.stderr)
        runs.append(processes.run_in_a_process(_without(arguments, "--processes")))
        results = {**processes.merge(runs), "command": command}
        write_json(results, args.json)  # So that an interrupted run leaves what it has.
    print(text.opening(results))
    for case in results["cases"]:
        print(text.case_text(case, results["machine"]))
    print(text.legend(results))
    return results


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = _parser()
    args = parser.parse_args(argv)
    if args.chart and importlib.util.find_spec("matplotlib") is None:
        parser.error("--chart needs matplotlib")
    if args.suite == "host" and importlib.util.find_spec("triton") is None:
        parser.error("--suite host needs Triton")
    try:
        run = _plan(args)
    except (ValueError, TypeError, RuntimeError, ImportError, OSError) as error:
        parser.error(str(error))
    arguments = _without(argv, "--json", "--chart")
    command = f"{_PROGRAM} {shlex.join(arguments)}".strip()  # It is recorded with the results.
    if args.processes == 1:
        results = run.execute(args.json, command)
    else:
        del run  # It has checked the arguments, and may hold a model that each process needs the room for.
        results = _in_several_processes(args, arguments, command)
    if args.chart and (cases := [case for case in results["cases"] if case["results"]]):
        from .output import charts

        charts.draw(cases, results["machine"]["device"], args.chart)
    if results["failed"]:
        raise SystemExit("\n".join(f"Failed: {what}: {why}" for what, why in results["failed"].items()))


if __name__ == "__main__":
    main()
