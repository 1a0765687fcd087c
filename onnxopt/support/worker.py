"""Helper processes, which keep Triton out of the caller's process.

The interpreter's patches would break the compiler, and compiling holds the interpreter lock.
A worker is started with `python -m`, since `multiprocessing` would rerun the user's script.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import signal
import subprocess
import sys
import traceback
from collections.abc import Mapping
from typing import Any

from onnxopt.errors import OnnxOptError

ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}


class WorkerEndedError(OnnxOptError):
    """The worker died before it answered."""


class Worker:
    """Calls the methods of the object that `module` passes to `serve`.

    With `own_group`, the processes that the worker starts end with it.
    """

    def __init__(
        self, module: str, environment: Mapping[str, str], *, own_group: bool = False
    ) -> None:
        self._own_group = own_group
        self._process = subprocess.Popen(
            # -P: a file in the caller's folder must not stand in for one of the worker's imports.
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **environment},
            process_group=0 if own_group else None,
        )

    @property
    def status(self) -> int:
        """The exit status, once the process has ended."""
        return self._process.wait()

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Return the method's result, or raise its error.

        Whatever interrupts a call, a TimeoutError included, ends the worker: its late reply would
        pass for that of the next call.
        """
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump((method, arguments), self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()
            if (
                timeout is not None
                and not select.select([self._process.stdout], [], [], timeout)[0]
            ):
                raise TimeoutError
            error, result = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise WorkerEndedError(f"Triton's process ended with status {self.status}") from None
        except BaseException:
            self._process.kill()
            self._process.wait()
            raise
        if error:
            raise error
        return result

    def close(self) -> None:
        """End the process."""
        if self._own_group:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        with contextlib.suppress(BrokenPipeError):
            self._process.__exit__(None, None, None)


def serve(service: object) -> None:
    """Answer a `Worker`'s calls until it goes away."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not land among the replies
    while True:
        try:
            method, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        reply: tuple[OnnxOptError | None, Any]
        try:
            reply = None, getattr(service, method)(*arguments)
        except OnnxOptError as error:
            reply = error, None
        except Exception:
            reply = OnnxOptError(f"Triton failed:\n{traceback.format_exc()}"), None
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()
