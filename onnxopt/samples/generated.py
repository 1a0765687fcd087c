"""Seeded data for a model's inputs."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx

from onnxopt.errors import InvalidInputError, UnavailableError
from onnxopt.models import tracing
from onnxopt.models.graph_index import GraphIndex, is_name
from onnxopt.models.model_files import Model
from onnxopt.models.tracing import Array as Array
from onnxopt.samples import text_inputs
from onnxopt.samples.declared import (
    check_shape,
    declared_shape,
    declared_type,
    inputs_by_name,
    required_inputs,
)
from onnxopt.samples.kv_cache import Role, find_kv_cache, is_position
from onnxopt.samples.text_inputs import Use

Shapes = Mapping[str, Sequence[int]]

_SAME_SHAPE = frozenset({"Cast", "DequantizeLinear", "Identity", "QuantizeLinear"})
_WEIGHTS_POSITION = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}
_VOLUME_SIDE = 16
_ASPECT = 4  # pixels by which an odd image is wider than high
_TINY_SPREADS = (1e-3, 1e-6)  # their variances lie near the usual epsilons of a norm
_EXTREME = 1000  # its square overflows float16


def make_inputs(
    model: Model,
    *,
    shape: Shapes | None = None,
    seed: int = 0,
    batch: int = 2,
    extent: int = 64,
    new_tokens: int = 1,
    edge_cases: bool = False,
) -> dict[str, Array]:
    """Return seeded data that suits each input's type, shape and quantization range.

    Where `shape` leaves a dimension dynamic, a first axis gets `batch` and another gets `extent`,
    or as many tokens as a text model has positions for if that is less. If `extent` is odd, so
    are the sizes, and an image is not square. In a decoder with a KV cache, the last
    `new_tokens` of the tokens are new, and the others cached.

    `edge_cases` adds what real data has and random data lacks: left padding, negative indices,
    rows with a tiny spread, and an extreme value in the last element.
    """
    if seed < 0:
        raise InvalidInputError(f"the seed is {seed}, expected zero or more")
    generator = _Generator(model, shape or {}, batch, extent, new_tokens, edge_cases)
    random = np.random.default_rng(seed)
    return {value.name: generator.data(value, random) for value in required_inputs(model)}


def has_dynamic_image(model: Model) -> bool:
    """Tell whether some input has a dynamic height and width."""
    shapes = (declared_shape(value) or () for value in required_inputs(model))
    return any(sum(isinstance(dim, str) for dim in shape[2:]) > 1 for shape in shapes)


class _Generator:
    """Chooses the shape and the range of each input from the nodes that read it."""

    def __init__(
        self, model: Model, given: Shapes, batch: int, extent: int, new: int, edge_cases: bool
    ) -> None:
        self.edge_cases = edge_cases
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
        self.inputs = required_inputs(model)
        self.lengths: dict[tuple[int, int], Array] = {}  # of the sequences in a padded batch
        tokens = [x.name for x in self.inputs if self._table_rows(x.name)]
        length = extent
        self.cache = find_kv_cache(self.index)
        given_tokens = [given[name] for name in tokens if len(given.get(name, ())) == 2]
        if given_tokens and not self.cache:
            batch, length = given_tokens[0]  # the mask's axes may have other names, or none
        elif tokens:
            longest = text_inputs.longest_sequence(self.index, self._constant_shape)
            length = _at_most(extent, longest or extent)
        self.step: dict[Role, int] = {}
        if self.cache:
            self.step = self.cache.step(given, batch=batch, total=length, new=new)
            batch, length = self.step[Role.BATCH], extent  # the other sequences are an encoder's
        self.sizes = self.cache.sizes(self.step) if self.cache else {}
        for value in self.inputs:
            if value.name not in given:
                is_image = len(declared_shape(value) or ()) > 3 and "mask" not in value.name.lower()
                is_image &= not self.cache
                sizes = (extent, _ASPECT * (extent % 2)) if is_image else (length, 0)
                self.shapes[value.name] = self._shape(value, batch, *sizes)

    def _shape(
        self, value: onnx.ValueInfoProto, batch: int, extent: int, growth: int
    ) -> tuple[int, ...]:
        """Each dynamic spatial axis is longer than the one before it by `growth`."""
        declared = declared_shape(value)
        if declared is None:
            raise InvalidInputError(f"input {value.name!r} has no shape; give --shape or --inputs")
        shape = []
        extent = extent if len(declared) < 5 else _at_most(extent, _VOLUME_SIDE)
        for axis, dim in enumerate(declared):
            if (value.name, axis) in self.sizes:
                dim = self.sizes[value.name, axis]
            elif isinstance(dim, str):
                size = batch if axis == 0 else extent
                extent += growth * (axis > 1)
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
        source = tracing.source(self.index, name, _SAME_SHAPE)
        return self.shapes.get(source, self._constant_shape(name))

    def _constant_shape(self, name: str) -> tuple[int, ...] | None:
        name = tracing.source(self.index, name, _SAME_SHAPE)
        if name in self.index.initializers:
            return tuple(self.index.initializers[name].dims)
        node = tracing.producer(self.index, name)
        if node and node.op_type == "Transpose" and tracing.attribute(node, "perm") != [0, 1]:
            matrix = self._constant_shape(node.input[0])  # an embedding that is tied to a MatMul
            return matrix[::-1] if matrix and len(matrix) == 2 else None
        data = tracing.constant(self.index, name)
        return None if data is None else data.shape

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
        if self.cache and value.name in self.cache.lengths:
            role, offset = self.cache.lengths[value.name]
            return np.full(shape, self.step[role] + offset, dtype)
        if self.cache and shape and is_position(value):
            positions = self.step[Role.PAST] + np.arange(shape[-1])
            return np.array(np.broadcast_to(positions % rows if rows else positions, shape), dtype)
        if rows is not None and dtype.kind in "iuf":  # a Cast makes indices of floats
            largest = 2 ** np.finfo(dtype).nmant if dtype.kind == "f" else np.iinfo(dtype).max
            return np.array(self._indices(value.name, min(rows, largest + 1), random), dtype)
        if self._is_mask(value):
            marks_padding = "key_padding" in value.name.lower()  # as PyTorch's attention has it
            return np.array(self._padding_mask(shape, random) ^ marks_padding, dtype)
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
                beyond = 2 * grid.lsb  # so that some values saturate
                values = random.uniform(grid.lowest - beyond, grid.highest + beyond, shape)
                break
        else:
            values = random.normal(0, 3, shape)
        return np.asarray(_with_edge_cases(values) if self.edge_cases else values, dtype)

    def _readers_of(self, name: str) -> list[Use]:
        return list(self._uses(name, text_inputs.KEEPS_INDICES))

    def _table_rows(self, name: str) -> int | None:
        return text_inputs.table_rows(self._readers_of(name), self._known_shape)

    def _indices(self, name: str, rows: int, random: np.random.Generator) -> Array:
        shape = self.shapes[name]
        if shape and "position" in name.lower():
            return np.broadcast_to(np.arange(shape[-1]) % rows, shape)
        ids = np.asarray(random.integers(0, rows, shape))
        if shape and ("token_type" in name.lower() or "segment" in name.lower()):
            ids.sort()
        elif self.edge_cases and self._may_count_from_the_end(name):
            ids = ids - rows * (random.random(shape) < 0.25)
        masks = (self.shapes[x.name] for x in self.inputs if self._is_mask(x))
        if shape not in masks:
            return ids
        padding = text_inputs.padding_id(self.index, self._readers_of(name))
        return np.where(self._padding_mask(shape, random), ids, padding % rows)

    def _may_count_from_the_end(self, name: str) -> bool:
        is_signed = declared_type(inputs_by_name(self.index.model)[name]).kind != "u"
        return is_signed and text_inputs.takes_negative_indices(self._readers_of(name))

    def _padding_mask(self, shape: tuple[int, ...], random: np.random.Generator) -> Array:
        """Return ones followed by zeros. As in a padded batch, the first sequence is whole.

        With edge cases, every other sequence is padded on the left.
        """
        count, length = shape[0], shape[-1]
        if (count, length) not in self.lengths:
            lengths = random.integers((length + 1) // 2, max(length, 2), count)
            lengths[:1] = length
            self.lengths[count, length] = lengths
        ends = self.lengths[count, length].reshape(-1, *[1] * (len(shape) - 1))
        mask = np.broadcast_to(np.arange(length) < ends, shape).copy()
        if self.edge_cases:
            mask[1::2] = mask[1::2, ..., ::-1]
        return mask

    def _is_mask(self, value: onnx.ValueInfoProto) -> bool:
        """Tell whether an input marks which tokens are padding: by its name, or by its shape."""
        shape, dtype = self.shapes[value.name], declared_type(value)
        tokens = [self.shapes[name] for name in self.shapes if self._table_rows(name)]
        if len(shape) < 2 or self._table_rows(value.name) or (self.cache and is_position(value)):
            return False
        if "mask" in value.name.lower():
            return bool(tokens) or dtype.kind != "f"
        return shape in tokens and (dtype.kind == "b" or dtype.name in ("int32", "int64"))


def _at_most(extent: int, limit: int) -> int:
    """Return `extent` within a limit, and odd if it was."""
    size = min(extent, limit)
    return max(1, size - 1) if extent % 2 > size % 2 else size


def _with_edge_cases(values: Array) -> Array:
    """Shrink one sample and one row, and end on an extreme value. The first row stays as it is."""
    values = np.array(values)
    if values.ndim > 1 and values.size:
        rows = values.reshape(-1, values.shape[-1])
        if len(values) > 2:
            values[1] *= _TINY_SPREADS[0]
        else:
            rows[1::5] *= _TINY_SPREADS[0]
        rows[2:-1][-1:] *= _TINY_SPREADS[1]
    if values.size > 1:
        values.flat[-1] = _EXTREME
    return values
