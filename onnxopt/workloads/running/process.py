"""The process in which cases run, so that a crash or a time-out costs one case."""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import signal
import subprocess
import sys
from typing import Any, Self

from onnxopt.errors import OnnxOptError

_WORKER = "onnxopt.workloads.running.worker"


class ProcessEndedError(OnnxOptError):
    """The worker died before it answered."""


class CaseProcess:
    """Calls the worker's methods. It starts at the first call, and again after each `close`."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Return the method's result. Raises its error, ProcessEndedError or TimeoutError."""
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", _WORKER],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                process_group=0,  # so that its own compilers and interpreters end with it
            )
            self.call("ready")  # starting up is no part of any case's time
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        try:
            pickle.dump((method, arguments), requests)
            requests.flush()
            if not select.select([replies], [], [], timeout)[0]:
                self.close()
                raise TimeoutError
            error, result = pickle.load(replies)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = self._process.wait()
            self.close()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise ProcessEndedError(f"the process that ran it ended: {cause}") from None
        if error:
            raise error
        return result

    def close(self) -> None:
        """End the worker and whatever it started."""
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(BrokenPipeError):
                process.__exit__(None, None, None)
