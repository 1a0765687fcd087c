"""A piece of work in a process of its own. A fault on the GPU ruins a process for good."""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

from onnxopt.support import records

Status = Literal["passed", "skipped", "unavailable", "failed", "blocked"]

ROOT = Path(__file__).absolute().parents[2]
_OPTIONAL_PACKAGES = ("pytest", "timm", "torch")
_WAITING = "waiting"
_parent: Connection | None = None


@dataclass(frozen=True)
class Job:
    """`work` is pickled. What it returns, a dataclass or plain data, is kept as JSON."""

    name: str
    work: Callable[[], object]
    timeout: float  # seconds, counted anew once it has its turn
    needs: tuple[Job, ...] = ()  # these make the files that it reads


@dataclass(frozen=True)
class Outcome:
    """How a job ended. It is unavailable for want of a package, and blocked by a need."""

    status: Status
    detail: str = ""
    value: Any = None
    seconds: float = 0.0


class Stop(Exception):
    """Ends a job with this outcome."""

    def __init__(self, status: Status, detail: str, value: object = None) -> None:
        self.outcome = Outcome(status, detail, records.to_json(value))


def wait_for_turn() -> None:
    """In a job: return once every other is at rest. They stay so until this one ends."""
    assert _parent is not None
    _parent.send(_WAITING)
    _parent.recv()


class Running:
    """A job that has started, as its parent sees it."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.waiting = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.gpu_check.worker", str(theirs.fileno())],
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self._send(job.work)
        self._since, self._earlier_seconds = time.monotonic(), 0.0

    def give_turn(self) -> None:
        """Let the job go on from `wait_for_turn`."""
        self.waiting, self._since = False, time.monotonic()
        self._send(None)

    def _send(self, message: object) -> None:
        with contextlib.suppress(ConnectionError):  # it has died, which `poll` reports
            self.connection.send(message)

    def poll(self) -> Outcome | None:
        """Return the outcome, once there is one. Waiting for a turn is no part of its time."""
        seconds = 0.0 if self.waiting else time.monotonic() - self._since
        outcome = self._outcome(seconds)
        return outcome and replace(outcome, seconds=round(self._earlier_seconds + seconds, 2))

    def _outcome(self, seconds: float) -> Outcome | None:
        ended = self._process.poll() is not None  # asked first, or a last message may be missed
        try:
            message = self.connection.recv() if self.connection.poll() else None
        except (EOFError, OSError):
            self._wait()
            message, ended = None, True
        if isinstance(message, Outcome):
            return message
        if message == _WAITING:
            self.waiting, self._earlier_seconds = True, seconds
        elif ended:
            status = self._process.returncode or 0
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return Outcome("failed", f"its process ended: {cause}")
        elif seconds > self.job.timeout:
            self._process.send_signal(signal.SIGUSR1)  # it writes where it hangs into its log
            time.sleep(0.3)
            return Outcome("failed", f"not done after {self.job.timeout:g} s")
        return None

    def close(self) -> str:
        """End the process and those that it started, and return what they printed."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._wait()  # the next job must find the GPU's memory free
        self.connection.close()
        with self._log:
            self._log.seek(0)
            return self._log.read().decode(errors="replace")

    def _wait(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver
            self._process.wait(10)


def serve(parent: Connection) -> None:
    """In the job's process: do the work that the parent sends, and send back its outcome."""
    global _parent
    _parent = parent
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    try:
        outcome = Outcome("passed", value=records.to_json(parent.recv()()))
    except Stop as stop:
        outcome = stop.outcome
    except Exception as error:
        traceback.print_exc()
        lacking = isinstance(error, ModuleNotFoundError) and error.name in _OPTIONAL_PACKAGES
        outcome = Outcome(
            "unavailable" if lacking else "failed", f"{type(error).__name__}: {error}"
        )
    sys.stdout.flush()
    sys.stderr.flush()
    parent.send(outcome)
