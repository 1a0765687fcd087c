"""Carry counts over from PTX, which the simulator runs, to SASS, which it cannot.

The assembler may unroll a loop a few times, add a loop for the remainder, or unroll it away. What
it cannot change is the work that the loop does, so parts of the two are matched by their work.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

_SPLIT_PENALTY = 1.0  # of taking two loops of SASS for one of PTX
_WORST_SKIP_MATCH = 2.5


class Work(NamedTuple):
    """What instructions do in one pass."""

    operations: int = 0  # of a warp on the tensor cores, as so many on int8
    loaded: int = 0  # by a thread, in bytes of global memory
    stored: int = 0
    dot_products: int = 0
    instructions: int = 1


class Part(NamedTuple):
    """The instructions from `start` to before `stop`."""

    start: int
    stop: int
    work: Work

    @classmethod
    def of(cls, work: Sequence[Work], start: int, stop: int) -> Self:
        """Return the part of a kernel whose instructions each do `work`."""
        return cls(start, stop, Work(*map(sum, zip(*work[start:stop], strict=True))))

    def holds(self, other: Part) -> bool:
        """Whether another part lies within this one."""
        return self != other and self.start <= other.start and other.stop <= self.stop


def frequencies(
    length: int,
    loops: Sequence[Part],
    skips: Sequence[Part],
    turns: Mapping[Part, float],
    shares: Mapping[Part, float],
) -> list[float]:
    """Return how often a warp runs each of `length` instructions of SASS.

    `loops` and `skips` are its parts. `turns` says how often each loop of the PTX turns once it is
    entered, and `shares` how often code that is sometimes passed over runs. What matches nothing
    runs once.
    """
    factors = _match_loops(loops, turns)
    for part, share in shares.items():
        best = min(skips, key=lambda skip: _difference(skip.work, part.work), default=None)
        if best and _difference(best.work, part.work) < _WORST_SKIP_MATCH:
            factors.append((best, share))
            skips = [skip for skip in skips if skip != best]
    counts = [1.0] * length
    for part, factor in factors:
        counts[part.start : part.stop] = [n * factor for n in counts[part.start : part.stop]]
    return counts


def _unrolling(sass: Work, ptx: Work) -> int:
    """Unrolling multiplies every kind of work, where another layout changes only some."""
    ratios = [a / b for a, b in zip(sass[:-1], ptx[:-1], strict=True) if a and b]
    return max(1, round(min(ratios, default=sass.instructions / ptx.instructions)))


def _difference(sass: Work, ptx: Work, unrolling: int = 1) -> float:
    return sum(abs(math.log((a + 1) / (unrolling * b + 1))) for a, b in zip(sass, ptx, strict=True))


def _outermost(parts: Sequence[Part]) -> list[Part]:
    return [part for part in parts if not any(other.holds(part) for other in parts)]


def _match_loops(loops: Sequence[Part], turns: Mapping[Part, float]) -> list[tuple[Part, float]]:
    """Match the outermost loops in their order, and then those within each pair."""
    outer, candidates = _outermost(loops), sorted(_outermost(list(turns)))
    if not outer or not candidates:
        return []
    differences = {
        (sass, ptx): _difference(sass.work, ptx.work, _unrolling(sass.work, ptx.work))
        for sass in outer
        for ptx in candidates
    }

    def cost(choice: tuple[Part, ...]) -> float:
        repeats = len(choice) - len(set(choice))
        return sum(map(differences.__getitem__, zip(outer, choice, strict=True))) + (
            _SPLIT_PENALTY * repeats
        )

    choice = min(itertools.combinations_with_replacement(candidates, len(outer)), key=cost)
    factors = []
    for ptx in dict.fromkeys(choice):
        pieces = [sass for sass, chosen in zip(outer, choice, strict=True) if chosen == ptx]
        pieces.sort(key=lambda sass: -_unrolling(sass.work, ptx.work))
        inner = {part: count for part, count in turns.items() if ptx.holds(part)}
        left = turns[ptx]
        for sass in pieces:  # the most unrolled takes all it can, and the next the remainder
            unrolling = _unrolling(sass.work, ptx.work)
            own = left // unrolling if unrolling > 1 else left
            left -= own * unrolling
            factors.append((sass, own))
            factors += _match_loops([loop for loop in loops if sass.holds(loop)], inner)
    return factors
