"""Run the passes over a model: which regions it has, and why the other nodes stay."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from onnxopt.custom_ops.ir.ops import Region
from onnxopt.custom_ops.lowering.region import refusal
from onnxopt.models.graph_index import GraphIndex
from onnxopt.models.model_files import Model
from onnxopt.passes.fusion.fuse import fuse
from onnxopt.passes.fusion.hoist import hoist
from onnxopt.passes.fusion.tabulate import tabulate
from onnxopt.passes.normalizing.normalize import normalize
from onnxopt.passes.partition import partition
from onnxopt.passes.refusal import Refusal
from onnxopt.passes.translation.translator import translate
from onnxopt.passes.translation.values import Values
from onnxopt.passes.working_graph import WorkingGraph
from onnxopt.pipeline.trial_run import reject_what_cannot_run

_OVERRIDABLE_FROM_IR_VERSION = 4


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
    reject_what_cannot_run(translation.values, parts.stock)
    regions = [hoist(tabulate(fuse(region), translation.values)) for region in parts.regions]
    return Analysis(
        index, translation.values, regions, parts.stock, listed if freeze else frozenset()
    )
