"""The manual's examples run, its links lead somewhere, and its tables are those of the committed results.

A block that is marked `python` is a whole program that needs only torch. A block that is marked `py` is a
fragment, or else begins with `import` and is a whole program that needs another library.
"""

import os
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import CUDA, ROOT, run_python

from tools import publish

PAGES = publish.pages(ROOT)
LIBRARY_BY_PAGE = {"benchmarks.md": "torch", "migrating.md": "bitsandbytes", "trainers.md": "transformers"}
MUON_PAGE = ROOT / "docs" / "muon.md"


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def programs_that_need_a_library(page):
    return [block for block in blocks(page, "py") if block.startswith("import")]


def prose(page):
    """The page without its code blocks, where a comment would pass for a heading."""
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name_of)
def test_examples_run(page):
    for example in blocks(page, "python"):
        names = {}
        exec(example, names)
        assert "optimizer" in names


@pytest.mark.slow
@pytest.mark.parametrize(("page", "library"), LIBRARY_BY_PAGE.items())
def test_whole_programs_that_need_another_library_run(page, library, monkeypatch, tmp_path):
    pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    for program in programs_that_need_a_library(ROOT / "docs" / page):
        exec(program, {})


def test_no_page_has_a_whole_program_that_these_tests_leave_out():
    pages = {page.name for page in PAGES if programs_that_need_a_library(page)}
    assert pages == {*LIBRARY_BY_PAGE, MUON_PAGE.name}


@pytest.mark.slow
def test_the_muon_recipe_takes_six_bytes_and_resumes_exactly(tmp_path):
    pytest.importorskip("transformers")
    printed = run_python(
        *("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"),
        *(f"--nproc-per-node={1 if CUDA else 2}", __file__),
        cwd=tmp_path,
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    assert "The recipe passed" in printed


def check_the_muon_recipe_on_this_rank():
    """One process runs the program three times, since starting a process takes longer than the training."""
    (program,) = programs_that_need_a_library(MUON_PAGE)
    root = Path.cwd()

    def train(folder, last_step):
        (root / folder).mkdir(exist_ok=True)
        os.chdir(root / folder)
        sys.argv[1:], names = [str(last_step)], {}
        exec(program, names)
        return names["optimizer"], list(names["model"].parameters())

    with mock.patch.object(dist, "destroy_process_group"):
        optimizer, uninterrupted = train("uninterrupted", 4)
        with mock.patch.object(dist, "init_process_group"):
            _, halfway = train("resumed", 2)
            _, resumed = train("resumed", 4)

    assert all(map(torch.equal, uninterrupted, resumed))
    assert not all(map(torch.equal, uninterrupted, halfway))
    for param in uninterrupted:
        (state,) = [value for key, value in optimizer.state[param].items() if key != "step"]
        assert param.itemsize == state.itemsize == 2
    dist.destroy_process_group()
    print("The recipe passed")


def test_tables_are_current():
    refreshed = publish.refreshed_pages(ROOT)
    assert refreshed
    for page, text in refreshed.items():
        assert page.read_text(encoding="utf-8") == text, "run: python -m tools.publish"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\(([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


if __name__ == "__main__":
    check_the_muon_recipe_on_this_rank()
