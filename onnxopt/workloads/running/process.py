"""The process in which cases run, so that a crash or a time-out costs one case."""

from __future__ import annotations

import signal
from typing import Any, Self

from onnxopt.support.worker import Worker, WorkerEndedError


class CaseProcess:
    """Calls the worker's methods. It starts at the first call, and again after each `close`."""

    def __init__(self) -> None:
        self._worker: Worker | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Return the method's result. Raises its error, WorkerEndedError or TimeoutError."""
        if self._worker is None:
            self._worker = Worker("onnxopt.workloads.running.worker", {}, own_group=True)
            self.call("ready")  # starting up is no part of any case's time
        try:
            return self._worker.call(method, *arguments, timeout=timeout)
        except TimeoutError:
            self.close()
            raise
        except WorkerEndedError:
            status = self._worker.status
            self.close()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise WorkerEndedError(f"the process that ran it ended: {cause}") from None

    def close(self) -> None:
        """End the worker and whatever it started."""
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close()
