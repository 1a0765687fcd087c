"""How an opcode finds its meaning. One that matches no form in full, modifiers too, has none."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypeVar

from onnxopt.custom_ops.devices.simulator.threads import Threads
from onnxopt.custom_ops.devices.simulator.values import Type, Values

Meaning = Callable[..., None]
"""Called with the threads, and then with each operand of an instruction."""
_Maker = TypeVar("_Maker", bound=Callable[..., Meaning])


class Forms:
    """Patterns of opcodes, each with a function that makes a meaning from the pattern's groups."""

    def __init__(self) -> None:
        self._makers: list[tuple[str, Callable[..., Meaning]]] = []

    def add(self, pattern: str) -> Callable[[_Maker], _Maker]:
        """Decorate a maker. In `pattern` a dot is only a dot, and an absent group gives ""."""

        def register(maker: _Maker) -> _Maker:
            self._makers.append((pattern.replace(".", r"\."), maker))
            return maker

        return register

    def find(self, opcode: str) -> Meaning | None:
        """Return the meaning of the first form that fits."""
        for pattern, maker in self._makers:
            if match := re.fullmatch(pattern, opcode):
                return maker(*match.groups(""))
        return None


def each_thread(function: Callable[..., Values], *types: Type) -> Meaning:
    """Return the meaning of an instruction that sets its first operand from sources of `types`."""

    def execute(threads: Threads, target: str, *sources: str) -> None:
        if len(sources) != len(types):
            raise TypeError(f"it takes {len(types) + 1} operands")
        threads.set(target, function(*map(threads.get, sources, types)))

    return execute


def nothing(threads: Threads, *operands: object) -> None:
    """The meaning of a hint, or of a wait for what threads in lockstep have already done."""
