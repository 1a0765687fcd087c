"""Whether optimizing will help: what fuses into which kernel, what falls back, and why."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import onnx

from onnxopt.custom_ops.ir.plan import DOMAIN, Plan, Port, Step
from onnxopt.custom_ops.ir.sizes import evaluate
from onnxopt.custom_ops.lowering.region import lower
from onnxopt.models.functions import inlined
from onnxopt.models.graph_index import label
from onnxopt.models.model_files import Model, ModelSource, load
from onnxopt.models.regions import read_regions, restore
from onnxopt.passes.refusal import Code, InternalError, Refusal, containing_bugs
from onnxopt.pipeline.analysis import Analysis, analyze, region_name
from onnxopt.pipeline.arithmetic import Arithmetic, total
from onnxopt.pipeline.causes import Causes, Root
from onnxopt.pipeline.report import (
    CacheTraffic,
    Cause,
    Crossing,
    InspectReport,
    RegionReport,
    StepReport,
    StockNode,
)
from onnxopt.pipeline.scales import scale_warnings
from onnxopt.pipeline.shape_hints import Shapes, input_shapes, symbol_values
from onnxopt.pipeline.verdict import copies_outweigh, verdict
from onnxopt.samples.kv_cache import Role

__all__ = ["InspectReport", "inspect", "inspect_analysis"]


def inspect(
    model: ModelSource | Model, *, freeze_initializers: bool = False, shape: Shapes | None = None
) -> InspectReport:
    """Report on an original or an optimized model. This needs no GPU and compiles nothing.

    Args:
        model: A ModelProto or a path.
        freeze_initializers: Treat initializers that are also inputs as constants.
        shape: Input shapes by name, for which to count. By default a dynamic batch is 1, and any
            other dynamic dimension 224. In a decoder with a KV cache, one of those tokens is new.
    """
    loaded = load(model, hold_weights=True)
    packaged = read_regions(loaded)
    analysis = analyze(restore(loaded), freeze_initializers=freeze_initializers and not packaged)
    if not packaged:
        return inspect_analysis(analysis, shape=shape)
    plans, intact = zip(*((region.plan, region.intact) for region in packaged), strict=True)
    return _report(analysis, plans, _reasons_in(loaded, analysis), shape, intact)


def inspect_analysis(
    analysis: Analysis, written: Sequence[Plan] = (), shape: Shapes | None = None
) -> InspectReport:
    """Report on what the passes found, and on the plans just `written` from it, if any."""
    hints = symbol_values(analysis, shape)[:1]
    plans = written
    if not written:
        analysis, plans = analysis.for_each_region(
            "lowering", lambda _, region: lower(region, hints).plan
        )
    return _report(analysis, plans, analysis.fallback, shape, [True] * len(written))


def _report(
    analysis: Analysis,
    plans: Sequence[Plan],
    fallback: Mapping[int, Refusal],
    shape: Shapes | None,
    intact: Sequence[bool],
) -> InspectReport:
    """`intact` is that of each region of an optimized model, and empty for an original."""
    inspection = _Inspection(analysis, plans, fallback, shape, intact)
    try:
        with containing_bugs("the report"):
            return inspection.report()
    except InternalError as error:
        return inspection.bare_report(error)


def _reasons_in(optimized: Model, analysis: Analysis) -> dict[int, Refusal]:
    """Return the nodes that the file leaves out of its regions, whichever release wrote it."""
    since = Refusal(
        "an earlier release or an internal error left it out",
        Code.LEFT_OUT,
        advice="Optimize the model again.",
    )
    constants, reasons = analysis.values.graph.constants, {}
    for node in inlined(optimized).proto.graph.node:
        outputs = [name for name in node.output if name in analysis.index.producers]
        if node.domain != DOMAIN and not constants.are_all(outputs):
            position = analysis.index.producers[outputs[0]]
            reasons[position] = analysis.fallback.get(position, since)
    return reasons


class _Inspection:
    """Works out the figures of one run."""

    def __init__(
        self,
        analysis: Analysis,
        plans: Sequence[Plan],
        fallback: Mapping[int, Refusal],
        shape: Shapes | None,
        intact: Sequence[bool],
    ) -> None:
        self.analysis, self.index = analysis, analysis.index
        self.plans, self.fallback, self.intact = plans, fallback, intact
        self.shapes = input_shapes(analysis, shape)
        self.hint = symbol_values(analysis, shape)[0]
        self.op_types = {label(node): node.op_type for node in self.index.nodes}

    @functools.cached_property
    def arithmetic(self) -> Arithmetic:
        """A model that is all ours never needs it."""
        return Arithmetic(self.index.model, self.shapes)

    def bare_report(self, error: Refusal) -> InspectReport:
        """Return the regions and the fallback nodes, with no figure."""
        return InspectReport(
            optimized=bool(self.intact),
            regions=tuple(self._region(number, ()) for number in range(len(self.plans))),
            stock=tuple(self._fallback_node(i, reason, 0) for i, reason in self.fallback.items()),
            gpu_share=0.0,
            launches=0,
            advice=(error.advice,),
            verdict=f"There is no verdict, because of an {error.reason}.",
        )

    def report(self) -> InspectReport:
        regions = tuple(self._region(n, self._steps(plan)) for n, plan in enumerate(self.plans))
        causes = Causes(self.analysis, self.fallback, self.plans)
        ours = self._our_operations() if self.fallback else 1
        theirs = self._operations(list(self.fallback))
        whole = None if theirs is None else ours + theirs
        roots = sorted(causes.roots, key=self._weight, reverse=True)
        numbers = {i: n for n, root in enumerate(roots) for i in (*root.nodes, *root.followers)}
        report = InspectReport(
            optimized=bool(self.intact),
            regions=regions,
            stock=tuple(self._fallback_node(i, r, numbers[i]) for i, r in causes.reasons.items()),
            gpu_share=ours / whole if whole and regions else 0.0,
            launches=sum(step.launches for region in regions for step in region.steps),
            advice=tuple(dict.fromkeys(advice for root in roots for advice in root.advice)),
            causes=tuple(self._cause(root, whole) for root in roots),
            crossings=tuple(self._crossings()),
            uncounted=self._labels([i for i in self.fallback if self._operations([i]) is None]),
            shapes=self.shapes,
            outputs=tuple(self.analysis.values.graph.outputs),
            warnings=scale_warnings(self.analysis.values.graph),
            kv_cache=self._cache_traffic(),
        )
        is_outweighed = copies_outweigh(report.crossings, ours)
        outlook, sentence = verdict(
            report, is_float=causes.is_float_model, is_outweighed=is_outweighed
        )
        return replace(report, outlook=outlook, verdict=sentence)

    def _our_operations(self) -> int:
        constants, counts = self.analysis.values.graph.constants, self.arithmetic.by_position
        return sum(
            counts[position] or 0
            for position in self.index.between((), self.analysis.values.graph.outputs)
            if position not in self.fallback
            and not constants.are_all(self.index.nodes[position].output)
        )

    def _operations(self, fallback: Sequence[int]) -> int | None:
        """Each node counts for something, so that no share is whole while one falls back."""
        count = total(self.arithmetic.by_position[position] for position in fallback)
        return None if count is None else max(count, len(fallback))

    def _weight(self, root: Root) -> float:
        count = self._operations([*root.nodes, *root.followers])
        return math.inf if count is None else count

    def _cause(self, root: Root, whole: int | None) -> Cause:
        return Cause(
            root.refusal.reason,
            tuple(dict.fromkeys(self.index.nodes[position].op_type for position in root.nodes)),
            self._labels(root.nodes),
            self._labels(root.followers),
            min(1.0, self._weight(root) / whole) if whole else None,
            tuple(root.advice),
            root.refusal.code.value,
        )

    def _labels(self, positions: Sequence[int]) -> tuple[str, ...]:
        return tuple(label(self.index.nodes[position]) for position in positions)

    def _fallback_node(self, position: int, refusal: Refusal, cause: int) -> StockNode:
        node, constants = self.index.nodes[position], self.analysis.values.graph.constants
        inputs = tuple(name for name in self.index.reads[position] if name not in constants)
        outputs = tuple(filter(None, node.output))
        return StockNode(
            label(node), node.op_type, refusal.reason, cause, inputs, outputs, refusal.code.value
        )

    def _known_shape(self, name: str) -> tuple[int, ...] | None:
        return self.shapes[name] if name in self.shapes else self.arithmetic.scope[name].shape

    def _shape(self, port: Port) -> Sequence[int]:
        """Return the shape of a region's input, or a typical one if it depends on the data."""
        shape = self._known_shape(port.name)
        if shape is not None and len(shape) == len(port.shape):
            return shape
        tensor = self.analysis.values.named.get(port.name)
        return [evaluate(n, self.hint) for n in tensor.shape] if tensor else [1] * len(port.shape)

    def _crossings(self) -> Iterator[Crossing]:
        read = {name for position in self.fallback for name in self.index.reads[position]}
        for number, plan in enumerate(self.plans):
            for port in plan.inputs:
                if self.index.producers.get(port.name) in self.fallback:
                    yield Crossing(port.name, region_name(number), "in", self._bytes(port))
            for port in plan.outputs:
                if port.name in read:
                    yield Crossing(port.name, region_name(number), "out", self._bytes(port))

    def _bytes(self, port: Port) -> int | None:
        shape = self._known_shape(port.name)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(port.dtype)
        return None if shape is None else math.prod(shape) * dtype.itemsize

    def _cache_traffic(self) -> CacheTraffic | None:
        """Count the part of a KV cache that a region reads or writes."""
        if not (cache := self.analysis.values.kv_cache):
            return None
        bytes_in: dict[str, int] = {}
        bytes_out: dict[str, int] = {}
        for plan in self.plans:
            sizes = plan.values([self._shape(port) for port in plan.inputs])
            for ports, found in ((plan.inputs, bytes_in), (plan.outputs, bytes_out)):
                for port in ports:
                    itemsize = onnx.helper.tensor_dtype_to_np_dtype(port.dtype).itemsize
                    found[port.name] = itemsize * math.prod(sizes[size] for size in port.shape)
        traffic = CacheTraffic(
            cache.step(self.shapes)[Role.PAST],
            sum(bytes_in.get(name, 0) for name in cache.inputs),
            sum(bytes_out.get(name, 0) for name in cache.outputs),
        )
        return traffic if traffic.bytes_in or traffic.bytes_out else None

    def _region(self, number: int, steps: tuple[StepReport, ...]) -> RegionReport:
        plan, intact = self.plans[number], not self.intact or self.intact[number]
        inputs, outputs = (tuple(port.name for port in p) for p in (plan.inputs, plan.outputs))
        archs = tuple(target.arch for target in plan.targets)
        return RegionReport(region_name(number), inputs, outputs, archs, intact, steps)

    def _steps(self, plan: Plan) -> tuple[StepReport, ...]:
        sizes = plan.values([self._shape(port) for port in plan.inputs])
        return tuple(self._step(plan, step, sizes) for step in plan.steps)

    def _step(self, plan: Plan, step: Step, sizes: Sequence[int]) -> StepReport:
        kernels = [plan.kernels[x.kernel].name for x in step.launches if sizes[x.blocks] > 0]
        return StepReport(
            kind=step.kind,
            kernel=", ".join(kernels),
            nodes=step.nodes,
            operators=tuple(self.op_types.get(node, "?") for node in step.nodes),
            output=step.output,
            launches=len(kernels),
            inputs=step.inputs,
            side_outputs=tuple(side.name for side in step.side_outputs),
            shape=tuple(sizes[size] for size in step.placement.shape),
        )
