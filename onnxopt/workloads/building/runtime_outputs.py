"""Ask the stock runtime what a model gives, in another process, since a wrong node may crash it."""

from __future__ import annotations

import atexit
import functools

from onnxopt.errors import InvalidInputError
from onnxopt.passes.stock import default_session
from onnxopt.support.worker import ONE_THREAD, Worker, WorkerEndedError, serve

# A type such as "tensor(float)", and sizes, of which one that is unknown is no integer.
Output = tuple[str, list[int | str | None]]


def describe_outputs(model: bytes) -> list[Output]:
    """Return the type and shape of each output. The model is loaded, and not run."""
    worker = _worker()
    try:
        outputs: list[Output] = worker.call("describe", model)
    except WorkerEndedError:
        worker.close()
        _worker.cache_clear()
        raise InvalidInputError("the stock runtime crashes on it") from None
    return outputs


@functools.cache
def _worker() -> Worker:
    worker = Worker(__name__, ONE_THREAD)
    atexit.register(worker.close)
    return worker


class _Runtime:
    def describe(self, model: bytes) -> list[Output]:
        try:
            session = default_session(model)
        except Exception as error:  # the runtime's exceptions share no narrower base
            raise InvalidInputError(str(error)) from None
        return [(output.type, output.shape) for output in session.get_outputs()]


if __name__ == "__main__":
    serve(_Runtime())
