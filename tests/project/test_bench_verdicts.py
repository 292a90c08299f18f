"""What the benchmark claims from its times, in one process and over several. Nothing here asserts a speed."""

import copy
import json
import random
import re
from types import SimpleNamespace

import pytest
from support import ROOT

from tools import tables
from torch_ext_optim.bench import __main__ as command_line
from torch_ext_optim.bench import processes
from torch_ext_optim.bench.output import compare, text, verdicts
from torch_ext_optim.bench.output.files import read_folder
from torch_ext_optim.bench.timing import clocks, machine, turns

MACHINE = {"device": "a CPU", "device_type": "cpu", "cpu_capability": "AVX2", "threads": 2}
MACHINE["versions"] = {"torch-ext-optim": "9.9"}
UNCLEAR = "The times vary too much to compare ours with"


def row(time, noise=0.02, right=True, differs=None, **figures):
    return {"wall_ms": float(time), "noise": noise, "right": right, "differs": differs, **figures}


def case_of(results, mode="fp32", waiting_share=0.0):
    return {"results": results, "mode": mode, "waiting_share": waiting_share}


def duel(ours, theirs, **details):
    return case_of({"ours": ours, "torch": theirs}, **details)


def sentences(case):
    return [line.strip() for line in verdicts.verdict(case).removeprefix("Verdict:").splitlines()]


def test_the_verdict_is_against_the_best_rival_that_computes_the_same():
    results = {
        "ours": row(4),
        "ours fused": row(1.95),
        "ours foreach": row(0.1, right=False),
        "torch default": row(6),
        "torch fused": row(2),
        "wrong": row(1, right=False),
        "smaller": row(1, differs="8-bit state"),
    }
    assert sentences(case_of(results)) == [
        "ours takes 2.00x as long as torch fused, the best rival.",
        "ours fused ties with torch fused.",
    ]
    assert "no rival" in verdicts.verdict(case_of({name: results[name] for name in ("ours", "smaller")}))
    assert "no row of ours" in verdicts.verdict(duel(row(1, right=False), row(2)))


def test_the_verdict_on_training_has_three_sentences_however_many_rows_there_are():
    results = {
        "ours": row(3, peak_bytes=124),
        "ours fused": row(1, peak_bytes=100),
        "torch fused": row(2, peak_bytes=100),
        "ours master": row(2, differs="master weights", peak_bytes=90),
        "torch fused master": row(3, differs="master weights", peak_bytes=110),
        "ours stochastic 8-bit": row(3, differs="8-bit state", peak_bytes=40),
    }
    assert sentences(case_of(results, "training")) == [
        "ours takes 1.50x as long as torch fused, the best rival.",
        "ours fused is 2.00x as fast as torch fused.",
        "ours stochastic 8-bit needs 40% of the memory of torch fused, and takes 1.50x as long.",
    ]


def test_the_verdict_says_when_a_faster_rival_does_not_learn():
    ours = row(3, differs="stochastic rounding", moved_share=0.99, peak_bytes=100)
    theirs = row(2, differs="plain bf16", moved_share=0.06, peak_bytes=100)
    assert sentences(duel(ours, theirs, mode="training"))[0] == (
        "ours takes 1.50x as long as torch, which moves only 6% of the weights."
    )


@pytest.mark.parametrize(
    ("case", "words", "warning"),
    [
        (duel(row(1), row(1.2)), "ours is 1.20x as fast as", None),
        (duel(row(1), row(1.2, noise=0.22)), "ours ties with", None),
        (duel(row(1, noise=1.1), row(1.97, noise=0.4)), UNCLEAR, "noise is 75%"),
        (duel(row(1), row(1.97), waiting_share=0.5), UNCLEAR, "50% of its time waiting"),
        (duel(row(1), row(1.97), waiting_share=0.01), "ours is 1.97x as fast as", None),
    ],
)
def test_no_difference_is_claimed_that_the_noise_could_explain(case, words, warning):
    assert sentences(case) == [f"{words} torch, the best rival."]
    if warning:
        assert re.match(f"The machine is too busy to tell.*{warning}", verdicts.busy_warning(case))
    else:
        assert verdicts.busy_warning(case) is None


@pytest.mark.parametrize("rounds", [2, 3, 5, 7, 21])
@pytest.mark.parametrize("jitter", [0.02, 0.1, 0.5])
def test_a_contender_seldom_beats_itself_and_usually_beats_a_far_slower_one(rounds, jitter):
    generator = random.Random(0)

    def timed(seconds):
        turn_times = [seconds * generator.lognormvariate(0, jitter) for _ in range(rounds)]
        return {**clocks.median_and_noise(turn_times), "right": True, "differs": None}

    def claims(slower_by):
        return sum(compare.doubt(duel(timed(1), timed(slower_by)), "ours") is None for _ in range(500))

    assert claims(1) <= 20
    assert claims(1 + 40 * jitter) >= 400


def test_time_spent_waiting_for_a_core_is_recorded(monkeypatch):
    assert 0 <= machine.seconds_waited_for_a_core() <= machine.seconds_waited_for_a_core()
    wall, waited = iter([5, 15]), iter([1, 7])
    monkeypatch.setattr(turns, "time", SimpleNamespace(perf_counter=lambda: next(wall)))
    monkeypatch.setattr(machine, "seconds_waited_for_a_core", lambda: next(waited))
    field = turns.Field()
    field.take_turns(None, 2)
    assert field.record("", "SGD", "fp32", [])["waiting_share"] == 0.6


