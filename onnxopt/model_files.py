"""Read and write model files."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy.typing as npt
import onnx

ModelSource = onnx.ModelProto | str | os.PathLike[str]


@dataclass(frozen=True)
class Model:
    """A model whose external tensors, if it has any, are still on disk in `folder`."""

    proto: onnx.ModelProto
    folder: Path | None = None

    def array(self, tensor: onnx.TensorProto) -> npt.NDArray[Any]:
        """Return the data of one of this model's tensors."""
        copy = onnx.TensorProto()
        copy.CopyFrom(tensor)
        return onnx.numpy_helper.to_array(copy, str(self.folder or ""))


def load(source: ModelSource) -> Model:
    """Open a model. A given ModelProto is shared, so callers must not change it."""
    if isinstance(source, onnx.ModelProto):
        return Model(source)
    return Model(onnx.load(source, load_external_data=False), Path(source).parent)
