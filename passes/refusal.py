"""Why a node stays on the stock runtime."""


class Refusal(Exception):
    """Raised by a pass that will not take a node. `reason` completes "It stays because ..."."""

    def __init__(self, reason: str, *, advice: str = "", malformed: bool = False) -> None:
        """`advice` says what to change. `malformed` marks a node that breaks ONNX's rules."""
        super().__init__(reason)
        self.reason, self.advice, self.malformed = reason, advice, malformed
