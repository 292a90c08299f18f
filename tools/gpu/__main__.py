"""Test, sanitize, benchmark and tune on this GPU, with the Python at hand. It installs nothing."""

import argparse
import os
from pathlib import Path

import torch

from torch_ext_optim.bench.output import text
from torch_ext_optim.bench.output.files import read_folder
from torch_ext_optim.bench.suites import Run
from torch_ext_optim.bench.timing.machine import CHECKOUT, describe_machine

from .. import targets
from .stage import Stage
from .stages import SECONDS, STAGES, Choices


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="./run gpu", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"{', '.join(STAGES)}; or bench, or tune (default: all)")
    add("--out", type=Path, metavar="FOLDER", help="default: runs/gpu, or runs/rehearsal")
    add("--seconds", type=float, help="when a stage is stopped (default: 245 to 460, by stage)")
    add(
        "--tests",
        nargs="+",
        default=[],
        metavar="PATH",
        help="run these tests, in place of those that use a GPU",
    )
    add("--without", nargs="+", default=[], metavar="CONTENDER", help="leave these out of the benchmarks")
    add("--rehearse", action="store_true", help="go through the stages on a CPU, with tiny workloads")
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    chosen: list[str] = []
    for word in args.stages or STAGES:
        matches = [name for name in STAGES if word in (name, name.partition("-")[0])]
        if not matches:
            parser.error(f"the stages are {', '.join(STAGES)}, not {word}")
        chosen += matches
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error(f"torch {torch.__version__} sees no GPU. --rehearse goes through the stages on a CPU")
    if not args.rehearse and os.environ.get("TRITON_INTERPRET", "0") != "0":
        parser.error("TRITON_INTERPRET is set, so no kernel would run on the GPU")
    if "tests" in chosen and not (CHECKOUT / "tests").is_dir():
        parser.error("the tests stage needs a checkout")
    choices = Choices(args.rehearse, args.tests, args.without)
    try:
        Run(choices.device, rounds=2, without=args.without)
    except ValueError as error:
        parser.error(str(error))

    folder = (args.out or Path("runs", "rehearsal" if args.rehearse else "gpu")).resolve()
    machine = describe_machine(choices.device)
    print(text.machine_line(machine), flush=True)
    failed = []
    for name in dict.fromkeys(chosen):
        print(name, flush=True)
        stage = Stage(name, folder, machine, SECONDS[name] if args.seconds is None else args.seconds)
        STAGES[name](stage, choices)
        failed += [name] if stage.failed else []
    if any(name.startswith("bench") for name in chosen):
        print("", *text.aligned(targets.cells(read_folder(folder))), sep="\n")
    print(f"\nResults are in {folder}, and each job's tables and output in its logs folder.")
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
