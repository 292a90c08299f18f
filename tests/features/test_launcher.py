"""`python -m torch_ext_optim`, on programs that know nothing of this package.

A new interpreter takes seconds to import torch, so most tests run the launcher in a fork of this process.
"""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo  # Imported once here, and not again in every fork.
from support import ROOT, needs_c

from torch_ext_optim.__main__ import main

LAUNCHER = ("-m", "torch_ext_optim")
NONE_WAS_OURS = "no optimizer of ours stepped in this process"

# With lr 1 and a gradient of norm 2, the weight shows the clipping: 0.5 at max_grad_norm=1, else 0.
TRAINING = """
import sys, torch
from torch.optim import SGD

def train(cls=SGD):
    param = torch.ones(4, requires_grad=True)
    param.grad = torch.ones(4)
    optimizer = cls([param], lr=1)
    optimizer.step()
    print(f"{param[0]:.3f}", flush=True)
    return optimizer
"""


def outcome(stdout, stderr):
    """`said` holds the launcher's own lines."""
    prefix = "torch_ext_optim: "
    said = [line.removeprefix(prefix) for line in stderr.splitlines() if line.startswith(prefix)]
    return SimpleNamespace(stdout=stdout, stderr=stderr, said=said)


@pytest.fixture
def python(tmp_path):
    """Runs a new interpreter in `tmp_path`."""

    def run(*args, status=0, import_path=ROOT):
        env = {**os.environ, "PYTHONPATH": str(import_path)}
        command = [sys.executable, *args]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600)
        assert done.returncode == status, done.stderr[-6000:]
        return outcome(done.stdout, done.stderr)

    return run


@pytest.fixture
def launch(tmp_path, monkeypatch, capfd):
    """Runs the launcher in a fork, in `tmp_path`. torch's CUDA builds refuse `backward()` in such a fork."""
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("needs fork")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(*args, status=0):
        monkeypatch.setattr(sys, "argv", ["torch_ext_optim", *args])
        child = multiprocessing.get_context("fork").Process(target=main, daemon=True)
        child.start()
        child.join(300)
        done = outcome(*capfd.readouterr())
        assert child.exitcode == status, done.stderr[-6000:]
        return done

    return run


@pytest.fixture
def train_py(tmp_path):
    return lambda rest: (tmp_path / "train.py").write_text(TRAINING + textwrap.dedent(rest))


def test_options_apply_and_every_class_that_steps_is_reported_once(launch, train_py):
    train_py("""
        train(torch.optim.RMSprop).step()
        train().step()
        print(train(torch.optim.AdamW).defaults["betas"])
        for cls in (torch.optim.Adagrad, torch.optim.RMSprop, SGD):
            train(cls)
    """)
    settings = ["max_grad_norm=1", "max_grad_value=inf", "backend=foreach", "betas=0.5,0.75"]
    done = launch(*(part for each in settings for part in ("--set", each)), "train.py")
    assert done.stdout.splitlines()[1:4:2] == ["0.500", "(0.5, 0.75)"]
    options = "Added options: backend='foreach', max_grad_norm=1.0, max_grad_value=inf"
    paths = 'Paths: foreach for 1 (backend="foreach" was asked for)'
    assert done.said == [
        "torch.optim.rmsprop.RMSprop stepped, and is not ours",
        f"SGD stepped. {options}. Weights, gradients and state: 8.0 bytes a parameter. {paths}",
        f"AdamW stepped. {options}. Weights, gradients and state: 16.0 bytes a parameter. {paths}",
        "torch.optim.adagrad.Adagrad stepped, and is not ours",
    ]


def test_a_subclass_that_never_calls_our_step_is_not_reported_as_ours(launch, train_py):
    train_py("""
        class Custom(SGD):
            def step(self):
                self.param_groups[0]["params"][0].data -= 0.25

        train(Custom)
    """)
    assert launch("train.py").said[0] == "Custom.step() ran without calling ours"
    assert "cannot apply max_grad_norm" in launch("--set=max_grad_norm=1", "train.py", status=1).stderr


