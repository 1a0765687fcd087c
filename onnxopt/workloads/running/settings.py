"""The options of a run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    """How to run each case."""

    full_size: bool = False  # on the interpreter too
    tune: bool = False
    seconds: float = 0.2  # spent on each timed figure
    timeout: float = 600
