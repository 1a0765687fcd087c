"""Time an optimized model beside its rivals."""

from __future__ import annotations

from collections.abc import Sequence

from onnxopt.benchmark.report import BenchReport
from onnxopt.model_files import ModelSource
from onnxopt.progress import Progress, silent
from onnxopt.validation.inputs import Shapes


def bench(
    original: ModelSource,
    optimized: ModelSource,
    *,
    baseline: ModelSource | Sequence[ModelSource] = (),
    shape: Shapes | None = None,
    seconds: float = 1.0,
    progress: Progress = silent,
) -> BenchReport:
    """Validate `optimized`, then time it beside `original` and each baseline."""
    raise NotImplementedError
