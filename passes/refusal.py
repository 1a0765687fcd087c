"""Why a node falls back to ONNX Runtime."""

from __future__ import annotations

import contextlib
import enum
import warnings
from collections.abc import Iterator

import numpy as np

from onnxopt.errors import InvalidInputError, raise_machine_fault


class Code(enum.StrEnum):
    """The kind of a refusal. Programs branch on this and never on the reason. Reports store it."""

    UNSUPPORTED = "unsupported"  # a known operator, with attributes or types that no kernel takes
    MALFORMED = "malformed"  # it seems to break ONNX's rules; `trial_run` lets ORT decide
    NO_KERNEL = "no kernel"
    NOT_QUANTIZED = "not quantized"
    WEIGHT_ONLY = "weight only"
    NOT_CONSTANT = "not constant"
    UNKNOWN_TYPE = "unknown type"
    SUBGRAPH = "subgraph"
    FUNCTION = "function"
    SAVED_BY_ORT = "saved by ort"
    LEFT_OUT = "left out"  # of an optimized file, although a kernel could run it
    INTERNAL_ERROR = "internal error"
    FOLLOWER = "follower"  # a kernel could run it, and it falls back only because another node does


class Refusal(Exception):
    """Raised by a pass that rejects a node.

    Args:
        template: Completes "It falls back because ...". `{tensor}` in it stands for `tensor`.
        code: Its kind.
        tensor: The name of the tensor at fault.
        advice: What the user can change.
    """

    def __init__(
        self, template: str, code: Code = Code.UNSUPPORTED, *, tensor: str = "", advice: str = ""
    ) -> None:
        self.template, self.code, self.tensor, self.advice = template, code, tensor, advice
        self.reason = template.replace("{tensor}", repr(tensor))
        super().__init__(self.reason)


def saved_by_ort() -> Refusal:
    """Return the refusal of a node that only ONNX Runtime's own optimizer writes."""
    return Refusal(
        "ONNX Runtime's optimizer wrote it, for the kernels of one CPU",
        Code.SAVED_BY_ORT,
        advice="Use the model from before ONNX Runtime's optimizer saved it.",
    )


class InternalError(Refusal):
    """A bug of ours, which costs the user speed and nothing more."""


class InternalErrorWarning(UserWarning):
    """Comes with every `InternalError`. The tests make it an error."""


@contextlib.contextmanager
def containing_bugs(stage: str) -> Iterator[None]:
    """Turn a bug in a stage of the compiler into a warning and an `InternalError`.

    Bad input and a machine that has run out of something are no bugs, and pass through.
    """
    try:
        yield
    except (Refusal, InvalidInputError, InternalErrorWarning, BrokenPipeError):
        raise
    except Exception as error:
        raise_machine_fault(error)
        last_line = str(error).strip().rpartition("\n")[2]  # a worker's error is a traceback
        reason = f"internal error in {stage} ({type(error).__name__}: {last_line})"
        advice = "Please report the internal error, with the model if you can."
        message = f"onnxopt had an {reason}. The model still gives the right results. {advice}"
        warnings.warn(message, InternalErrorWarning, stacklevel=3)
        raise InternalError(reason, Code.INTERNAL_ERROR, advice=advice) from error


@contextlib.contextmanager
def reading_a_node() -> Iterator[None]:
    """Contain a bug to one node. This work repeats ORT's float arithmetic, overflows included."""
    with containing_bugs("translation"), np.errstate(all="ignore"):
        yield
