"""Seeded data for a model's inputs."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx

from onnxopt.errors import InvalidInputError, UnavailableError
from onnxopt.models.graph_index import GraphIndex, is_name
from onnxopt.models.model_files import Model
from onnxopt.validation import tracing
from onnxopt.validation.declared import (
    check_shape,
    declared_shape,
    declared_type,
    inputs_by_name,
    required_inputs,
)
from onnxopt.validation.tracing import Array as Array

Shapes = Mapping[str, Sequence[int]]
Use = tuple[onnx.NodeProto, int]

_SAME_SHAPE = frozenset({"Cast", "DequantizeLinear", "Identity", "QuantizeLinear"})
_WEIGHTS_POSITION = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}
# For an operator and the position of its indices, the position of the table that they select from.
_TABLES = {
    ("Gather", 1): 0, ("GatherElements", 1): 0, ("GatherBlockQuantized", 1): 0,
    ("EmbedLayerNormalization", 0): 2, ("EmbedLayerNormalization", 1): 4,
    ("QEmbedLayerNormalization", 0): 2, ("QEmbedLayerNormalization", 1): 4,
}  # fmt: skip


def make_inputs(
    model: Model, *, shape: Shapes | None = None, seed: int = 0, batch: int = 2, extent: int = 64
) -> dict[str, Array]:
    """Return seeded data that suits each input's type, shape and quantization range.

    Where `shape` leaves a dimension open, a first axis gets `batch` and another gets `extent`.
    """
    if seed < 0:
        raise InvalidInputError(f"the seed is {seed}, expected zero or more")
    maker = _Maker(model, shape or {}, batch, extent)
    random = np.random.default_rng(seed)
    return {value.name: maker.data(value, random) for value in required_inputs(model)}


class _Maker:
    """Chooses the shape and the range of each input from the nodes that read it."""

    def __init__(self, model: Model, given: Shapes, batch: int, extent: int) -> None:
        self.index = GraphIndex(model)
        self.readers: dict[str, list[Use]] = defaultdict(list)
        for node in self.index.nodes:
            for position, name in enumerate(node.input):
                self.readers[name].append((node, position))
        declared = inputs_by_name(model, given)
        self.symbols: dict[str, int] = {}
        for name, shape in given.items():
            check_shape(declared[name], shape)
            for dim, size in zip(declared_shape(declared[name]) or (), shape, strict=False):
                if isinstance(dim, str):
                    self.symbols[dim] = size
        self.shapes = {name: tuple(shape) for name, shape in given.items()}
        for value in required_inputs(model):
            if value.name not in given:
                self.shapes[value.name] = self._shape(value, batch, extent)

    def _shape(self, value: onnx.ValueInfoProto, batch: int, extent: int) -> tuple[int, ...]:
        declared = declared_shape(value)
        if declared is None:
            raise InvalidInputError(f"input {value.name!r} has no shape; give --shape or --inputs")
        shape = []
        for axis, dim in enumerate(declared):
            if isinstance(dim, str):
                size = batch if axis == 0 else extent if len(declared) < 5 else min(extent, 16)
                size = (axis == 1 and self._channels(value.name)) or size
                dim = self.symbols.setdefault(dim, size) if is_name(dim) else size
            shape.append(dim)
        return tuple(shape)

    def _uses(self, name: str, through: frozenset[str]) -> Iterator[Use]:
        """Yield the readers of a tensor, and of what some operators make of it."""
        pending = [name]
        while pending:
            for node, position in self.readers.get(pending.pop(), ()):
                yield node, position
                if position == 0 and node.op_type in through:
                    pending += filter(None, node.output)

    def _known_shape(self, name: str) -> tuple[int, ...] | None:
        name = tracing.source(self.index, name, _SAME_SHAPE)
        data = tracing.constant(self.index, name)
        return self.shapes.get(name) if data is None else data.shape

    def _channels(self, name: str) -> int | None:
        for node, position in self._uses(name, _SAME_SHAPE):
            if position == 0 and node.op_type in _WEIGHTS_POSITION:
                weights = self._known_shape(node.input[_WEIGHTS_POSITION[node.op_type]])
                if weights and len(weights) > 1:
                    return weights[1] * int(tracing.attribute(node, "group", 1))
        return None

    def data(self, value: onnx.ValueInfoProto, random: np.random.Generator) -> Array:
        """Return random data for an input."""
        dtype, shape = declared_type(value), self.shapes[value.name]
        if math.prod(shape) * 8 > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise UnavailableError(f"input {value.name!r} of shape {list(shape)} exceeds memory")
        uses, rows = self._readers_of(value.name), self._table_rows(value.name)
        if rows is not None and dtype.kind in "iu":
            rows = min(rows, int(np.iinfo(dtype).max) + 1)
            if shape and "position" in value.name.lower():
                return np.array(np.broadcast_to(np.arange(shape[-1]) % rows, shape), dtype)
            return np.asarray(random.integers(0, rows, shape), dtype)
        if self._is_mask(value):
            return _padding_mask(shape, random).astype(dtype)
        if dtype.kind == "b":
            return np.asarray(random.random(shape) < 0.5)
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            low, high = (limits.min, limits.max) if dtype.itemsize <= 2 else (1, 9)
            return np.asarray(random.integers(low, high, shape, endpoint=True), dtype)
        if dtype.kind != "f":
            raise InvalidInputError(f"input {value.name!r} is {dtype}; give data with --inputs")
        for node, position in uses:
            if position and ("Linear" in node.op_type or node.op_type == "QGemm"):  # a scale
                return np.asarray(random.uniform(0.01, 0.05, shape), dtype)
            if node.op_type == "QuantizeLinear" and (
                grid := tracing.quantization(self.index, node)
            ):
                beyond = 2 * grid.step  # so that some values saturate
                return np.asarray(
                    random.uniform(grid.lowest - beyond, grid.highest + beyond, shape), dtype
                )
        return np.asarray(random.normal(0, 3, shape), dtype)

    def _readers_of(self, name: str) -> list[Use]:
        return list(self._uses(name, tracing.MOVEMENT | {"Cast"}))

    def _table_rows(self, name: str) -> int | None:
        """Return the rows of the shortest table that an input selects from, if there is one."""
        rows = []
        for node, position in self._readers_of(name):
            if (node.op_type, position) in _TABLES:
                table = self._known_shape(node.input[_TABLES[node.op_type, position]])
                axis = tracing.attribute(node, "axis", tracing.attribute(node, "gather_axis", 0))
                rows.append(table[axis] if table and -len(table) <= axis < len(table) else 1)
        return max(min(rows), 1) if rows else None

    def _is_mask(self, value: onnx.ValueInfoProto) -> bool:
        """Tell whether an input marks which tokens are padding: by its name, or by its shape."""
        shape, dtype = self.shapes[value.name], declared_type(value)
        tokens = [self.shapes[name] for name in self.shapes if self._table_rows(name)]
        if len(shape) < 2:
            return False
        if "mask" in value.name.lower():
            return bool(tokens) or dtype.kind != "f"
        return shape in tokens and (dtype.kind == "b" or dtype.name in ("int32", "int64"))


def _padding_mask(shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Return ones followed by zeros. As in a padded batch, the first sequence is whole."""
    length = shape[-1]
    lengths = random.integers((length + 1) // 2, length, shape[0], endpoint=True)
    lengths[:1] = length
    ends = lengths.reshape(-1, *[1] * (len(shape) - 1))
    return np.broadcast_to(np.arange(length) < ends, shape)
