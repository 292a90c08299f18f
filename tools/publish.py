"""Remake the documents' tables and charts from the JSON files in docs/results. Run it in a checkout.

A table stands between `<!-- table: NAME -->` and `<!-- end -->` in any of `pages`.
"""

import re
from pathlib import Path

from torch_ext_optim.bench.output.files import read_folder

from .tables import TABLES, has_chart

_MARKED = re.compile(r"<!-- table: (\S+) -->.*?<!-- end -->", re.DOTALL)


def pages(root: Path) -> list[Path]:
    return sorted([*root.glob("*.md"), *root.glob("docs/**/*.md"), *root.glob("[a-z]*/README.md")])


def refreshed_pages(root: Path) -> dict[Path, str]:
    """The text that each page should have."""
    results = read_folder(root / "docs" / "results")

    def fill(match: re.Match[str]) -> str:
        return f"<!-- table: {match[1]} -->\n{TABLES[match[1]](results)}\n<!-- end -->"

    return {page: _MARKED.sub(fill, page.read_text(encoding="utf-8")) for page in pages(root)}


def main() -> None:
    from torch_ext_optim.bench.output import charts

    root = Path.cwd()
    if not (root / "docs" / "results").is_dir():
        raise SystemExit("There is no docs/results here: run this at the root of a checkout.")
    for page, text in refreshed_pages(root).items():
        page.write_text(text, encoding="utf-8")
    for name, run in read_folder(root / "docs" / "results").items():
        if has_chart(name) and run["cases"]:
            charts.draw(run["cases"], run["machine"]["device"], root / "docs" / "results" / f"{name}.png")


if __name__ == "__main__":
    main()
