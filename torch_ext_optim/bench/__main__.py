"""Time an optimizer step: this package beside torch.optim and its peers, interleaved in one run."""

import argparse
import importlib
import importlib.util
import runpy
from pathlib import Path
from typing import Any

from . import suites
from .case import MODES
from .workloads import WORKLOADS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m torch_ext_optim.bench", description=__doc__)
    add = parser.add_argument
    add("--suite", choices=suites.SUITES, default="core", help="peers adds torch.compile and other libraries")
    add("--workloads", nargs="+", metavar="NAME", help=f"{', '.join(WORKLOADS)}, or COUNTxSIZE")
    add(
        "--model",
        metavar="MODULE:NAME",
        help="your own model, or a function that makes it; MODULE may be a .py file",
    )
    add("--optimizers", nargs="+", choices=suites.OPTIMIZERS)
    add("--modes", nargs="+", choices=MODES)
    add(
        "--without",
        nargs="+",
        default=[],
        metavar="CONTENDER",
        help="such as torch.compile, which is slow to start",
    )
    add("--device", help="default: cuda if there is one, otherwise cpu")
    add("--rounds", type=int, default=7, help="turns that each contender gets (default: 7)")
    add("--json", type=Path, metavar="FILE", help="write the results, with hardware and versions")
    add("--chart", type=Path, metavar="FILE", help="draw the results (needs matplotlib)")
    return parser


def _load_model(reference: str) -> Any:
    source, _, name = reference.rpartition(":")
    if not source:
        raise ValueError(f"--model takes MODULE:NAME, not {reference!r}")
    members = runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    if name not in members:
        raise ValueError(f"{source} defines no {name}")
    model = members[name]
    return (
        model()
        if isinstance(model, type) or (callable(model) and not hasattr(model, "parameters"))
        else model
    )


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.chart and importlib.util.find_spec("matplotlib") is None:
        parser.error("--chart needs matplotlib")
    workloads, optimizers, modes = suites.SUITES[args.suite]
    try:
        suites.check_rounds(args.rounds)
        device = suites.choose_device(args.device)
        shapes = suites.named_shapes(args.workloads or (() if args.model else workloads))
        if args.model:
            shapes[args.model] = suites.model_shapes(_load_model(args.model))
        contenders = suites.choose_contenders(device, args.suite == "peers", args.without)
    except (ValueError, RuntimeError, ImportError, OSError) as error:
        parser.error(str(error))
    results = suites.run(
        shapes,
        args.optimizers or optimizers,
        args.modes or modes,
        contenders,
        device,
        args.rounds,
        args.json,
        brief=not (args.optimizers or args.modes),
    )
    if args.chart and results["cases"]:
        from . import charts

        draw = (
            charts.draw_sweeps
            if args.suite == "sweep" and not (args.workloads or args.model)
            else charts.draw_bars
        )
        draw(results["cases"], results["machine"]["device"], args.chart)


if __name__ == "__main__":
    main()