def test_a_resume_takes_the_options_that_are_not_set_from_its_checkpoint(launch, train_py):
    train_py("""
        import os

        def resumed(params, lr):
            optimizer = SGD(params, lr=lr)
            optimizer.load_state_dict(torch.load("saved.pt"))
            return optimizer

        if os.path.exists("saved.pt"):
            train(resumed)
        else:
            torch.save(train().state_dict(), "saved.pt")
    """)
    commands = ["--set=max_grad_norm=1 train.py", "train.py", "--set=max_grad_norm=None train.py"]
    assert [launch(*command.split()).stdout for command in commands] == ["0.500\n", "0.500\n", "0.000\n"]


def test_the_report_has_each_groups_formats_and_the_bytes_that_they_come_to(launch, train_py):
    train_py("""
        large, small, unused = (torch.ones(n, dtype=torch.bfloat16, requires_grad=True) for n in (30, 10, 99))
        optimizer = torch.optim.AdamW([{"params": [large, unused]}, {"params": [small], "state_bits": 32}])
        large.grad, small.grad = torch.ones_like(large), torch.ones_like(small)
        optimizer.step()
    """)
    done = launch("--set=stochastic_rounding=True", "--set=state_bits=8", "train.py")
    (line,) = done.said
    assert "stochastic_rounding=True, state_bits=8" in line and "group 1: state_bits=32" in line
    assert f"{(30 * 6 + 10 * 12) / 40} bytes a parameter" in line
    assert "Warning" not in done.stderr


TWO_OPTIMIZERS = """
    matrix, bias = torch.ones(4, 4, requires_grad=True), torch.ones(4, requires_grad=True)
    matrix.grad, bias.grad = torch.eye(4), torch.ones(4)
    optimizers = [{}]
    for optimizer in optimizers * 2:
        optimizer.step()
"""
MUON, ADAMW = "torch.optim.Muon([matrix])", "torch.optim.AdamW([bias])"


@pytest.mark.parametrize(
    ("flags", "optimizers", "notices"),
    [
        ("--set max_grad_norm=1", [MUON, ADAMW], ["Muon stepped beside AdamW, whose max_grad_norm can"]),
        ("--set ema_decay=0.5 --set skip_nonfinite=True", [ADAMW, MUON], ["skip_nonfinite and ema_decay"]),
        ("--set max_grad_value=1", [ADAMW, MUON], ["max_grad_value"]),
        ("--muon --set max_grad_norm=1", [MUON, ADAMW], ["AdamW stepped beside Muon", "Muon stepped beside"]),
        ("--set max_grad_norm=1", ["torch.optim.AdamW([matrix])", ADAMW], ["AdamW stepped beside AdamW"]),
        ("--muon --set max_grad_value=1", [MUON, ADAMW], []),
        ("--set state_bits=8", [MUON, ADAMW], []),
        ("--set max_grad_norm=1", [ADAMW, "torch.optim.RMSprop([matrix, bias])"], []),
    ],
    ids=str,
)
def test_options_that_cover_a_part_of_the_model_are_named(launch, train_py, flags, optimizers, notices):
    train_py(TWO_OPTIMIZERS.format(", ".join(optimizers)))
    lines = [line for line in launch(*flags.split(), "train.py").said if "only a part of the model" in line]
    assert len(lines) == len(notices) and all(notice in line for notice, line in zip(notices, lines))


def test_muon_is_switched_only_on_request(launch, train_py):
    train_py(TWO_OPTIMIZERS.format(f"{MUON}, {ADAMW}") + "    print(optimizers[0].defaults['adjust_lr_fn'])")
    assert "Muon stepped, and is not ours" in launch("--set", "state_bits=8", "train.py").said[0]
    done = launch("--muon", "--set", "state_bits=8", "--set", "adjust_lr_fn=match_rms_adamw", "train.py")
    assert done.said[0].startswith("Muon stepped. Added options: none.") and "state_bits=8" in done.said[1]
    assert done.stdout == "match_rms_adamw\n"


@needs_c
def test_the_c_kernel_can_be_asked_for(launch, train_py):
    train_py("train()")
    done = launch("--set", "backend=native", "--set", "max_grad_norm=1", "train.py")
    assert done.stdout == "0.500\n" and "Paths: native for 1" in done.said[0]


