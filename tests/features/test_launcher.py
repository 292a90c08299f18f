"""`python -m torch_ext_optim`, on programs that know nothing of this package."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
import torch
from support import ROOT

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
    sys.stdout.write(f"{param[0]:.3f}\\n")
    sys.stdout.flush()
    return optimizer
"""


@pytest.fixture
def python(tmp_path):
    """Runs Python in `tmp_path`. The result's `said` holds the launcher's own lines."""

    def run(*args, status=0):
        env = {**os.environ, "PYTHONPATH": str(ROOT)}
        command = [sys.executable, *args]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=600)
        assert done.returncode == status, done.stderr[-6000:]
        prefix = "torch_ext_optim: "
        done.said = [
            line.removeprefix(prefix) for line in done.stderr.splitlines() if line.startswith(prefix)
        ]
        return done

    return run


@pytest.fixture
def train_py(tmp_path):
    return lambda rest: (tmp_path / "train.py").write_text(TRAINING + textwrap.dedent(rest))


@pytest.mark.slow
def test_options_apply_and_the_first_step_is_reported_once(python, train_py):
    train_py("""
        train()
        print(train(torch.optim.AdamW).defaults["betas"])
    """)
    settings = ["max_grad_norm=1", "max_grad_value=inf", "backend=foreach", "betas=0.5,0.75"]
    done = python(*LAUNCHER, *(part for each in settings for part in ("--set", each)), "train.py")
    assert done.stdout.splitlines()[::2] == ["0.500", "(0.5, 0.75)"]
    assert done.said == [
        """SGD stepped. Its parameters' paths: foreach for 1 (backend="foreach" was asked for)"""
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("idle", "said"),
    [
        ("torch.ones(2, dtype=torch.uint8)", "none for 1 (it is frozen"),
        ("torch.eye(2).to_sparse().requires_grad_()", "unknown (Cannot step parameter 1"),
    ],
)
def test_a_parameter_that_no_step_could_take_does_not_stop_the_program(python, train_py, idle, said):
    train_py(f"train(lambda params, lr: SGD([*params, {idle}], lr=lr))")
    done = python(*LAUNCHER, "--", "train.py")
    assert done.stdout == "0.000\n"
    assert said in done.said[0]


@pytest.mark.slow
def test_it_says_so_when_none_was_ours_and_lets_an_exception_through(python, train_py):
    train_py("""
        train(torch.optim.RMSprop).step()
        SGD([torch.ones(1)])
        raise KeyError("the program's own")
    """)
    done = python(*LAUNCHER, "train.py", status=1)
    assert done.said == ["torch.optim.rmsprop.RMSprop stepped, and is not ours", NONE_WAS_OURS]
    assert 'KeyError: "the program\'s own"' in done.stderr


@pytest.mark.slow
def test_the_report_survives_compiled_steps_and_names_an_overridden_one(python, train_py):
    train_py("""
        class Custom(SGD):
            def step(self):
                super().step()

        param = torch.ones(4, requires_grad=True)
        param.grad = torch.ones(4)
        torch.compile(Custom([param], lr=1).step, backend="eager")()
        print(f"{param[0]:.3f}")
    """)
    done = python(*LAUNCHER, "--set", "max_grad_norm=1", "train.py")
    (line,) = done.said
    assert done.stdout == "0.500\n" and line.startswith("Custom stepped") and "overrides step()" in line


SURROUNDINGS = """
import atexit, json, pickle, sys

class Own:
    pass

@atexit.register
def show():
    assert type(pickle.loads(pickle.dumps(Own()))) is Own and vars(sys.modules["__main__"]) is globals()
    names = sorted(set(globals()) - {"__annotations__"})
    found = [sys.argv, sys.path, names, __name__, __file__, __package__, __spec__ and __spec__.name]
    print(json.dumps([*found, type(__loader__).__name__, type(__builtins__).__name__]))

sys.exit(7)
"""


@pytest.mark.slow
@pytest.mark.parametrize("program", ["app/__main__.py", "app", "-m app"])
def test_the_program_finds_what_plain_python_gives_it(python, tmp_path, program):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "__main__.py").write_text(SURROUNDINGS)
    command = [*program.split(), "--set", "x", "-m", "--help", "--", "a b"]
    plain, launched = python(*command, status=7), python(*LAUNCHER, *command, status=7)
    assert json.loads(launched.stdout) == json.loads(plain.stdout)
    assert launched.said == [NONE_WAS_OURS]


@pytest.mark.slow
@pytest.mark.parametrize(("program", "status"), [("absent.py", 2), ("-m absent.inner", 1)])
def test_a_missing_program_fails_as_under_plain_python(python, program, status):
    python(*program.split(), status=status)
    (line,) = python(*LAUNCHER, *program.split(), status=status).said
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


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_children_of_multiprocessing_are_switched_before_their_imports(python, train_py, method):
    train_py(f"""
        class Result:
            pass

        def work():
            train()
            return Result()

        if __name__ == "__main__":
            with torch.multiprocessing.get_context("{method}").Pool(1) as pool:
                assert type(pool.apply_async(work).get(300)) is Result
    """)
    done = python(*LAUNCHER, "--set", "max_grad_norm=1", "train.py")
    assert done.stdout == "0.500\n"
    assert [line.split(".")[0] for line in done.said] == ["SGD stepped", NONE_WAS_OURS]


@pytest.mark.slow
@pytest.mark.parametrize("program", ["train.py", "-m train"])
def test_a_rerun_of_the_program_is_switched_and_other_commands_are_not(python, train_py, program):
    train_py("""
        import subprocess

        train()
        if not sys.argv[1:]:
            again = ["-m", __spec__.name] if __spec__ else [__file__]
            subprocess.run([sys.executable, *again, "second"], check=True)
            subprocess.run([sys.executable, "-c", "import sys; print('torch' in sys.modules)"], check=True)
    """)
    done = python(*LAUNCHER, "--set", "max_grad_norm=1", *program.split())
    assert done.stdout.split() == ["0.500", "0.500", "False"]


@pytest.mark.slow
def test_under_torchrun(python, train_py):
    train_py("""
        import os

        assert sys.argv[1:] == ["--epochs", "3"] and os.environ["WORLD_SIZE"] == "2"
        train()
    """)
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    done = python(*torchrun, *LAUNCHER, "--set", "max_grad_norm=1", "train.py", "--epochs", "3")
    assert done.stdout.split() == ["0.500", "0.500"]
    assert [line.split(".")[0] for line in done.said] == ["SGD stepped"] * 2
