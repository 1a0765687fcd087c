"""Validate an optimized model against its original."""

from __future__ import annotations

from onnxopt.model_files import Model, ModelSource
from onnxopt.progress import Progress, silent
from onnxopt.validation.inputs import Inputs, Shapes
from onnxopt.validation.report import ValidationReport


def validate(
    original: ModelSource | Model,
    optimized: ModelSource | Model,
    *,
    inputs: Inputs | None = None,
    shape: Shapes | None = None,
    seed: int = 0,
    progress: Progress = silent,
) -> ValidationReport:
    """Check each kernel of `optimized`, and the whole, against the stock runtime on `original`.

    A failed check is reported in `passed` and `failures`, not raised.
    """
    raise NotImplementedError
