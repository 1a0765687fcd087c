"""What a pass is, and how a list of them runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Subject = TypeVar("Subject")

Observer = Callable[[str, object], None]
"""Is given each pass's name and what the pass left, whose `str` is its text form."""


@dataclass(frozen=True)
class Property(Generic[Subject]):
    """Something that is true of a graph or a region."""

    description: str
    holds: Callable[[Subject], bool]


@dataclass(frozen=True)
class Pass(Generic[Subject]):
    """A named rewrite. `run` returns its result, or None if it works in place."""

    name: str
    run: Callable[[Subject], Subject | None]
    requires: tuple[Property[Subject], ...] = ()
    ensures: tuple[Property[Subject], ...] = ()

    def __call__(self, subject: Subject) -> Subject:
        for wanted in self.requires:
            assert wanted.holds(subject), f"{self.name} requires that {wanted.description}"
        result = self.run(subject) or subject
        for promised in self.ensures:
            assert promised.holds(result), f"{self.name} must ensure that {promised.description}"
        return result


def unobserved(name: str, subject: object) -> None:
    """The observer that looks at nothing."""


def run_passes(
    passes: Sequence[Pass[Subject]], subject: Subject, observe: Observer = unobserved
) -> Subject:
    """Run passes in order."""
    for each in passes:
        subject = each(subject)
        observe(each.name, subject)
    return subject
