"""Input data for a model: the caller's, checked, or seeded."""

from __future__ import annotations

import math
import os
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx

from onnxopt.errors import InvalidInputError, UnavailableError
from onnxopt.models.graph_index import GraphIndex, is_name
from onnxopt.models.model_files import Model
from onnxopt.validation import tracing
from onnxopt.validation.tracing import Array as Array

Inputs = Mapping[str, Array] | str | os.PathLike[str]
Shapes = Mapping[str, Sequence[int]]
Use = tuple[onnx.NodeProto, int]

_SAME_SHAPE = frozenset({"Cast", "DequantizeLinear", "Identity", "QuantizeLinear"})
_WEIGHTS_POSITION = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}


def required_inputs(model: Model) -> list[onnx.ValueInfoProto]:
    """Return the inputs that have no initializer to fall back on."""
    graph = model.proto.graph
    optional = {tensor.name for tensor in graph.initializer}
    optional.update(tensor.values.name for tensor in graph.sparse_initializer)
    return [value for value in graph.input if value.name not in optional]


def read_inputs(model: Model, inputs: Inputs) -> dict[str, Array]:
    """Return the caller's arrays, once they are known to suit the model."""
    feeds = _read_archive(inputs) if isinstance(inputs, str | os.PathLike) else dict(inputs)
    declared = _inputs_by_name(model, feeds)
    for value in required_inputs(model):
        if value.name not in feeds:
            raise InvalidInputError(f"the data has no array for the input {value.name!r}")
    feeds = {name: np.asarray(array, order="C") for name, array in feeds.items()}
    for name, array in feeds.items():
        if array.dtype != (expected := _dtype(declared[name])):
            raise InvalidInputError(f"input {name!r} is {array.dtype}, expected {expected}")
        _check_shape(declared[name], array.shape)
    return feeds


def _read_archive(path: str | os.PathLike[str]) -> dict[str, Array]:
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            if not zipfile.is_zipfile(file):
                raise ValueError("it is not an .npz file; write one with numpy.savez")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                return {name: archive[name] for name in archive.files}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidInputError(f"cannot read the inputs in {os.fspath(path)}: {error}") from error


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


def _inputs_by_name(model: Model, named: Mapping[str, object]) -> dict[str, onnx.ValueInfoProto]:
    declared = {value.name: value for value in model.proto.graph.input}
    for name in named:
        if name not in declared:
            known = ", ".join(repr(value.name) for value in required_inputs(model))
            raise InvalidInputError(f"the model has no input {name!r}; it takes {known}")
    return declared


def _dtype(value: onnx.ValueInfoProto) -> np.dtype:
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))
    except KeyError:
        raise InvalidInputError(f"input {value.name!r} is not a tensor of a known type") from None


def _declared_shape(value: onnx.ValueInfoProto) -> list[int | str] | None:
    """Return each dimension's size, or its name, which may be empty."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param
        for dim in value.type.tensor_type.shape.dim
    ]


def _check_shape(value: onnx.ValueInfoProto, shape: Sequence[int]) -> None:
    declared = _declared_shape(value)
    if declared is None:
        declared = [""] * len(shape)
    if len(shape) != len(declared) or any(
        size < 0 or (isinstance(dim, int) and dim != size)
        for dim, size in zip(declared, shape, strict=True)
    ):
        expected = ", ".join(str(dim) or "?" for dim in declared)
        raise InvalidInputError(
            f"input {value.name!r} has shape {list(shape)}, expected [{expected}]"
        )


class _Maker:
    """Chooses the shape and the range of each input from the nodes that read it."""

    def __init__(self, model: Model, given: Shapes, batch: int, extent: int) -> None:
        self.index = GraphIndex(model)
        self.readers: dict[str, list[Use]] = defaultdict(list)
        for node in self.index.nodes:
            for position, name in enumerate(node.input):
                self.readers[name].append((node, position))
        declared = _inputs_by_name(model, given)
        self.symbols: dict[str, int] = {}
        for name, shape in given.items():
            _check_shape(declared[name], shape)
            for dim, size in zip(_declared_shape(declared[name]) or (), shape, strict=False):
                if isinstance(dim, str):
                    self.symbols[dim] = size
        self.shapes = {name: tuple(shape) for name, shape in given.items()}
        for value in required_inputs(model):
            if value.name not in given:
                self.shapes[value.name] = self._shape(value, batch, extent)

    def _shape(self, value: onnx.ValueInfoProto, batch: int, extent: int) -> tuple[int, ...]:
        declared = _declared_shape(value)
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
        dtype, shape = _dtype(value), self.shapes[value.name]
        if math.prod(shape) * 8 > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise UnavailableError(f"input {value.name!r} of shape {list(shape)} exceeds memory")
        uses = list(self._uses(value.name, tracing.MOVEMENT | {"Cast"}))
        if dtype.kind == "b":
            return np.asarray(random.random(shape) < 0.5)
        if dtype.kind in "iu":
            low, high = self._integer_range(dtype, uses)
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

    def _integer_range(self, dtype: np.dtype, uses: Sequence[Use]) -> tuple[int, int]:
        limits = np.iinfo(dtype)
        rows = [int(limits.max)]
        for node, position in uses:
            if position == 1 and node.op_type in ("Gather", "GatherElements"):
                table, axis = self._known_shape(node.input[0]), tracing.attribute(node, "axis", 0)
                rows.append(table[axis] if table and -len(table) <= axis < len(table) else 1)
        if rows[1:]:
            return 0, max(min(rows) - 1, 0)
        return (limits.min, limits.max) if dtype.itemsize <= 2 else (1, 9)