def runs_with(*pairs):
    def run(ours, theirs):
        case = {"workload": "gpt2", "optimizer": "AdamW", "mode": "fp32", "tensors": 1, "elements": 1}
        case.update(case_of({"ours fused": row(ours), "torch fused": row(theirs)}), left_out={}, failed={})
        return {"machine": MACHINE, "command": "", "cases": [case], "skipped": {}, "failed": {}}

    return [run(*pair) for pair in pairs]


@pytest.mark.parametrize(
    ("pairs", "cell"),
    [
        ([(10, 14), (20, 30), (10, 19), (40, 52), (10, 16)], "1.50x (1.30-1.90)"),
        ([(100, 103), (100, 109), (100, 140), (100, 106), (100, 105)], "tie: 1.06x (1.03-1.40)"),
        ([(10, 9), (10, 20), (10, 21)], "unclear: 2.00x (0.90-2.10)"),
        ([(100, 99), (100, 94), (100, 97)], "0.97x (0.94-0.99)"),
    ],
)
def test_the_headline_gives_the_median_and_the_range_of_each_process_own_ratio(pairs, cell):
    run = processes.merge(runs_with(*pairs))
    headline = tables.TABLES["headline"]({"cpu-core": run, "cpu-bf16": run})
    assert f"| fp32 | {cell} |" in headline.translate({0xD7: "x", 0x2013: "-"})
    assert f"Median and range of {len(pairs)} processes, version 9.9, a CPU" in headline


@pytest.mark.parametrize("table", ["headline", "cpu-core", "cpu-default"])
def test_a_table_from_two_machines_names_both(table):
    results = read_folder(ROOT / "docs" / "results")
    for name in ("cpu-bf16", "cpu-core"):
        results[name]["machine"]["device"] = f"the CPU of {name}"
    sources = "Plain bf16: .* the CPU of cpu-bf16 .* The other rows: .* the CPU of cpu-core"
    assert re.search(sources, tables.TABLES[table](results))


@pytest.mark.parametrize(
    ("pairs", "words"),
    [
        ([(10, 14), (10, 15), (10, 19)], "is 1.50x (1.40x to 1.90x) as fast as"),
        ([(340, 10), (350, 10), (380, 10)], "takes 35.00x (34.00x to 38.00x) as long as"),
        ([(101, 100), (103, 100), (104, 100)], "takes 1.03x (1.01x to 1.04x) as long as"),
        ([(100, 97), (100, 101), (100, 104)], "ties with"),
    ],
)
def test_a_verdict_gives_its_range_in_the_unit_of_its_claim(pairs, words):
    (case,) = processes.merge(runs_with(*pairs))["cases"]
    assert sentences(case) == [f"ours fused {words} torch fused, the best rival."]


def test_noisy_processes_are_not_said_to_tie():
    runs = runs_with((100, 86), (100, 101), (100, 111))
    for run in runs:
        run["cases"][0]["results"]["ours fused"]["noise"] = 0.7
    assert "vary too much" in verdicts.verdict(processes.merge(runs)["cases"][0])


def test_what_goes_wrong_in_one_process_shows_in_the_merged_result():
    runs = runs_with((1, 2), (1, 2), (1, 2))
    runs[0]["cases"].append({**copy.deepcopy(runs[0]["cases"][0]), "mode": "clip"})
    runs[1]["cases"][0]["results"]["ours fused"]["right"] = False
    del runs[2]["cases"][0]["results"]["torch fused"]
    runs[2]["cases"][0]["left_out"]["torch fused"] = "it crashed"
    runs[2]["failed"]["gpt2 AdamW clip"] = "no memory"
    merged = processes.merge(runs)
    (case,) = merged["cases"]
    assert {name: result["right"] for name, result in case["results"].items()} == {"ours fused": False}
    assert (case["left_out"], list(merged["failed"])) == ({"torch fused": "it crashed"}, ["gpt2 AdamW clip"])


@pytest.mark.exhaustive
def test_the_command_line_repeats_a_run_in_separate_processes(tmp_path, monkeypatch, capsys):
    model_file, process_ids = tmp_path / "mine.py", tmp_path / "process_ids"
    model_file.write_text(
        f"import os, torch\nprint(os.getpid(), file=open({str(process_ids)!r}, 'a'), flush=True)\n"
        "model = torch.nn.Linear(8, 8)"
    )
    monkeypatch.chdir(ROOT)
    arguments = f"--model {model_file}:model --optimizers SGD --modes fp32 --rounds 2 --processes 2"
    command_line.main([*arguments.split(), "--json", str(tmp_path / "results.json")])
    results = json.loads((tmp_path / "results.json").read_text())
    assert len(set(process_ids.read_text().split())) == 3  # This process checks the arguments first.
    assert (results["machine"]["processes"], results["command"].split()[3:]) == (2, arguments.split())
    ours = results["cases"][0]["results"]["ours"]
    assert ours["wall_ms"] == pytest.approx(sum(ours["wall_ms_by_process"]) / 2, abs=1e-4)
    difference, no_difference = r"\([\d.]+x to [\d.]+x\) as (fast|long)", "ties with|vary too much"
    assert re.search(f"Verdict: .*({difference}|{no_difference})", capsys.readouterr().out)


def test_every_committed_cpu_result_can_be_printed_and_has_no_share_of_a_copy():
    for name, run in read_folder(ROOT / "docs" / "results").items():
        if name.startswith("cpu"):
            printed = [text.case_text(case, run["machine"]) for case in run["cases"]] + [text.legend(run)]
            assert "of copy" not in "".join(printed), name
            assert "Verdict" in printed[0], name
