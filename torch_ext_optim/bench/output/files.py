"""Results on disk."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def write_json(results: Mapping[str, Any], path: Path | None) -> None:
    """One line for each item of a list, which keeps the file short and its diffs readable."""
    if path is None:
        return

    def lines(value: Any) -> str:
        if isinstance(value, list):
            return "[\n" + ",\n".join(map(json.dumps, value)) + "\n]"
        return json.dumps(value)

    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        "{\n" + ",\n".join(f"{json.dumps(key)}: {lines(value)}" for key, value in results.items()) + "\n}\n"
    )


def read_folder(folder: Path) -> dict[str, Any]:
    """Every result file, by its name without `.json`."""
    return {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}
