"""Run the passes over a model: which regions it has, and why the other nodes stay."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
import onnx

from onnxopt.custom_ops.lowering.region import refusal
from onnxopt.custom_ops.ops import Region
from onnxopt.errors import InvalidInputError
from onnxopt.graph_index import GraphIndex, label
from onnxopt.model_files import Model
from onnxopt.passes import stock
from onnxopt.passes.constants import is_pure
from onnxopt.passes.fuse import fuse
from onnxopt.passes.hoist import hoist
from onnxopt.passes.normalize import normalize
from onnxopt.passes.partition import partition
from onnxopt.passes.refusal import Refusal
from onnxopt.passes.tabulate import tabulate
from onnxopt.passes.translation.translator import translate
from onnxopt.passes.translation.values import Values
from onnxopt.passes.working_graph import WorkingGraph

_OVERRIDABLE_FROM_IR_VERSION = 4
_PROBE_EXTENT = 32


@dataclass(frozen=True)
class Analysis:
    """What the passes found. `stock` is keyed by a node's position in the graph."""

    index: GraphIndex
    values: Values
    regions: list[Region]
    stock: dict[int, Refusal]
    frozen: frozenset[str]  # initializers that must stop being inputs

    @functools.cached_property
    def region_of(self) -> dict[str, Region]:
        """The region that has each tensor as an output."""
        return {y.name: region for region in self.regions for y in region.outputs}


def analyze(model: Model, *, freeze_initializers: bool = False) -> Analysis:
    """Analyze a model that holds no region of ours."""
    index = GraphIndex(model)
    listed = frozenset(
        value.name for value in model.proto.graph.input if value.name in index.stored
    )
    freeze = freeze_initializers or model.proto.ir_version < _OVERRIDABLE_FROM_IR_VERSION
    graph = WorkingGraph(index, () if freeze else listed)
    normalize(graph)
    translation = translate(graph, refusal)
    parts = partition(translation)
    for position, reason in parts.stock.items():
        if reason.malformed:
            _reject_unless_stock_runs(translation.values, index.nodes[position], reason)
    regions = [hoist(tabulate(fuse(region), translation.values)) for region in parts.regions]
    return Analysis(
        index, translation.values, regions, parts.stock, listed if freeze else frozenset()
    )


def _reject_unless_stock_runs(values: Values, node: onnx.NodeProto, reason: Refusal) -> None:
    """A node that breaks ONNX's rules may stay, but only if the stock runtime can run it."""
    index = values.graph.index
    feeds, part = {}, index.between(values.named, node.output[:1])
    if not all(is_pure(index.nodes[position]) for position in part):
        return
    for name in index.free_names(part):
        if name in values.named:
            tensor = values.named[name]
            shape = [n if isinstance(n, int) else _PROBE_EXTENT for n in tensor.shape]
            feeds[name] = np.zeros(shape, tensor.dtype)
        elif name not in index.stored:
            kind = next(v for v in index.model.proto.graph.input if v.name == name).type.tensor_type
            if not kind.elem_type or not kind.HasField("shape"):
                return
            shape = [d.dim_value if d.dim_value > 0 else _PROBE_EXTENT for d in kind.shape.dim]
            feeds[name] = np.zeros(shape, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
    try:
        stock.evaluate(index, feeds, node.output[0], fused=False)
    except Refusal:
        raise InvalidInputError(
            f"node {label(node)!r} ({node.op_type}) is not valid: {reason.reason}"
        ) from None
