"""Turn `--shape` into values for a model's symbols. They choose kernels, and restrict nothing."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import onnx

from onnxopt.custom_ops.ir.sizes import evaluate, symbol_name, symbols
from onnxopt.errors import InvalidInputError
from onnxopt.models.graph_index import is_name
from onnxopt.pipeline.analysis import Analysis
from onnxopt.samples.kv_cache import Role

Shapes: TypeAlias = Mapping[str, Sequence[int]]

_EXTENT = 224  # of a dynamic dimension other than the batch
_SAMPLES = 16000  # of a waveform that cannot be so short: a second of speech
# A batch, and how many of a decoder's tokens are new.
_BATCHES = ((1, 1), (128, 1))
_STEPS = ((1, 1), (16, 1), (1, _EXTENT - 1))


def symbol_values(
    analysis: Analysis, shape: Shapes | Sequence[Shapes] | None
) -> list[dict[str, int]]:
    """Return a value for every symbol at each hinted shape, or at a small and a large batch.

    A decoder with a KV cache has a step of one token at two batches instead, and a prompt.
    """
    hints = [shape] if isinstance(shape, Mapping) else list(shape or ())
    runs: list[tuple[Shapes, int, int]] = [(hint, 1, 1) for hint in hints if hint]
    if not runs:
        runs = [
            ({}, batch, new) for batch, new in (_STEPS if analysis.values.kv_cache else _BATCHES)
        ]
    results = []
    for hint, batch, new_tokens in runs:
        shapes, values = input_shapes(analysis, hint, batch, new_tokens), {}
        for name in analysis.values.origins:
            match analysis.values.likely[name]:
                case int(size):
                    values[name] = size
                case tensor, axis:
                    size = shapes[tensor][axis] if tensor in shapes else _typical(axis, batch)
                    values[name] = max(size, 1)  # an empty cache would choose no kernel
        results.append(values)
    if analysis.values.kv_cache and not any(hints):
        return results  # the step comes first, though its cache is the longer
    return sorted(results, key=lambda values: list(values.values()))


def _typical(axis: int, batch: int) -> int:
    return _EXTENT if axis else batch


def _is_long_waveform(analysis: Analysis, name: str, axis: int) -> bool:
    """Tell whether an axis holds one channel's samples, and a node needs more than `_EXTENT`."""
    x = analysis.values.named.get(name)
    if not x or x.dtype.kind != "f" or not axis or {*x.shape[1:axis], *x.shape[axis + 1 :]} - {1}:
        return False
    key = symbol_name(x.shape[axis]) or ""
    slacks = (each.slack for region in analysis.regions for each in region.requirements)
    return any(
        evaluate(slack, {key: _EXTENT}) < 0 <= evaluate(slack, {key: _SAMPLES})
        for slack in slacks
        if symbols(slack) == {key}
    )


def input_shapes(
    analysis: Analysis, shape: Shapes | None, batch: int = 1, new_tokens: int = 1
) -> dict[str, tuple[int, ...]]:
    """Return the shapes of one run: those given, and typical ones for the other inputs.

    A dimension has the size that is given for another of its name. A decoder's sizes fit its
    cache.
    """
    _check(analysis, shape or {})
    given = {name: tuple(map(int, dims)) for name, dims in (shape or {}).items()}
    declared = {}
    for value in analysis.index.model.proto.graph.input:
        kind, tensor = value.type.tensor_type, analysis.values.named.get(value.name)
        if value.name in analysis.index.stored:
            continue
        if kind.HasField("shape") or value.name in given:
            declared[value.name] = list(kind.shape.dim)
        elif tensor:
            declared[value.name] = [onnx.TensorShapeProto.Dimension()] * tensor.rank
    named = {
        dim.dim_param: size
        for name, dims in declared.items()
        for dim, size in zip(dims, given.get(name, ()), strict=False)
        if is_name(dim.dim_param)
    }
    sizes = {}
    if cache := analysis.values.kv_cache:
        step = cache.step(given, batch=batch, total=_EXTENT, new=new_tokens)
        sizes, batch = cache.sizes(step), step[Role.BATCH]

    def typical(name: str, axis: int, dim: onnx.TensorShapeProto.Dimension) -> int:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        if dim.dim_param not in named and _is_long_waveform(analysis, name, axis):
            return named.setdefault(dim.dim_param, _SAMPLES) if dim.dim_param else _SAMPLES
        return sizes.get((name, axis), named.get(dim.dim_param, _typical(axis, batch)))

    return {
        name: given.get(name) or tuple(typical(name, axis, dim) for axis, dim in enumerate(dims))
        for name, dims in declared.items()
    }


def _check(analysis: Analysis, hint: Shapes) -> None:
    inputs = {
        value.name: value.type.tensor_type for value in analysis.index.model.proto.graph.input
    }
    roles = analysis.values.kv_cache.roles if analysis.values.kv_cache else {}
    for name, dims in hint.items():
        if name not in inputs:
            known = [n for n in inputs if n not in analysis.index.initializers]
            raise InvalidInputError(f"a shape is given for {name!r}, but the inputs are {known}")
        least = (0 if roles.get((name, axis)) is Role.PAST else 1 for axis in itertools.count())
        if not all(hasattr(size, "__index__") and size >= next(least) for size in dims):
            raise InvalidInputError(f"the shape of {name!r} must be positive integers, not {dims}")
        declared = [d.dim_value if d.dim_value > 0 else "?" for d in inputs[name].shape.dim]
        if (tensor := analysis.values.named.get(name)) and not declared:
            declared = ["?"] * tensor.rank
        pairs = zip(declared, dims, strict=False)
        if declared and (len(dims) != len(declared) or any(a not in ("?", b) for a, b in pairs)):
            raise InvalidInputError(f"the shape {list(dims)} does not fit {name!r}, {declared}")
