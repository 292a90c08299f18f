"""With no GPU: each kernel variant's sm_90 machine code, and the Triton path's Python time."""

import argparse
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from torch_ext_optim.bench.output.files import write_json
from torch_ext_optim.bench.timing import unsteady
from torch_ext_optim.bench.timing.machine import describe_machine

from .offline import compile_for, inspect_cubin, variant_launches

_CPU = torch.device("cpu")


def _print_row(cells: Iterable[Any]) -> None:
    print("".join(f"{cell!s:17} " for cell in cells).rstrip(), flush=True)


def machine_code() -> list[dict[str, Any]]:
    rows, seen = [], set()
    for labels, launches in variant_launches():
        del labels["settings"]
        for launch in launches:
            compiled = compile_for("sm_90", launch)
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                rows.append({"kernel": launch.kernel.__name__, **labels, **asdict(inspect_cubin(compiled))})
                if len(rows) == 1:
                    _print_row(rows[0])
                _print_row(rows[-1].values())
    return rows


def python_time(kind: str, rounds: int = 41) -> dict[str, Any]:
    """The `host` suite's steady case: a step on 1,000 tensors, with no kernel run on either side."""
    contenders = unsteady.contender_flags(_CPU, host=True)
    results = unsteady.run_case("thousand-tensors", kind, contenders, _CPU, rounds, host=True)["results"]
    ours, theirs = (results[name]["wall_ms"] for name in contenders)
    return {"optimizer": kind, "ours_ms": ours, "torch_fused_ms": theirs, "ratio": round(ours / theirs, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.kernels", description=__doc__)
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="write the results, with hardware and versions"
    )
    args = parser.parse_args()
    times = [python_time(kind) for kind in ("AdamW", "SGD")]
    for row in (times[0], *(time.values() for time in times)):
        _print_row(row)
    print()
    results = {"machine": describe_machine(_CPU), "python_time": times, "sm_90": machine_code()}
    write_json(results, args.json)


if __name__ == "__main__":
    main()