@pytest.mark.parametrize(
    ("idle", "said"),
    [
        ("torch.ones(2, dtype=torch.uint8)", "none for 1 (it is frozen"),
        ("torch.eye(2).to_sparse().requires_grad_()", "unknown (Cannot step parameter 1"),
    ],
)
def test_a_parameter_that_no_step_could_take_does_not_stop_the_program(launch, train_py, idle, said):
    train_py(f"train(lambda params, lr: SGD([*params, {idle}], lr=lr))")
    done = launch("--", "train.py")
    assert done.stdout == "0.000\n"
    assert said in done.said[0] and "Added options: none. " in done.said[0] and "8.0 bytes" in done.said[0]


@pytest.mark.slow
def test_the_report_survives_compiled_and_overridden_steps(launch, train_py):
    train_py("""
        class Custom(SGD):
            def step(self):
                super().step()

        param = torch.ones(4, requires_grad=True)
        param.grad = torch.ones(4)
        custom = Custom([param], lr=1)
        torch.compile(custom.step, backend="eager")()
        print(f"{param[0]:.3f}", flush=True)
        torch.compile(torch.optim.RMSprop([param]).step, backend="eager")()
    """)
    done = launch("--set", "max_grad_norm=1", "train.py")
    ours, other, notice = done.said
    assert done.stdout == "0.500\n" and ours.startswith("Custom stepped")
    assert "RMSprop stepped, and is not ours" in other and "RMSprop stepped beside Custom" in notice


PACKAGE = """
import sys, __main__
while_importing = [list(sys.argv), __main__.__spec__]
__main__.set_by_the_package = True
"""
SURROUNDINGS = """
import atexit, json, pickle, sys

class Own:
    pass

@atexit.register
def show():
    assert type(pickle.loads(pickle.dumps(Own()))) is Own and vars(sys.modules["__main__"]) is globals()
    names = sorted(set(globals()) - {"__annotations__"})
    found = [sys.argv, sys.path, names, __name__, __file__, __package__, __spec__ and __spec__.name]
    found += [type(__loader__).__name__, type(__builtins__).__name__]
    print(json.dumps([*found, getattr(sys.modules.get("app"), "while_importing", None)]))

if __package__:
    raise KeyError("the program's own")
sys.exit(7)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("program", "status"), [("app/__main__.py", 7), ("app", 7), ("-mapp", 1)])
def test_the_program_finds_what_plain_python_gives_it(python, tmp_path, program, status):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "__init__.py").write_text(PACKAGE)
    (tmp_path / "app" / "__main__.py").write_text(SURROUNDINGS)
    command = [program, "--set", "x", "-m", "-mine", "--help", "--", "a b"]
    plain, launched = python(*command, status=status), python(*LAUNCHER, *command, status=status)
    assert json.loads(launched.stdout) == json.loads(plain.stdout)
    assert launched.said == [NONE_WAS_OURS]
    assert ("the program's own" in launched.stderr) == (status == 1)


@pytest.mark.parametrize(("program", "status"), [("absent.py", 2), ("-m absent.inner", 1)])
def test_a_missing_program_fails_as_under_plain_python(python, launch, program, status):
    python(*program.split(), status=status)
    (line,) = launch(*program.split(), status=status).said
    assert line.endswith(f"named {program.split()[-1]}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "name a script"),
        ("-m", "name a script"),
        ("--set max_norm=1 train.py", "no option 'max_norm'"),
        ("--set master_weights train.py", "KEY=VALUE"),
        ("--set amsgrad=false train.py", "amsgrad takes a Python value"),
        ("--set backend=cuda train.py", "backend must be one of"),
        ("--set max_grad_norm=-1 train.py", "max_grad_norm must be"),
        *((f"--set betas={text} -mtrain", "betas takes 2 values") for text in ("0.9", "0.9,", "()", "0,0,0")),
        ("--set ns_steps=3 train.py", "or --muon"),
        ("--muon --set ns_steps=-1 train.py", "ns_steps"),
        ("--sett lr=1 train.py", "unrecognized arguments"),
    ],
)
def test_a_bad_command_line_is_refused_before_the_program_starts(arguments, message, monkeypatch, capsys):
    before = torch.optim.SGD
    monkeypatch.setattr(sys, "argv", ["torch_ext_optim", *arguments.split()])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert message in capsys.readouterr().err
    assert torch.optim.SGD is before


COMMANDS = """
import os, subprocess, sys
from pathlib import Path

