"""Decide which tensors, and which of their elements, tell how much quantizing lost."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import onnx

from onnxopt.custom_ops.ir.tensor import Array
from onnxopt.models import tracing
from onnxopt.models.graph_index import GraphIndex
from onnxopt.models.model_files import Model
from onnxopt.models.survey import nested_nodes
from onnxopt.quantizing.layers import SHAPE_READERS, Layer
from onnxopt.quantizing.ort_tools import Feeds
from onnxopt.samples.kv_cache import Role, find_kv_cache

_RANDOM = frozenset({
    "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike",
})  # fmt: skip
# The smallest error before one of these can reorder its results or change their number.
_SELECTING = frozenset({"NonMaxSuppression", "NonZero", "TopK", "Unique"})
# These turn floats into outputs that have no relative error.
_LABELLING = frozenset({
    "ArgMax", "ArgMin", "Cast", "Greater", "GreaterOrEqual", "Less", "LessOrEqual",
    "SequenceConstruct", "SplitToSequence", "ZipMap",
})  # fmt: skip
_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)


class Compared:
    """The tensors on which a model is compared with its quantized copy."""

    def __init__(self, model: Model, layers: Sequence[Layer]) -> None:
        self._index = index = GraphIndex(model)
        self._outputs = model.proto.graph.output
        self._layers = {layer.name for layer in layers}
        random = self._downstream(n for n in index.nodes if self._is_random(n))
        self._computed = self._downstream(n for n in index.nodes if self._holds_a_layer(n))
        self.random = [output.name for output in self._outputs if output.name in random]
        # For an output that holds labels or a selection, the floats from which it is picked.
        self.proxies = {
            output.name: proxies
            for output in self._outputs
            if (proxies := [name for name in self._proxies(output) if name not in random])
        }
        steady = [output.name for output in self._outputs if output.name not in random]
        proxies = [name for names in self.proxies.values() for name in names]
        self.names = list(dict.fromkeys([*steady, *proxies]))
        self.budgeted = set(self.names) - set(self.proxies)
        self._joined = {
            name
            for name in self.names
            if (node := tracing.producer(index, tracing.source(index, name, tracing.MOVEMENT)))
            and node.op_type == "Concat"
        }
        self._padding_ids = dict(self._find_padding_ids())
        self._kv_cache = find_kv_cache(index)

    def is_concatenated(self, name: str) -> bool:
        """Tell whether a tensor is put together from several."""
        return name in self._joined

    def real_positions(self, feeds: Feeds) -> list[Array]:
        """Return, for each input that marks padding, which tokens of which rows are not padding."""
        sequences = [x.shape[:2] for x in feeds.values() if x.ndim > 1]
        masks, others = [], []
        for name, x in feeds.items():
            if x.ndim == 2 and "mask" in name.lower() and np.isin(x, (0, 1)).all():
                masks.append(
                    (x != 0) ^ ("padding" in name.lower())
                )  # as PyTorch's attention has it
            elif x.ndim == 2 and name in self._padding_ids:
                others.append(x != self._padding_ids[name])
            elif x.ndim == 1 and x.size and x.dtype.kind == "i" and x.min() > 0:
                others += [
                    np.arange(length) < x[:, None]
                    for rows, length in sequences
                    if rows == len(x)
                    and (x.max() == length or ("len" in name.lower() and x.max() < length))
                ]
        if self._kv_cache:  # its mask also covers the cached tokens, which have no logits
            step = self._kv_cache.step({name: x.shape for name, x in feeds.items()})
            past, total = step[Role.PAST], step[Role.TOTAL]
            masks = [real[:, past:] for real in masks if real.shape[1] == total]
        # A mask that leaves nothing must mean something else.
        return [real for real in masks or others if real.any()]

    def _find_padding_ids(self) -> Iterator[tuple[str, int]]:
        """A model without a mask may compare its ids with that of padding, as RoBERTa does."""
        for node in self._index.nodes:
            if node.op_type == "Equal":
                value = tracing.constant(self._index, node.input[1])
                source = tracing.source(self._index, node.input[0], tracing.MOVEMENT | {"Cast"})
                if value is not None and value.size == 1 and value.dtype.kind == "i":
                    yield source, int(value.item())

    def _is_random(self, node: onnx.NodeProto) -> bool:
        for inner in nested_nodes([node]):
            if inner.op_type == "Dropout" and any(inner.input[2:]):
                is_training = tracing.constant(self._index, inner.input[2])
                if is_training is None or is_training.any():
                    return True
            if inner.op_type in _RANDOM:
                return True
        return False

    def _holds_a_layer(self, node: onnx.NodeProto) -> bool:
        return any(inner.name in self._layers for inner in nested_nodes([node]))

    def _downstream(self, sources: Iterable[onnx.NodeProto]) -> set[str]:
        """Return the outputs of these nodes, and the tensors whose values depend on them."""
        found = {name for node in sources for name in node.output}
        for node, reads in zip(self._index.nodes, self._index.reads, strict=True):
            if node.op_type not in SHAPE_READERS and not found.isdisjoint(reads):
                found.update(node.output)
        return found - {""}

    def _proxies(self, output: onnx.ValueInfoProto) -> list[str]:
        is_float = output.type.tensor_type.elem_type in _FLOATS
        discrete: Collection[str] = _SELECTING if is_float else _SELECTING | _LABELLING
        ends = {x for node in self._index.nodes if node.name in self._layers for x in node.output}
        last = (self._index.nodes[i] for i in self._index.between(ends, [output.name]))
        picks = [x for x in last if x.op_type in discrete and self._computed.intersection(x.input)]
        picked = self._downstream(picks)
        return [x for node in picks for x in node.input if x in self._computed and x not in picked]
