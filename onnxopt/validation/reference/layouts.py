"""Run a node in the layout that a default session gives it within the whole graph.

ORT moves transposes through a graph, and runs quantized convolutions channels-last.
For two operators that changes the result: an 8-bit Resize has other arithmetic channels-last,
and a QLinearAdd that broadcasts orders its operands by the innermost axis. It also decides whether
a QDQ group with a Transpose and a Clip in it fuses.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxopt.models.graph_index import GraphIndex
from onnxopt.models.model_files import Model
from onnxopt.models.tracing import Array, attribute, constant, producer, quantization
from onnxopt.validation.reference import stock

_PREFIX = "layout/"
_DATA_INPUTS = {"Resize": (0,), "QLinearAdd": (0, 3)}  # by position


def name_nodes(proto: onnx.ModelProto) -> None:
    """Name each node that may matter after its output. Optimization keeps a node's name."""
    for node in proto.graph.node:
        if node.op_type in (*_DATA_INPUTS, "Add", "Clip") and node.output:
            node.name = _PREFIX + node.output[0]


def watched_tensors(model: Model) -> list[str]:
    """Return the tensors whose values `Layouts.apply` needs."""
    made = {name for node in model.proto.graph.node for name in node.output if name}
    return [name for n in _watched(model) for name in (*n.input, *n.output) if name in made]


def _watched(model: Model) -> list[onnx.NodeProto]:
    return [
        node
        for node in model.proto.graph.node
        if node.op_type in _DATA_INPUTS and node.name.startswith(_PREFIX)
    ]


class Layouts:
    """Learns the layouts of one model from the graph that ORT makes of it."""

    def __init__(self, whole: Model, feeds: Mapping[str, Array]) -> None:
        self._whole, self._feeds = whole, feeds

    def drop_clips(self, piece: Model) -> None:
        """Remove each Clip after a Transpose that changes nothing, if ORT removes it too.

        In the whole graph a later Transpose may cancel this one, so that the group before it fuses,
        Clip and all. A piece that ends sooner would stay in float.
        """
        index = GraphIndex(piece)
        for clip in index.nodes:
            before = producer(index, clip.input[0]) if clip.op_type == "Clip" else None
            if not (before and before.op_type == "Transpose" and _is_redundant(index, clip)):
                continue
            whole = self._default_graph
            if whole and all(node.name != clip.name for node in whole.proto.graph.node):
                clip.CopyFrom(helper.make_node("Identity", clip.input[:1], clip.output))

    def apply(self, piece: Model, values: Mapping[str, Array]) -> Model | None:
        """Return `piece` with its nodes in their default layouts, or None if they are so."""
        index, orders = GraphIndex(piece), {}
        for node in _watched(piece):
            shapes = _shapes(index, node, values)
            if _layout_matters(node, shapes, values) and node.name in self._default_shapes:
                order = _axis_order(shapes, self._default_shapes[node.name])
                if order != sorted(order):
                    orders[node.name] = order
        if not orders:
            return None
        proto = onnx.ModelProto()
        proto.CopyFrom(piece.proto)
        del proto.graph.node[:]
        for node in index.nodes:
            if node.name in orders:
                proto.graph.node.extend(_transposed(index, node, orders[node.name], values))
            else:
                proto.graph.node.append(node)
        return Model(proto, piece.folder)

    @functools.cached_property
    def _default_graph(self) -> Model | None:
        """The graph that a default session runs, if there is such a session."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self._whole.proto)
        name_nodes(proto)
        named = Model(proto, self._whole.folder, self._whole.held)
        try:
            return stock.optimized(named, stock.FUSE_INT8.plus(stock.KEEP_DOUBLE_QDQ))
        except stock.StockError:
            return None

    @functools.cached_property
    def _default_shapes(self) -> dict[str, list[tuple[int, ...]]]:
        """The shapes of each watched node's operands and result in a default session."""
        if not (optimized := self._default_graph):
            return {}
        try:
            stock.add_outputs(optimized, watched_tensors(optimized))
            values = {**self._feeds, **stock.run(optimized, self._feeds)}
        except stock.StockError:
            return {}
        index = GraphIndex(optimized)
        return {node.name: _shapes(index, node, values) for node in _watched(optimized)}


