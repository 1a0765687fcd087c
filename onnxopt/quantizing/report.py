"""What `quantize` finds."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class OutputError:
    """One output of the quantized model against the float model's.

    A relative error is the norm of the difference over the norm of the float result.
    """

    name: str
    relative_error: float
    largest_difference: float
    predictions: int  # rows of scores or integer labels; 0 for any other output
    top1_matches: int  # of those


@dataclass(frozen=True)
class LayerError:
    """The error that one layer makes by itself, given the float model's tensors."""

    name: str
    op_type: str
    relative_error: float


@dataclass(frozen=True)
class QuantizeReport:
    """How a model was quantized, and what that cost."""

    dynamic: bool
    calibration_samples: int
    compared_samples: int  # held out from calibration, unless a note says otherwise
    excluded: tuple[str, ...]  # nodes left in float on request
    outputs: tuple[OutputError, ...]
    layers: tuple[LayerError, ...]  # the largest error first
    notes: tuple[str, ...]
