"""Turn `--shape` into values for a model's symbols. They choose kernels, and restrict nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from onnxopt.errors import InvalidInputError
from onnxopt.pipeline.analysis import Analysis

Shapes: TypeAlias = Mapping[str, Sequence[int]]

_BATCHES = (1, 128)
EXTENT = 224  # of an open dimension other than the batch


def symbol_values(
    analysis: Analysis, shape: Shapes | Sequence[Shapes] | None
) -> list[dict[str, int]]:
    """Return a value for every symbol at each hinted shape, or at a small and a large batch."""
    origins = analysis.values.origins
    hints = [shape] if isinstance(shape, Mapping) else list(shape or ())
    results = []
    for batch, hint in [(1, hint) for hint in hints if hint] or [(n, {}) for n in _BATCHES]:
        _check(analysis, hint)
        values = {}
        for name, (tensor, axis) in origins.items():
            typical = EXTENT if axis else batch
            values[name] = hint[tensor.name][axis] if tensor.name in hint else typical
        results.append(values)
    return sorted(results, key=lambda values: list(values.values()))


def _check(analysis: Analysis, hint: Shapes) -> None:
    inputs = {
        value.name: value.type.tensor_type for value in analysis.index.model.proto.graph.input
    }
    for name, dims in hint.items():
        if name not in inputs:
            known = [n for n in inputs if n not in analysis.index.initializers]
            raise InvalidInputError(f"a shape is given for {name!r}, but the inputs are {known}")
        if not all(hasattr(size, "__index__") and size > 0 for size in dims):
            raise InvalidInputError(f"the shape of {name!r} must be positive integers, not {dims}")
        declared = [d.dim_value if d.dim_value > 0 else "?" for d in inputs[name].shape.dim]
        if (tensor := analysis.values.named.get(name)) and not declared:
            declared = ["?"] * tensor.rank
        pairs = zip(declared, dims, strict=False)
        if declared and (len(dims) != len(declared) or any(a not in ("?", b) for a, b in pairs)):
            raise InvalidInputError(f"the shape {list(dims)} does not fit {name!r}, {declared}")
