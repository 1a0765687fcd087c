"""Time one model on one provider."""

from __future__ import annotations

from collections.abc import Mapping

from onnxopt.benchmark.report import Provider, Timing
from onnxopt.model_files import Model, ModelSource
from onnxopt.validation.inputs import Array


def time_model(
    model: ModelSource | Model,
    provider: Provider,
    feeds: Mapping[str, Array],
    *,
    seconds: float = 1.0,
) -> Timing:
    """Time `model` at the provider's best settings, spending about `seconds` on each figure.

    Raises UnavailableError, with the reason, where the provider cannot run it.
    """
    raise NotImplementedError
