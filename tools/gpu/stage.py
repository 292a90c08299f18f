"""One stage: child processes under a shared deadline, and a file that says how each one ended."""

import contextlib
import os
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch_ext_optim.bench.output.files import write_json
from torch_ext_optim.bench.timing.machine import CHECKOUT

# How long an interrupted job may take to write its report, before it is killed.
# xdist first waits ten seconds for a worker that is stuck in a test.
GRACE_SECONDS = 25


def _stop(child: subprocess.Popen[bytes]) -> None:
    """Interrupt a job as Ctrl-C would, so that pytest still prints its failures. Then kill what is left."""
    os.killpg(child.pid, signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(GRACE_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)


class Stage:
    def __init__(self, name: str, folder: Path, machine: Mapping[str, Any], seconds: float) -> None:
        self.name, self.folder = name, folder
        self.jobs: list[dict[str, Any]] = []
        self._machine, self._deadline = machine, time.monotonic() + seconds
        self._lock = threading.Lock()

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def failed(self) -> bool:
        return any(job["required"] and job["outcome"] != "passed" for job in self.jobs)

    def record(self, job: str, outcome: str, required: bool = True, **details: Any) -> None:
        with self._lock:
            self.jobs.append({"job": job, "outcome": outcome, "required": required, **details})
            write_json({"machine": self._machine, "jobs": self.jobs}, self.folder / f"stage-{self.name}.json")
            print(f"  {job}: {outcome}", flush=True)

    def run(
        self,
        job: str,
        command: Sequence[str | Path],
        env: Mapping[str, str] | None = None,
        reserve: float = 0,
        required: bool = True,
    ) -> str:
        """Run a command, and return "passed" or how it failed.

        The job is stopped `reserve` seconds before the stage's deadline. A job that is not `required`
        may fail without failing the stage.
        """
        log = self.folder / "logs" / f"{self.name}-{job.replace(' ', '-')}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        words, start = list(map(str, command)), time.monotonic()
        with (
            log.open("w") as output,
            subprocess.Popen(
                words,
                cwd=CHECKOUT,
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # So that its own children can be stopped with it.
            ) as child,
        ):
            try:
                status = child.wait(max(self.seconds_left() - reserve, 0))
                outcome = f"ended with status {status}" if status else "passed"
            except subprocess.TimeoutExpired:
                outcome = "ran out of time"
            finally:
                if child.poll() is None:
                    _stop(child)
        seconds = round(time.monotonic() - start, 1)
        self.record(job, outcome, required, seconds=seconds, command=shlex.join(words), log=log.name)
        if required and outcome != "passed":
            print(*log.read_text(errors="replace").splitlines()[-15:], f"(all of it: {log})", sep="\n")
        return outcome
