"""Input data for a model: the caller's, checked, or seeded."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy.typing as npt

from onnxopt.model_files import Model

Array = npt.NDArray[Any]
Inputs = Mapping[str, Array] | str | os.PathLike[str]
Shapes = Mapping[str, Sequence[int]]


def make_inputs(model: Model, *, shape: Shapes | None = None, seed: int = 0) -> dict[str, Array]:
    """Return seeded data that suits each input's type, shape and quantization range."""
    raise NotImplementedError
