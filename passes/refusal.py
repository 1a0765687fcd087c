"""Why a node stays on the stock runtime."""

import contextlib
from collections.abc import Iterator

UNREADABLE = "its inputs or attributes are not what onnxopt expects"


class Refusal(Exception):
    """Raised by a pass that will not take a node. `reason` completes "It stays because ..."."""

    def __init__(self, reason: str, *, advice: str = "", malformed: bool = False) -> None:
        """`advice` says what to change. `malformed` marks a node that breaks ONNX's rules."""
        super().__init__(reason)
        self.reason, self.advice, self.malformed = reason, advice, malformed


@contextlib.contextmanager
def reading_a_node() -> Iterator[None]:
    """Refuse a node on which a rule stumbles, so that one odd node cannot stop a whole model."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise Refusal(f"{UNREADABLE} ({error})", malformed=True) from error
