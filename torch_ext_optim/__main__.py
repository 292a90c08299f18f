"""Run an unedited program with torch_ext_optim's SGD, Adam and AdamW in place of torch.optim's."""

import argparse
import ast
import atexit
import builtins
import functools
import importlib.util
import inspect
import multiprocessing.spawn
import os
import subprocess
import sys
from collections import Counter
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ._patch import TORCH_CLASSES, check_names, known_options, patch


def _say(message: str) -> None:
    print(f"torch_ext_optim: {message}\n", end="", file=sys.stderr, flush=True)  # One write: ranks share it.


class _Report:
    """Tells whether the switch took effect."""

    def __init__(self) -> None:
        self._ours_stepped = self._other_stepped = False

    def after_step(self, optimizer: Any, *_: Any) -> None:
        if self._ours_stepped:
            return
        if isinstance(optimizer, tuple(TORCH_CLASSES)):
            torch.compiler.disable(self._describe)(optimizer)
        elif not self._other_stepped and not torch.compiler.is_compiling():  # Printing would break its graph.
            self._other_stepped = True
            _say(f"{type(optimizer).__module__}.{type(optimizer).__name__} stepped, and is not ours")

    def _describe(self, optimizer: Any) -> None:
        self._ours_stepped = True
        try:
            counts = Counter((route.path, route.reason) for route in optimizer.explain())
            paths = "; ".join(f"{path} for {count} ({why})" for (path, why), count in counts.most_common())
        except RuntimeError as error:  # About a parameter that has no gradient, and may never have one.
            paths = f"unknown ({error})"
        line = f"{type(optimizer).__name__} stepped. Its parameters' paths: {paths}"
        if inspect.unwrap(type(optimizer).step) not in [inspect.unwrap(ours.step) for ours in TORCH_CLASSES]:
            line += ". It overrides step(), so this holds only if it calls ours"
        _say(line)

    def at_exit(self) -> None:
        if not self._ours_stepped:
            _say("no optimizer of ours stepped in this process")


def _switch(options: dict[str, Any]) -> _Report:
    """Patch this process, and those that `multiprocessing` spawns from it."""
    patch(**options)
    report = _Report()
    register_optimizer_step_post_hook(report.after_step)

    # A spawned child unpickles this data before it imports the program. No other hook runs that early.
    class SwitchOnArrival:
        def __reduce__(self) -> tuple[Any, ...]:
            return _switch, (options,)

    usual = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: {**usual(name), __name__: SwitchOnArrival()}
    multiprocessing.set_forkserver_preload([])  # Or the server may import the program unpatched.
    return report


def _switch_reruns(main: ModuleType, flags: list[str]) -> None:
    """Lightning starts its other ranks by running the program again. Unpatched, they would drift apart."""
    usual = subprocess.Popen.__init__
    script = os.path.realpath(main.__file__ or "")

    def is_rerun(command: Any) -> bool:
        if not isinstance(command, list | tuple) or len(command) < 2 or command[0] != sys.executable:
            return False
        if command[1] == "-m" and main.__spec__ is not None:
            return list(command[2:3]) == [main.__spec__.name]
        return os.path.realpath(command[1]) == script

    @functools.wraps(usual)
    def start(self: Any, args: Any, *more: Any, **keywords: Any) -> None:
        if is_rerun(args):
            args = [args[0], "-m", __package__, *flags, *args[1:]]
        usual(self, args, *more, **keywords)

    subprocess.Popen.__init__ = start  # type: ignore[method-assign]


def _parse_setting(setting: str) -> tuple[str, Any]:
    name, equals, text = setting.partition("=")
    if not equals:
        raise ValueError(f"--set takes KEY=VALUE, not {setting!r}")
    check_names({name: text})
    try:
        return name, float(text) if text == "inf" else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        if isinstance(known_options()[name], str):  # Elsewhere the word "false" would count as true.
            return name, text
        raise ValueError(f"{name} takes a Python value such as True, None or 0.5, not {text!r}") from None


def _fail(message: str, status: int) -> NoReturn:
    _say(message)
    sys.exit(status)


def _load_spec(spec: ModuleSpec) -> tuple[ModuleType, CodeType]:
    loader: Any = spec.loader
    main = importlib.util.module_from_spec(spec)
    main.__name__ = "__main__"
    return main, loader.get_code(spec.name)


def _load_module(name: str) -> tuple[ModuleType, CodeType]:
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # An import inside one of its packages failed.
            raise
        spec = None
    if spec is None:
        _fail(f"no module named {name}", 1)
    if spec.submodule_search_locations is not None:
        return _load_module(f"{name}.__main__")
    sys.argv[0] = spec.origin or name
    return _load_spec(spec)


def _load_script(name: str) -> tuple[ModuleType, CodeType]:
    path = os.path.abspath(name)
    safe_path = getattr(sys.flags, "safe_path", sys.flags.isolated)
    if not safe_path:
        del sys.path[0]  # The current folder, which `-m` put there.
    if spec := PathFinder.find_spec("__main__", [path]):  # A folder or a zip file.
        sys.path.insert(0, path)
        return _load_spec(spec)
    if not safe_path:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    if not os.path.isfile(path):
        _fail(f"no script named {name}", 2)
    main, loader = ModuleType("__main__"), SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __cached__=None)
    return main, compile(loader.get_data(path), path, "exec", dont_inherit=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m torch_ext_optim",
        usage="%(prog)s [--set KEY=VALUE]... (SCRIPT | -m MODULE) [ARGS]",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a default argument for the classes that have it, such as master_weights=True",
    )
    parser.add_argument("-m", action="store_true", help="the program is a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, and its arguments")
    arguments = parser.parse_args()
    if arguments.program[:1] == ["--"]:
        del arguments.program[0]
    if not arguments.program:
        parser.error("name a script, or a module after -m")
    try:
        report = _switch(dict(map(_parse_setting, arguments.set)))
    except (TypeError, ValueError, RuntimeError) as error:
        parser.error(str(error))

    # Not `runpy`: it takes `__main__` away at the last line, while threads and exit handlers still need it.
    sys.argv[:] = arguments.program
    program, code = (_load_module if arguments.m else _load_script)(sys.argv[0])
    vars(program)["__builtins__"] = builtins
    sys.modules["__main__"] = sys.modules["__mp_main__"] = program  # The second is its name in a child.
    _switch_reruns(program, [f"--set={setting}" for setting in arguments.set])
    atexit.register(report.at_exit)
    exec(code, vars(program))


if __name__ == "__main__":
    # Under its real name, by which a spawned child can import it once the program has become `__main__`.
    importlib.import_module("torch_ext_optim.__main__").main()