def _is_redundant(index: GraphIndex, clip: onnx.NodeProto) -> bool:
    """Tell whether only a quantization reads it, and both bounds round to the ends of that."""
    readers = [node for node in index.nodes if clip.output[0] in node.input]
    is_output = any(y.name == clip.output[0] for y in index.model.proto.graph.output)
    if is_output or [node.op_type for node in readers] != ["QuantizeLinear"]:
        return False
    span, scale = quantization(index, readers[0]), constant(index, readers[0].input[1])
    low, high = (
        constant(index, name) if name else attribute(clip, key, default)
        for name, key, default in zip(
            [*clip.input, "", ""][1:3], ("min", "max"), (-np.inf, np.inf), strict=True
        )
    )
    if span is None or scale is None or scale.size != 1 or low is None or high is None:
        return False
    return bool(low < span.lowest + span.lsb / 2 and high > span.highest - span.lsb / 2)


def _value(index: GraphIndex, name: str, values: Mapping[str, Array]) -> Array:
    return values[name] if name in values else index.array(name)


def _shapes(
    index: GraphIndex, node: onnx.NodeProto, values: Mapping[str, Array]
) -> list[tuple[int, ...]]:
    """Return the shapes of a node's operands and then its result, all of one rank."""
    names = [*(node.input[position] for position in _DATA_INPUTS[node.op_type]), node.output[0]]
    shapes = [_value(index, name, values).shape for name in names]
    return [(1,) * (len(shapes[-1]) - len(shape)) + shape for shape in shapes]


def _layout_matters(
    node: onnx.NodeProto, shapes: Sequence[tuple[int, ...]], values: Mapping[str, Array]
) -> bool:
    if node.op_type == "Resize":
        is_integer = values[node.output[0]].dtype.kind in "iu"
        return is_integer and attribute(node, "mode", b"nearest") != b"nearest"
    first, _, result = shapes
    return first != result and set(first) != {1}


def _axis_order(ours: Sequence[tuple[int, ...]], theirs: Sequence[tuple[int, ...]]) -> list[int]:
    """Return a transposition of our shapes into theirs. Where several are, all act alike."""
    axes = range(len(ours[-1]))
    for order in itertools.permutations(axes):
        if [tuple(shape[axis] for axis in order) for shape in ours] == theirs:
            return list(order)
    return list(axes)


def _transposed(
    index: GraphIndex, source: onnx.NodeProto, order: list[int], values: Mapping[str, Array]
) -> Iterator[onnx.NodeProto]:
    """Yield nodes that transpose the operands, run `source` on them, and transpose back."""
    node = onnx.NodeProto()
    node.CopyFrom(source)
    rank, shapes = len(order), _shapes(index, source, values)
    for position, shape in zip(_DATA_INPUTS[node.op_type], shapes, strict=False):
        name = node.input[position] = f"{node.name}/{position}"
        yield _constant(f"{name}/shape", np.array(shape, np.int64))
        yield helper.make_node("Reshape", [source.input[position], f"{name}/shape"], [f"{name}/in"])
        yield helper.make_node("Transpose", [f"{name}/in"], [name], perm=order)
    if axes := next((a for a in node.attribute if a.name == "axes"), None):
        axes.ints[:] = [order.index(axis % rank) for axis in axes.ints]
    elif node.op_type == "Resize":
        for position, name in enumerate(source.input[1:], start=1):
            if name and (by_axis := _value(index, name, values)).size % rank == 0:
                node.input[position] = f"{node.name}/{position}"
                yield _constant(node.input[position], by_axis.reshape(-1, rank)[:, order].ravel())
    node.output[0] = f"{node.name}/out"
    yield node
    yield helper.make_node("Transpose", node.output, source.output, perm=np.argsort(order).tolist())


def _constant(name: str, data: Array) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(data))
