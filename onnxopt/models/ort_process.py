"""Default CPU sessions in another process, since a malformed model can crash ONNX Runtime."""

from __future__ import annotations

import atexit
import functools
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any, cast

import onnxruntime as ort

from onnxopt.errors import InvalidInputError, raise_machine_fault
from onnxopt.support.isolation import IsolatedProcess, Result
from onnxopt.support.worker import ONE_THREAD, WorkerEndedError

Config = tuple[tuple[str, str], ...]  # session config entries
# A type such as "tensor(float)", and dimensions, of which one that is unknown is no integer.
Output = tuple[str, list[int | str | None]]


class OrtFailure(InvalidInputError):
    """ONNX Runtime refuses a model or its inputs, or crashes on them."""


def run(
    model: bytes, feeds: Mapping[str, Any], config: Config = (), *, timeout: float | None = None
) -> list[Any]:
    """Return the model's outputs, or raise TimeoutError."""
    return _call(_run, model, config, feeds, timeout=timeout)


def describe_outputs(model: bytes) -> list[Output]:
    """Return the type and shape of each output. The model is loaded, and not run."""
    return _call(_describe_outputs, model, ())


def close() -> None:
    """End the process, which holds the last session. The next call starts another."""
    process, lock = _process(os.getpid())
    with lock:
        process.close()


@functools.cache
def _process(pid: int) -> tuple[IsolatedProcess, threading.Lock]:
    """A fork must not share its parent's process, nor two threads one call."""
    atexit.register(close)
    return IsolatedProcess(ONE_THREAD), threading.Lock()


def _call(use: Callable[..., Result], *arguments: object, timeout: float | None = None) -> Result:
    process, lock = _process(os.getpid())
    try:
        with lock:
            return cast(Result, process.call(_with_session, use, *arguments, timeout=timeout))
    except WorkerEndedError as error:
        raise_machine_fault(error)
        raise OrtFailure("ONNX Runtime crashes on it") from error


def _with_session(use: Callable[..., Result], model: bytes, config: Config, *rest: Any) -> Result:
    try:
        return use(_session(model, config), *rest)
    except Exception as error:  # ORT's exceptions share no narrower base
        raise OrtFailure(str(error)) from error


@functools.lru_cache(maxsize=1)
def _session(model: bytes, config: Config) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    for key, value in config:
        options.add_session_config_entry(key, value)
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)


def _run(session: ort.InferenceSession, feeds: Mapping[str, Any]) -> list[Any]:
    return list(session.run(None, feeds))


def _describe_outputs(session: ort.InferenceSession) -> list[Output]:
    return [(output.type, output.shape) for output in session.get_outputs()]
