"""With no GPU: the sm_90 machine code of each kernel variant."""

import argparse
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from .offline import compile_for, inspect_cubin, variant_launches
from .output.files import write_json
from .timing.machine import describe_machine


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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_ext_optim.bench.kernels", description=__doc__)
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="write the results, with hardware and versions"
    )
    args = parser.parse_args()
    results = {"machine": describe_machine(torch.device("cpu")), "sm_90": machine_code()}
    write_json(results, args.json)


if __name__ == "__main__":
    main()