def stop_before_starting(event, details):
    if event == "subprocess.Popen":
        raise InterruptedError(details[1])

def as_started(*command, **keywords):
    try:
        subprocess.run(command, **keywords)
    except InterruptedError as stopped:
        return stopped.args[0]

def switched(*command, **keywords):
    return "--set=lr=1" in as_started(*command, **keywords)

sys.addaudithook(stop_before_starting)
python, home = sys.executable, Path.cwd()
os.environ["PATH"] = os.path.dirname(python)

for program in ("app/__main__.py", "./app", __file__, Path(__file__), os.fsencode(__file__), "link.py"):
    assert switched(python, program), program
for words in ("-m app", "-mapp", "-m app.__main__", "-um app", "-uBmapp", "-u app", "-Xdev -W error -OO app"):
    assert switched(python, *words.split(), "-m", "other"), words
assert switched(Path(python), "app") and switched(os.path.basename(python), "app")
assert switched(python, "../app", cwd="other") and switched(python, __file__, cwd=home / "other")

for words in ("app", "app/__main__.py", "-m app"):
    assert not switched(python, *words.split(), cwd="other"), words
for words in ("", "-u", "-m", "-W app", "-c app", "- app", "other/app", "-m other.app", "-m pdb app"):
    assert not switched(python, *words.split()), words
assert not switched("cat", __file__)

command = as_started(python, "-X", "dev", "-umapp", "one")
assert command[:4] + command[-3:] == [python, "-X", "dev", "-u", "-m", "app", "one"]

os.chdir("other")
assert switched(python, __file__) and not switched(python, "app") and not switched(python, "-m", "app")
os.chdir("app")  # From here, only the import path leads to a module of that name.
assert switched(python, "-m", "app") == (__package__ == "app")
print("all checked", flush=True)
"""


@pytest.mark.parametrize("program", ["app/__main__.py", "app", "-m app"])
def test_only_commands_that_run_this_very_program_are_switched(launch, tmp_path, program):
    for folder in (tmp_path / "app", tmp_path / "other" / "app"):
        folder.mkdir(parents=True)
        (folder / "__main__.py").write_text(COMMANDS)
    (tmp_path / "link.py").symlink_to(tmp_path / "app" / "__main__.py")
    assert launch("--set", "lr=1", *program.split()).stdout == "all checked\n"


@pytest.mark.slow
def test_children_are_switched_even_from_an_uninstalled_clone_after_chdir(python, train_py, tmp_path):
    clone = tmp_path / "torch_ext_optim"
    shutil.copytree(ROOT / "torch_ext_optim", clone)
    (tmp_path / "elsewhere").mkdir()
    train_py(f"""
        import os, subprocess

        class Result:
            pass

        def work():
            assert sys.modules["torch_ext_optim"].__path__ == [{str(clone)!r}]
            assert torch.optim.Muon([torch.ones(2, 2)]).defaults["ns_steps"] == 3
            train()
            return Result()

        if sys.argv[1:]:
            assert sys.path[0] == os.getcwd() and sys.flags.no_user_site
            work()
        elif __name__ == "__main__":
            home = os.getcwd()
            os.chdir("elsewhere")
            for method in ("spawn", "forkserver"):
                with torch.multiprocessing.get_context(method).Pool(1) as pool:
                    assert type(pool.apply_async(work).get(300)) is Result
            subprocess.run([sys.executable, "-us", "-m", "train", "again"], check=True, cwd=home)
    """)
    done = python(
        *LAUNCHER, "--muon", "--set=ns_steps=3", "--set=max_grad_norm=1", "train.py", import_path=""
    )
    assert done.stdout.split() == ["0.500"] * 3
    assert [line.split(".")[0] for line in done.said] == [*["SGD stepped"] * 3, NONE_WAS_OURS]
